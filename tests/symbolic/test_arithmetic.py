import math

import pytest
import torch
import torch.nn.functional as F

from tests.exporting.support import check, integers, noise, operators, uses_doubles

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def divisions(x, y):
    return x // y, x % y, x.fmod(y), x / y, x.div(y, rounding_mode="trunc"), x // 3, x % -3, 7 // y, -7 % y


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64, torch.float32])
def test_division_rounds_as_in_pytorch(dtype):
    x, y = torch.cartesian_prod(torch.arange(-7, 8), torch.tensor([-3, -2, -1, 1, 2, 5])).to(dtype).T.contiguous()
    check(divisions, (x, y))


def test_division_is_exact_where_floats_are_not():
    check(divisions, (torch.tensor([2**60 + 1, -(2**60) - 1]), torch.tensor([7, 10**9 + 7])))
    check(lambda x, y: (x // y, x % y), (torch.tensor([1.0, -1.0, 1.0, 0.0]), torch.tensor([0.1, 0.1, 0.0, 0.0])))


def test_rounding_matches():
    x = torch.tensor([-2.5, -1.5, -0.4, 0.5, 1.5, 2.5, 3.7])
    check(lambda x: [way(y) for way in (torch.round, torch.floor, torch.ceil, torch.trunc) for y in (x, x.int())], x)


def test_types_are_promoted():
    def mixed(whole, real):
        flags = whole > 0
        return (
            *(whole + 0.5, whole * real, 2 - whole, whole.add(real, alpha=2), flags + flags, flags * 2.5, whole.sqrt()),
            *(
                whole == 1.0,
                whole < 0.5,
                whole.clamp(max=1.5),
                torch.where(flags, whole, 0.5),
                torch.cat([whole, real]),
            ),
            *(flags.sum(), whole.int().sum(0), flags.cumsum(0), whole**2, 2 ** whole.abs(), whole**whole),
        )

    check(mixed, (integers(-4, 5, 12), noise(12)))


def test_a_number_beyond_float16_does_not_overflow():
    check(lambda x: (x * 1e5, x / 1e5), (noise(8) / 10).half(), tolerance=2e-3)


def test_clamp_with_crossed_limits_gives_the_upper_one():
    check(lambda x: (x.clamp(1, -1), x.clamp(x.flip(0), x * 0), F.hardtanh(x)), noise(9))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bit_operators_match(dtype):
    limits = torch.iinfo(dtype)
    x = torch.cat([integers(limits.min, limits.max, 70), torch.tensor([limits.min, limits.max])]).to(dtype)

    def bits(x, n):
        shifts = [x << n, x >> n, *(x >> k for k in (0, 3, limits.bits - 1)), x << 3, 1 << n]
        return x & 15, x | n, x ^ n, ~x, (x > 0) & (n > 3), ~(x > 0), *shifts

    check(bits, (x, (torch.arange(72) % limits.bits).to(dtype)))


def test_arithmetic_on_sizes_is_exact_without_doubles():
    def sizes(x):
        n = x.shape[0]
        rounded = [
            torch.sym_int(n * 0.7),
            math.ceil(n / 3),
            math.floor(n * 0.29 + 0.5),
            round(n / 2),
            math.ceil(n * 1.1),
            *(rounding(torch.sym_sqrt(n)) for rounding in (torch.sym_int, math.ceil, round)),
            math.ceil(n**0.5),
        ]
        return [
            torch.full((1,), size) for size in (*rounded, -n // 4, -n % 4, (n - 50) // 7, n**2, torch.sym_max(n, 9))
        ]

    assert not uses_doubles(check(sizes, noise(8), *(noise(n) for n in (1, 5, 7, 10, 50, 90, 91, 99, 100, 170, 180))))


def test_functions_of_two_numbers_match_on_the_axes():
    values = torch.tensor([-2.0, -0.0, 0.0, 3.0, 1e30, math.nan])
    ways = torch.atan2, torch.hypot, torch.fmax, torch.fmin, torch.logaddexp, lambda x, y: y.copysign(x.nan_to_num())
    check(lambda x, y: [way(x, y) for way in ways], tuple(torch.cartesian_prod(values, values).T.contiguous()))


def test_extremes_of_large_integers_match():
    x = torch.tensor([2**31, 2**32 - 1, 5, -(2**31) - 1, 2**40, 0, 2**31 + 7, 1])
    check(
        lambda x: (x.maximum(x.flip(0)), x.clamp(min=3), x.clamp(max=3), x.max(), x[:4].min(), x // x.flip(0).clamp(1)),
        x,
    )


@pytest.mark.parametrize("tracks", [True, False])
def test_batch_norm_matches_in_every_spelling(tracks):
    def normalise(x, mean, variance):
        statistics = (mean, variance) if tracks else (None, None)
        arguments = x, None, mean, *statistics, not tracks, 0.1, 1e-3
        return torch.batch_norm(*arguments, False), torch.native_batch_norm(*arguments)[0]

    check(normalise, (noise(4, 3, 2), noise(3), noise(3).exp()))


def test_truth_of_nothing_matches():
    check(lambda x: ((x[:, 5:] > 0).any(1), (x[:, 5:] > 0).all(1), x.bool().all(), (x > 1).any(0)), noise(2, 5))


def test_squeeze_leaves_a_dynamic_axis_that_is_not_one():
    check(lambda x: x.squeeze(0).squeeze(), noise(2, 1, 3), noise(5, 1, 3))


def test_views_match_for_dynamic_sizes():
    def views(x):
        n = x.shape[1]
        moved = (
            x.roll(n // 2, 1),
            x.roll((1, -2), (0, 1)),
            x.roll(3),
            x.unfold(1, 3, 2),
            x.narrow(1, -3, 2),
            x[:, n - 2],
        )
        return *moved, x.flatten(), *x.split([1, n - 1], 1), *x.chunk(2), x.T.as_strided((2, 2), (1, n), 1), x.var(1)

    check(views, noise(4, 7), noise(4, 4), noise(4, 12))


def test_a_matrix_transpose_is_a_plain_one():
    assert operators(check(lambda x: x.mT, noise(2, 3, 4), noise(5, 3, 2))) == {"Transpose"}
