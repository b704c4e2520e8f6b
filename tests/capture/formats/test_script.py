import io
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onnxtrt import ConversionError, InputError
from onnxtrt.capture import load_model, sample_from_arrays, sample_from_shapes
from onnxtrt.capture.arguments import tensors_in
from onnxtrt.capture.trials import as_feed
from tests.capture.support import Converted, assert_same, check

IMAGES = {"x": ((1, 2, 4, 4), (2, 2, 6, 6), (3, 2, 12, 12))}
pytestmark = pytest.mark.filterwarnings("ignore")


class Found(NamedTuple):
    maps: tuple[torch.Tensor, torch.Tensor]
    named: dict[str, torch.Tensor]


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.GroupNorm(1, 2)])
        self.scales = [1.0, 0.5]

    def halve(self, x):
        return F.max_pool2d(x, 2)

    def forward(self, x, bias: torch.Tensor | None = None, repeats: int = 2):
        found: list[torch.Tensor] = []
        for block in self.blocks:
            x = block(x)
            found.append(x)
        for turn in range(repeats):
            x = x * self.scales[turn]
        if bias is not None:
            x = x + bias
        n, c, h, w = x.shape
        grid = torch.arange(w, dtype=x.dtype, device=x.device) / math.sqrt(h) + torch.tensor([float(c)])
        big = F.interpolate(self.halve(x), size=[h, w], mode="bilinear") + grid
        flat = torch.cat(found[1:], 1).view(n, -1).to(torch.float64).float()[:, : max(h, 5)]
        return Found((big, F.pad(x, [1, 0, 0, w // 2])), {"flat": flat.softmax(-1)})


class Sized(nn.Module):
    def forward(self, x):
        n, c, h, w = x.shape
        return (x * 0.3).reshape(n, c * h * w)[:, 1 : h + w // 2] / h


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        if x.sum() > 0:
            return self.up(x)
        return self.down(x)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.last = torch.zeros(3)

    def forward(self, x):
        self.total += x
        result = self.total - self.last
        self.last = x
        return result


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.encode = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8)

    def forward(self, x):
        return self.encode(self.rnn(x)[0])


def from_file(script):
    buffer = io.BytesIO()
    torch.jit.save(script, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def images():
    return [torch.randn(shape) for shape in ((2, 2, 6, 6), (1, 2, 4, 11), (3, 2, 12, 5))]


@pytest.mark.parametrize("prepare", [lambda script: script, from_file, torch.jit.freeze])
def test_a_scripted_module_is_one_graph_for_all_sizes(prepare):
    model = Varied().eval()
    converted = Converted(prepare(torch.jit.script(model)), images()[0], shapes=IMAGES)
    assert converted.host is None
    for x in images():
        assert_same(as_feed(tensors_in(converted(x))), as_feed(tensors_in(model(x))))


@pytest.mark.parametrize("prepare", [lambda script: script, from_file])
def test_a_traced_module_keeps_its_sizes_dynamic(prepare):
    converted = check(prepare(torch.jit.trace(Sized(), images()[0])), *images(), shapes=IMAGES)
    assert not any(node.name.startswith("item") for node in converted.captured.program.graph.nodes)


def test_scripted_library_layers_are_read():
    calls = [torch.randn(length, 2, 4) for length in (3, 6)]
    model = torch.jit.script(Sequence().eval())
    assert check(model, *calls, shapes={"x": ((2, 2, 4), (3, 2, 4), (6, 2, 4))}).host is None


def test_a_scripted_branch_on_values_stays_in_the_graph_and_names_its_line():
    converted = check(from_file(torch.jit.script(Gate().eval())), torch.rand(3), -torch.rand(3))
    assert converted.host is None
    assert "test_script.py" in converted.captured.forks[0] and "sum(x)" in converted.captured.forks[0]


def test_scripted_state_is_carried():
    converted = check(torch.jit.script(Summing().eval()), *torch.randn(3, 3))
    assert len(converted.captured.state) == 2


def test_a_script_module_inside_an_ordinary_one_is_read():
    model = nn.Sequential(torch.jit.script(Sized()), nn.Tanh()).eval()
    assert check(model, *images(), shapes={"input": IMAGES["x"]}).host is None


def test_a_scripted_branch_on_a_size_is_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.size(0) < 3 else -x

    with pytest.raises(ConversionError, match=r"dynamic size.*x\.size\(0\) < 3"):
        Converted(torch.jit.script(Branching()), images()[0], shapes=IMAGES)


def test_a_script_file_gets_its_sample_from_arrays_or_shapes(tmp_path):
    torch.jit.save(torch.jit.script(Gate().eval()), path := tmp_path / "mon modèle.pt")
    model, sample, shapes = load_model(path)
    assert sample is shapes is None
    assert sample_from_arrays(model, {"x": np.ones(3)})["x"].dtype == torch.float32
    assert sample_from_shapes(model, {"x": (2, 3)})["x"].shape == (2, 3)
    with pytest.raises(InputError, match="--opt-shapes x:"):
        sample_from_shapes(model, {})
    with pytest.raises(InputError, match=r"'y' is not an input.*: x"):
        sample_from_arrays(model, {"y": np.ones(3)})


def test_an_exported_file_brings_its_sample_and_ranges(tmp_path):
    batch = torch.export.Dim("batch", min=1, max=7)
    program = torch.export.export(nn.Embedding(5, 2), (torch.tensor([4, 0, 3]),), dynamic_shapes=({0: batch},))
    torch.export.save(program, path := tmp_path / "net.pt2")
    model, sample, shapes = load_model(path)
    assert shapes == {"input": ((1,), (3,), (7,))}
    converted = Converted(model, sample, shapes=shapes)
    assert converted(**sample_from_shapes(model, {"input": (6,)})).shape == (6, 2)
    with pytest.raises(InputError, match="takes int64"):
        sample_from_arrays(model, {"input": np.ones(3)})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"weight": Trap()}, path), "state dict"),
        (lambda path: torch.save(Trap(), path, _use_new_zipfile_serialization=False), "not an exported"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: None, "cannot read"),
    ],
)
def test_other_files_are_refused_without_being_unpickled(tmp_path, write, message):
    write(path := tmp_path / "net.pt")
    with pytest.raises(InputError, match=message):
        load_model(path)


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_an_operator_that_is_not_registered_is_named(tmp_path, suffix):
    class Uses(nn.Module):
        def forward(self, x):
            return torch.ops.passing.twice(x)

    path = tmp_path / f"net{suffix}"
    with torch.library._scoped_library("passing", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        if suffix == ".pt":
            torch.jit.save(torch.jit.trace(Uses(), torch.ones(2)), path)
        else:
            torch.export.save(torch.export.export(Uses(), (torch.ones(2),)), path)
    with pytest.raises(InputError, match=r"passing::twice.*--import"):
        load_model(path)


def test_traced_convolutions_follow_dynamic_sizes():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, groups=2), nn.ConvTranspose2d(4, 2, 3, 2)).eval()
    images = torch.randn(2, 2, 6, 6), torch.randn(3, 2, 5, 12)
    assert check(torch.jit.trace(model, images[0]), *images, shapes={"input": IMAGES["x"]}).host is None


def test_an_exported_file_takes_complex_arrays_and_shapes(tmp_path):
    class Rotate(nn.Module):
        def forward(self, z, gain):
            return z * gain

    sample = torch.randn(3, 2, dtype=torch.cfloat), torch.ones(2)
    torch.export.save(torch.export.export(Rotate(), sample), path := tmp_path / "net.pt2")
    model, z = load_model(path)[0], np.arange(6).reshape(3, 2) * (1 + 2j)
    made = sample_from_arrays(model, {"z": z, "gain": np.ones(2)})
    torch.testing.assert_close(made["z"], torch.tensor(z, dtype=torch.cfloat))
    assert torch.equal(sample_from_shapes(model, {"z": (3, 2)})["z"], sample[0])
    larger = sample_from_shapes(model, {"z": (5, 2)})["z"]
    assert larger.shape == (5, 2) and larger.imag.any()
    with pytest.raises(InputError, match="takes float32"):
        sample_from_arrays(model, {"z": z, "gain": z[0]})
