"""Saying what a failed check means, and what to do about it."""

from __future__ import annotations

import math

from onnxtrt.core.program import Mistranslation
from onnxtrt.report import wording
from onnxtrt.report.data import Divergence, OutputError, StageInfo
from onnxtrt.validating.measure import excess

_FAILURES = {
    "export": "the exported graph does not compute what PyTorch does",
    "surgery": "the graph after surgery does not compute what the original does",
    "quantisation": "the quantised graph is too far from the original",
    "precision": "the graph in reduced precision does not compute what the original does",
    "engine": "the engine does not compute what the original does",
    "host": "the converted model as a whole does not compute what PyTorch does",
    "call": "the converted model, called as its user calls it, does not return what the original does",
    "diff": "the candidate does not compute what the reference does",
}
_WAYS_OUT = {
    "surgery": "Correct or remove the rewrite if it is one of your own; if not, please report this.",
    "quantisation": "Give more calls in `inputs`, or a tolerance if this error is acceptable; or convert in fp16.",
    "precision": "Use precision='fp32', or give a tolerance if this error is acceptable.",
    "engine": "Let the nodes at fault fall back (fallback=True, or -o model.onnxtrt), or try another TensorRT release.",
    "host": "Check that the model gives the same result each time, in eval() mode.",
    "call": "If the model has state, its error grows from call to call: use a finer precision, or give a tolerance.",
    "diff": "Give --tolerance if this difference is acceptable.",
}


def failure_message(info: StageInfo, divergence: Divergence | None = None) -> str:
    """One line: the check, the worst output and its trial, the figures, the first node that diverges, the way out."""
    failed = sorted((row for row in info.outputs if not row.passed), key=lambda row: -excess(row.error, row.tolerance))
    where = f" in {info.part}" if info.part else ""
    sentences = [f"{info.name} check failed{where}: {_FAILURES.get(info.name, _FAILURES['diff'])}."]
    if failed:
        sentences.append(_figures(failed[0]) + (f" So do {len(failed) - 1} more." if len(failed) > 2 else ""))
    if len(failed) == 2:
        sentences.append(_figures(failed[1]))
    sentences.append(info.note)
    if divergence is not None:
        first = divergence.first
        sentences.append(f"The first tensor to diverge is '{first.tensor}', from {wording.node(first.node)}.")
    return " ".join(filter(None, [*sentences, _way_out(info, failed)]))


def export_fault(first: Mistranslation | None) -> str:
    """The first operator that disagrees with PyTorch, if any does, and the way out."""
    if first is None:
        return (
            "Each operator agrees with PyTorch when checked alone. Either the model amplifies rounding errors (give a "
            "tolerance if that is acceptable), or tracing missed Python that depends on the input or on earlier calls "
            "(write that part with tensor operators, or convert the submodules around it)."
        )
    start = f"The first operator to disagree is {operator_and_place(first)}"
    if first.is_registered:
        return f"{start}: the function that you gave onnxtrt.register_symbolic {first.evidence}. Correct or remove it."
    return (
        f"{start}: onnxtrt's translation {first.evidence}. Please report this. Meanwhile, write that step with other "
        "operators, or wrap it in a torch.library.custom_op, which runs in PyTorch."
    )


def operator_and_place(found: Mistranslation) -> str:
    return found.operator + found.origin.place


def _figures(row: OutputError) -> str:
    start = f"Output '{row.output}' fails on {row.trial}"
    if not math.isfinite(row.error) or (row.note and not row.tolerance):
        return f"{start}: {row.note or 'the error is too large to measure'}."
    amount = f"it is off by {row.error:.3g} of its scale, where {row.tolerance:.3g} is allowed"
    return f"{start}: {amount} ({row.note or f'largest difference {row.max_abs:.3g}, cosine {row.cosine:.6f}'})."


def _way_out(info: StageInfo, failed: list[OutputError]) -> str:
    usual = _WAYS_OUT.get(info.name, "")
    if info.verdict == "unstable":
        return (
            "The result is unstable: it changes from run to run. If other processes use this GPU, stop them or set "
            "CUDA_LAUNCH_BLOCKING=1; else try another precision or TensorRT release."
        )
    if info.verdict == "inexact":
        return _WAYS_OUT["quantisation"]
    if info.verdict != "sensitive":
        return usual
    text = "The model is sensitive: noise the size of rounding moves the original about as far."
    if not all(row.tolerance and math.isfinite(row.error) for row in failed):
        return f"{text} Give a sample that is like real data, or convert the model without its discrete last steps."
    enough = 1.25 * max(row.error for row in failed)
    step = 10 ** math.floor(math.log10(enough))
    finer = ", or use precision='fp32'" if info.name == "precision" else ""
    return f"{text} If that is acceptable, tolerance={math.ceil(enough / step) * step:.1g} would pass{finer}."
