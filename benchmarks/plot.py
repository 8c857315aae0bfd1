"""One picture of the work that both tools do."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Measured
from benchmarks.tables import TOOLS, races

_COLOURS = ("#0b6fb8", "#e08a1e", "#a6a6a6")
_PANELS = {"seconds": "Wall time (s)", "requests": "GKE requests"}
_BAR = 0.27


def draw(measured: Measured, path: Path) -> None:
    work = {title: runs for title, _, runs in races(measured) if any(runs[1:])}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (key, title) in zip(panels, _PANELS.items(), strict=True):
        for slot, (tool, colour) in enumerate(zip(TOOLS, _COLOURS, strict=True)):
            bars = {
                row + (slot - 1) * _BAR: run[key]
                for row, runs in enumerate(work.values())
                if (run := runs[slot])
            }
            axes.barh([*bars], [*bars.values()], height=0.9 * _BAR, color=colour, label=tool)
        axes.set_title(title, loc="left", fontsize=11)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(work)), [*work])
    panels[0].invert_yaxis()
    figure.suptitle("Against an emulator of GKE. Shorter is better.", fontsize=11)
    panels[1].legend(loc="upper right", frameon=False)
    # A fixed salt and no date, so that the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "tpu-pools", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
