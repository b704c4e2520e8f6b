import json

import pytest
import torch

import models
from models import demo, language, style, vision


def test_the_demo_converts_into_one_engine(tmp_path, capsys):
    demo.main([str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert capsys.readouterr().out.startswith("KeypointNet: Passed")
    assert [segment["backend"] for segment in report["segments"]] == ["tensorrt"]
    assert any("demo.py" in node["source"] for node in report["precision"][0]["kept"])


def test_a_benchmark_is_seeded_and_leaves_the_callers_seed_alone():
    before = torch.get_rng_state()
    (first, (image,)), (second, (again,)) = (models.BENCHMARKS["style-1x480x768"]() for _ in range(2))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(image, again) and image.shape == (1, 3, 480, 768)
    assert all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize(
    ("make", "sizes", "library"),
    [
        (vision.resnet50, (), "torchvision"),
        (vision.resnext50, (), "torchvision"),
        (vision.convnext_tiny, (), "torchvision"),
        (vision.vit_b16, (), "torchvision"),
        (language.bert_base, (8,), "transformers"),
        (language.llama, (8,), "transformers"),
        (language.gpt2, (8,), "transformers"),
        (style.style_network, (16, 24), "torch"),
    ],
)
def test_a_benchmark_responds_to_its_input_but_not_to_rounding(make, sizes, library):
    pytest.importorskip(library)
    model, arguments = make(2, *sizes)
    with torch.no_grad():
        exact = model(*arguments)
        for parameter in model.parameters():
            parameter.copy_(parameter.half())
        rounded = model(*arguments)
    scale = exact.abs().max()
    assert not model.training
    assert (exact[0] - exact[1]).abs().max() > 0.05 * scale
    assert (exact - rounded).abs().max() < 0.01 * scale
