import numpy as np
import onnx
import pytest
import torch
from onnxscript import opset20 as op
from torch import nn

import onnxtrt
from onnxtrt.core.network import Origin, call_key, is_call
from onnxtrt.export import Source
from onnxtrt.symbolic.registry import registered
from tests.exporting.support import check, exported, noise, operators, run


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(64, 64)
        self.tied = nn.Linear(64, 64)
        self.tied.weight = self.wide.weight

    def forward(self, x):
        return self.tied(self.wide(x)).tanh()


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registered, "functions", {})


def test_inputs_and_outputs_bear_the_given_names():
    class Net(nn.Module):
        def forward(self, x, unused):
            y = x.relu()
            return y, y, x

    program = torch.export.export(Net(), (noise(3, 2), noise(1)), dynamic_shapes=({0: torch.export.Dim("n")}, None))
    network = Source(program, ["relu", "b:0"], ["x", "again", "same"]).export().network
    assert (network.input_names, network.output_names, network.opset) == (["relu", "b:0"], ["x", "again", "same"], 20)
    batch, width = network.inputs[0].type.tensor_type.shape.dim
    assert batch.dim_param and width.dim_value == 2
    assert len({node.name for node in network.nodes}) == len(network.nodes)
    onnx.checker.check_model(network.to_proto(), full_check=True)


def test_nodes_know_their_module_and_line():
    network = exported(Block(), (noise(2, 64),)).network
    origins = [Origin.of(node) for node in network.nodes]
    assert [origin.module for origin in origins] == ["function.wide", "function.tied", "function"]
    line = Block.forward.__code__.co_firstlineno + 1
    assert {origin.source for origin in origins} == {f"test_export.py:{line}: return self.tied(self.wide(x)).tanh()"}
    assert all(len(node.metadata_props) == 2 for node in network.nodes)


def test_weights_are_shared_and_held_apart():
    block = Block()
    network = exported(block, (noise(2, 64),)).network
    (weight,) = network.weights.values()
    assert np.shares_memory(weight, block.wide.weight.detach().numpy())
    assert network.model.ByteSize() < weight.nbytes


def test_the_program_is_left_as_it_was():
    program = torch.export.export(nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True)), (noise(1, 2),))
    before = str(program.graph)
    Source(program, ["x"], ["y"]).export()
    assert str(program.graph) == before


def test_a_write_in_place_reaches_every_view():
    def write(x):
        y, z = x * 2, x * 3
        row, same, earlier = y[0], torch.nn.functional.dropout(z, training=False), z + 1
        y.relu_()
        z.neg_().add_(1)
        return row, same, earlier, (x + 1).sigmoid_().mul_(2)

    check(write, noise(2, 3))


def test_an_operator_without_onnx_form_costs_only_itself():
    result = check(
        lambda x: torch.lgamma(torch.lgamma(x.exp()) + 2),
        noise(3),
        noise(5),
        in_pytorch=["aten::lgamma", "aten::lgamma#2"],
    )
    assert operators(result) == {"Exp", "Call", "Add"}
    graph = result.network.model.graph
    described = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    for node in filter(is_call, graph.node):
        assert result.calls[call_key(node)].reason == "it has no ONNX form"
        assert all(len(described[name].shape.dim) == 1 for name in (*node.input, *node.output))


def test_placeholders_take_and_give_complex_tensors():
    check(lambda x: torch.linalg.eigvals(x).log() * 2, noise(3, 3), in_pytorch=["aten::linalg_eigvals", "aten::log"])


def test_branches_and_loops_become_if_and_loop():
    def flow(x):
        y = torch.cond(x.sum() > 0, lambda x: x.cos() + 1, lambda x: x * 2, (x,))
        return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * x), (torch.tensor(0), y))

    assert {"If", "Loop"} <= operators(check(flow, noise(4).abs(), -noise(4).abs()))


def test_a_branch_with_a_placeholder_inside_stays_in_pytorch_whole():
    def flow(x):
        return torch.cond(x.sum() > 0, lambda x: x.lgamma(), lambda x: x * 2, (x,)) + 1

    check(flow, noise(4).abs(), -noise(4).abs(), in_pytorch=["cond"])


@pytest.mark.parametrize(
    "operator", [torch.ops.aten.relu, torch.ops.aten.relu.default, "aten::relu", "aten::relu.default"]
)
def test_a_registered_function_replaces_the_built_in_one(operator):
    onnxtrt.register_symbolic(operator, lambda x: op.Max(x, 0))
    assert operators(check(torch.relu, noise(4))) == {"Max"}


def test_a_registered_function_gets_the_default_arguments():
    @onnxtrt.register_symbolic("aten::leaky_relu")
    def leaky(x, slope):
        return op.Mul(x, slope)

    torch.testing.assert_close(
        run(exported(nn.LeakyReLU(), (torch.ones(1),)), [torch.ones(1)])[0], torch.tensor([0.01])
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: op.Concat(x, x, axis=0), "shape"),
        (lambda x: op.Not(x), "registered symbolic function failed"),
        (lambda x: None, "returned None"),
    ],
)
def test_a_faulty_symbolic_function_leaves_the_operator_in_pytorch(function, reason):
    onnxtrt.register_symbolic("aten::tanh", function)
    assert reason in check(torch.tanh, noise(4), in_pytorch=["aten::tanh"]).calls["aten::tanh"].reason


@pytest.mark.parametrize(
    ("operator", "function", "message"),
    [
        ("relu", print, "ns::name"),
        ("nowhere::nothing", print, "import its package"),
        ("aten::relu.wrong", print, "no operator"),
        (torch.relu, print, "not an operator"),
        ("aten::relu", 3, "must be callable"),
    ],
)
def test_bad_registrations_are_refused(operator, function, message):
    with pytest.raises(onnxtrt.InputError, match=message):
        onnxtrt.register_symbolic(operator, function)


def test_nodes_that_the_tracer_adds_do_not_name_its_own_source():
    def flattened(x):
        return x.flatten().new_ones(x.shape[0] * x.shape[1] + 1) * x.sum()

    network = exported(flattened, (noise(2, 3),), (noise(4, 5),)).network
    origins = [Origin.of(node) for node in network.nodes]
    assert {origin.source.partition(":")[0] for origin in origins} <= {"", "support.py", "test_export.py"}
    assert {origin.module for origin in origins} == {""}
