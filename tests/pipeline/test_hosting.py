"""Models whose Python stays, and makes much of the engines' rounding."""

import pytest
import torch
from torch import nn

import onnxtrt


class Ranking(nn.Module):
    """Returns the boxes in the order of scores that differ by less than half precision can tell."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)
        with torch.no_grad():
            self.score.weight.mul_(0.01)
            self.score.bias.fill_(1)

    def forward(self, boxes):
        scores = self.score(boxes)[:, 0]
        return boxes[scores.argsort(stable=True)] if scores.detach().cpu().numpy().max() > 0 else boxes


class Magnifying(Ranking):
    def forward(self, boxes):
        scores = self.score(boxes)
        return (scores - scores.mean()) if scores.detach().cpu().numpy().max() > 0 else scores


def convert(kind):
    torch.manual_seed(0)
    return onnxtrt.convert(kind().eval(), torch.randn(40, 4) / 4, precision="fp16")


def test_another_order_of_near_equal_scores_passes_and_is_reported():
    report = convert(Ranking).report
    assert report.passed and report.stages[-1].outputs[0].excused


def test_magnified_rounding_does_not_pass_and_is_called_sensitive():
    with pytest.raises(onnxtrt.AccuracyError) as caught:
        convert(Magnifying)
    assert [(stage.name, stage.verdict) for stage in caught.value.report.stages if stage.verdict] == [
        ("host", "sensitive")
    ]


class Detector(nn.Module):
    """Boxes above a threshold for each image, best first. Many scores are within fp16's rounding of each other."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 7)

    def forward(self, images):
        found = []
        for raw in self.head(images):
            scores = (raw[:, 4] / 4).sigmoid()
            kept = (scores > 0.5).nonzero()[:, 0]
            if len(kept):
                kept = kept[scores[kept].argsort(descending=True)]
            found.append({"boxes": 300 + 100 * raw[kept, :4], "scores": scores[kept], "labels": kept % 9})
        return found if images.sum() < 1e9 else []


def detect(monkeypatch, spoil):
    """Converts the detector, with `spoil` applied to what the converted model returns for the first image."""
    call = onnxtrt.ConvertedModel.__call__

    def spoiled(self, images):
        first, *rest = call(self, images)
        return [spoil(first), *rest]

    monkeypatch.setattr(onnxtrt.ConvertedModel, "__call__", spoiled)
    torch.manual_seed(0)
    return onnxtrt.convert(Detector().eval(), torch.randn(2, 300, 8), precision="fp16").report


def test_detections_of_several_images_may_each_be_reordered(monkeypatch):
    rows = detect(monkeypatch, lambda found: found).stages[-1].outputs
    assert sum(row.excused > 0 for row in rows if row.output.endswith("boxes")) == 2


@pytest.mark.parametrize(
    "spoil",
    [
        lambda found: found | {"labels": found["labels"].roll(1)},
        lambda found: {key: value[:-20] for key, value in found.items()},
        lambda found: {key: value.flip(0) for key, value in found.items()},
    ],
    ids=["labels moved alone", "rows lost", "reversed"],
)
def test_other_changes_to_detections_fail(monkeypatch, spoil):
    with pytest.raises(onnxtrt.AccuracyError, match="host check failed"):
        detect(monkeypatch, spoil)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(20, 16), nn.GRUCell(16, 16), nn.Linear(16, 20)
        with torch.no_grad():
            self.head.weight.mul_(0.01)
            self.head.bias.fill_(1)

    def forward(self, state):
        tokens = [0]
        while len(tokens) < 30 and tokens[-1] >= 0:
            state = self.cell(self.embed(torch.tensor(tokens[-1:], device=state.device)), state)
            tokens.append(self.head(state).argmax().item())
        return torch.tensor(tokens)


def test_another_sequence_of_tokens_is_never_excused():
    torch.manual_seed(0)
    with pytest.raises(onnxtrt.AccuracyError, match="host check failed"):
        onnxtrt.convert(Decoder().eval(), torch.randn(1, 16), precision="fp16")
