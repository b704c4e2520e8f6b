"""Real jobs through `onnxtrt.accelerate` in fp16, each compared with the original on data that it has not seen.

    python -m models.recipes [NAME...] [--speech FILE FILE]

Pretrained models are downloaded from Hugging Face. `embeddings` needs sentence-transformers, `diffusion` needs
diffusers, and `speech` needs two WAV files of 16-bit mono speech at 16 kHz.
"""

from __future__ import annotations

import argparse
import dataclasses
import time
import wave
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

import onnxtrt
from models.weights import seeded

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`job` takes the subject and some data. `accelerate` sees only the `example`."""

    subject: Any
    job: Callable[[Any, Any], Any]
    example: Any
    later: Any


def chat() -> Recipe:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")

    def answer(model: Any, questions: Sequence[str]) -> Any:
        turns = [[{"role": "user", "content": question}] for question in questions]
        prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**prompts.to(DEVICE), max_new_tokens=24)
        return tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    later = ["Name three planets.", "How many legs does a spider have, and why?"]
    return Recipe(model.to(DEVICE), answer, ["What is the capital of France?", "Hello"], later)


def translation() -> Recipe:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name := "google-t5/t5-small")

    def translate(model: Any, texts: Sequence[str]) -> Any:
        prompts = tokenizer([f"translate English to German: {x}" for x in texts], padding=True, return_tensors="pt")
        return tokenizer.batch_decode(model.generate(**prompts.to(DEVICE), max_new_tokens=24), skip_special_tokens=True)

    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    later = ["Where is the railway station, and when does the last train leave?"]
    return Recipe(model.to(DEVICE), translate, ["The house is wonderful.", "I like tea."], later)


def speech(example: str, later: str) -> Recipe:
    def transcribe(pipeline: Any, path: str) -> Any:
        with wave.open(path) as file:
            return pipeline(np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768))["text"]

    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=DEVICE)
    return Recipe(pipeline, transcribe, example, later)


def embeddings() -> Recipe:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=DEVICE)
    example = ["A man is eating food.", "The new film is a triumph of style over substance.", "Hello"]
    later = ["Where is the railway station, and when does the last train leave?", "Cats"]
    return Recipe(model, lambda model, texts: model.encode(texts), example, later)


@seeded()
def diffusion() -> Recipe:
    """A small Stable Diffusion with random weights."""
    import diffusers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased", model_max_length=16)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text_encoder: Any = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, num_attention_heads=4))
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DConditionModel(
        16, block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32, **blocks
    )
    parts = diffusers.AutoencoderKL().eval(), text_encoder.eval(), tokenizer, unet.eval()
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    pipeline = diffusers.StableDiffusionPipeline(*parts, scheduler, None, None, requires_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)

    def draw(pipeline: Any, request: tuple[str, int]) -> Any:
        return pipeline(request[0], num_inference_steps=request[1], generator=torch.Generator().manual_seed(0)).images

    return Recipe(pipeline.to(DEVICE), draw, ("a cat", 2), ("a lighthouse in a storm", 5))


@seeded()
def detection() -> Recipe:
    """Faster R-CNN with random weights."""
    import torchvision

    build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    model = build(weights_backbone=None, num_classes=3, box_detections_per_img=8).eval().to(DEVICE)
    example, later = [torch.rand(3, 240, 320), torch.rand(3, 320, 240)], [torch.rand(3, 260, 300)]

    def detect(model: Any, images: Sequence[torch.Tensor]) -> Any:
        return [model([image.to(DEVICE)])[0]["scores"].cpu() for image in images]

    return Recipe(model, detect, example, later)


RECIPES: dict[str, Callable[..., Recipe]] = {
    each.__name__: each for each in (chat, translation, speech, embeddings, diffusion, detection)
}


def difference(got: Any, want: Any) -> str:
    if isinstance(want, str) or isinstance(want[0], str):
        return f"the same text, {got!r}" if got == want else f"{got!r} in place of {want!r}"
    got, want = (np.stack([np.asarray(item, float) for item in each]) for each in (got, want))
    return f"off by {np.abs(got - want).max() / np.abs(want).max():.1e} of the largest value"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(RECIPES)}")
    parser.add_argument("--speech", nargs=2, metavar="FILE", help="the example and the later recording")
    options = parser.parse_args()
    names = options.names or [name for name in RECIPES if options.speech or name != "speech"]
    if not set(names) <= RECIPES.keys() or ("speech" in names and not options.speech):
        parser.error(f"there are {', '.join(RECIPES)}, and speech needs --speech")
    for name in names:
        recipe, start = RECIPES[name](*(options.speech if name == "speech" else ())), time.perf_counter()
        fast = onnxtrt.accelerate(recipe.subject, lambda x, each=recipe: each.job(x, each.example), precision="fp16")  # type: ignore[misc]
        seconds = time.perf_counter() - start
        with torch.no_grad():
            got, want = (recipe.job(each, recipe.later) for each in (fast, recipe.subject))
        print(fast.onnxtrt.report)
        print(
            f"{name}: {difference(got, want)}; calls {fast.onnxtrt.calls()}; converted in {seconds:.0f} s", flush=True
        )


if __name__ == "__main__":
    main()
