"""The example and benchmark models, with random weights.

Each entry of `BENCHMARKS` makes a model and its arguments: seeded, in eval mode, in fp32 and on the CPU. All but the
style network need torchvision, transformers or diffusers, which are imported only then.
"""

from collections.abc import Callable
from functools import partial

from models import diffusion, language, style, vision
from models.weights import Example

BENCHMARKS: dict[str, Callable[[], Example]] = {
    "resnet50-b1": partial(vision.resnet50, 1),
    "resnet50-b32": partial(vision.resnet50, 32),
    "resnext50-b16": partial(vision.resnext50, 16),
    "convnext-t-b32": partial(vision.convnext_tiny, 32),
    "vit-b16-b1": partial(vision.vit_b16, 1),
    "vit-b16-b32": partial(vision.vit_b16, 32),
    "bert-base-1x128": partial(language.bert_base, 1, 128),
    "bert-base-32x128": partial(language.bert_base, 32, 128),
    "llama-4x1024": partial(language.llama, 4, 1024),
    "gpt2-8x512": partial(language.gpt2, 8, 512),
    "style-1x480x768": partial(style.style_network, 1, 480, 768),
    "whisper-s-encoder": language.whisper_small_encoder,
    "sd15-unet": diffusion.unet,
}
