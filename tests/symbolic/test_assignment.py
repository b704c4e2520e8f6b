import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.exporting.support import check, integers, noise, operators

SCATTERS = {"ScatterND", "ScatterElements", "NonZero"}
BOUNDS = st.none() | st.integers(-9, 9)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.integers(1, 3))


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


@settings(max_examples=12)
@given(rows=SLICES | st.integers(-5, 4), columns=SLICES)
def test_slice_assignment_needs_no_scatter(rows, columns):
    def assign(x):
        part = x[rows, columns] * 2
        return assigned(x, (rows, columns), part), assigned(torch.ones_like(x), (rows, columns), part)

    assert not operators(check(assign, noise(5, 7))) & SCATTERS


def test_slice_assignment_follows_dynamic_sizes():
    def assign(x):
        n = x.shape[1]
        torch._check(n >= 5)
        parts = [slice(1, -1), slice(-2, None), slice(n - 3, None), slice(1, None, 2), -1]
        return [assigned(x, (slice(None), part), -x[:, part]) for part in parts]

    assert not operators(check(assign, noise(2, 8), noise(2, 5), noise(2, 11))) & SCATTERS


def test_writing_into_zeros_is_padding():
    result = check(lambda x: assigned(x.new_zeros(2, 7, 8), (..., slice(2, 5), slice(1, 5)), x), noise(2, 3, 4))
    assert operators(result) == {"Pad"}


def test_diagonals_are_assigned():
    def assign(x):
        return [x.diagonal_scatter(-x.diagonal(offset, 2, 0), offset, 2, 0) for offset in (-2, 0, 1)]

    check(assign, noise(4, 2, 5))


def test_masked_assignment_has_no_size_that_depends_on_data():
    def assign(x):
        low, rows = x < 0, x[:, 0] > 0
        return (
            *(
                assigned(x, low, 3.0),
                assigned(x, low, x[low].exp() * 2 + x.flip(0)[low]),
                assigned(x, x > 1, -x[x > 1]),
            ),
            *(assigned(x, rows, x[0]), assigned(x, rows, x[rows] * x[1]), assigned(x, (slice(None), x[0] > 0), 0.0)),
            x.index_put((low,), torch.tensor(2.0), accumulate=True),
        )

    assert not operators(check(assign, noise(4, 5), noise(6, 5).abs(), -noise(2, 5).abs())) & SCATTERS


def test_masked_assignment_takes_values_in_order():
    def assign(x):
        low, columns = x < 0, x[0] > 0
        by_column = assigned(x, (slice(None), columns), x[:, columns].cumsum(1))
        return assigned(x, low, x[low].cumsum(0)), by_column, x.masked_scatter(low, x.T), x.masked_scatter(low[0], -x)

    check(assign, noise(4, 5), noise(4, 5).abs(), -noise(4, 5).abs())


def test_tensor_indices_match():
    def index(x, i, j):
        every = slice(None)
        places = [(i,), (every, j), (i, j), (i, every, j), (every, i[:, None], j), (i, ..., 1), (x[:, 0, 0] > 0, j[:1])]
        read = [x[place] for place in places]
        return *read, *(assigned(x, place, -value) for place, value in zip(places, read, strict=True))

    check(index, (noise(4, 5, 6), torch.tensor([0, -1, 2]), torch.tensor([-2, 1, 0])))


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scatter_reductions_match(reduce, dtype):
    def scatter(x, source, places):
        results = [
            x.scatter_reduce(axis, places, source, reduce, include_self=own)
            for axis in (0, -1)
            for own in (True, False)
        ]
        if reduce != "sum":
            results += [x.index_reduce(0, places[:, 0], source, reduce, include_self=own) for own in (True, False)]
        return results

    def inputs(rows, seed):
        x, source = ((noise(n, 5, seed=seed + n) * 3).to(dtype) for n in (6, rows))
        return x, source, integers(0, 4, rows, 3, seed=seed)

    check(scatter, inputs(5, 0), inputs(3, 1))


def test_index_sums_count_repeated_indices():
    def add(x, source, places):
        summed = x.index_add(0, places, source, alpha=2), x.index_put((places - 3,), source, accumulate=True)
        return *summed, x.T.index_add(1, places.int(), source.T), x.half().index_add(0, places, source.half())

    calls = [(noise(3, 2), noise(n, 2), integers(0, 3, n)) for n in (7, 1, 12)]
    check(add, *calls, tolerance=4e-3)


def test_a_diagonal_is_filled_through_a_view():
    def fill(x):
        x = x.clone()
        x[1].fill_diagonal_(7)
        return x

    check(fill, noise(2, 5, 3), noise(2, 3, 4))
