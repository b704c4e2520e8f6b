"""The report as plain text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from onnxtrt.report import by_part, wording
from onnxtrt.report.wording import counted, figure, percent, printable

if TYPE_CHECKING:
    from onnxtrt.report.data import LayerInfo, NodeNote, OutputError, Report, StageInfo

_FEW = 5
_WIDEST_COLUMN = 40


def summary(report: Report) -> str:
    sections = {
        "Quantisation": list(_quantisation(report)),
        "Checks": list(_checks(report)),
        "First divergence": list(_divergences(report, mended=False)),
        "Mended in earlier attempts": list(_divergences(report, mended=True)),
        "Speed": list(filter(None, (wording.speed(report), wording.memory(report)))),
        "Inputs and outputs": _bindings(report),
        f"Segments ({percent(report.tensorrt_share)} of the arithmetic in TensorRT)": list(_segments(report)),
        "Precision": list(_precision(report)),
        "Rewrites": list(_rewrites(report)),
        "Notes": report.notes,
        "Time": [", ".join(f"{step} {time:.1f} s" for step, time in report.seconds.items())] * bool(report.seconds),
    }
    lines = [": ".join(filter(None, (report.model, wording.verdict(report)))), *_indent(report.failure.splitlines())]
    lines += _indent(wording.cautions(report))
    for title, body in sections.items():
        lines += ["", title, *_indent(body)] if body else []
    return "\n".join(map(printable, lines))


def _checks(report: Report) -> Iterator[str]:
    table = by_part.PartTable(report)
    if table.rows:
        yield from _table(
            [["part", *table.columns], *([row.part, *map(by_part.cell, row.stages)] for row in table.rows)]
        )
        yield from table.remarks
    for stage in table.in_full:
        yield from _stage(stage)


def _stage(stage: StageInfo) -> Iterator[str]:
    result = wording.stage_result(stage)
    result = result if result == "passed" else result.upper()
    calls = f" on {counted(len(stage.trials), 'input')}" if stage.checked and stage.trials else ""
    yield f"{wording.stage_name(stage)}: {result}{calls}; {stage.candidate}, against {stage.reference}"
    yield from _indent(wording.stage_remark(stage).splitlines())
    outputs = wording.worst_first(stage.outputs)
    shown = max([_FEW, *(place for place, output in enumerate(outputs, 1) if output.excused)])
    yield from _indent(_first(_table([_output(output) for output in outputs]), shown))


def _output(output: OutputError) -> list[str]:
    remarks = [
        wording.excuse(output),
        f"relative L2 {figure(output.relative_l2)}" if output.relative_l2 else "",
        "" if output.top1 is None else f"cosine {wording.cosine(output.cosine)}; top-1 {percent(output.top1)}",
        output.trial if output.error or output.excused or not output.passed else "",
        output.note,
    ]
    figures = [f"error {figure(output.error)}", f"limit {figure(output.tolerance)}"]
    return [output.output, *figures, "ok" if output.passed else "FAILED", "; ".join(filter(None, remarks))]


def _divergences(report: Report, mended: bool) -> Iterator[str]:
    for found in report.divergences:
        if wording.is_mended(report, found) == mended:
            first, verb = found.first, "was" if mended else "is"
            off = f"'{first.tensor}' {verb} off by {figure(first.error)}"
            yield f"{found.stage}: {off}, after {wording.node(first.node)}"
            yield from _indent(found.remedy.splitlines())


def _bindings(report: Report) -> list[str]:
    sides = (("in", report.inputs), ("out", report.outputs))
    return _table([[side, b.name, b.dtype, b.shape, wording.binding_remark(b)] for side, items in sides for b in items])


def _segments(report: Report) -> Iterator[str]:
    for number, segment in enumerate(report.segments, 1):
        facts = [
            wording.backend(segment.backend) + (f" for {segment.part}" if segment.part else ""),
            counted(segment.node_count, "node") if segment.node_count else "",
            f"plan of {wording.size(segment.plan_bytes)}" if segment.plan_bytes else "",
        ]
        said_below = any(note.reason and note.reason in segment.reason for note in segment.nodes[:_FEW])
        reason = f": {segment.reason}" if segment.reason and not said_below else ""
        yield f"{number}. {', '.join(filter(None, facts))}{reason}"
        yield from _nodes(segment.nodes)


def _precision(report: Report) -> Iterator[str]:
    if report.precision[_FEW:]:
        share = percent(wording.converted_fraction(report))
        yield f"{share} of the matrix arithmetic is in {report.precision[0].requested}."
        yield from _nodes([note for info in report.precision for note in info.kept])
        return
    for info in report.precision:
        yield wording.precision(info, report)
        yield from _nodes(info.kept)


def _quantisation(report: Report) -> Iterator[str]:
    for info in report.quantisation:
        yield wording.quantisation(info)
        layers = wording.most_sensitive_first(info.layers)
        lines = [_layer(layer) for layer in layers if layer.sensitivity is not None or not layer.precision]
        yield from _indent(_first(lines, _FEW))


def _layer(layer: LayerInfo) -> str:
    sensitivity = "" if layer.sensitivity is None else f"sensitivity {figure(layer.sensitivity)}"
    return f"{wording.node(layer.node)}: " + "; ".join(filter(None, (sensitivity, layer.precision, layer.node.reason)))


def _rewrites(report: Report) -> Iterator[str]:
    rows = [[rewrite.name, f"x{rewrite.count}", rewrite.accuracy, rewrite.summary] for rewrite in report.rewrites]
    for line, rewrite in zip(_table(rows), report.rewrites, strict=True):
        yield line
        yield from _indent(_first(rewrite.notes, _FEW))


def _nodes(notes: Sequence[NodeNote]) -> list[str]:
    return _indent(_first([": ".join(filter(None, (wording.node(note), note.reason))) for note in notes], _FEW))


def _first(lines: Sequence[str], count: int) -> Sequence[str]:
    return lines if len(lines) <= count + 1 else [*lines[:count], f"and {len(lines) - count:,} more"]


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
