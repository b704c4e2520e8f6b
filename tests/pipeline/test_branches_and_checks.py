"""Models with checks, branches and shortcuts, converted whole. With a GPU, the engines run."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import nms

import onnxtrt
from tests.capture.support import module

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS = {"x": ((1, 4), (3, 4), (8, 4))}


def converted(forward, *calls, shapes=None, tolerance=1e-2, **attributes):
    """Converts on the first call, and compares the one engine with the model on all of them."""
    model = module(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **attributes).to(DEVICE)
    calls = [tuple(item.to(DEVICE) for item in (call if isinstance(call, tuple) else [call])) for call in calls]
    fast = onnxtrt.convert(model, calls[0], shapes=shapes, fallback=False)
    assert [segment.backend for segment in fast.report.segments] == ["tensorrt"]
    for call in calls:
        with torch.no_grad():
            expected = model(*call)
        torch.testing.assert_close(fast(*call), expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    return fast


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def checks_its_input(self, x):
    if x.max() > 50:
        raise ValueError("too large")
    return self.a(x).relu()


def checks_a_tensor_of_sizes(self, x):
    if torch.ones_like(x).sum() == 28:
        raise ValueError("seven rows")
    return self.a(x).relu()


@pytest.mark.parametrize("forward", [checks_its_input, checks_a_tensor_of_sizes])
def test_a_call_that_fails_a_check_gets_no_answer_also_after_saving(forward, tmp_path):
    fast, bad = converted(forward, torch.rand(3, 4), torch.rand(8, 4), shapes=ROWS), torch.full((7, 4), 60.0)
    fast.save(tmp_path / "net.onnxtrt")
    for model in (fast, onnxtrt.load(tmp_path / "net.onnxtrt")):
        with pytest.raises(onnxtrt.InputError, match=r"model's own check.*test_branches_and_checks\.py:\d+"):
            model(bad)
        assert DEVICE == "cpu" or model(bad.cuda()).isnan().all()


def test_each_side_of_a_branch_on_values_is_validated():
    def forward(self, x):
        return self.a(x) if x.max() > 1000 else self.b(x)

    report = converted(forward, torch.rand(3, 4), torch.rand(5, 4) + 2000, shapes=ROWS).report
    assert "then branch" in str(report.to_dict()) and not any("no trial takes" in note for note in report.notes)


def test_a_cheap_branch_on_values_needs_no_if():
    def forward(self, x):
        return self.a(x / x.max() if x.max() > 10 else x)

    report = converted(forward, torch.rand(3, 4), torch.rand(5, 4) * 99, shapes=ROWS).report
    assert "select_computed_values" in str(report.to_dict()["rewrites"])


def takes_the_best(self, x):
    return self.a(x.topk(4, dim=0).values if x.shape[0] > 4 else x)


@pytest.mark.parametrize("forward", [takes_the_best, lambda self, x: self.a(x) if x.shape[0] < 4 else self.b(x[:4])])
def test_a_branch_on_a_size_stays_in_the_engine(forward):
    converted(forward, *(torch.randn(count, 4) for count in (3, 1, 4, 8)), shapes=ROWS)


def test_a_table_is_resized_by_a_computed_factor_except_at_its_own_size():
    def forward(self, x):
        height, width = x.shape[2:]
        if (height, width) == (4, 4):
            return x + self.table
        return x + F.interpolate(self.table, scale_factor=((height + 0.1) / 4, (width + 0.1) / 4), mode="bicubic")

    images = [torch.randn(1, 2, *size) for size in ((5, 7), (4, 4), (4, 9), (2, 2))]
    shapes = {"x": ((1, 2, 2, 2), (1, 2, 5, 7), (1, 2, 9, 9))}
    converted(forward, *images, shapes=shapes, table=nn.Parameter(torch.randn(1, 2, 4, 4)))


def test_a_slice_at_an_offset_keeps_its_length():
    def forward(self, x, start):
        return x + self.table[start : start + x.shape[0]]

    calls = [(torch.randn(count, 4), torch.tensor(start)) for count, start in ((3, 2), (8, 12), (2, -5))]
    fast = converted(forward, *calls, shapes=ROWS, table=nn.Parameter(torch.randn(20, 4)))
    with pytest.raises(onnxtrt.InputError, match="outside the table"):
        fast(torch.randn(5, 4), torch.tensor(17))


def test_each_image_of_a_dynamic_batch_may_be_a_group():
    def forward(self, x):
        count = x.shape[0]
        kernels = (self.kernel * x.mean((2, 3))[:, None, :, None, None]).flatten(0, 1)
        y = F.conv2d(x.flatten(0, 1)[None], kernels, kernels[:, 0, 0, 0], (2, 1), 1, (1, 2), count)
        return F.conv_transpose2d(y, kernels, None, 2, 1, 1, count)

    shapes = {"x": ((1, 2, 5, 6), (2, 2, 5, 6), (4, 2, 5, 6))}
    images = [torch.randn(count, 2, 5, 6) for count in (2, 1, 4)]
    converted(forward, *images, shapes=shapes, kernel=nn.Parameter(torch.randn(3, 2, 3, 2)))


def test_convolutions_and_pools_in_bfloat16_are_translated():
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.up(F.max_pool2d(self.down(x), 2)).float()

    layers = {"down": nn.Conv2d(2, 4, 3), "up": nn.ConvTranspose2d(4, 2, 2)}
    converted(forward, torch.randn(1, 2, 8, 8), tolerance=3e-2, **layers)


def test_a_chain_of_branches_between_layers_needs_no_if_within_an_if():
    def forward(self, x):
        if x.sum() > 1:
            return self.a(x)
        return self.b(x).sin() if x.sum() > -1 else self.a(self.b(x))

    converted(forward, torch.ones(3, 4), torch.zeros(3, 4), -torch.ones(2, 4), shapes=ROWS)


def test_a_mask_that_one_token_does_without_may_follow_a_product():
    def forward(self, x):
        scores, count = self.a(x) @ x.mT, x.shape[1]
        if count > 1:
            scores = scores + torch.full((count, count), -1e4, device=x.device).triu(1)
        return scores.softmax(-1) @ x

    calls = torch.randn(2, 5, 4), torch.randn(1, 1, 4), torch.randn(3, 1, 4), torch.randn(1, 2, 4)
    converted(forward, *calls, shapes={"x": ((1, 1, 4), (2, 5, 4), (3, 9, 4))})


def test_padding_is_cropped_only_where_there_was_some():
    def forward(self, x):
        count, extra = x.shape[1], -x.shape[1] % 4
        x = self.a(F.pad(x, (0, 0, 0, extra))).cumsum(1)
        return x[:, :count].contiguous() if extra > 0 else x

    calls = torch.randn(2, 8, 4), torch.randn(1, 5, 4), torch.randn(3, 7, 4), torch.randn(1, 4, 4)
    converted(forward, *calls, shapes={"x": ((1, 2, 4), (2, 8, 4), (3, 12, 4))})


@pytest.mark.parametrize("side_of", [lambda count: int(math.sqrt(count)), lambda count: int(count**0.5)])
def test_tokens_are_folded_into_a_square(side_of):
    def forward(self, x):
        side = side_of(x.shape[0])
        return self.a(x).reshape(side, side, 4).flip(0)

    converted(
        forward, torch.randn(16, 4), torch.randn(4, 4), torch.randn(49, 4), shapes={"x": ((4, 4), (16, 4), (49, 4))}
    )


def test_experts_that_skip_their_turn_without_tokens_stay_in_the_engine():
    def forward(self, x):
        total = torch.zeros_like(x)
        for number, expert in enumerate((self.a, self.b)):
            (tokens,) = torch.where(x[:, :2].argmax(1) == number)
            if tokens.numel():
                total.index_add_(0, tokens, expert(x[tokens]))
        return total

    converted(forward, torch.eye(3, 4), torch.eye(1, 4), torch.eye(8, 4).roll(1, 1), shapes=ROWS)


def test_suppression_among_a_few_boxes_of_each_image_is_one_engine():
    def forward(self, x):
        result = x.new_zeros(len(x), 3, 4)
        for i, rows in enumerate(x):
            rows = rows[rows[:, 3] > 0]
            keep = nms(torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:].exp()], 1), rows[:, 3], 0.2)[:3]
            result[i, : len(keep)] = rows[keep]
        return result

    calls = torch.randn(2, 6, 4), torch.randn(1, 6, 4)
    converted(forward, *calls, shapes={"x": ((1, 6, 4), (2, 6, 4), (2, 6, 4))})


@pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="this PyTorch has no grouped product")
def test_the_grouped_product_of_experts_is_translated():
    def forward(self, x):
        counts = torch.histc((x[:, 0] > 0).float() + (x[:, 1] > 0), 3, 0, 2)
        return torch._grouped_mm(x.repeat(1, 2).bfloat16(), self.experts, counts.cumsum(0).int()).float()

    experts = nn.Parameter(torch.randn(3, 8, 8).bfloat16())
    converted(forward, torch.randn(8, 4), torch.rand(8, 4), -torch.rand(8, 4), tolerance=3e-2, experts=experts)
