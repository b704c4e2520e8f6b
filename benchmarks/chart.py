"""Draw the benchmark's figures.

python -m benchmarks.chart figures.json chart.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.tables import COMPILE, PLAIN, TORCH_TENSORRT, Figures, speedups

_COLOURS = {PLAIN: "#0072b2", TORCH_TENSORRT: "#e69f00", COMPILE: "#009e73"}
_BAR = 0.26


def draw(figures: Figures, path: str) -> None:
    rows = list(figures)
    figure, axes = plt.subplots(figsize=(8, 7.4), layout="constrained")
    for offset, (rival, colour) in enumerate(_COLOURS.items(), -1):
        ratios = speedups(figures, rival)
        places = [rows.index(row) + offset * _BAR for row in ratios]
        bars = axes.barh(places, list(ratios.values()), _BAR, color=colour, label=f"over {rival}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="0.2", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.set_xlabel("Speed-up of onnxtrt in fp16 (above 1, onnxtrt is faster; no bar, the other does not run)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
