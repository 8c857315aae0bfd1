"""A `FleetStatus` for people. Colour only repeats what a word or a symbol says."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.columns import Columns
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tpu_pools.cli.attention import troubles
from tpu_pools.cli.output import amount, inert, table
from tpu_pools.report.status import FleetStatus, PoolStatus, SetStatus
from tpu_pools.spec.durations import roughly
from tpu_pools.spec.values import counted

_LISTED = 6
_LONGEST_TROUBLE = 400
_BAR = 16
_LONGEST_NAME = 24
_FOLDED_NAME = 8
_GROUP = 10
_DISPENSABLE = ("CHIPS", "IDLE $/H", "SHAPE", "IDLE", "NEW", "HELD", "$/H")


class _Symbol(NamedTuple):
    unicode: str
    ascii: str
    style: str


_SYMBOLS = {
    "held": _Symbol("●", "#", "green"),
    "idle": _Symbol("○", "o", "yellow"),
    "retained": _Symbol("◆", "R", "magenta"),
    "drained": _Symbol("◇", "D", "magenta"),
    "creating": _Symbol("+", "+", "cyan"),
    "deleting": _Symbol("-", "-", "blue"),
    "degraded": _Symbol("!", "!", "bold red"),
    "failed": _Symbol("x", "x", "bold red"),
    "missing": _Symbol("·", ".", "dim"),
}
_COLUMNS = {
    "TARGET": ("target", ""),
    "RUN": ("running", ""),
    "NEW": ("creating", "cyan"),
    "FAIL": ("failed", "bold red"),
    "HELD": ("held", "green"),
    "IDLE": ("idle", "yellow"),
    "CHIPS": ("chips", ""),
    "$/H": ("price_per_hour", ""),
    "IDLE $/H": ("idle_price_per_hour", "yellow"),
}


@dataclass(frozen=True)
class StatusView:
    """The screen of `status`, for rich to render. `everything` is its `--all`."""

    fleet: FleetStatus
    everything: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self._heading()
        yield from _section("Needs attention", self._attention())
        if self.fleet.sets:
            yield from ("", self._sets(options.max_width), "")
            yield from self._map(options)
        yield from _section("Reservations", self._reservations(options.ascii_only))
        yield from _section("Teams", self._teams())
        yield from _section("Requests", self._requests())

    def _total(self, field: str) -> float:
        total: float = sum(getattr(each, field) for each in self.fleet.sets.values())
        return total

    def _heading(self) -> Iterator[Text]:
        fleet, total = self.fleet, self._total
        yield Text.assemble(
            (f"Fleet {fleet.fleet}", "bold"),
            (f" on {'/'.join(fleet.cluster.split('/')[1::2])}", "dim"),
            (", being destroyed" if fleet.closing else "", "bold red"),
            (", frozen" if fleet.freezes else "", "bold cyan"),
            (", in an outage" if fleet.outage else "", "bold red"),
        )
        idle = fleet.idle_price_per_hour
        yield Text.assemble(
            f"{counted(int(total('running')), 'pool')}, {counted(int(total('chips')), 'chip')}, ",
            (f"${amount(fleet.price_per_hour)} an hour", "bold"),
            (f", ${amount(idle)} of it idle" if idle else "", "yellow"),
            (f" (list, {fleet.prices_as_of})", "dim"),
        )

    def _sets(self, room: int) -> Table:
        """When space is short the gaps close, names fold, and columns go. No figure is ever cut."""
        sets = self.fleet.sets.values()
        columns = {
            "SET": [Text(inert(each.name), "bold") for each in sets],
            "SHAPE": [Text(each.shape or "removed") for each in sets],
        } | {
            header: [_figure(getattr(each, field), style) for each in sets]
            for header, (field, style) in _COLUMNS.items()
        }
        widths = {header: max(len(header), *map(len, cells)) for header, cells in columns.items()}
        gap = 2 if sum(widths.values()) + 2 * (len(widths) - 1) <= room else 1
        widths["SET"] = min(widths["SET"], _FOLDED_NAME)
        for header in _DISPENSABLE:
            if sum(widths.values()) + gap * (len(widths) - 1) > room:
                del widths[header], columns[header]
        result = table(*columns, numbers=_COLUMNS, gap=gap)
        for column in result.columns[1:]:
            column.no_wrap = True
        for row in zip(*columns.values(), strict=True):
            result.add_row(*row)
        return result

    def _map(self, options: ConsoleOptions) -> Iterator[RenderableType]:
        """One symbol a pool, in groups of ten, and why the set has that target."""

        def symbol(state: str) -> tuple[str, str]:
            chosen = _SYMBOLS[state]
            return chosen.ascii if options.ascii_only else chosen.unicode, chosen.style

        def line(states: Sequence[str]) -> Text:
            groups = _chunks(states, _GROUP)
            return Text(" ").join(Text.assemble(*map(symbol, group)) for group in groups)

        sets = self.fleet.sets
        states = {name: _states(each) for name, each in sets.items()}
        name_width = min(max(map(len, sets)), _LONGEST_NAME)
        room = options.max_width - name_width - 2
        groups = max(1, (room + 1) // (_GROUP + 1))
        per_line = _GROUP * (groups if groups < 5 else groups - groups % 5)
        indent = max((len(line(s)) for s in states.values() if len(s) <= 2 * _GROUP), default=0)

        grid = table("", "")
        grid.columns[0].max_width = name_width
        for name, each in sets.items():
            why = Text(inert(each.why), "dim")
            lines = [line(chunk) for chunk in _chunks(states[name], per_line)] or [Text()]
            if len(lines[0]) <= indent and indent + 2 + len(why) <= room:
                lines[0].pad_right(indent - len(lines[0]) + 2 * bool(indent))
                lines[0].append(why)
            else:
                lines = [*filter(None, lines), why]
            grid.add_row(Text(inert(name), "bold"), Text("\n").join(lines))
        yield grid
        used = {state for each in states.values() for state in each}
        keys = [Text.assemble(symbol(s), (f" {s}", "dim")) for s in _SYMBOLS if s in used]
        if keys:
            yield from ("", Columns(keys, padding=(0, 2)))

    def _reservations(self, ascii_only: bool) -> list[RenderableType]:
        ours, theirs, empty = "#x." if ascii_only else "█▒░"
        rows = table("", "", "")
        rows.columns[1].no_wrap = True
        for key, each in self.fleet.reservations.items():
            _, zone, name = key.split("/", 2)
            # Where the budget is stated, creates that others' use dooms count as used.
            others = each.others or 0
            is_full = each.size is not None and each.running + others >= each.size
            used, size = (each.running, each.size or 0) if is_full else (each.used, each.budget)
            text = f"{used:,} of {size:,} chips{f'; others use {others:,}' * bool(others)}"
            if is_full:
                text = f"full: {text}"
            elif each.idle_price_per_hour:
                text += f"; ${amount(each.idle_price_per_hour)}/h unused"
            filled = max(min(_BAR, _BAR * used // size if size else 0), bool(used))
            rest = (theirs if is_full else empty) * (_BAR - filled)
            rows.add_row(
                Text.assemble(inert(name), (f" {zone}", "dim")),
                Text.assemble((ours * filled, "cyan"), (rest, "dim")),
                Text(text, "bold red" if each.used > each.budget else ""),
            )
        return [rows] if rows.rows else []

    def _teams(self) -> list[RenderableType]:
        numbers = ("CHIPS", "BORROWED", "GUARANTEED", "MAX")
        rows = table("TEAM", "TPU", *numbers, numbers=numbers)
        for it in self.fleet.teams:
            over = "bold red" if it.max is not None and it.used > it.max else ""
            figures = (
                f"{it.borrowed:,}",
                f"{it.guaranteed:,}",
                "" if it.max is None else f"{it.max:,}",
            )
            rows.add_row(Text(inert(it.team)), it.generation, Text(f"{it.used:,}", over), *figures)
        return [rows] if self.fleet.teams else []

    def _requests(self) -> list[RenderableType]:
        numbers = ("SLICES", "PRIORITY", "AGE")
        rows = table("SET", "HOLDER", *numbers, "", numbers=numbers)
        more = 0
        for each in self.fleet.sets.values():
            shown = each.requests if self.everything else each.requests[:_LISTED]
            more += len(each.requests) - len(shown)
            for request in shown:
                rows.add_row(
                    Text(inert(each.name)),
                    Text(inert(request.holder)),
                    f"{request.min}" + (f"..{request.max}" if request.max != request.min else ""),
                    str(request.priority),
                    roughly(request.age),
                    Text("over its team's max", "yellow")
                    if request.over_cap
                    else Text("waiting" if request.waiting else "", "cyan"),
                )
            pending = each.pending if self.everything else each.pending[:_LISTED]
            more += len(each.pending) - len(pending)
            for job in pending:
                pods = Text(counted(job.pods, "pending pod"), "cyan")
                rows.add_row(
                    Text(inert(each.name)), Text(inert(job.name)), "", "", roughly(job.age), pods
                )
        return [rows, *_more(more)] if rows.rows else []

    def _attention(self) -> list[RenderableType]:
        items = list(troubles(self.fleet, name_all=self.everything))
        lines: list[RenderableType] = []
        for subject, reason, step in items if self.everything else items[:_LISTED]:
            line = Text.assemble((inert(subject), "bold"), f": {inert(reason)}")
            if self.everything:
                line.truncate(_LONGEST_TROUBLE, overflow="ellipsis")
                lines += line, *(Text(f"  next: {inert(it)}", "cyan") for it in [step] if it)
            else:
                line.no_wrap, line.overflow = True, "ellipsis"
                lines.append(line)
        if items and not self.everything:
            more = f"and {len(items) - _LISTED:,} more; " * (len(items) > _LISTED)
            lines.append(Text(f"{more}--all has the next steps, and `why NAME` the detail", "dim"))
        return lines


def _section(title: str, body: Sequence[RenderableType]) -> list[RenderableType]:
    return ["", Text(title, "bold"), Padding(Group(*body), (0, 0, 0, 2))] if body else []


def _states(each: SetStatus) -> list[str]:
    states = [_state(pool) for pool in each.pools]
    return states + ["missing"] * (each.target - len(states) + states.count("deleting"))


def _state(pool: PoolStatus) -> str:
    if pool.phase != "ready":
        return pool.phase
    if pool.drained:
        return "drained"
    if pool.idle:
        return "idle"
    return "retained" if pool.retained else "held"


def _chunks(states: Sequence[str], size: int) -> list[Sequence[str]]:
    return [states[start : start + size] for start in range(0, len(states), size)]


def _figure(number: float, style: str) -> Text:
    if not number:
        return Text("0", "dim")
    return Text(amount(number) if isinstance(number, float) else f"{number:,}", style)


def _more(hidden: int) -> list[RenderableType]:
    return [Text(f"and {hidden:,} more; --all shows them", "dim")] if hidden else []
