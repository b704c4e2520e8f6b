"""Export a function, run the result in ONNX Runtime, and compare it with PyTorch."""

import warnings

import onnx
import torch
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import tree_leaves

from onnxtrt.capture.tracing.opaque import intercept_opaque_calls
from onnxtrt.core.network import all_nodes
from onnxtrt.core.tensors import to_numpy, to_torch
from onnxtrt.export import Source
from onnxtrt.reference.runner import Reference


class Flat(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        results = tree_leaves(self.function(*inputs))
        return tuple(torch.view_as_real(r.resolve_conj()) if r.is_complex() else r for r in results)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(low, high, *shape, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def exported(function, *calls, rehearse=False):
    """An axis is dynamic, over the sizes between those in `calls`, if they differ in it."""
    module, sample = Flat(function), calls[0]
    dynamic = tuple(
        {
            axis: torch.export.Dim.DYNAMIC(min=min(sizes), max=max(sizes))
            for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
            if len(set(sizes)) > 1
        }
        for tensors in zip(*calls, strict=True)
    )
    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        shape_config.patch(backed_size_oblivious=True),
        intercept_opaque_calls() as opaque,
    ):
        if rehearse:
            module(*sample)
        program = torch.export.export(module, sample, dynamic_shapes=(dynamic,), strict=False)
    outputs = [f"out{n}" for n in range(len(program.graph_signature.user_outputs))]
    return Source(program, [f"in{n}" for n in range(len(sample))], outputs, opaque).export()


def run(result, inputs):
    feed = dict(zip(result.network.input_names, map(to_numpy, inputs), strict=True))
    return list(map(to_torch, Reference(result.network, result.calls, threads=1).run(feed).values()))


def check(function, *calls, in_pytorch=(), tolerance=1e-5, rehearse=False):
    """Each call is a tensor or a tuple of them. `in_pytorch` has the keys of exactly the expected placeholders."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    result = exported(function, *calls, rehearse=rehearse)
    assert list(result.calls) == list(in_pytorch), {key: call.reason for key, call in result.calls.items()}
    onnx.checker.check_model(result.network.to_proto(), full_check=True)
    for inputs in calls:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            wanted = Flat(function)(*inputs)
        for number, (got, want) in enumerate(zip(run(result, inputs), wanted, strict=True)):
            slack = tolerance * want.is_floating_point()
            where = f"output {number} for shapes {[list(tensor.shape) for tensor in inputs]}"
            torch.testing.assert_close(
                got, want, rtol=slack, atol=slack, equal_nan=True, msg=lambda m, w=where: f"{w}: {m}"
            )
    return result


def operators(result):
    return {node.op_type for node in all_nodes(result.network.nodes)} - {"Constant"}


def uses_doubles(result):
    graph = result.network.model.graph
    return any(value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for value in graph.value_info)
