"""The denoiser of Stable Diffusion 1.5, from the diffusers library."""

import torch
from torch import nn

from models.weights import Example, seeded


class Denoiser(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, latents: torch.Tensor, timestep: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        return self.model(latents, timestep, prompt, return_dict=False)[0]


@seeded()
def unet() -> Example:
    """One step on a 512x512 image, with and without the prompt."""
    from diffusers import UNet2DConditionModel

    model = Denoiser(UNet2DConditionModel(sample_size=64, cross_attention_dim=768))
    return model.eval(), (torch.randn(2, 4, 64, 64), torch.tensor([500]), torch.randn(2, 77, 768))
