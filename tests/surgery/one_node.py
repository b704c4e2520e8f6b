"""Graphs of a single node, declared from the data that they are given."""

import dataclasses

import numpy as np
import pytest
from onnx import defs, helper, numpy_helper

from tests.graphs import from_proto, normal


@dataclasses.dataclass
class Fixed:
    """An input that is an initializer."""

    values: object


def ints(*values):
    return Fixed(np.array(values, np.int64))


def floats(*values):
    return Fixed(np.array(values, np.float32))


def needs_opset(version):
    return pytest.mark.skipif(defs.onnx_opset_version() < version, reason=f"this onnx has no opset {version}")


def normals(*shapes, seed=0):
    """One input of a dynamic graph: give its smallest and its largest shape."""
    return [normal(*shape, seed=seed) for shape in shapes]


def one_node(op, *inputs, outputs=1, opset=20, **attributes):
    """The network, then its feeds. An input is None, Fixed, an array, or a list with an array for each feed."""
    names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
    named = {name: value for name, value in zip(names, inputs, strict=True) if name}
    count = max(len(value) if isinstance(value, list) else 1 for value in inputs)
    fed = {n: v if isinstance(v, list) else [v] * count for n, v in named.items() if not isinstance(v, Fixed)}
    results = [f"out{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        "test",
        [_declare(name, arrays) for name, arrays in fed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(np.asarray(v.values), n) for n, v in named.items() if isinstance(v, Fixed)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return from_proto(model), *({name: arrays[i] for name, arrays in fed.items()} for i in range(count))


def _declare(name, arrays):
    """Dimensions that vary alike share a symbol."""
    columns = zip(*(array.shape for array in arrays), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else "s" + "_".join(map(str, sizes)) for sizes in columns]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape)
