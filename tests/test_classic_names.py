"""Every name of TensorRT's that the source uses, against the real bindings of classic TensorRT 10 and 11.

Their libraries cannot be installed everywhere, so the bindings are imported against empty ones.
"""

import ast
import json
import os
import subprocess
from pathlib import Path

import pytest

from onnxtrt.core import settings
from onnxtrt.tensorrt_api import RTX, library

SOURCE = Path(__file__).parents[1] / "onnxtrt"
ENTRY_POINTS = """createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL
    createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion
    getPluginRegistry initLibNvInferPlugins"""
LIST_NAMES = """
import json, tensorrt_bindings as trt
print(json.dumps([*dir(trt), *(f"{name}.{member}" for name in dir(trt) for member in dir(getattr(trt, name)))]))
"""
_BUILDING = {"builder": "Builder", "network": "INetworkDefinition", "parser": "OnnxParser", "config": "IBuilderConfig"}
# For each file, or class in a file, the expressions that hold TensorRT's objects, and their classes.
OBJECTS = {
    "tensorrt_api.py": _BUILDING
    | {"engine": "ICudaEngine", "context": "IExecutionContext", "layer": "ILayer", "base": "ILogger"}
    | {"self.trt.get_plugin_registry()": "IPluginRegistry"},
    "building/serve.py": _BUILDING
    | {"engine": "ICudaEngine", "context": "IExecutionContext", "runtime": "Runtime", "tensor": "ITensor"}
    | {"profile": "IOptimizationProfile", "cache": "ITimingCache", "layer": "ILayer"},
    "runtime/context.py:Engine": {"self.handle": "ICudaEngine", "self._runtime": "Runtime"},
    "runtime/context.py:ExecutionContext": {"self.handle": "IExecutionContext", "handle": "IExecutionContext"},
    "tools/timing/layers.py": {"context.handle": "IExecutionContext"},
    "tools/timing/layers.py:_fused_nodes": {"engine": "ICudaEngine"}
    | {"engine.create_engine_inspector()": "EngineInspector"},
    "tools/timing/rivals.py": _BUILDING | {"profile": "IOptimizationProfile"},
    "building/serve.py:_explain": {"error": "ParserError"},
}
# What the source uses only on RTX, or only where it has looked for it first.
GUARDED = """
    ComputeCapability DynamicShapesKernelSpecializationStrategy IAttentionInputLayer ILayer.attention
    IBuilderConfig.num_compute_capabilities IBuilderConfig.set_compute_capability IBuilderConfig.create_runtime_cache
    IBuilderConfig.set_execution_context_allocation_strategy IBuilderConfig.set_runtime_cache
    IBuilderConfig.dynamic_shapes_kernel_specialization_strategy ICudaEngine.device_memory_size
    IExecutionContext.device_memory
"""


def attributes():
    """Each attribute in the files that deal with TensorRT, with its place and the class that it is taken from."""
    for path in SOURCE.rglob("*.py"):
        file, text = path.relative_to(SOURCE).as_posix(), path.read_text()
        for definition in ast.parse(text).body if "tensorrt_api" in file + text else ():
            objects = OBJECTS.get(file, {}) | OBJECTS.get(f"{file}:{getattr(definition, 'name', '')}", {})
            for node in ast.walk(definition):
                if isinstance(node, ast.Attribute):
                    holder = ast.unparse(node.value)
                    *before, last = holder.split(".")
                    is_in_module = before[-1:] == ["trt"] and last.isidentifier()
                    owner = "" if last == "trt" else last if is_in_module else objects.get(holder)
                    yield f"{file}: {holder}", owner, node.attr


@pytest.mark.parametrize("release", [10, 11])
def test_the_names_exist(extras, tmp_path, release):
    code = "".join(f"void {name}(void) {{}}" for name in ENTRY_POINTS.split())
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"lib{name}.so.{release}"]
        subprocess.run(command, input=code, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(extras / f"tensorrt-{release}")}
    known = set(json.loads(subprocess.check_output([extras / "bin/python", "-c", LIST_NAMES], env=environment)))
    used = {f"{owner}.{name}".lstrip(".") for _, owner, name in attributes() if owner is not None}
    enums = {
        "BuilderFlag": settings.FLAGS,
        "MemoryPoolType": settings.POOLS,
        "ProfilingVerbosity": settings.VERBOSITIES,
    }
    used |= {f"{enum}.{member}" for enum, members in enums.items() for member in members}
    guarded = set(GUARDED.split())
    assert len(used) > 80
    assert {name for name in used - known if not {name, name.partition(".")[0]} & guarded} == set()


def test_no_object_of_tensorrts_is_missing_from_the_table():
    """A call such as `get_tensor_shape` gives one away."""
    trt = library(RTX).trt
    members = {name for kind in vars(trt).values() if isinstance(kind, type) for name in vars(kind)}
    telling = {name for name in members if name.startswith(("get_", "set_", "create_", "num_", "add_", "execute_"))}
    ours = {"api", "self.api", "engine.api", "self"}
    unlisted = {place for place, owner, name in attributes() if owner is None and name in telling}
    assert {place for place in unlisted if place.partition(": ")[2] not in ours} == set()
