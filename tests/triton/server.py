"""The real Triton server from the nvidia-pytriton wheel, on the loopback address, and a client for it."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np

import onnxtrt

_TYPES = {"float32": "FP32", "float16": "FP16", "int64": "INT64", "int32": "INT32", "bool": "BOOL"}


class Client:
    def __init__(self, port):
        self.port = port

    def ask(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", f"/v2/{path}", body and json.dumps(body))
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "{}")

    def is_ready(self):
        """The server logs that it has started a moment before it listens."""
        with contextlib.suppress(ConnectionRefusedError):
            return self.ask("health/ready")[0] == 200
        return False

    def infer(self, model, **inputs):
        """The outputs by name, or the text of the error."""
        tensors = [
            {"name": name, "shape": x.shape, "datatype": _TYPES[x.dtype.name], "data": x.ravel().tolist()}
            for name, x in inputs.items()
        ]
        status, reply = self.ask(f"models/{model}/infer", {"inputs": tensors})
        if status != 200:
            return reply["error"]
        return {each["name"]: np.reshape(each["data"], each["shape"]) for each in reply["outputs"]}

    def batch_sizes(self, model):
        return {each["batch_size"] for each in self.ask(f"models/{model}/stats")[1]["model_stats"][0]["batch_stats"]}


@contextlib.contextmanager
def serving(packages, repository, scratch):
    """`packages` holds the wheel. The backend takes the environment of the first Python on PATH, and imports from the
    current folder too."""
    home = packages / "pytriton/tritonserver"
    backend = shutil.copytree(home / "backends/python", scratch / "backends/python")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
    environment = os.environ | {
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "ONNXTRT_CACHE": "off",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    command = [
        home / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={backend.parent}",
        "--backend-config=python,shm-default-byte-size=1048576",
        "--http-address=127.0.0.1",
        f"--http-port={client.port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
        "--exit-timeout-secs=5",
    ]
    with (log := scratch / "server.log").open("w") as output:
        server = subprocess.Popen(
            command,
            env=environment,
            cwd=Path(onnxtrt.__file__).parents[1],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 300
        while not ("Started HTTPService" in log.read_text(errors="replace") and client.is_ready()):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.1)
        yield client
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
