"""Reports with something in every field."""

import dataclasses
import math

from onnxtrt.report import data


def full_report(nodes=60):
    def note(index, reason=""):
        return data.NodeNote(f"node_{index}", "MatMul", f"blocks.{index}.fc", f"net.py:{index}: y = self.fc(x)", reason)

    def stage(name, error, **fields):
        histogram = [900, 400, 300, 80, 20, 3 * (error > 0.01), 2 * (error > 0.01), 1 * (error > 0.1), 0]
        output = data.OutputError("scores", "largest shapes", error < 0.03, error, 0.03, 3 * error, 0.9991, histogram)
        return data.StageInfo(name, "before", "after", trials=["sample", "largest shapes"], outputs=[output], **fields)

    profile = [
        data.TensorError(i, f"t{i}", (0.2 if i >= nodes // 2 else 1e-4) * (1.5 + math.sin(i)), note(i))
        for i in range(nodes)
    ]
    outside = [note(1, "TensorRT has no such layer")]
    modules = [data.ModuleInfo(f"blocks.{i}.fc", "", "fp16" if i else "fp32", 1.0) for i in range(nodes)]
    cut = [data.Binding("features", "float32", "[x.shape[0], 64]")]
    return data.Report(
        model="net.onnx",
        inputs=[data.Binding("x", "float64", "[1..8, 3]", "float32"), data.Binding("h", "float32", "[4]", state="h2")],
        outputs=[data.Binding("scores", "float32", "[1..8, 10]")],
        segments=[
            data.SegmentInfo(
                "tensorrt", node_count=nodes, flops=3e9, plan_bytes=2_500_000, modules=modules, outputs=cut
            ),
            data.SegmentInfo(
                "onnxruntime", reason="the builder rejects it", node_count=1, flops=1e9, nodes=outside, inputs=cut
            ),
        ],
        rewrites=[data.RewriteInfo("narrow", "always", "rounding", "Doubles become floats.", 2, [note(2)], ["1e300"])],
        precision=[data.PrecisionInfo("fp16", "", 0.85, 4, [note(i, "reaches 9e4") for i in range(nodes)])],
        stages=[
            stage("surgery", 2e-7),
            stage("precision", 0.31, passed=False, verdict="wrong", note="3 elements differ"),
            data.StageInfo("engine", "after", "TensorRT", checked=False, note="there is no GPU"),
        ],
        divergences=[data.Divergence("precision", profile[nodes // 2], remedy="Keep it in fp32.")],
        error_profile=profile,
        notes=["The checks ran on made-up data."],
        seconds={"build": 1.25, "validate": 0.5},
        environment={"TensorRT-RTX": "1.7", "GPU": "none"},
    )


def with_every_text(value, text):
    """A copy with `text` added to every string, keys included."""
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: with_every_text(item, text) for name, item in vars(value).items()})
    if isinstance(value, dict):
        return {key + text: with_every_text(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [with_every_text(item, text) for item in value]
    return value + text if isinstance(value, str) else value
