import numpy as np
import pytest

from onnxtrt import InputError
from onnxtrt.core.options import Boundary
from onnxtrt.onnx_source import open_onnx
from tests.graphs import normal, proto

X, IDS = normal(2, 3), np.int64([1, 0])
MODEL = """(float[n,3] x, int64[n] ids) => (float[n,3] y, float[n,3] z) {
    [first] hidden = Relu(x)  y = Mul(hidden, k)  z = Gather(y, ids) }"""


def opened(k=2, shapes=None, **boundary):
    return open_onnx(proto(MODEL, k=np.float32(k)), {"x": X, "ids": IDS}, shapes, boundary=Boundary(**boundary))


@pytest.mark.parametrize("name", ["hidden", "first", "hid*"])
def test_a_cut_drops_the_nodes_and_inputs_behind_it(name):
    part = opened(outputs=[name], shapes={"x": ((1, 3), (2, 3), (4, 3)), "ids": ((1,), (2,), (4,))})
    assert part.network.input_names == ["x"] and len(part.network.nodes) == 1
    np.testing.assert_array_equal(part.trials[0].computed.results["hidden"], np.maximum(X, 0))


def test_outputs_come_in_the_order_given_and_a_slip_gets_a_hint():
    assert opened(outputs=["z", "y"]).network.output_names == ["z", "y"]
    with pytest.raises(InputError, match="Did you mean 'hidden'"):
        opened(outputs=["hiden"])


def test_one_type_for_all_leaves_ids_alone_and_an_output_that_is_read_keeps_its_type_inside():
    part = opened(input_types=["float16"], output_types=["float16", "float32"])
    assert [spec.dtype for spec in part.signature.inputs] == ["float16", "int64"]
    results, y = part.trials[0].computed.results, 2 * np.maximum(X.astype(np.float16), 0)
    assert (results["y"].dtype, results["z"].dtype) == (np.float16, np.float32)
    np.testing.assert_array_equal(results["z"], y[IDS])
    assert not any("infinite" in note for note in part.notes)


def test_an_output_that_overflows_its_new_type_is_named():
    assert any("'y' has infinite values" in note for note in opened(k=1e7, output_types=["float16"]).notes)


@pytest.mark.parametrize(("types", "cause"), [(["int8"], "change its values"), (["float16"] * 3, "one for each")])
def test_types_that_cannot_be_had(types, cause):
    with pytest.raises(InputError, match=cause):
        opened(input_types=types)
