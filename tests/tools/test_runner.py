import ml_dtypes
import numpy as np
import pytest
import torch
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, DataLoader, SimpleCompareFunc
from polygraphy.datatype import DataType

import onnxtrt
from onnxtrt.core.signature import Signature, TensorSpec
from onnxtrt.validating.runners import Runner
from tests.graphs import network, normal

pytestmark = pytest.mark.filterwarnings("ignore:onnxtrt. there is no GPU")

LOOKUP = "(float[n,8] x, int64[n] ids) => (float[n,8] y) { m = MatMul(x, w)  g = Gather(w, ids)  y = Add(m, g) }"
CLOSE = SimpleCompareFunc(atol=2e-2, rtol=2e-2)  # a GPU multiplies in TF32


def test_a_converted_and_a_saved_model_run_beside_onnx_runtime_on_polygraphys_own_data(tmp_path):
    network(LOOKUP, w=normal(8, 8)).save(tmp_path / "same.onnx")
    network(LOOKUP, w=normal(8, 8, seed=1)).save(tmp_path / "other.onnx")
    converted = onnxtrt.convert(tmp_path / "same.onnx", shapes={"x": ((2, 8), (3, 8), (5, 8))})
    converted.save(tmp_path / "net.onnxtrt")
    for model, onnx_file, agrees in ((converted, "same.onnx", True), (tmp_path / "net.onnxtrt", "other.onnx", False)):
        runners = [onnxtrt.polygraphy_runner(model), OnnxrtRunner(SessionFromOnnx(str(tmp_path / onnx_file)))]
        results = Comparator.run(runners, DataLoader(iterations=2, val_range=(0, 3)))
        assert [each["y"].shape for each in results["onnxtrt"]] == [(2, 8)] * 2
        assert bool(Comparator.compare_accuracy(results, compare_func=CLOSE)) == agrees
    with onnxtrt.polygraphy_runner(converted) as runner:
        metadata = runner.get_input_metadata(use_numpy_dtypes=False)
        assert (metadata["ids"].dtype, list(metadata["x"].shape)) == (DataType.INT64, [-1, 8])
        assert (metadata["x"].shape.min, metadata["x"].shape.max) == ((2, 8), (5, 8))
        with pytest.raises(onnxtrt.InputError, match=r"2\.\.5"):
            runner.infer({"x": normal(9, 8), "ids": np.zeros(9, np.int64)})


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.add_(x.mul_(2))
        return self.total + 0


def test_state_is_carried_within_a_run_and_the_callers_arrays_are_not_written(tmp_path):
    converted = onnxtrt.convert(Total().eval(), torch.ones(3))
    converted.save(tmp_path / "total.onnxtrt")
    x = np.ones(3, np.float32)
    for model in (converted, converted, str(tmp_path / "total.onnxtrt")):
        results = Comparator.run([onnxtrt.polygraphy_runner(model, "ours")], [{"x": x}, {"x": x}])
        assert [each[converted.report.outputs[0].name][0] for each in results["ours"]] == [2, 4]
    assert (x == 1).all()


def test_bfloat16_goes_in_as_a_tensor_and_comes_out_as_float32():
    model = network("(bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }").to_proto()
    runner = onnxtrt.polygraphy_runner(onnxtrt.convert(model, normal(4).astype(ml_dtypes.bfloat16)))
    (result,) = Comparator.run([runner], [{"x": torch.arange(4, dtype=torch.bfloat16)}])["onnxtrt"]
    np.testing.assert_array_equal(result["y"], np.float32([0, 2, 4, 6]), strict=True)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.PReLU()

    def forward(self, x):
        y = self.inner(x)
        return -y if y.detach().cpu().numpy().sum() > 0 else y


def test_what_has_no_fixed_inputs_is_refused():
    with pytest.raises(onnxtrt.InputError, match="got a Branching"):
        onnxtrt.polygraphy_runner(Branching())
    with pytest.raises(onnxtrt.InputError, match="stays in Python"):
        onnxtrt.polygraphy_runner(onnxtrt.convert(Branching().eval(), torch.ones(3)))


def test_the_default_data_meets_the_conditions_on_sizes():
    signature = Signature((TensorSpec("x", "float32", (1,), (8,), (16,), ("n",)),), ("n % 4 == 0",))
    (result,) = Comparator.run([Runner("copy", signature, lambda feed: {"y": feed["x"]})])["copy"]
    assert result["y"].shape == (4,)
