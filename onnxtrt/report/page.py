"""The report as one HTML page, which has no script and loads nothing."""

from __future__ import annotations

import functools
import html
from typing import TYPE_CHECKING

import jinja2
import markupsafe

from onnxtrt.report import by_part, picture, plot, wording

if TYPE_CHECKING:
    from onnxtrt.report.data import Report


def page(report: Report) -> str:
    helpers = {"say": wording, "plot": plot, "picture": picture, "by_part": by_part}
    return _template().render(report=report, profile=_profile(report), **helpers)


def frame(report: Report) -> str:
    """The page in a sandbox, so that its styles and a notebook's leave each other alone."""
    style = "width:100%;height:720px;border:0;resize:vertical"
    return f'<iframe sandbox title="onnxtrt report" style="{style}" srcdoc="{html.escape(page(report))}"></iframe>'


def _profile(report: Report) -> plot.ErrorChart | None:
    if not report.error_profile:
        return None
    checked = [stage for stage in report.stages if stage.outputs]
    stages = [stage for stage in checked if not stage.passed][:1] or checked[-1:]
    limit = min((output.tolerance for stage in stages for output in stage.outputs if output.tolerance), default=None)
    unmended = [found.first for found in report.divergences if not wording.is_mended(report, found)]
    return plot.ErrorChart(report.error_profile, unmended, limit)


def _as_text(value: object) -> object:
    return value if isinstance(value, markupsafe.Markup) else wording.printable(value)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxtrt.report", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")
