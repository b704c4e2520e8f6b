import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.exporting.support import check, noise, operators, uses_doubles


@given(shape=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 7)), min_size=1, max_size=3), batched=st.booleans())
def test_adaptive_pooling_matches(shape, batched):
    lengths, wanted = zip(*shape, strict=True)
    average, maximum = (getattr(F, f"adaptive_{kind}_pool{len(shape)}d") for kind in ("avg", "max"))
    x = noise(*[2] * batched, 2, *lengths)
    check(lambda x: (average(x, wanted), maximum(x, wanted), maximum(x.round(), wanted, return_indices=True)), x)


def test_adaptive_pooling_follows_dynamic_sizes():
    def pool(x):
        return [way(x, size) for way in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for size in (1, 3, (5, 2))]

    check(pool, noise(1, 2, 12, 12), noise(1, 2, 2, 19), noise(1, 2, 18, 7))


@given(
    kernel=st.integers(1, 4),
    stride=st.integers(1, 4),
    pad=st.integers(0, 2),
    ceil=st.booleans(),
    counts=st.booleans(),
    dynamic=st.booleans(),
)
def test_pooling_options_match(kernel, stride, pad, ceil, counts, dynamic):
    assume(2 * pad <= kernel)

    def pool(x):
        averages = [F.avg_pool2d(x, kernel, stride, pad, ceil, counts, divisor) for divisor in (None, 3)]
        return *averages, F.max_pool2d(x, kernel, stride, pad, ceil_mode=ceil, return_indices=True)

    check(pool, noise(2, 2, 9, 10), *[noise(2, 2, 11, 12), noise(2, 2, 12, 9)] * dynamic)


def test_pooling_over_a_whole_dynamic_image_is_a_reduction():
    check(lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.shape[2:])), noise(1, 2, 5, 6), noise(1, 2, 7, 4))


@pytest.mark.parametrize(
    ("mode", "count"),
    [
        ("nearest", 1),
        ("nearest", 2),
        ("nearest-exact", 2),
        ("linear", 1),
        ("bilinear", 2),
        ("bicubic", 2),
        ("trilinear", 3),
    ],
)
def test_interpolation_samples_the_same_places(mode, count):
    sizes = [{"size": n} for n in (1, 4, 13, 26)] + [{"scale_factor": f} for f in (2, 3, 0.5, 0.7, 1.05, 1.5, 2.05)]
    corners = [None] if "nearest" in mode else [False, True]
    variants = [{**size, "align_corners": corner} for size in sizes for corner in corners]
    check(
        lambda x: [F.interpolate(x, mode=mode, **v) for v in variants], noise(1, 2, *[7, 10, 6][:count]), tolerance=1e-4
    )


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_follows_dynamic_sizes(mode):
    def resize(x):
        by_factor = [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (2, 0.7)]
        return *by_factor, F.interpolate(x, (9, 14), mode=mode), F.interpolate(x[..., ::2, ::2], x.shape[2:], mode=mode)

    result = check(resize, noise(1, 1, 10, 11), noise(1, 1, 90, 7), noise(1, 1, 6, 46), tolerance=1e-4)
    assert not uses_doubles(result)


def test_coordinate_grids_follow_dynamic_sizes():
    def grids(x, theta):
        lines = torch.linspace(-1, 1, x.shape[3]), torch.linspace(0, x.shape[2] - 1, steps=x.shape[2], device=x.device)
        planes = [F.affine_grid(theta[:, :2, :3], x.shape, corners) for corners in (False, True)]
        return (
            *lines,
            *planes,
            F.affine_grid(theta, (2, 1, 3, *x.shape[2:]), False),
            x.take_along_dim(x[:1].argsort(3), 3),
        )

    check(grids, *((noise(2, 1, rows, columns), noise(2, 3, 4)) for rows, columns in ((5, 6), (2, 9), (8, 3))))


def test_doubling_is_one_resize():
    assert operators(check(lambda x: F.interpolate(x, scale_factor=2), noise(1, 2, 3, 4), noise(2, 2, 5, 6))) == {
        "Resize"
    }


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_matches(mode):
    variants = [{"size": (5, 6)}, {"size": (30, 7)}, {"scale_factor": 0.3}, {"size": 6, "align_corners": True}]
    check(
        lambda x: [F.interpolate(x, mode=mode, antialias=True, **v) for v in variants],
        noise(1, 2, 17, 20),
        tolerance=1e-4,
    )


def test_convolution_matches_in_every_spelling():
    def convolve(x, w):
        traced = torch._convolution(x, w, None, [2, 1], [1, 0], [1, 2], False, [0, 0], 2, False, False, True, True)
        transposed = F.conv_transpose2d(x[0], w, w[:, 0, 0, 0], 2, 1, (1, 0), 2)
        return traced, transposed, F.conv2d(x, w, padding="same", groups=2), F.conv1d(x[0], w[..., 0].repeat(1, 3, 1))

    check(convolve, (noise(1, 4, 6, 7), noise(4, 2, 2, 3)), tolerance=1e-4)


def test_fold_and_unfold_match():
    def patches(x):
        options = [{"padding": 1, "stride": 2}, {"padding": (0, 2), "dilation": (2, 1)}]
        return [F.fold(F.unfold(x, (3, 2), **option), x.shape[2:], (3, 2), **option) for option in options]

    check(patches, noise(2, 2, 6, 8), noise(3, 2, 6, 8))


def boxes(count, seed):
    corners = noise(count, 2, seed=seed).abs() * 4
    return torch.cat([corners, corners + 0.2 + noise(count, 2, seed=seed + 1).abs() * 5], 1)


def test_nms_keeps_the_same_boxes():
    ops = pytest.importorskip("torchvision.ops")
    check(lambda b, s: ops.nms(b, s, 0.2), *((boxes(n, n), noise(n)) for n in (20, 1, 40)))


def test_roi_align_matches():
    ops = pytest.importorskip("torchvision.ops")

    def crops(x, corners):
        regions = torch.cat([torch.arange(6)[:, None] % 2, corners], 1)
        return [
            ops.roi_align(x, regions, (3, 2), 0.5, ratio, aligned) for ratio in (-1, 2) for aligned in (False, True)
        ]

    check(crops, (noise(2, 2, 6, 7), boxes(6, 0)))


def test_deformable_convolution_matches():
    ops = pytest.importorskip("torchvision.ops")

    def deform(x, offsets, weight, mask):
        plain = ops.deform_conv2d(x, offsets, weight, padding=(1, 0))
        return plain, ops.deform_conv2d(x, offsets, weight, weight[:, 0, 0, 0], padding=(1, 0), mask=mask)

    check(deform, (noise(1, 4, 5, 6), noise(1, 24, 5, 5), noise(6, 2, 3, 2), noise(1, 12, 5, 5)), tolerance=1e-4)


def test_pooling_over_a_strip_follows_dynamic_sizes():
    def pool(x):
        return F.max_pool2d(x, (x.shape[2], 1)), F.avg_pool2d(x, (1, x.shape[3]), stride=1)

    check(pool, noise(1, 2, 5, 6), noise(1, 2, 9, 3))


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("kernel", "gaps"), [((3, 3), 1), ((2, 5), 1), ((4, 2), (1, 2))])
def test_named_padding_of_a_convolution_follows_dynamic_sizes(padding, kernel, gaps):
    layer = torch.nn.Conv2d(2, 4, kernel, padding=padding, dilation=gaps, groups=2).eval()
    check(layer, noise(2, 2, 7, 8), noise(3, 2, 10, 6))


def test_pooling_a_signal_follows_dynamic_sizes():
    def pool(x):
        return F.max_pool1d(x, 2), torch.max_pool1d(x, [3], [2], [1], [2]), F.max_pool1d(x, 3, 2, ceil_mode=True)

    check(pool, noise(2, 2, 9), noise(3, 2, 14), noise(4, 2, 7))
