import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxtrt import InputError
from onnxtrt.cli.values import parse_bytes, parse_shapes, parse_tolerance, shape_ranges


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("x:1X3x224x224", {"x": (1, 3, 224, 224)}),
        ("a:1x2, b:3,", {"a": (1, 2), "b": (3,)}),
        ("input:0:1x8,/model/in:1:2", {"input:0": (1, 8), "/model/in:1": (2,)}),
        ("'input:0':1x8,'a,b':2", {"input:0": (1, 8), "a,b": (2,)}),
        ("s:scalar,t:,u:[]", {"s": (), "t": (), "u": ()}),
        ("entrée 1:[1, 3,8],past.0.key:1x0", {"entrée 1": (1, 3, 8), "past.0.key": (1, 0)}),
    ],
)
def test_shapes_as_people_write_them(text, shapes):
    assert parse_shapes("--shapes", [text]) == shapes


@pytest.mark.parametrize("text", ["", "1x3", "x:1x", "x:-1x3", "x:1.5", "x:Nx3", ":1", "x:1,3,8", "x:²", "x:1,x:2"])
def test_unreadable_shapes_name_the_flag(text):
    with pytest.raises(InputError, match="--min-shapes"):
        parse_shapes("--min-shapes", [text])


NAMES = st.text("ab:/._-0é x", min_size=1).filter(lambda name: name == name.strip())


@settings(max_examples=200)
@given(st.dictionaries(NAMES, st.lists(st.integers(0, 10**9), max_size=5).map(tuple), min_size=1), st.booleans())
def test_written_shapes_read_back(shapes, quoted):
    quote = "'" * quoted
    text = ",".join(f"{quote}{name}{quote}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
    assert parse_shapes("--shapes", [text]) == shapes


@settings(max_examples=500)
@given(st.text("ax X:,'\"[]019-\n", max_size=14) | st.text(max_size=14))
def test_any_text_gives_shapes_or_an_input_error(text):
    try:
        shapes = parse_shapes("--shapes", [text])
    except InputError:
        return
    assert shapes and all(name and name in text and min(shape, default=0) >= 0 for name, shape in shapes.items())


def test_missing_shapes_are_filled_in_as_trtexec_does():
    low, opt = {"both": (1,), "low": (1,)}, {"opt": (4,), "upper": (4,)}
    high, fixed = {"both": (8,), "high": (8,), "upper": (8,)}, {"fixed": (2,), "both": (2,)}
    found = {name: tuple(size for (size,) in shapes) for name, shapes in shape_ranges(low, opt, high, fixed).items()}
    assert found == {
        "both": (1, 8, 8),
        "low": (1, 1, 1),
        "opt": (4, 4, 4),
        "high": (8, 8, 8),
        "upper": (4, 4, 8),
        "fixed": (2, 2, 2),
    }


def test_sizes():
    sizes = {"4G": 2**32, "4gib": 2**32, "1.5 MB": 3 * 2**19, "512": 2**29, "100B": 100}
    assert {text: parse_bytes("--workspace", text) for text in sizes} == sizes
    for text in ("", "0", "-1G", "lots", "9" * 18):
        with pytest.raises(InputError, match="--workspace"):
            parse_bytes("--workspace", text)


def test_tolerances():
    assert parse_tolerance([]) is None
    assert parse_tolerance(["0"]) == 0
    assert parse_tolerance(["out:0:1e-2,b=0.5", "c:1"]) == {"out:0": 0.01, "b": 0.5, "c": 1}
    for text in ("", "nan", "-1", "inf", "a:b", "0.1,a:0.2"):
        with pytest.raises(InputError, match="--tolerance"):
            parse_tolerance([text])
