"""The benchmark's figures as Markdown tables."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

OURS, PLAIN, EAGER, COMPILE, TORCH_TENSORRT = "onnxtrt", "Tuned plain", "Eager", "torch.compile", "Torch-TensorRT"
ORDER = (OURS, PLAIN, TORCH_TENSORRT, COMPILE, EAGER)
_APART = {"measuring ranges": ("precision",), "validation": ("validate", "search"), "tuning": ("tune",)}

Figures = Mapping[str, Mapping[str, Any]]


def speedups(figures: Figures, rival: str) -> dict[str, float]:
    """The rival's time over onnxtrt's, on the rows where both ran."""
    pairs = {name: (row["results"].get(rival), row["results"][OURS]) for name, row in figures.items()}
    return {
        name: theirs["milliseconds"] / ours["milliseconds"]
        for name, (theirs, ours) in pairs.items()
        if theirs and not theirs["failure"] and not ours["failure"]
    }


def render(figures: Figures) -> str:
    names = [name for name in ORDER if name in next(iter(figures.values()))["results"]]
    sections = {
        "Time of a call, in ms": _by_contender(figures, names, "milliseconds", "{:.3f}".format),
        "Speed-up of onnxtrt": _summary(figures, names[1:]),
        "Largest error against fp32, as a fraction of the output's scale": _by_contender(
            figures, names, "error", "{:.1e}".format
        ),
        "GPU memory, in MB": _by_contender(figures, names, "gpu_megabytes", "{:.0f}".format),
        "Preparation, in s": _preparation(figures, names),
    }
    failures = [
        f"- {row}, {name}: {result['failure']}"
        for row, entry in figures.items()
        for name, result in entry["results"].items()
        if result["failure"]
    ]
    return "\n\n".join([*(f"### {title}\n\n{table}" for title, table in sections.items()), "\n".join(failures)]).strip()


def _by_contender(figures: Figures, names: Sequence[str], key: str, show: Callable[[float], str]) -> str:
    rows = [[row, *(_cell(entry["results"][name], key, show) for name in names)] for row, entry in figures.items()]
    return _table(["Row", *names], rows)


def _summary(figures: Figures, rivals: Sequence[str]) -> str:
    rows = []
    for rival in rivals:
        if ratios := speedups(figures, rival):
            worst = min(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            rows.append([rival, f"{mean:.2f}x", f"{ratios[worst]:.2f}x ({worst})", str(len(ratios))])
    return _table(["Against", "Geometric mean", "Worst row", "Rows"], rows)


def _preparation(figures: Figures, names: Sequence[str]) -> str:
    rows = []
    for row, entry in figures.items():
        seconds = entry.get("seconds", {})
        apart = [f"{sum(seconds.get(step, 0.0) for step in steps):.0f}" for steps in _APART.values()]
        cells = [_cell(entry["results"][name], "preparation_seconds", "{:.0f}".format) for name in names]
        rows.append([row, cells[0], *apart, *cells[1:]])
    return _table(["Row", names[0], *(f"of which {label}" for label in _APART), *names[1:]], rows)


def _cell(result: Mapping[str, Any], key: str, show: Callable[[float], str]) -> str:
    return "fails" if result["failure"] else show(result[key])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
