"""One picture of the work that both tools do."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import Measured
from benchmarks.targets import amount

_TOOLS = {
    "tpu-pools": "#0b6fb8",
    "Terraform, best parallelism": "#e08a1e",
    "Terraform, default parallelism": "#a6a6a6",
}
_WORK = (
    ("Create 64 pools", "batch", "up", "apply"),
    ("Destroy 64 pools", "batch", "destroy", "destroy"),
    ("Create 512 pools", "waves", "up", "apply"),
    ("No change to 512", "waves", "no-op up", "no-op apply"),
)
_PANELS = {"seconds": "Wall time (s)", "requests": "GKE requests", "megabytes": "Peak memory (MB)"}
_BAR = 0.27


def draw(measured: Measured, path: Path) -> bool:
    """False, with nothing drawn, if none of that work has been measured."""
    bars = []
    for row, (_, benchmark, ours, theirs) in enumerate(_WORK):
        peer = measured.get(f"{benchmark}-terraform", {})
        runs = [measured.get(benchmark, {}).get(ours)]
        runs += [peer.get(f"{theirs}, {parallelism}") for parallelism in ("best", "default")]
        for slot, (colour, run) in enumerate(zip(_TOOLS.values(), runs, strict=True)):
            if run:
                bars.append((row + (slot - 1) * _BAR, colour, run))
    if not bars:
        return False

    places, colours, figures = zip(*bars, strict=True)
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (key, title) in zip(panels, _PANELS.items(), strict=True):
        values = [run[key] for run in figures]
        drawn = axes.barh(places, values, height=0.9 * _BAR, color=colours)
        axes.bar_label(drawn, list(map(amount, values)), padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.2 * max(values)))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(_WORK)), [work for work, *_ in _WORK])
    panels[0].invert_yaxis()
    figure.suptitle("Against an emulator of GKE. Shorter is better.", fontsize=11)
    key_items = [Patch(color=colour, label=tool) for tool, colour in _TOOLS.items()]
    figure.legend(handles=key_items, loc="outside lower center", ncols=3, frameon=False)
    # A fixed salt and no date, so that the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "tpu-pools", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
    return True
