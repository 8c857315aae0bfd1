"""The page's charts, as SVG. Matplotlib escapes their text."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from typing import Any

import matplotlib
import numpy
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path

from tpu_pools.model.stored.ledger import DAY, HistoryEvent
from tpu_pools.report.page.past import Past, Reservation, levels
from tpu_pools.report.timeline import Span
from tpu_pools.spec.names import by_number
from tpu_pools.spec.values import clipped

_WIDTH, _ROW, _MOST_NAMED, _MOST_SHAPES = 10.5, 0.18, 40, 3000
"""Two sizes in inches, and two counts. Beyond `_MOST_SHAPES`, a chart is rasterized."""
_CAPACITIES = {"reservation": "#c9ddf2", "on-demand": "#d9d9d9", "spot": "#fde3b3"}
_CAPACITIES |= {"flex-start": "#d5ead0"}
_TEAMS = ("#1f5fa8", "#1b7f5c", "#7a4a9e", "#9a6212", "#0f7f93", "#a8436f", "#55651f")
_OTHERS, _IDLE, _BAD = "#555555", "#e3b341", "#d1242f"
_MARKS = {"stockout": "x", "spot preemption": "v", "preempted job": "o"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "date.converter": "concise",
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.borderaxespad": 0,
}


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph")  # The browser has fonts of its own.
        yield


def chips(past: Past) -> Markup:
    axes = _over_time(past, 1.9)
    for spans, colour, label in ((past.running, _IDLE, "idle"), (past.used, _TEAMS[0], "in use")):
        times, amounts = zip(*levels(spans, (past.start, past.end)), strict=True)
        shape = axes.fill_between([it / DAY for it in times], amounts, step="post", label=label)
        shape.set(color=colour, linewidth=0, rasterized=len(times) > _MOST_SHAPES)
    axes.set(ylabel="chips", ylim=(0, None))
    return _svg(axes)


def slices(past: Past) -> Markup:
    """A row for each slice: a pale band for its capacity, and a bar for each job."""
    marked = [it for it in past.incidents if it.kind in _MARKS]
    events = [*(it.first for it in past.running), *(e for it in marked for e in it.events)]
    names = {_slice_of(it) for it in (*events, *(it.first for it in past.used))}
    rows = {it: row for row, it in enumerate(sorted(names, key=lambda it: [*map(by_number, it)]))}
    is_named = len(rows) <= _MOST_NAMED
    axes = _over_time(past, 1.0 + _ROW * max(2, min(len(rows), _MOST_NAMED)))

    def draw(spans: Sequence[Span], half: float, colour: Callable[[Span], str]) -> None:
        """Draw one path for each colour, which is many times faster than a shape for each span."""
        boxes = defaultdict(list)
        for it in spans:
            row = rows[_slice_of(it.first)]
            boxes[colour(it)].append((it.start / DAY, it.end / DAY, row - half, row + half))
        for name, edges in boxes.items():
            corners = numpy.array(edges)[:, [(0, 2), (0, 3), (1, 3), (1, 2)]]
            shape = PathPatch(Path.make_compound_path_from_polys(corners), fc=name, ec="white")
            shape.set(lw=0.3 * is_named, rasterized=len(spans) > _MOST_SHAPES, snap=False)
            axes.add_artist(shape)

    def kind(span: Span) -> str:
        return (span.first.capacity or "").partition("/")[0]

    hours = defaultdict[str | None, float](float)
    for it in past.used:
        hours[it.first.team] += (it.end - it.start) * (it.first.chips or 1)
    teams = dict(zip(sorted(hours, key=lambda it: -hours[it]), _TEAMS, strict=False))
    draw(past.running, 0.46 if is_named else 0.5, lambda it: _CAPACITIES.get(kind(it), "#eeeeee"))
    draw(past.used, 0.32 if is_named else 0.5, lambda it: teams.get(it.first.team, _OTHERS))
    for it in past.used if is_named else ():
        if (room := int(150 * (it.end - it.start) / (past.end - past.start))) >= 6:
            at = (it.start + it.end) / 2 / DAY, rows[_slice_of(it.first)]
            text = _label((it.first.holder or "").split("/", 1)[-1], room - 1)
            axes.text(*at, text, color="white", size=6.5, ha="center", va="center_baseline")
    kinds = set(map(kind, past.running))
    legend: list[Any] = [Patch(color=c, label=it) for it, c in _CAPACITIES.items() if it in kinds]
    legend += (Patch(color=colour, label=_label(team, 24)) for team, colour in teams.items())
    legend += [Patch(color=_OTHERS, label="other teams")] * (len(hours) > len(teams))
    for name, marker in _MARKS.items():
        if own := [event for it in marked if it.kind == name for event in it.events]:
            points = [it.time / DAY for it in own], [rows[_slice_of(it)] for it in own]
            marks: Any = {"ms": 5 if is_named else 3.5, "rasterized": len(own) > _MOST_SHAPES}
            legend += axes.plot(*points, marker, color=_BAD, label=name, clip_on=False, **marks)
    if is_named:
        axes.set_yticks(range(len(rows)), [_label(pool, 24) for _, pool in rows])
    else:
        # Each set is named at its first row, as far as there is room.
        firsts, ticks, free = {name: row for (name, _), row in reversed(rows.items())}, {}, 0.0
        for name, row in reversed(firsts.items()):
            if row >= free:
                ticks[name], free = row, row + len(rows) / _MOST_NAMED
        axes.set_yticks(list(ticks.values()), [_label(it, 24) for it in ticks], va="top")
    axes.set_ylim(max(1, len(rows)) - 0.5, -0.5)
    return _svg(axes, legend)


def reservation(past: Past, reserved: Reservation) -> Markup:
    axes = _over_time(past, 2.1)
    edges = [it.start / DAY for it in reserved.days] + [past.end / DAY]
    peaks, means = [it.peak for it in reserved.days], [it.mean for it in reserved.days]
    axes.stairs(peaks, edges, fill=True, color="#c9ddf2", label="day's peak")
    axes.stairs(means, edges, fill=True, color=_TEAMS[0], label="day's mean")
    if reserved.size is not None:
        axes.axhline(
            reserved.size, color=_BAD, linestyle="--", label=f"size now, {reserved.size:,}"
        )
    axes.set(ylabel="chips in use", ylim=(0, 1.08 * max(reserved.peak, reserved.size or 0, 1)))
    return _svg(axes)


def _slice_of(event: HistoryEvent) -> tuple[str, str]:
    return event.set or "", event.pool or ""


def _over_time(past: Past, height: float) -> Axes:
    """Axes over the period. The margins are fixed, so that the charts' times line up."""
    figure = Figure((_WIDTH, height))
    axes = figure.add_axes((0.14, 0.4 / height, 0.845, 1 - 0.85 / height))
    axes.xaxis_date(UTC)
    axes.set_xlim(past.start / DAY, past.end / DAY)
    return axes


def _label(name: str | None, most: int) -> str:
    return clipped("".join(c if c.isprintable() else "?" for c in name or ""), most)


def _svg(axes: Axes, legend: Sequence[Any] | None = None) -> Markup:
    if handles := axes.get_legend_handles_labels()[0] if legend is None else legend:
        labels = [str(it.get_label()) for it in handles]
        axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=8)
    text, nothing = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.figure.savefig(text, format="svg", dpi=200, metadata=nothing)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
