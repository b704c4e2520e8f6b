"""`python -m models.demo [report.html]`: convert a small model with awkward parts, and print its report."""

import sys

import torch
from torch import nn
from torch.nn import functional

import onnxtrt
from models.weights import Example, seeded


class KeypointNet(nn.Module):
    """Finds a few points in an image, and describes each. Written as for research, with no converter in mind."""

    def __init__(self, points: int = 4, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 5, stride=2)
        self.body = nn.Conv2d(width, width, 3, padding=1)
        self.heat = nn.Conv2d(width, points, 1)

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.stem(functional.pad(image, (2, 2, 2, 2), mode="reflect")).relu()
        features = 300 * features  # whose squares overflow in fp16
        energy = features.square().mean(1, keepdim=True)
        features = self.body(features / (energy + 1).sqrt())
        heat = self.heat(features).flatten(2).softmax(-1)
        cells, columns = torch.arange(heat.shape[-1], device=image.device), features.shape[-1]
        grid = torch.stack([cells % columns, cells // columns], -1).double() / columns  # TensorRT has no doubles
        return {"points": (heat.double() @ grid).float(), "descriptors": heat @ features.flatten(2).mT}


@seeded()
def keypoint_net() -> Example:
    return KeypointNet().eval(), (torch.randn(1, 3, 64, 64),)


def main(report_paths: list[str]) -> None:
    model, sample = keypoint_net()
    batches = [(batch, 3, 64, 64) for batch in (1, 4, 8)]
    fast = onnxtrt.convert(model, sample, shapes={"image": batches}, precision="fp16")
    print(fast.report)
    for path in report_paths:
        fast.report.save(path)


if __name__ == "__main__":
    main(sys.argv[1:])
