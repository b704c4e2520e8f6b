"""The words and figures that the terminal summary and the page both use."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxtrt.report.data import (
        Binding,
        Divergence,
        LayerInfo,
        NodeNote,
        OutputError,
        PrecisionInfo,
        QuantisationInfo,
        Report,
        StageInfo,
    )

_BACKENDS = {"tensorrt": "TensorRT", "torch": "PyTorch", "onnxruntime": "ONNX Runtime"}
_VERDICTS = {
    "inexact": "quantisation moves the results too far",
    "sensitive": "the model itself magnifies rounding",
    "unstable": "results change from run to run",
    "wrong": "results differ",
}
_CLEARLY_SLOWER = 1.02  # two timings of one engine differ by about this much
_LITTLE = 0.5  # of the arithmetic; with less in half precision, a model cannot become even twice as fast


def printable(text: object) -> str:
    """One line, in which whatever could steer a terminal or reorder the text around it is spelled out."""
    line = str(text)
    return line if line.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def status(report: Report) -> str:
    """`good`, `bad`, or `partial` for a pass that leaves something unchecked."""
    if not report.passed:
        return "bad"
    return "good" if report.stages and all(stage.checked for stage in report.stages) and _ran(report) else "partial"


def verdict(report: Report) -> str:
    if not report.passed:
        failed = dict.fromkeys(stage.name for stage in report.stages if stage.checked and not stage.passed)
        if list(failed) == ["diff"]:
            return "Failed: the models differ"
        return f"Failed the {' and '.join(failed)} check{'s' * (len(failed) > 1)}" if failed else "Failed"
    if not any(stage.checked for stage in report.stages):
        return "Nothing was checked"
    if not _ran(report):
        return "Passed on the CPU; no engine was checked"
    if not all(stage.checked for stage in report.stages):
        return "Passed, but not every stage was checked"
    return "Passed, with the engine checked on the GPU" if report.engine_checked else "Passed"


def _ran(report: Report) -> bool:
    """Whether no engine is left that never ran."""
    has_engine = any(segment.backend == "tensorrt" for segment in report.segments)
    return report.engine_checked or not (has_engine or any(s.name == "engine" and not s.checked for s in report.stages))


def cautions(report: Report) -> list[str]:
    """What belongs right below the verdict, because the verdict alone would promise too much."""
    lines = [line] if (line := slowdown(report)) else []
    requested = next((info.requested for info in report.precision if info.requested != "fp32"), None)
    if requested and (fraction := converted_fraction(report)) < _LITTLE:
        lines.append(
            f"{requested} was asked for, but only {percent(fraction)} of the matrix arithmetic was converted to it. "
            "Expect little gain in speed from it."
        )
    lines += [f"{info.part}: " * bool(info.part) + text for info in report.quantisation for text in info.lost]
    lines += [line] if (line := slower_than_fp16(report)) else []
    if stages := [stage_name(stage) for stage in report.stages if any(output.excused for output in stage.outputs)]:
        lines.append(f"Some differences were excused, and are listed with these checks: {', '.join(stages)}.")
    return lines


def speed(report: Report) -> str:
    if (info := report.speed) is None:
        return ""
    text = f"{info.converted_ms:.3f} ms a call on the sample"
    if info.speedup is None:
        return f"{text}; the original was not timed"
    return f"{text}, against {info.original_ms:.3f} ms for {info.original}: a speed-up of {speedup(info.speedup)}"


def memory(report: Report) -> str:
    return (
        f"The engines take {size(report.speed.gpu_bytes)} of GPU memory."
        if report.speed and report.speed.gpu_bytes
        else ""
    )


def speedup(ratio: float) -> str:
    """Never rounds a loss up to 1."""
    return f"{min(ratio, 0.99) if ratio < 1 else ratio:.2f}x" if ratio >= 0.01 else f"{ratio:.1g}x"


def slowdown(report: Report) -> str:
    if report.speed is None or report.speed.speedup is None or report.speed.speedup >= 1:
        return ""
    if all(segment.backend == "tensorrt" for segment in report.segments):
        advice = "Try a larger batch or half precision, or keep the original."
    else:
        advice = "The report's segments say what runs outside TensorRT, and why."
    return f"The converted model is slower than the original. It takes {speed(report)}. {advice}"


def converted_fraction(report: Report) -> float:
    """The fraction of the whole model in the requested precision. What PyTorch runs is never converted."""
    return _of_whole_model(report, {info.part: info.matrix_share for info in report.precision})


def quantised_fraction(report: Report) -> float:
    return _of_whole_model(report, {info.part: info.matrix_share for info in report.quantisation})


def _of_whole_model(report: Report, fractions: dict[str, float]) -> float:
    total = sum(segment.flops for segment in report.segments)
    converted = sum(s.flops * fractions.get(s.part, 0) for s in report.segments if s.backend != "torch")
    return converted / total if total else sum(fractions.values()) / len(fractions)


def quantisation(info: QuantisationInfo) -> str:
    count = sum(bool(layer.precision) for layer in info.layers)
    text = f"{percent(info.matrix_share)} of the matrix arithmetic runs in {info.precision}: "
    text += f"{count} of {counted(len(info.layers), 'layer')}"
    if not count:
        text += "."
    elif info.calibration_calls:
        text += f", calibrated on {counted(info.calibration_calls, 'call')}."
    else:
        text += ", with the model's own scales."
    if info.quantised_ms is None or info.fp16_ms is None:
        timing = "It was not timed against fp16, which is faster on some cards."
    else:
        timing = f"It takes {info.quantised_ms:.3f} ms on the sample, against {info.fp16_ms:.3f} ms in fp16."
    return f"{info.part}: " * bool(info.part) + f"{text} {timing}"


def most_sensitive_first(layers: list[LayerInfo]) -> list[LayerInfo]:
    return sorted(layers, key=lambda layer: (-(layer.sensitivity or 0), bool(layer.precision), -layer.share))


def slower_than_fp16(report: Report) -> str:
    times = [(info.quantised_ms, info.fp16_ms) for info in report.quantisation if info.quantised_ms and info.fp16_ms]
    ours, half = sum(pair[0] for pair in times), sum(pair[1] for pair in times)
    if ours <= half * _CLEARLY_SLOWER:
        return ""
    return (
        f"fp16 would be faster on this card: the quantised engines take {ours:.3f} ms on the sample, and {half:.3f} ms "
        "without quantisation. Convert the float model with --fp16 (in Python: precision='fp16')."
    )


def is_mended(report: Report, found: Divergence) -> bool:
    """Whether a divergence belongs to an attempt that was discarded for one that passed."""
    failed = any(stage.checked and not stage.passed and stage.part == found.part for stage in report.stages)
    return report.passed or (bool(found.remedy) and not failed)


def excuse(output: OutputError) -> str:
    """An infinite raw error is read back from JSON as None."""
    if not output.excused:
        return ""
    raw = math.inf if output.raw_error is None else output.raw_error
    return f"{counted(output.excused, 'element')} excused, raw error {figure(raw)}"


def stage_name(stage: StageInfo) -> str:
    return f"{stage.name} of {stage.part}" if stage.part else stage.name


def stage_result(stage: StageInfo) -> str:
    return "not checked" if not stage.checked else "passed" if stage.passed else "failed"


def stage_remark(stage: StageInfo) -> str:
    return ": ".join(filter(None, (_VERDICTS.get(stage.verdict, stage.verdict), stage.note)))


def worst_first(outputs: list[OutputError]) -> list[OutputError]:
    return sorted(outputs, key=lambda output: (output.passed, not output.excused, -output.error))


def backend(name: str) -> str:
    return _BACKENDS.get(name, name)


def node(note: NodeNote) -> str:
    text = f"{note.op} '{note.name}'" if note.name else note.op
    return text + (f" in {note.module}" if note.module else "") + (f" ({note.source})" if note.source else "")


def precision(info: PrecisionInfo, report: Report) -> str:
    text = f"{info.part}: " * bool(info.part) + f"{percent(info.matrix_share)} of the matrix arithmetic is in "
    kept = f" and {counted(len(info.kept), 'node')} kept in fp32" if info.kept else ""
    own = (each.precision for each in report.quantisation if each.part == info.part and each.matrix_share)
    return f"{text}{' or '.join(dict.fromkeys([info.requested, *own]))}, with {counted(info.casts, 'cast')}{kept}."


def binding_remark(binding: Binding) -> str:
    remarks = [binding.dimensions] if binding.dimensions else []
    if binding.engine_dtype not in ("", binding.dtype):
        remarks.append(f"{binding.engine_dtype} in the engine")
    if binding.state:
        remarks.append(f"state: takes '{binding.state}' of the call before")
    return "; ".join(remarks)


def figure(value: float) -> str:
    return "0" if value == 0 else f"{value:.1e}" if math.isfinite(value) else "inf"


def cosine(value: float) -> str:
    return f"{value:.6f}" if math.isfinite(value) else "none"


def percent(fraction: float) -> str:
    """Never rounds a part to all or to nothing."""
    if 0.999 < fraction < 1 or 0 < fraction < 0.001:
        return "over 99.9%" if fraction > 0.5 else "under 0.1%"
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def size(count: int) -> str:
    unit = max(0, min((len(str(count)) - 1) // 3, 3))
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB')[unit]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
