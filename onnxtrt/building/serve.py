"""The worker's side: one JSON request a line on standard input, and one reply a line on standard output."""

import contextlib
import functools
import json
import os
import queue
import shutil
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onnxtrt.core.settings import BuilderSettings
from onnxtrt.errors import OnnxTrtError
from onnxtrt.tensorrt_api import Library


def main() -> None:
    requests = queue.SimpleQueue[dict[str, Any]]()
    threading.Thread(target=_read, args=(os.fdopen(os.dup(0)), requests)).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, loading a DLL waits for a read from standard input
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # TensorRT prints some errors itself
        try:
            api = Library(sys.argv[1])
        except OnnxTrtError as error:
            print(json.dumps({"failure": str(error)}), file=replies)
            return
        with contextlib.suppress(TypeError):  # the first request reports it
            _builder(api)
        print("{}", file=replies)
        while request := requests.get():
            if "model" not in request:
                _warm_up(api)
                continue
            api.warnings.clear()
            api.take_errors()
            try:
                reply = serve(api, request)
            except OnnxTrtError as error:
                reply = {"failure": str(error)}
            except OSError as error:
                reply = {"failure": f"cannot write the plan: {error.strerror}. Free some space, or set TMPDIR."}
            except MemoryError:
                reply = {"failure": "the builder ran out of memory. Free some, or use smaller shapes, and try again."}
            except Exception as error:
                reply = {"message": f"{error!r} {api.take_errors()}"}
            print(json.dumps(reply | {"warnings": list(api.warnings)}), file=replies)


def _read(lines: Iterable[str], requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    """The input ends only if the parent has died, and cannot remove its folder. A build that is running ends too."""
    folders = set()
    with contextlib.suppress(OSError, ValueError):  # it may have died in the middle of a line
        for request in map(json.loads, lines):
            folders.add(request["folder"])
            if "model" in request or request["warm_up"]:
                requests.put(request)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def serve(api: Library, request: dict[str, Any]) -> dict[str, Any]:
    """Parse `model`, and build it if there is a `plan` to write.

    The reply has `types` on success, `message` (and perhaps `nodes`) if the graph is refused, and `failure` if no
    graph could be built. Where the message is the parser's, `logged` has the errors that TensorRT logged meanwhile.
    """
    api.load_plugins(request["plugins"])
    try:
        builder = _builder(api)
    except TypeError:  # the bindings' way to say that TensorRT returned null
        return {"failure": f"{api.name} cannot start: {api.take_errors()}"}
    network = api.create_network(builder)
    parser = api.trt.OnnxParser(network, api.logger)
    if not parser.parse_from_file(request["model"]):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        logged = api.take_errors()
        nodes = {error.node_name(): _explain(error) for error in errors if error.node() >= 0}
        return {"message": " ".join(map(_explain, errors)) or logged, "nodes": nodes, "logged": logged}
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    types = {tensor.name: api.dtype_name(tensor.dtype) for tensor in inputs + outputs}
    config = api.create_config(builder, BuilderSettings.from_dict(request["settings"]))
    if request["quick"]:
        config.builder_optimization_level = 0
    if problem := _add_profiles(builder, config, inputs, request["profiles"]):
        return {"message": problem}
    if request["plan"] is None:
        return {"types": types}
    api.allow_unfused_attention(network)
    timings = Path(request["timings"])
    cache = api.attach_timing_cache(config, timings.read_bytes() if timings.exists() else b"")
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        return {"message": api.take_errors() or "the build failed without a message"}
    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(Path(request["plan"]).write_bytes, plan)
        if request["kernels"] is not None and (problem := _compile(api, plan, Path(request["kernels"]))):
            return {"message": problem}
        written.result()
    if cache is not None:
        timings.write_bytes(cache.serialize())
    return {"types": types}


@functools.cache
def _builder(api: Library) -> Any:
    """One serves every request, because making it takes seconds on classic TensorRT."""
    return api.trt.Builder(api.logger)


@functools.cache
def _warm_up(api: Library) -> None:
    """The first build in a process takes a second longer on a GPU. This one has no reply, and may fail."""
    with contextlib.suppress(Exception):
        builder = _builder(api)
        network = api.create_network(builder)
        layer = network.add_activation(network.add_input("x", api.trt.float32, (1,)), api.trt.ActivationType.RELU)
        network.mark_output(layer.get_output(0))
        builder.build_serialized_network(network, api.create_config(builder, BuilderSettings()))


def _add_profiles(builder: Any, config: Any, inputs: list[Any], profiles: list[dict[str, Any]]) -> str | None:
    if sizes := [tensor.name for tensor in inputs if tensor.is_shape_tensor]:
        return f"a size depends on the values of '{sizes[0]}', and TensorRT needs every size to have known bounds"
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    if dynamic and not profiles:
        return f"'{dynamic[0]}' has no range of shapes"
    for shapes in profiles if dynamic else ():
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, *shapes[name])
        if config.add_optimization_profile(profile) < 0:
            return "the shape ranges are invalid"
    return None


def _compile(api: Library, plan: Any, path: Path) -> str | None:
    """RTX compiles its kernels when a context is made, which can fail, crash or hang just as a build can.

    The file may hold kernels that were compiled for a similar engine.
    """
    runtime = api.trt.Runtime(api.logger)
    engine = runtime.deserialize_cuda_engine(plan)
    known = path.read_bytes() if path.exists() else None
    context, kernels = api.create_context(engine, known, specialise=False) if engine else (None, None)
    others = range(1, engine.num_optimization_profiles) if engine else ()
    if context is None or kernels is None or not all(context.set_optimization_profile_async(i, 0) for i in others):
        return api.take_errors() or "its kernels cannot be compiled"
    path.write_bytes(kernels.serialize())
    del context, kernels, engine
    return None


def _explain(error: Any) -> str:
    text = " ".join(error.desc().split()).removeprefix("Assertion failed: ")
    return "TensorRT does not support this operator, or this form of it" if text == "false" else text


if __name__ == "__main__":
    main()
