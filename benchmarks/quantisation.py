"""How well two pretrained models keep their results in 8 bits: python -m benchmarks.quantisation distilbert int8

Each is calibrated on some of the data and judged on the rest. `resnet` needs timm, scikit-image and scikit-learn, the
last two for their photographs. The sentences were written by a language model.
"""

import argparse
import importlib.metadata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import onnxtrt

# The model, the calls to calibrate on and to test on, its shapes, and the way to its logits.
Subject = tuple[torch.nn.Module, list[Any], list[Any], Any, Callable[[Any, Any], torch.Tensor]]
PHOTOGRAPHS = {
    "calibration": "astronaut.png coffee.png rocket.jpg china.jpg camera.png grass.png coins.png",
    "test": "chelsea.png motorcycle_left.png flower.jpg brick.png clock_motion.png gravel.png retina.jpg ihc.png",
}


def distilbert() -> Subject:
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    lines = Path(__file__).with_name("sentences.txt").read_text().splitlines()
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    calls = [dict(tokenizer(lines[start : start + 4], **options)) for start in range(0, 248, 4)]
    shapes = dict.fromkeys(calls[0], ((1, 2), (4, 16), (4, 32)))
    return model, calls[:12], calls[12:], shapes, lambda model, call: model(**call).logits


def resnet() -> Subject:
    import timm
    from PIL import Image
    from torchvision import transforms

    places = {"scikit-image": "skimage/data", "scikit-learn": "sklearn/datasets/images"}
    folders = [Path(str(importlib.metadata.distribution(name).locate_file(path))) for name, path in places.items()]
    steps = [transforms.RandomResizedCrop(224, (0.3, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    crop = transforms.Compose([*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])

    def calls(names: str) -> list[torch.Tensor]:
        paths = [folder / name for name in names.split() for folder in folders if (folder / name).is_file()]
        crops = [crop(Image.open(path).convert("RGB")) for _ in range(8) for path in paths]
        return list(torch.stack(crops).split(4))

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model, calls(PHOTOGRAPHS["calibration"]), calls(PHOTOGRAPHS["test"]), None, lambda model, call: model(call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["distilbert", "resnet"])
    parser.add_argument("precision", choices=["int8", "fp8"])
    flags = parser.parse_args()
    torch.manual_seed(0)
    model, calibration, test, shapes, logits = {"distilbert": distilbert, "resnet": resnet}[flags.model]()
    fast = onnxtrt.convert(model.eval(), calibration[0], shapes=shapes, precision=flags.precision, inputs=calibration)
    with torch.no_grad():
        got, want = (torch.cat([logits(side, call).cpu() for call in test]) for side in (fast, model))
    print(fast.report)
    print(f"\n{fast.report.quantisation[0].matrix_share:.1%} of the matrix arithmetic in {flags.precision}")
    print(f"top-1 agreement: {int((got.argmax(1) == want.argmax(1)).sum())} of {len(want)}")
    print(f"cosine: {torch.cosine_similarity(got.flatten(), want.flatten(), 0):.4f}")
    print(f"relative L2 error about the mean: {(got - want).square().mean().sqrt() / want.std():.3f}")


if __name__ == "__main__":
    main()
