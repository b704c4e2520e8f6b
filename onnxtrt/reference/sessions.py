"""Opening a network in ONNX Runtime."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from onnxtrt.core.network import Feed, Network, all_nodes, reads
from onnxtrt.core.subgraph import typed_like
from onnxtrt.reference.saturation import with_unsigned_weights

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NEWEST_IR = 13  # that every supported release of ONNX Runtime reads
_SILENT = 4
_LARGE_BYTES = 2**18


def open_session(network: Network, providers: Sequence[Any] = (CPU,), threads: int = 0) -> onnxruntime.InferenceSession:
    """Each node runs as written, with no fusion that could change its result."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy the weights
    network = with_unsigned_weights(network)
    model = network.model
    for node in all_nodes(model.graph.node):
        for attribute in node.attribute if node.op_type == "MatMulNBits" else ():
            if attribute.name == "accuracy_level":  # it allows rounding the activations, which a reference must not
                attribute.i = 0
    model.ir_version = min(model.ir_version, _NEWEST_IR)
    read = {name for node in model.graph.node for name in reads(node)}.union(network.output_names)
    for index in reversed(range(len(model.graph.initializer))):  # it refuses the data of a weight that nothing reads
        if (name := model.graph.initializer[index].name) in network.weights and name not in read:
            del model.graph.initializer[index]
    stubs = [tensor for tensor in model.graph.initializer if tensor.name in network.weights]
    values = [_value(network.weights[stub.name], stub.data_type) for stub in stubs]
    if stubs:
        options.add_external_initializers([stub.name for stub in stubs], values)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
    session.borrowed = values, network.weights  # the session may read these arrays for as long as it lives
    return session


def open_on_device(network: Network, device: str, threads: int = 0) -> onnxruntime.InferenceSession:
    """On the GPU "cuda:N" if the CUDA provider loads and takes the graph, else on the CPU.

    The session's `get_providers` says which. ONNX Runtime itself logs why a provider did not load.
    """
    if device != "cpu" and CUDA in onnxruntime.get_available_providers():
        settings = {"device_id": device.removeprefix("cuda:"), "use_tf32": "0"}  # TF32 is too coarse for a reference
        with contextlib.suppress(Exception):  # ONNX Runtime's exceptions have no common base
            return open_session(network, [(CUDA, settings), CPU], threads)
    return open_session(network, threads=threads)


def large_float_weights(network: Network) -> Feed:
    return {
        name: array
        for name, array in network.weights.items()
        if array.dtype in (np.float32, np.float16) and array.nbytes >= _LARGE_BYTES
    }


def with_weights_as_inputs(network: Network, weights: Feed) -> Network:
    """A session copies its initializers, whereas on the CPU it reads an input where it is."""
    result = network.copy()
    graph = result.model.graph
    graph.ClearField("initializer")
    graph.initializer.extend(tensor for tensor in network.model.graph.initializer if tensor.name not in weights)
    graph.input.extend(typed_like(name, result.weights.pop(name), array.shape) for name, array in weights.items())
    return result


def quiet_run() -> onnxruntime.RunOptions:
    """Failures come back as exceptions, so ONNX Runtime need not print them as well."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = _SILENT
    return options


def _value(array: np.ndarray, data_type: int) -> onnxruntime.OrtValue:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), data_type)
