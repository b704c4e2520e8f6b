import numpy as np
import pytest

from onnxtrt.surgery.numeric.recurrent import (
    expand_misread_recurrence,
    expand_recurrence,
    give_gru_a_spare_row,
    put_time_first,
    run_gru_forwards,
)
from tests.graphs import normal
from tests.surgery.one_node import Fixed, normals, one_node
from tests.surgery.support import apply, assert_declines, assert_fires, operators

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X, LENGTHS = normals((2, 2, 3), (5, 2, 3)), [np.int32([2, 0]), np.int32([3, 5])]


def layer(op, x=X, lengths=None, state=None, peepholes=None, direction="forward", **options):
    sides, rows = 1 + (direction == "bidirectional"), GATES[op] * 4
    weights = [Fixed(normal(sides, *shape) / 2) for shape in [(rows, 3), (rows, 4), (2 * rows,)]]
    states = [state, None if state is None else state / 2, peepholes] if op == "LSTM" else [state]
    outputs = 3 if op == "LSTM" else 2
    return one_node(op, x, *weights, lengths, *states, outputs=outputs, hidden_size=4, direction=direction, **options)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layers_are_transposed(op):
    case = layer(op, normal(3, 5, 3), state=normal(3, 2, 4), direction="bidirectional", layout=1)
    assert_fires(put_time_first, *case)
    assert_declines(put_time_first, *layer(op))


@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_every_gru_runs_forwards(direction):
    state = normal(1 + (direction == "bidirectional"), 2, 4)
    after = assert_fires(run_gru_forwards, *layer("GRU", state=state, direction=direction, linear_before_reset=1))
    assert "direction" not in [attribute.name for node in after.nodes for attribute in node.attribute]


@pytest.mark.parametrize("step", [run_gru_forwards, expand_misread_recurrence], ids=lambda step: step.name)
def test_pytorch_s_forward_gru_stays_native(step):
    assert_declines(step, *layer("GRU", linear_before_reset=1))


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("RNN", {"activations": ["Relu", "Tanh"], "clip": 0.8, "direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_a_refused_layer_becomes_a_scan(op, options):
    after = operators(assert_fires(expand_recurrence, *layer(op, **options)))
    assert op not in after and "Scan" in after


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"clip": 0.3}),
        ("LSTM", {"peepholes": Fixed(normal(1, 12)), "state": normal(1, 2, 4), "lengths": LENGTHS}),
        ("GRU", {"activations": ["Sigmoid", "ScaledTanh"], "activation_alpha": [0.7], "activation_beta": [1.3]}),
        *((op, {"lengths": LENGTHS, "direction": "bidirectional"}) for op in GATES),
    ],
)
def test_a_layer_that_tensorrt_would_misread_is_written_out(op, options):
    assert op not in operators(assert_fires(expand_misread_recurrence, *layer(op, **options)))


@pytest.mark.parametrize("op", GATES)
def test_a_short_fixed_sequence_needs_no_loop(op):
    case = layer(op, X[1], LENGTHS[1], direction="bidirectional")
    assert "Scan" not in operators(assert_fires(expand_misread_recurrence, *case))


def test_a_gru_never_multiplies_a_single_row():
    case = layer("GRU", normal(3, 1, 3), np.int32([2]), normal(1, 1, 4))
    after = assert_fires(expand_misread_recurrence, *case)
    shapes = {value.name: value.type.tensor_type.shape.dim for value in after.model.graph.value_info}
    assert {shapes[node.output[0]][-2].dim_value for node in after.nodes if node.op_type == "MatMul"} == {2}


def test_a_gru_is_left_alone_where_it_does_not_hang():
    case = layer("GRU", normals((2, 1, 3), (5, 2, 3)), direction="reverse")
    assert "GRU" not in operators(assert_fires(give_gru_a_spare_row, *case))
    assert operators(apply(give_gru_a_spare_row, case[0], faults=()).network) == ["GRU"]


def test_an_unknown_activation_is_declined():
    assert_declines(expand_recurrence, *layer("RNN", activations=["Gelu"]), reason="Gelu")
