"""The benchmark's figures as Markdown tables."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

OURS, PLAIN, EAGER, COMPILE, TORCH_TENSORRT = "onnxtrt", "Tuned plain", "Eager", "torch.compile", "Torch-TensorRT"
ORDER = (OURS, PLAIN, TORCH_TENSORRT, COMPILE, EAGER)
BARE = "TensorRT alone"
_FLOPS_A_SECOND, _BYTES_A_SECOND = 790e12, 4.3e12  # what an H200 reaches in fp16 products, and in copies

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
        "Share of an H200's limit, and other kernels": _limits(figures),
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


def _limits(figures: Figures) -> str:
    """No call can be faster than its arithmetic, or than reading its weights once."""
    rows = []
    for row, entry in figures.items():
        results = entry["results"]
        if not results[OURS]["failure"]:
            least_ms = 1e3 * max(entry["flops"] / _FLOPS_A_SECOND, entry["weight_bytes"] / _BYTES_A_SECOND)
            alone = _cell(results.get(BARE, results[OURS]), "milliseconds", "{:.3f}".format)
            rows.append([row, f"{least_ms / results[OURS]['milliseconds']:.0%}", ", ".join(entry["kernels"]), alone])
    return _table(["Row", "Share of the limit", "Other kernels", f"{BARE}, ms"], rows)


def _cell(result: Mapping[str, Any], key: str, show: Callable[[float], str]) -> str:
    return "fails" if result["failure"] else show(result[key])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
