"""The other ways to run a model on the GPU, each prepared as its own documentation advises."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from onnxtrt.core.settings import BuilderSettings
from onnxtrt.errors import ConversionError
from onnxtrt.runtime.context import Engine, ExecutionContext, Scratch
from onnxtrt.runtime.runner import Buffers
from onnxtrt.tensorrt_api import choose_flavour, library
from onnxtrt.tools.timing.race import Thunk

Arguments = Sequence[torch.Tensor]


def eager(model: torch.nn.Module, args: Arguments, dtype: torch.dtype) -> Thunk:
    model, args = _on_gpu(model, args, dtype)
    return lambda: model(*args)


def torch_compile(model: torch.nn.Module, args: Arguments, dtype: torch.dtype) -> Thunk:
    model, args = _on_gpu(model, args, dtype)
    compiled = torch.compile(model, mode="reduce-overhead")
    return lambda: compiled(*args)


def torch_tensorrt(model: torch.nn.Module, args: Arguments, dtype: torch.dtype) -> Thunk:
    import torch_tensorrt as peer

    model, args = _on_gpu(model, args, dtype)
    program = torch.export.export(model, tuple(args))
    compiled = peer.dynamo.compile(program, list(args), use_explicit_typing=True, min_block_size=1)
    peer.runtime.set_cudagraphs_mode(True)
    return lambda: compiled(*args)


def tuned_plain(model: torch.nn.Module, args: Arguments, dtype: torch.dtype) -> Thunk:
    """`torch.onnx.export` with its defaults, then `tuned_plain_file`."""
    model, args = _on_gpu(model, args, dtype)
    with tempfile.TemporaryDirectory(prefix="onnxtrt-") as folder:
        torch.onnx.export(model, tuple(args), path := Path(folder, "plain.onnx"), verbose=False)
        return tuned_plain_file(path, args)


def tuned_plain_file(path: Path, args: Arguments) -> Thunk:
    """TensorRT's parser and builder for this GPU, replayed as a CUDA graph on fixed buffers: no copy in or out."""
    api = library(choose_flavour(has_gpu=True))
    builder = api.trt.Builder(api.logger)
    network = api.create_network(builder)
    parser = api.trt.OnnxParser(network, api.logger)
    plan = None
    if parser.parse_from_file(str(path)):
        config = api.create_config(builder, BuilderSettings())
        profile = builder.create_optimization_profile()
        for index, tensor in enumerate(args):
            profile.set_shape(network.get_input(index).name, *[tuple(tensor.shape)] * 3)
        config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ConversionError(f"TensorRT does not build it as it is: {api.take_errors()}")
    engine = Engine(api, plan, torch.device("cuda", torch.cuda.current_device()))
    context = ExecutionContext(engine, Scratch(engine.scratch_bytes, engine.device), None, specialise=True)
    buffers = Buffers({}, engine.device)
    for port, arg in zip(engine.inputs, args, strict=True):
        buffers.store(port.source, arg.to(port.dtype))
    enqueue, graph, side = context.bind(buffers), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    enqueue(side.cuda_stream)
    with torch.cuda.graph(graph, stream=side):
        enqueue(side.cuda_stream)
    outputs = [buffers.values[port.name] for port in engine.outputs]

    def replay(keep_alive: object = enqueue) -> list[torch.Tensor]:
        graph.replay()
        return outputs

    return replay


def _on_gpu(model: torch.nn.Module, args: Arguments, dtype: torch.dtype) -> tuple[torch.nn.Module, Arguments]:
    moved = [arg.to("cuda", dtype if arg.is_floating_point() else arg.dtype) for arg in args]
    return copy.deepcopy(model).to("cuda", dtype), moved
