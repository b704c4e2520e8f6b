import hashlib
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import onnxtrt
from onnxtrt.runtime import archive
from tests.graphs import integers, normal, proto

ROOT = Path(__file__).parents[2]
FIXTURE = Path(__file__).with_name("format-1.onnxtrt")

EXTENSION = """
import torch

@torch.library.custom_op("archive_ext::row_ranks", mutates_args=())
def row_ranks(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(x.cpu().numpy().argsort(1).argsort(1)).to(x) * scale

row_ranks.register_fake(lambda x, scale: torch.empty_like(x))
"""


class Streaming(nn.Module):
    """State, a third-party operator between engines, keywords and a structured result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x, gain):
        self.total = self.total + torch.ops.archive_ext.row_ranks(x.exp(), 0.5)
        return {"total": self.total * gain, "none": None}


def python(code, folder):
    command = [sys.executable, "-W", "ignore", "-c", f"import sys; sys.path.append({str(ROOT)!r})\n{code}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def edited(data, edit):
    """A well-formed archive, checksums and all, after `edit(manifest, blobs)`."""
    with zipfile.ZipFile(io.BytesIO(data)) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    manifest = json.loads(members["manifest.json"])
    edit(manifest, members)
    members["manifest.json"] = json.dumps(manifest).encode()
    members["manifest.sha256"] = hashlib.sha256(members["manifest.json"]).hexdigest().encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return buffer.getvalue()


def written(folder, data):
    (path := folder / "edited.onnxtrt").write_bytes(data)
    return path


FEED = {"x": normal(2, 64, dtype=np.float64), "ids": integers(0, 4, 6)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = proto(
        """(double[2,64] x, int64[6] ids) => (double[2,64] y, int64[n] u) {
            y = MatMul(x, w)  a = Neg(ids)  u = Unique(a) }""",
        w=normal(64, 64, dtype=np.float64),
    )
    fast, path = onnxtrt.convert(model, FEED), tmp_path_factory.mktemp("saved") / "café model.onnxtrt"
    fast.save(path)
    return fast, path


def assert_same_results(first, second):
    for got, want in zip(first(**FEED).values(), second(**FEED).values(), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, strict=True)


def test_a_saved_model_comes_back_whole_and_can_be_saved_again(saved, tmp_path):
    fast, path = saved
    loaded = onnxtrt.load(path)
    assert loaded.report.to_dict() == fast.report.to_dict()
    assert_same_results(loaded, fast)
    loaded.save(tmp_path / "again.onnxtrt")
    assert (tmp_path / "again.onnxtrt").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("change", [{"tensorrt": "TensorRT 9.0"}, {"gpu": "An older card"}])
def test_on_another_platform_it_is_rebuilt_and_checked_and_says_so(saved, tmp_path, change):
    path = written(tmp_path, edited(saved[1].read_bytes(), lambda manifest, _: manifest["platform"].update(change)))
    with pytest.warns(RuntimeWarning, match=f"{next(iter(change.values()))}.*built again"):
        loaded = onnxtrt.load(path)
    assert any("built again" in note for note in loaded.report.notes)
    assert loaded.report.passed and loaded.report.engine_checked == torch.cuda.is_available()
    assert_same_results(loaded, saved[0])


def test_it_loads_in_a_fresh_process_with_its_state_and_names_a_missing_operator(tmp_path, monkeypatch):
    (tmp_path / "archive_ext.py").write_text(EXTENSION)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("archive_ext")
    x, gain = torch.tensor([[3.0, 1, 2, 0], [0, 1, 2, 3]]), torch.tensor(2.0)
    fast = onnxtrt.convert(Streaming().eval(), {"x": x, "gain": gain})
    fast(x, gain)
    fast.save(tmp_path / "net.onnxtrt")
    code = f"""
import onnxtrt, torch
try:
    onnxtrt.load("net.onnxtrt")
except onnxtrt.InputError as error:
    print("archive_ext" in str(error), "archive_ext" in sys.modules)
import archive_ext
fast, x = onnxtrt.load("net.onnxtrt"), torch.tensor({x.tolist()})
results = [fast(x, gain=torch.tensor(2.0)) for _ in range(2)]
fast.reset_state()
print([(r["total"][0, 0].item(), r["none"]) for r in (*results, fast(x, torch.tensor(2.0)))])
"""
    done = python(code, tmp_path)
    assert done.stdout.splitlines() == ["True False", "[(3.0, None), (6.0, None), (3.0, None)]"], done.stderr


@pytest.mark.filterwarnings("ignore:.*built again")
def test_format_1_still_opens():
    """The file holds a running sum of `x`, distinct values of `ids`, and a dynamic batch."""
    loaded = onnxtrt.load(FIXTURE)
    results = [loaded(torch.ones(rows, 2), ids=torch.tensor([5, 3, 5, 3])) for rows in (1, 3)]
    assert [result["sum"].tolist() for result in results] == [[2.0, 2.0], [8.0, 8.0]]
    assert results[0]["distinct"].tolist() == [3, 5]


def test_a_newer_format_says_to_upgrade(saved, tmp_path):
    path = written(tmp_path, edited(saved[1].read_bytes(), lambda manifest, _: manifest.update(format=99)))
    with pytest.raises(onnxtrt.InputError, match=r"format 99.*Upgrade"):
        onnxtrt.load(path)


def test_a_graph_may_not_refer_to_other_files(saved, tmp_path):
    def point_outside(manifest, members):
        entry = manifest["segments"][0]["graph"]
        model = onnx.ModelProto.FromString(members[f"blobs/{entry['blob']}"])
        tensor = model.graph.initializer.add(name="extra", data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value="../other.bin")
        entry["blob"] = hashlib.sha256(data := model.SerializeToString()).hexdigest()
        members[f"blobs/{entry['blob']}"] = data

    with pytest.raises(onnxtrt.InputError, match="outside the archive"):
        onnxtrt.load(written(tmp_path, edited(saved[1].read_bytes(), point_outside)))


def test_conditions_are_not_run_as_code(saved, tmp_path):
    def plant(manifest, members):
        manifest["signature"]["conditions"] = [f"open({str(tmp_path / 'planted')!r}, 'w')"]

    with pytest.raises(onnxtrt.InputError, match="not a condition"):
        onnxtrt.load(written(tmp_path, edited(saved[1].read_bytes(), plant)))
    assert not (tmp_path / "planted").exists()


def test_a_changed_plan_is_noticed(saved, tmp_path):
    def flip(manifest, members):
        name = "blobs/" + next(s["plan"]["blob"] for s in manifest["segments"] if s["plan"])
        members[name] = members[name][:-1] + b"?"

    with pytest.raises(onnxtrt.InputError, match="checksum"):
        onnxtrt.load(written(tmp_path, edited(saved[1].read_bytes(), flip)))


@pytest.mark.parametrize("content", [None, b"", b"ftrt and so on"])
def test_what_is_no_archive_is_bad_input(tmp_path, content):
    with pytest.raises(onnxtrt.InputError, match=r"cannot read|not a saved"):
        onnxtrt.load(tmp_path / "gone.onnxtrt" if content is None else written(tmp_path, content))


def test_file_objects_serve_as_paths_do(saved):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    fast, path = saved
    fast.save(buffer := io.BytesIO())
    assert buffer.getvalue() == path.read_bytes()
    for file in (buffer, Pipe(buffer.getvalue())):
        assert_same_results(onnxtrt.load(file), fast)
        assert not file.closed
    with open(path) as text, pytest.raises(onnxtrt.InputError, match="binary mode"):
        onnxtrt.load(text)


def test_a_bare_plan_and_an_onnx_file_are_told_from_a_damaged_file(saved, tmp_path):
    fast, path = saved
    fast.save(tmp_path / "net.onnx")
    contents = {
        "bare TensorRT plan": fast._runners[0].part.segments[0].plan.data,
        "an ONNX model": (tmp_path / "net.onnx").read_bytes(),
        "damaged": path.read_bytes()[:5000],
    }
    for words, data in contents.items():
        with pytest.raises(onnxtrt.InputError, match=words):
            onnxtrt.load(written(tmp_path, data))


@pytest.mark.parametrize(("device", "words"), [("cuda:99", "sees"), (99, "sees"), ("gpu", "Give a"), ("meta", "CUDA")])
def test_a_device_that_is_not_there_is_bad_input(saved, device, words):
    with pytest.raises(onnxtrt.InputError, match=words):
        onnxtrt.load(saved[1], device=device)


@pytest.mark.gpu
def test_it_loads_on_the_gpu_that_is_named(saved):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    loaded = onnxtrt.load(saved[1], device=str(device))
    assert loaded._runners[0].executor.device == device and torch.cuda.current_device() == 0
    assert_same_results(loaded, saved[0])


@settings(max_examples=150)
@given(st.data())
def test_damaged_bytes_are_refused_or_change_nothing(saved, tmp_path_factory, data):
    whole = bytearray(saved[1].read_bytes())
    place = data.draw(st.integers(0, len(whole) - 1) | st.integers(len(whole) - 1200, len(whole) - 1))
    whole[place:] = data.draw(st.sampled_from([b"", bytes([whole[place] ^ 0x5A]) + whole[place + 1 :]]))
    try:
        contents = archive.read(written(tmp_path_factory.getbasetemp(), whole))
    except onnxtrt.InputError:
        return
    assert [s.plan and s.plan.data for s in contents.part.segments] == [
        s.plan and s.plan.data for s in saved[0]._runners[0].part.segments
    ]


@pytest.mark.filterwarnings("ignore:.*built again")
@settings(max_examples=150)
@given(st.data())
def test_a_manifest_of_any_content_raises_only_our_errors(saved, tmp_path_factory, data):
    def scramble(holder, members):
        key = data.draw(st.sampled_from(sorted(holder)))
        while isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3)):
            holder = holder[key]
            key = data.draw(st.sampled_from(sorted(holder) if isinstance(holder, dict) else range(len(holder))))
        holder[key] = data.draw(st.sampled_from([None, -1, 2**70, "object", "../x", [], {}, [[]], 1.5]))

    path = written(tmp_path_factory.getbasetemp(), edited(saved[1].read_bytes(), scramble))
    try:
        assert isinstance(onnxtrt.load(path), onnxtrt.ConvertedModel)
    except onnxtrt.OnnxTrtError as error:
        assert "\n" not in str(error)
