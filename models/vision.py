"""torchvision's image classifiers."""

import torch
from torch import nn

from models.weights import Example, fit_batch_norms, seeded, vary_vectors


def _images(batch: int) -> torch.Tensor:
    """Smooth patches under noise. Noise alone would look the same to a classifier in every image."""
    patches = nn.functional.interpolate(torch.randn(batch, 3, 4, 4), (224, 224), mode="bilinear")
    return patches + 0.5 * torch.randn_like(patches)


@seeded()
def resnet50(batch: int) -> Example:
    import torchvision

    model = torchvision.models.resnet50()
    fit_batch_norms(model, _images(4))
    return model.eval(), (_images(batch),)


@seeded()
def resnext50(batch: int) -> Example:
    import torchvision

    model = torchvision.models.resnext50_32x4d()
    fit_batch_norms(model, _images(4))
    return model.eval(), (_images(batch),)


@seeded()
def convnext_tiny(batch: int) -> Example:
    import torchvision

    model = torchvision.models.convnext_tiny()
    vary_vectors(model)
    for name, parameter in model.named_parameters():
        if name.endswith("layer_scale"):  # starts at 1e-6, which switches every block off
            parameter.uniform_(0.1, 0.5)
    return model.eval(), (_images(batch),)


@seeded()
def vit_b16(batch: int) -> Example:
    import torchvision

    model = torchvision.models.vit_b_16()
    vary_vectors(model)
    for zeros in (model.heads.head.weight, model.class_token):
        nn.init.normal_(zeros, std=0.02)
    return model.eval(), (_images(batch),)
