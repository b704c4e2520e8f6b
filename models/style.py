"""A feed-forward network for style transfer: reflect pads, instance norms and large feature maps."""

import torch
from torch import nn

from models.weights import Example, seeded, vary_vectors


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inputs, outputs, kernel, stride))


def _block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    norm = nn.InstanceNorm2d(outputs, affine=True)
    return nn.Sequential(*_convolution(inputs, outputs, kernel, stride), norm, nn.ReLU())


class StyleNetwork(nn.Module):
    """Widths 32, 64 and 128, 9x9 convolutions at both ends, and eight 3x3 blocks in residual pairs between."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(_block(3, 32, 9), _block(32, 64, 3, 2), _block(64, 128, 3, 2))
        self.middle = nn.ModuleList(nn.Sequential(_block(128, 128, 3), _block(128, 128, 3)) for _ in range(4))
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=2),
            _block(128, 64, 3),
            nn.Upsample(scale_factor=2),
            _block(64, 32, 3),
            _convolution(32, 3, 9),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.encoder(image)
        for pair in self.middle:
            features = features + pair(features)
        return self.decoder(features)


@seeded()
def style_network(batch: int, height: int, width: int) -> Example:
    model = StyleNetwork()
    vary_vectors(model)
    return model.eval(), (torch.rand(batch, 3, height, width),)
