import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.exporting.support import check, integers, noise, operators, uses_doubles

MODES = ["constant", "reflect", "replicate", "circular"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [1, 2, 3])
@settings(max_examples=4)
@given(data=st.data())
def test_fixed_padding_matches(mode, count, data):
    amounts = st.lists(st.integers(-2, 3), min_size=2 * count, max_size=2 * count)
    variants = data.draw(st.lists(amounts, min_size=5, max_size=5))
    x = noise(2, 2, *[7, 6, 8][:count])
    check(lambda x: [F.pad(x, pads, mode, 1.5 if mode == "constant" else None) for pads in variants], x)


@pytest.mark.parametrize("mode", MODES)
def test_padding_by_dynamic_amounts_matches(mode):
    def pad(x):
        return F.pad(x, (1, -x.shape[3] % 4, x.shape[2] // 4, 0), mode), F.pad(x, (-1, 2, 0, -2), mode)

    result = check(pad, noise(1, 2, 9, 10), noise(1, 2, 6, 8), noise(1, 2, 12, 15))
    assert not uses_doubles(result)


def test_padding_to_a_fixed_size_grows_or_crops():
    check(lambda x: F.pad(x, (0, 8 - x.shape[1]), value=-1), noise(2, 9), noise(2, 3), noise(2, 8), noise(2, 12))


def test_padding_keeps_the_type():
    whole = integers(0, 200, 2, 5)
    check(lambda x: [F.pad(x.to(t), (1, 2), value=1) for t in (torch.bool, torch.uint8, torch.half, torch.long)], whole)


def test_reflect_padding_is_one_node():
    assert operators(check(torch.nn.ReflectionPad2d(1), noise(1, 3, 5, 6))) == {"Pad"}


@given(
    start=st.integers(-9, 9) | st.floats(-9, 9),
    span=st.integers(1, 20) | st.floats(0.5, 20),
    step=st.sampled_from([1, 3, -2, 0.1, 0.25, -0.7]),
)
def test_fixed_ranges_are_constants(start, span, step):
    result = check(lambda x: torch.arange(start, start + span * (1 if step > 0 else -1), step), noise(1))
    assert operators(result) == set()


def test_dynamic_ranges_have_the_exact_length():
    def ranges(x):
        n = x.shape[0]
        whole = [torch.arange(n), torch.arange(2, 3 * n, 4, dtype=torch.int32), torch.arange(n, -1, -1)]
        return *whole, torch.arange(n, dtype=torch.float32), *(torch.arange(0.5, n, step) for step in (0.1, 0.7, 1.5))

    assert not uses_doubles(check(ranges, noise(5), *(noise(n) for n in range(1, 40))))


def test_a_range_may_end_at_a_value():
    check(lambda x: torch.arange(x.max().item()), torch.tensor([3, 5]), torch.tensor([7, 1]))


@given(shape=st.lists(st.integers(1, 3), max_size=3), counts=st.lists(st.integers(0, 3), min_size=3, max_size=4))
def test_repeat_and_tile_match(shape, counts):
    check(lambda x: (x.repeat(counts), x.tile(counts), x.tile(counts[:1])), noise(*shape))


def test_repeating_an_axis_of_one_is_a_broadcast():
    result = check(lambda x: x[:1].repeat(x.shape[0], 1), noise(3, 4), noise(1, 4), noise(5, 4))
    assert "Expand" in operators(result) and "Tile" not in operators(result)


def test_repeat_interleave_matches_for_dynamic_sizes():
    def interleave(x):
        fixed = [x.repeat_interleave(3, axis) for axis in (None, 0, -1)]
        return *fixed, x.repeat_interleave(x.shape[0], 1), x.repeat(x.shape[0], 2)

    check(interleave, noise(3, 4), noise(1, 4), noise(5, 4))


def test_repeat_interleave_takes_a_count_for_each_element():
    calls = [(noise(4, 2), torch.tensor(counts)) for counts in ([2, 1, 3, 0], [0, 0, 6, 0])]
    check(lambda x, n: (x.repeat_interleave(n, 0), x.repeat_interleave(n[:1], 1), n.repeat_interleave(n)), *calls)
    sized = check(lambda x, n: x.repeat_interleave(n, 0, output_size=6), *calls)
    assert "ScatterElements" not in operators(sized)
