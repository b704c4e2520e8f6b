"""The calls of the sweep, in groups that share their inputs. Each is a Python expression, and is named by it."""

import dataclasses
import math

import torch

INF, NAN = math.inf, math.nan
MAGNITUDES = [
    0.0,
    1e-30,
    1e-10,
    1e-4,
    0.1,
    0.5,
    1.0,
    1.5,
    2.5,
    3.0,
    16.0,
    20.5,
    50.0,
    89.0,
    120.0,
    1e4,
    1e10,
    1e30,
    3e38,
    INF,
]
FLOATS = torch.tensor([*MAGNITUDES, *(-number for number in MAGNITUDES), NAN])
INTEGERS = torch.tensor([0, 1, 2, 3, 7, 255, 2**24 + 1, 2**31 - 1, 2**31, 2**32 + 5, 2**53 + 1, 2**62 + 1])
INTEGERS = torch.cat([INTEGERS, -INTEGERS[1:]])
ROWS = torch.tensor(
    [
        [0.5, -1.0, 2.0, 0.25],
        [0.0, 0.0, 0.0, 0.0],
        [-0.0, 0.0, -0.0, 0.0],
        [3.0, 3.0, 3.0, 3.0],
        [1.0, 2.0, 2.0, 1.0],
        [100.0, 120.0, -120.0, 89.0],
        [-200.0, -300.0, -250.0, -1000.0],
        [1e-10, 2e-10, -1e-10, 4e-10],
        [1e15, -2e15, 4e15, 1e15],
        [1001.0, 1002.0, 1000.0, 1005.0],
        [1.0, INF, 2.0, 3.0],
        [1.0, 2.0, -INF, 3.0],
        [INF, 1.0, -INF, 0.0],
        [INF, INF, INF, INF],
        [-INF, -INF, -INF, -INF],
        [NAN, 1.0, 2.0, 3.0],
        [1.0, 3.0, NAN, 2.0],
        [1.0, INF, 2.0, NAN],
        [NAN, NAN, NAN, NAN],
    ]
)
INTEGER_ROWS = torch.tensor(
    [
        [3, -1, 2, 0],
        [5, 5, -5, -5],
        [2**24 + 1, 1, 2**24 + 2, 2],
        [2**31, 2**31 - 1, 1, -1],
        [2**32, 2**32 + 2**31, 2**32 + 1, 7],
        [2**53 + 1, 2**53, -1, 1],
        [-(2**60) - 1, -(2**60), -(2**31) - 1, -1],
    ]
)


@dataclasses.dataclass(frozen=True)
class Group:
    """`inputs` has a dictionary of tensors for each run. Row `n` of each result comes from row `n` of the inputs."""

    inputs: list
    calls: list


def lines(text):
    return [call.strip() for line in text.splitlines() for call in line.split(";") if call.strip()]


def each(form, names):
    return [form.format(name) for name in names.split()]


def pairs(values):
    x, y = torch.cartesian_prod(values, values).unbind(1)
    return {"x": x.clone(), "y": y.clone()}


UNARY = [
    *each(
        "torch.{}(x)",
        """abs acos acosh angle asin asinh atan atanh ceil cos cosh deg2rad erf erfc exp exp2 expm1 floor frac isfinite
        isinf isnan isneginf isposinf log log10 log1p log2 logical_not logit nan_to_num neg rad2deg reciprocal round
        rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc special.entr special.ndtr""",
    ),
    *each(
        "F.{}(x)",
        """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu silu
        softplus softshrink softsign tanhshrink""",
    ),
    *each("x ** {}", "0 1 2 3 -1 -2 0.5 -0.5 1.5"),
    *each("torch.copysign(torch.ones_like(x), {})", "x -x x.abs() x.trunc() x.round() x.ceil() x*0"),
    *lines("""
        F.gelu(x, approximate='tanh'); F.softplus(x, 2, 5); F.softplus(x, 1, 1000); F.softplus(x, -1); F.elu(x, 2)
        F.celu(x, 2); F.threshold(x, 1, -2); F.prelu(x, x.new_full([1], 0.25)); F.leaky_relu(x, 2); F.elu(x, -0.5)
        torch.logit(x, 1e-3); torch.round(x, decimals=2); torch.round(x, decimals=-1); 2 ** x; x.bool()
        x.clamp(-1, 1); x.clamp(min=0); x.clamp(max=0); x.clamp(2, 1); x.clamp(-inf, inf); x.nan_to_num(1, 2, 3)
        x.masked_fill(x > 1, -inf); x % 3; x // 3; x.half(); x.clamp(-100, 100).nan_to_num().long()
        torch.bucketize(x, torch.tensor([-1.0, 0.0, 1.0, inf]))
        torch.fake_quantize_per_tensor_affine(x.nan_to_num().clamp(-1e4, 1e4), 1.0, 0, -128, 127)
    """),
]
BINARY = [
    *each(
        "torch.{}(x, y)",
        """add sub mul div atan2 copysign eq ne lt le gt ge floor_divide fmax fmin fmod heaviside hypot isclose
        logaddexp logaddexp2 logical_and logical_xor maximum minimum pow remainder xlogy special.xlog1py""",
    ),
    *each("F.{}(x, y, reduction='none')", "mse_loss l1_loss smooth_l1_loss huber_loss kl_div soft_margin_loss"),
    *lines("""
        torch.div(x, y, rounding_mode='trunc'); torch.isclose(x, y, equal_nan=True); torch.where(x > 0, x, y)
        torch.lerp(x, y, 0.25); torch.lerp(x, y, 1.0); torch.addcmul(x, x, y, value=0.5); torch.addcdiv(x, x, y)
        x.clamp(min=y); x.clamp(y, y + 1); F.glu(torch.stack([x, y], 1)); torch.complex(x, y).abs()
        F.binary_cross_entropy_with_logits(x, (y > 0).float(), reduction='none')
        F.binary_cross_entropy(x.nan_to_num().clamp(0, 1), (y > 0).float(), reduction='none')
        F.poisson_nll_loss(x, y, reduction='none'); torch.isin(x, torch.tensor([0.0, inf, 3.0]))
    """),
]
OVER_ROWS = [
    *each(
        "torch.{}(x, 1)",
        """sum nansum mean nanmean prod amax amin argmax argmin any all count_nonzero var std var_mean logsumexp
        softmax log_softmax cumsum cumprod cummax cummin logcumsumexp diff""",
    ),
    *each("torch.linalg.vector_norm(x, {}, 1)", "0 1 2 inf -inf 0.5 -1"),
    *each("F.{}(x[:, None], 2)", "max_pool1d avg_pool1d adaptive_avg_pool1d adaptive_max_pool1d"),
    *each("F.pad(x[:, None], (1, 2), '{}')", "constant reflect replicate circular"),
    *each(
        "x[:, :2].scatter_reduce(1, (x * 0).long().clamp(0, 0), x, '{}', include_self=False)", "sum prod mean amax amin"
    ),
    *each(
        "x.view(-1, 2, 2).{}",
        """diagonal(0,1,2) diagonal(1,1,2) diagonal(-1,2,1) diagonal(3,1,2) tril() triu() triu(1) mT flip(1) roll(1,2)
        repeat(1,2,1) repeat_interleave(2,1) unfold(2,1,1)""",
    ),
    *lines("""
        torch.max(x, 1).values; torch.max(x, 1).indices; torch.min(x, 1).values; torch.min(x, 1).indices
        torch.aminmax(x, dim=1); x.sort(dim=1, stable=True); x.sort(dim=1, descending=True, stable=True)
        x.topk(2).values
        x.median(1).values; x.kthvalue(2, 1).values; x.quantile(0.5, 1); x.var(1, correction=4); x.norm(dim=1)
        F.normalize(x); F.softmin(x, 1); F.layer_norm(x, [4]); F.rms_norm(x, [4], eps=1e-6); F.group_norm(x[:, None], 1)
        F.instance_norm(x[:, None]); F.cosine_similarity(x, x.flip(1)); F.pairwise_distance(x, x.flip(1))
        F.adaptive_avg_pool1d(x[:, None], 3); F.adaptive_max_pool1d(x[:, None], 3); F.lp_pool1d(x[:, None], 2, 2)
        F.interpolate(x[:, None], scale_factor=2.0); F.pixel_shuffle(x[:, :, None, None], 2)
        F.unfold(x.view(-1, 1, 2, 2), 2, padding=1); F.fold(x[:, :, None], 2, 2)
        torch.diag_embed(x); torch.diag_embed(x, 1); x.view(-1, 2, 2).diagonal_scatter(x[:, :2], 0, 1, 2)
        torch.einsum('nii->ni', x.view(-1, 2, 2)); torch.einsum('nii->n', x.view(-1, 2, 2))
        torch.stack([row.view(2, 2).trace() for row in x]); torch.stack([row.view(2, 2).diag() for row in x])
        x.select_scatter(x[:, 0], 1, 2); x.slice_scatter(x[:, :2], 1, 0, 4, 2); x.masked_scatter(x > 1, x.new_ones(99))
        x.index_fill(1, torch.tensor([1]), 5); x.index_add(1, torch.tensor([0, 0]), x[:, 2:]); x[:, [3, -4]]
        F.cross_entropy(x, x.new_zeros(len(x)).long(), reduction='none')
        F.nll_loss(x, x.new_full([len(x)], -100).long(), reduction='none')
        torch.addmm(x, x.new_ones(len(x), 2), x.new_ones(2, 4), beta=0)
        torch.baddbmm(x[:, None], x.new_ones(len(x), 1, 2), x.new_ones(len(x), 2, 4), beta=0)
        torch.addmv(x[:, 0], x.new_ones(len(x), 2), x.new_ones(2), beta=0)
        torch.addr(x, x.new_ones(len(x)), x.new_ones(4), beta=0)
        torch.addbmm(x, x.new_ones(2, len(x), 2), x.new_ones(2, 2, 4), beta=0)
        torch.linalg.cross(x[:, :3], x[:, 1:]); torch.cdist(x, x[:1]); x.renorm(2, 0, 1)
        F.interpolate(x[:, None], 6, mode='linear'); F.interpolate(x[:, None], 7, mode='nearest-exact')
        F.embedding_bag(torch.arange(len(x))[:, None].repeat(1, 2), x, mode='max'); torch.trapezoid(x)
        F.embedding_bag(torch.arange(len(x)), x, torch.arange(len(x)), mode='sum')
        F.cross_entropy(x, x.new_zeros(len(x)).long(), reduction='none', label_smoothing=0.1)
        F.avg_pool1d(x[:, None], 3, 2, 1, True, False); F.batch_norm(x, x.new_zeros(4), x.new_ones(4))
        torch.linalg.det(x.view(-1, 2, 2)); torch.linalg.vector_norm(x, 3, 1); torch.ldexp(x, torch.tensor(3))
        F.max_unpool1d(x[:, None], torch.arange(4).expand(len(x), 1, 4) * 2, 2)
    """),
]
ON_INTEGERS = [
    *each(
        "torch.{}(x, y)",
        """add sub mul eq lt ge maximum minimum bitwise_and bitwise_or bitwise_xor logical_and heaviside isclose""",
    ),
    *each("torch.{}(x, y.where(y != 0, 5))", "div floor_divide remainder fmod"),
    *each("torch.{}(x)", "abs neg sign relu square bitwise_not signbit floor round isfinite sqrt sigmoid"),
    *lines("""
        torch.div(x, y.where(y != 0, 5), rounding_mode='trunc'); x // -3; x % -3; x // 2**32; x % 2**32; x >> 3; x << 3
        x ** 2; x ** (y % 4); x.clamp(-2**33, 2**33); x.clamp(min=0); x.int(); x.to(torch.uint8); x.float(); x.bool()
        x > 0.5; x == 2**24 + 1; x.int() // 7; x.int() % -7; x.where(y > 0, y); F.hardtanh(x, -5, 5); F.relu6(x)
    """),
]
OVER_INTEGER_ROWS = [
    *each("torch.{}(x, 1)", "sum prod amax amin max min argmax argmin any all cumsum cumprod cummax diff"),
    *lines("""
        x.sort(dim=1, stable=True); x.topk(2).values; x.median(1).values; x.view(-1, 2, 2).diagonal(0, 1, 2)
        x.view(-1, 2, 2).tril(); F.pad(x, (1, 1), value=2**40); x[:, :2].scatter_add(1, x * 0, x); x.int().sum(1)
        torch.searchsorted(x.sort(1).values, x)
    """),
]
OVER_NOTHING = [
    *each(
        "torch.{}(x, 0)",
        "sum nansum mean nanmean prod any all count_nonzero var std softmax log_softmax cumsum cumprod",
    ),
    *each("x.{}()", "sum mean prod any all var std norm long().sum long().prod"),
    *lines("""
        x.mean(1); x.mean(0, keepdim=True); x.exp().mean(); x.norm(1, 0); x.T @ x; x.sum(0) / x.shape[0]; x.amax(1)
        F.mse_loss(x, x * 2); F.l1_loss(x, x * 2); F.smooth_l1_loss(x, x * 2); F.cross_entropy(x, (x[:, 0] > 0).long())
        F.binary_cross_entropy_with_logits(x, x.sigmoid()); torch.cat([x, x.new_ones(1, 4)]).mean(0); x.argmax(1)
        F.layer_norm(x, [4]); x.flatten(); x.softmax(1)
    """),
]
ON_SIZES = lines("""
    int(n * 0.7); math.ceil(n * 0.1); math.floor(n / 3 * 3); round(n * 0.35); int(n * 0.1 * 3); int((n - 1) * 1.1)
    int(n * 0.29 + 0.5); int(n * 0.7) + int(m * 0.7); int(n * m * 0.7); int(n * 0.1 + n * 0.2); int(n * 0.7 * m)
    int(n / m * m); int(n * (63 / m)); math.ceil(n / m); int(n / m); int(n ** 0.5); int(torch.sym_sqrt(n * n))
    int(90 / (n / 7)); int(n % 0.7 * 10); int(-(n * 0.7)); int(abs(n * -0.7)); int((n - 50) * 0.7)
    int(torch.sym_max(n * 0.7, 2.0)); int(n * torch.sym_min(21 / n, 30 / m)); n * 0.7 >= 63; n * 0.1 == 3
    n * 0.7 < m * 2.1
    int(n * 16777217.0); (n % 100) ** 9; 2 ** (n % 60); (n - 50) // 7; (n - 50) % -7; n * 0.7; 1 / n; n ** -0.5
""")
AS_SHAPES = lines("""
    x[: torch.sym_int(x.shape[0] / y.shape[0] * y.shape[0])]
    x[: torch.sym_int(x.shape[0] * 0.7)]; x[: math.ceil(x.shape[0] * 0.1 * 3 * 1.1)]
    F.interpolate(y[None, None], scale_factor=1.4); F.interpolate(x[None, None], scale_factor=2.3)
    y[:1].expand(torch.sym_int(x.shape[0] * (63 / y.shape[0])) * 2).reshape(-1, 2) + 1
    torch.cat([x, x]).reshape(round(x.shape[0] / y.shape[0] * y.shape[0]), 2)
    torch.arange(torch.sym_int(x.shape[0] * (63 / y.shape[0])))
    F.interpolate(y[None, None], 1 + torch.sym_int(x.shape[0] * torch.sym_min(21 / x.shape[0], 30 / y.shape[0])))
""")

SIZES = [
    (30, 30),
    (1, 1),
    (1, 49),
    (3, 1),
    (3, 10),
    (8, 49),
    (50, 30),
    (63, 30),
    (77, 30),
    (79, 10),
    (90, 30),
    (4000, 49),
]
SOME_ROWS = torch.arange(12.0).view(3, 4) / 8 + 0.25
GROUPS = {
    "unary": Group([{"x": FLOATS}], UNARY),
    "binary": Group([pairs(FLOATS)], BINARY),
    "rows": Group([{"x": ROWS}], OVER_ROWS),
    "integers": Group([pairs(INTEGERS)], ON_INTEGERS),
    "integer rows": Group([{"x": INTEGER_ROWS}], OVER_INTEGER_ROWS),
    "empty": Group([{"x": SOME_ROWS[:0]}], [*OVER_NOTHING, "torch.logsumexp(x, 0)"]),
    "sometimes empty": Group([{"x": SOME_ROWS[:count]} for count in (3, 1, 0)], OVER_NOTHING),
    "filtered": Group(
        [{"x": SOME_ROWS - shift} for shift in (0, 1, 9)],
        [f"(lambda x: {call})(x[x[:, 0] > 0])" for call in OVER_NOTHING],
    ),
    "sizes": Group(
        [{"x": torch.zeros(n), "y": torch.zeros(m)} for n, m in SIZES],
        [f"number(lambda n, m: {call.replace('int(', 'torch.sym_int(')}, x, y)" for call in ON_SIZES] + AS_SHAPES,
    ),
}
