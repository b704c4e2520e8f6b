import numpy as np
import pytest

from onnxtrt.surgery.numeric.recurrent import put_time_first, run_gru_forwards, scan_misread_recurrence, scan_recurrence
from tests.graphs import normal
from tests.surgery.one_node import Fixed, normals, one_node
from tests.surgery.support import assert_declines, assert_fires, operators

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X, LENGTHS = normals((2, 2, 3), (5, 2, 3)), [np.int32([2, 1]), np.int32([3, 5])]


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


@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "padded"])
@pytest.mark.parametrize("direction", ["reverse", "bidirectional"])
def test_every_gru_runs_forwards(direction, lengths):
    state = normal(1 + (direction == "bidirectional"), 2, 4)
    case = layer("GRU", lengths=lengths, state=state, direction=direction, linear_before_reset=1)
    after = assert_fires(run_gru_forwards, *case)
    assert "direction" not in [attribute.name for node in after.nodes for attribute in node.attribute]


def test_a_forward_gru_stays():
    assert_declines(run_gru_forwards, *layer("GRU"))


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("RNN", {"activations": ["Relu", "Tanh"], "clip": 0.8}),
        ("GRU", {"linear_before_reset": 1, "direction": "forward"}),
        ("GRU", {"direction": "forward"}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"peepholes": Fixed(normal(2, 12)), "state": normal(2, 2, 4)}),
    ],
)
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "padded"])
def test_a_refused_layer_becomes_a_scan(op, options, lengths):
    case = layer(op, lengths=lengths, **({"direction": "bidirectional"} | options))
    assert op not in operators(assert_fires(scan_recurrence, *case))


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("LSTM", {"clip": 0.3}),
        ("GRU", {"activations": ["Sigmoid", "ScaledTanh"], "activation_alpha": [0.7], "activation_beta": [1.3]}),
    ],
)
def test_a_layer_that_tensorrt_would_misread_becomes_a_scan(op, options):
    assert_fires(scan_misread_recurrence, *layer(op, **options))
    assert_declines(scan_misread_recurrence, *layer(op))


def test_an_unknown_activation_is_declined():
    assert_declines(scan_recurrence, *layer("RNN", activations=["Gelu"]), reason="Gelu")
