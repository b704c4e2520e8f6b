"""The checks of a model of many parts, as one row for each part and one column for each stage."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from onnxtrt.report import wording

if TYPE_CHECKING:
    from onnxtrt.report.data import Report, StageInfo


@dataclasses.dataclass(frozen=True)
class Row:
    """`stages` has an entry for each column: the part's worst check of that name, if it has one."""

    part: str
    backends: str
    share: str
    stages: list[StageInfo | None]


class PartTable:
    """`in_full` are the checks that need more than a cell: the whole model's, failures, and those with excuses.

    `remarks` has what the others have to say, once for all the parts that say it.
    """

    def __init__(self, report: Report) -> None:
        parts = list(dict.fromkeys(stage.part for stage in report.stages if stage.part))
        tabled = [stage for stage in report.stages if stage.part and len(parts) > 1]
        self.in_full = [stage for stage in report.stages if not (stage.part and tabled) or _stands_out(stage)]
        self.columns = list(dict.fromkeys(stage.name for stage in tabled))
        self.rows = [self._row(report, part) for part in parts if tabled]
        saying: dict[tuple[str, str], list[str]] = {}
        for stage in tabled:
            if stage.note and not _stands_out(stage):
                saying.setdefault((stage.name, stage.note), []).append(stage.part)
        self.remarks = [
            f"{name} of {', '.join(whose) if len(whose) < len(parts) else 'every part'}: {note}"
            for (name, note), whose in saying.items()
        ]

    def _row(self, report: Report, part: str) -> Row:
        segments, total = [s for s in report.segments if s.part == part], sum(s.flops for s in report.segments)
        stages = sorted((stage for stage in report.stages if stage.part == part), key=_stands_out)
        worst = {stage.name: stage for stage in stages}
        backends = " + ".join(dict.fromkeys(wording.backend(segment.backend) for segment in segments))
        share = wording.percent(sum(segment.flops for segment in segments) / total) if total else ""
        return Row(part, backends, share, [worst.get(name) for name in self.columns])


def cell(stage: StageInfo | None) -> str:
    if stage is None:
        return ""
    if not stage.checked or not stage.outputs:
        return wording.stage_result(stage)
    worst = wording.worst_first(stage.outputs)[0]
    return f"{wording.figure(worst.error)} of {wording.figure(worst.tolerance)}" + ("" if stage.passed else " failed")


def _stands_out(stage: StageInfo) -> bool:
    return (stage.checked and not stage.passed) or any(output.excused for output in stage.outputs)
