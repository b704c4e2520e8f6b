"""A model of one node, from its inputs' values."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrt.reference.runner import Reference
from tests.graphs import from_proto


def single(operator, names, feeds, constants=(), outputs="y", version=21, **attrs):
    """`names` and `outputs` are separated by commas. Sizes that differ between the feeds are dynamic."""
    domain, _, op = operator.rpartition(".")
    inputs = []
    for name, value in feeds[0].items():
        sizes = zip(*(feed[name].shape for feed in feeds), strict=True)
        shape = [size[0] if len(set(size)) == 1 else "n" + "_".join(map(str, size)) for size in sizes]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape))
    node = helper.make_node(op, names.split(","), outputs.split(","), domain=domain, **attrs)
    results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in dict(constants).items()]
    versions = {"": version, "com.microsoft": 1, "ai.onnx.ml": 3}
    opsets = [helper.make_opsetid(name, versions[name]) for name in dict.fromkeys(["", domain])]
    graph = helper.make_graph([node], "single", inputs, results, weights)
    return from_proto(helper.make_model(graph, opset_imports=opsets, ir_version=10))


def run(network, feed):
    return list(Reference(network, threads=1).run(feed).values())
