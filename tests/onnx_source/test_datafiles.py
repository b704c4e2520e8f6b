import base64
import io
import json

import numpy as np
import pytest
import torch
from polygraphy.json import save_json

from onnxtrt import InputError
from onnxtrt.onnx_source.datafiles import read_calls
from tests.graphs import normal

A, B = normal(2, 3), normal(4)


def test_every_format_gives_its_calls(tmp_path):
    np.savez(tmp_path / "1 named.npz", **{"in/a:0": A, "b": B})
    np.savez(tmp_path / "2 unnamed.npz", A, B)
    save_json([{"a": A}, {"a": B}], str(tmp_path / "3.json"))
    np.save(tmp_path / "4.npy", B)
    (tmp_path / "notes.txt").write_text("not data")
    np.testing.assert_equal(read_calls([tmp_path]), [{"in/a:0": A, "b": B}, (A, B), {"a": A}, {"a": B}, (B,)])


def test_arrays_named_after_the_inputs_are_one_call_for_each_folder(tmp_path):
    for folder, factor in (("first", 1), ("second", 2)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "in_a_0.npy", factor * A)
        np.save(tmp_path / folder / "b.npy", B)
    calls = read_calls([tmp_path / "first", tmp_path / "second"], lambda: ["in/a:0", "b"])
    np.testing.assert_equal(calls, [{"in/a:0": A, "b": B}, {"in/a:0": 2 * A, "b": B}])
    with pytest.raises(InputError, match=r"Name each \.npy file after its input"):
        read_calls([tmp_path / "first"], lambda: ["b", "c"])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_a_pickle_is_never_loaded(tmp_path, name, save):
    save(tmp_path / name, np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(InputError, match="pickles are never loaded"):
        read_calls([tmp_path / name])
    assert not (tmp_path / "sprung").exists()


def test_polygraphys_json_of_torch_tensors_is_read(tmp_path):
    x, ids = torch.randn(2, 3).to(torch.bfloat16), torch.arange(6).reshape(2, 3).T
    save_json([{"x": x, "ids": ids}], str(tmp_path / "in.json"))
    (call,) = read_calls([tmp_path / "in.json"])
    assert call["x"].dtype.name == "bfloat16" and call["x"].astype(np.float32).tolist() == x.tolist()
    assert call["ids"].tolist() == ids.tolist()


def test_a_torch_tensor_in_json_runs_no_code(tmp_path):
    torch.save(Trap(tmp_path / "sprung"), file := io.BytesIO())
    (tmp_path / "in.json").write_text(json.dumps([{"x": {"tensor": base64.b64encode(file.getvalue()).decode()}}]))
    with pytest.raises(InputError, match="pickles are never loaded"):
        read_calls([tmp_path / "in.json"])
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("x.npz", b"PK\x03\x04 cut short"),
        ("x.npz", b"text"),
        ("x.npy", b"\x93NUMPY\x01\x00\x05\x00{'a':"),
        ("x.json", b"[1, 2]"),
        ("x.json", b'[{"x": {"array": "AAAA"}}]'),
        ("x.json", b"[" * 100_000),
        ("x.csv", b"1,2"),
    ],
    ids=range(7),
)
def test_damaged_data_is_refused_by_name(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=name):
        read_calls([tmp_path / name])
