"""Writes the table in rewrites.md from the code: python -m docs.rewrite_table"""

from pathlib import Path

from onnxtrt.core.files import atomic_open
from onnxtrt.ir.passes import Pass
from onnxtrt.surgery.order import ORDER

PAGE = Path(__file__).with_name("rewrites.md")
_MARK = "<!-- The rest of this page is written by: python -m docs.rewrite_table -->\n"
_OPERATORS_LISTED = 8


def updated(page: str) -> str:
    rows = ["| Rewrite | Operators | When | Result | What it does |", "|---|---|---|---|---|", *map(_row, ORDER)]
    return page.partition(_MARK)[0] + _MARK + "\n" + "\n".join(rows) + "\n"


def _row(step: Pass) -> str:
    operators = sorted(step.operators)
    listed = ", ".join(operators[:_OPERATORS_LISTED]) or "any"
    if len(operators) > _OPERATORS_LISTED:
        listed += f" and {len(operators) - _OPERATORS_LISTED} more"
    when = step.kind.value if step.fault is None else step.fault.scope
    cells = (f"`{step.name}`", listed, when, step.accuracy, step.summary.replace("|", r"\|"))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    text = updated(PAGE.read_text())
    with atomic_open(PAGE) as file:
        file.write(text.encode())
