import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.exporting.support import check, integers, noise

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3)


def statistics(x, axis):
    ordered = x.sort(axis), x.sort(dim=axis, descending=True, stable=True), x.argsort(axis)
    return *ordered, x.kthvalue(1, axis), x.median(axis), x.median(axis, keepdim=True), x.median(), x.topk(1, axis)


@given(shape=SHAPES, axis=st.integers(-1, 0))
def test_order_statistics_match(shape, axis):
    check(lambda x: statistics(x, axis), noise(*shape))


def test_order_statistics_follow_a_dynamic_length():
    check(lambda x: statistics(x, 1), noise(2, 6), noise(2, 2), noise(2, 9))


def test_nan_sorts_last_and_spoils_a_median():
    x = torch.tensor([[2.0, math.nan, -1.0, 5.0], [3.0, 1.0, 2.0, 0.0]])
    check(lambda x: (x.sort(1), x.median(1), x.median(), x.quantile(0.5, 1), x.cummax(1)), x)


@pytest.mark.parametrize("way", ["linear", "lower", "higher", "midpoint", "nearest"])
def test_quantiles_match(way):
    def quantiles(x, levels):
        by_axis = [
            x.quantile(levels, axis, keep, interpolation=way) for axis in (None, 0, -1) for keep in (False, True)
        ]
        return *by_axis, x.quantile(0.3, 1, interpolation=way)

    check(quantiles, (noise(4, 7), torch.tensor([0.0, 0.25, 0.6, 1.0])))


def running(x, axis):
    return x.round().cummax(axis), x.long().cummin(axis), x.cumprod(axis), (x * 60).logcumsumexp(axis), x.cumsum(axis)


@given(shape=SHAPES, axis=st.integers(-1, 0))
def test_cumulative_operators_match(shape, axis):
    check(lambda x: running(x, axis), noise(*shape))


def test_cumulative_operators_follow_a_dynamic_length():
    check(lambda x: running(x, 0), noise(5, 2), noise(1, 2), noise(33, 2))


@pytest.mark.parametrize("lengths", [[1], [6], [64], [5, 1, 100]])
def test_searches_match(lengths):
    def search(rows, values):
        found = [torch.searchsorted(rows, values, right=right) for right in (False, True)]
        shuffled = torch.searchsorted(-rows, values, sorter=torch.arange(rows.shape[1]).flip(0).expand_as(rows))
        return *found, shuffled, torch.bucketize(values, rows[0], out_int32=True), torch.searchsorted(rows[0], 0.5)

    values = torch.cat([integers(-12, 12, 2, 9).float(), torch.tensor([[math.nan], [math.inf]])], 1)
    check(search, *((integers(-9, 9, 2, n).sort().values, values) for n in lengths))


@pytest.mark.parametrize("order", [1, 2, 3, 4, 6])
def test_small_matrices_are_inverted(order):
    def solve(a, b):
        solutions = torch.linalg.solve(a, b), torch.linalg.solve(a, b[..., 0]), torch.linalg.solve(a, b.mT, left=False)
        return a.inverse(), torch.linalg.inv(a[0]), a.det(), *solutions

    matrices = (3 * torch.eye(order) + noise(5, order, order) / 2).flip(1)
    matrices[0] = torch.eye(order).flip(0)  # its first pivot is zero
    check(solve, (matrices, noise(5, order, 2)), tolerance=1e-4)


def test_distances_and_selections_match():
    check(
        lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, 1), x.masked_select(y[0] > 0)),
        (noise(30, 3), noise(4, 3, seed=1)),
    )


def test_a_large_inverse_stays_in_pytorch():
    check(lambda x: torch.linalg.inv(x + 9 * torch.eye(12)) * 2, noise(12, 12), in_pytorch=["aten::linalg_inv"])


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_fourier_transforms_match(norm):
    def transforms(x):
        z, fft = torch.complex(x, x.flip(0)), torch.fft
        forwards = fft.fft(x, norm=norm), fft.rfft(x, 9, 0, norm), fft.fft2(z, norm=norm), fft.rfft(x[0], norm=norm)
        return (
            *forwards,
            fft.ifft(z, norm=norm),
            fft.irfft(z, norm=norm),
            fft.irfft2(z, (5, 7), norm=norm),
            fft.fftshift(z),
        )

    check(transforms, noise(5, 8), tolerance=1e-4)


def test_spectrograms_follow_a_dynamic_length():
    def spectra(x):
        options = [{}, {"win_length": 10, "normalized": True}, {"center": False, "onesided": False}]
        windows = [torch.hann_window(option.get("win_length", 16)) for option in options]
        return [torch.stft(x, 16, 4, window=w, return_complex=True, **o) for w, o in zip(windows, options, strict=True)]

    check(spectra, noise(2, 64), noise(2, 45), tolerance=1e-4)


def test_complex_arithmetic_matches():
    def arithmetic(x, y):
        z, w = torch.view_as_complex(x), torch.polar(y.abs(), y)
        numbers = z * w, z / w, z + 2j, 1 - z, z * y, y / z, z.conj() * w, z.abs(), z.angle(), (1j * y).exp(), z @ w.T
        return (
            *numbers,
            torch.cat([z, y]),
            z[1:, 0].imag,
            z.mean(0),
            torch.einsum("ij,kj->ik", z, w),
            y.to(torch.cfloat),
        )

    check(arithmetic, (noise(3, 4, 2), noise(3, 4, seed=1)), tolerance=1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}])
def test_bags_of_embeddings_match(mode, options):
    def bags(table, ids, offsets, weights):
        extra = {"per_sample_weights": weights} if mode == "sum" else {}
        return torch.nn.functional.embedding_bag(ids, table, offsets, mode=mode, **options, **extra)

    check(bags, (noise(5, 3), torch.tensor([2, 0, 4, 2, 1, 1]), torch.tensor([0, 1, 1, 4, 6]), noise(6)))


def test_one_hot_takes_its_width_from_the_data():
    check(lambda ids: torch.nn.functional.one_hot(ids), torch.tensor([0, 2, 1]), torch.tensor([5, 0, 0]))


def test_integers_among_complex_numbers_have_no_imaginary_part():
    def mixed(x, whole):
        z = torch.view_as_complex(x)
        written = z.clone()
        written[1:] = whole[1:]
        return torch.cat([z, whole]), torch.stack([whole, z]), written, z[whole], whole.sum(dtype=torch.cfloat)

    check(mixed, (noise(4, 2), integers(1, 4, 4)))
