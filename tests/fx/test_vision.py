"""The stand-ins for torchvision's helpers."""

import pytest
import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign, batched_nms

import onnxtrt
from onnxtrt.fx.vision import vision_stand_ins

pytestmark = pytest.mark.filterwarnings("ignore:.*there is no GPU")


@pytest.mark.parametrize("count", [0, 30, 1200])
def test_the_stand_in_for_batched_nms_keeps_the_same_boxes(count):
    torch.manual_seed(0)
    corners = torch.randint(-20, 20, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(5, 15, (count, 2))], 1).float()
    call = boxes, torch.randperm(count).float(), torch.randint(4, (count,)), 0.1
    with vision_stand_ins([]):
        got = torchvision.ops.batched_nms(*call)
    assert torch.equal(got, batched_nms(*call))


def test_the_stand_in_for_pooling_from_a_pyramid_gives_the_same_values():
    torch.manual_seed(0)
    levels = {str(n): torch.randn(2, 3, 32 >> n, 48 >> n) for n in range(3)}
    corners = torch.rand(2, 40, 2) * 80 - 15
    boxes = list(torch.cat([corners, corners + torch.rand(2, 40, 2) ** 2 * 70], 2))
    pool = MultiScaleRoIAlign(list(levels), (3, 2), 2, canonical_scale=16, canonical_level=2)
    with vision_stand_ins([]):
        got = pool(levels, boxes, [(64, 96)] * 2)
    torch.testing.assert_close(got, pool(levels, boxes, [(64, 96)] * 2), atol=1e-4, rtol=0)


class Pyramid(nn.Module):
    out_channels = 4

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 4, 2, 2)

    def forward(self, x):
        return {"0": (fine := self.first(x)), "1": self.second(fine)}


def test_faster_r_cnn_is_one_engine():
    torch.manual_seed(0)
    model = detection.FasterRCNN(
        Pyramid(),
        min_size=24,
        max_size=24,
        rpn_pre_nms_top_n_test=12,
        rpn_post_nms_top_n_test=6,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((6,), (12,)), ((1.0,), (1.0,))),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=8, canonical_level=3),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
    ).eval()
    for weight in model.rpn.head.parameters():
        nn.init.normal_(weight, std=0.2)
    fast = onnxtrt.convert(model, (list(torch.rand(1, 3, 24, 24)),), fallback=False)
    images = list(torch.rand(1, 3, 24, 24))
    for got, want in zip(fast(images), model(images), strict=True):
        torch.testing.assert_close(got["scores"], want["scores"], atol=1e-2, rtol=0)
