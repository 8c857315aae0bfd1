"""A `FleetStatus` for people. Colour only repeats what a word or a symbol says."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.columns import Columns
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tpu_pools.cli.output import age, inert, table
from tpu_pools.model.reasons import Outdated
from tpu_pools.report.status import FleetStatus, PoolStatus, SetStatus
from tpu_pools.spec.values import counted

_LISTED = 6
_NAMED = 3
_BAR = 20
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
    fleet: FleetStatus
    everything: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self._heading()
        if self.fleet.sets:
            yield from ("", self._sets(options.max_width), "")
            yield from self._map(options)
        sections = {
            "Reservations": self._reservations(options.ascii_only),
            "Teams": self._teams(),
            "Requests": self._requests(),
            "Needs attention": self._attention(),
        }
        for title, body in sections.items():
            if body:
                yield from ("", Text(title, "bold"), Padding(Group(*body), (0, 0, 0, 2)))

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
            (f"${_money(fleet.price_per_hour)} an hour", "bold"),
            (f", ${_money(idle)} of it idle" if idle else "", "yellow"),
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
        full, empty = "#." if ascii_only else "█░"
        rows = table("", "", "")
        rows.columns[1].no_wrap = True
        for key, each in self.fleet.reservations.items():
            _, zone, name = key.split("/", 2)
            filled = min(_BAR, _BAR * each.used // each.budget if each.budget else 0)
            filled = max(filled, bool(each.used))
            others = f"; others use {each.others:,}" if each.others else ""
            if each.idle_price_per_hour:
                others += f"; ${_money(each.idle_price_per_hour)}/h unused"
            rows.add_row(
                Text.assemble(inert(name), (f" {zone}", "dim")),
                Text.assemble((full * filled, "cyan"), (empty * (_BAR - filled), "dim")),
                Text(
                    f"{each.used:,} of {each.budget:,} chips{others}",
                    "bold red" if each.used > each.budget else "",
                ),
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
                    age(request.age),
                    Text("over its team's max", "yellow")
                    if request.over_cap
                    else Text("waiting" if request.waiting else "", "cyan"),
                )
        return [rows, *_more(more)] if rows.rows else []

    def _attention(self) -> list[RenderableType]:
        warnings = [("warning", warning, None) for warning in self.fleet.warnings]
        first = len(self.fleet.freezes) + self.fleet.outage  # These explain what follows.
        items = [
            *warnings[:first],
            *(item for each in self.fleet.sets.values() for item in _set_troubles(each)),
            *self._pod_troubles(),
            *self._pool_troubles(),
            *warnings[first:],
        ]
        if self.fleet.lacks_autoscaler:
            start = "start `tpu-pools autoscale`"
            items.insert(
                first,
                ("no autoscaler is alive", "demand, schedules and preemption stand still", start),
            )
        shown = items if self.everything else items[:_LISTED]
        lines: list[RenderableType] = []
        for subject, reason, step in shown:
            detail = Text.assemble(
                inert(reason), (f"\nnext: {inert(step)}" if step else "", "cyan")
            )
            lines += Text(inert(subject), "bold"), Padding(detail, (0, 0, 0, 2))
        return [*lines, *_more(len(items) - len(shown))]

    def _pod_troubles(self) -> Iterator[tuple[str, str, str | None]]:
        for each in self.fleet.unplaced:
            if each.reason not in self.fleet.warnings:
                subject = ", ".join(each.pods) if self.everything else _some(each.pods)
                yield f"pod {subject}", each.reason, f"`tpu-pools why {each.pods[0]}`"

    def _pool_troubles(self) -> Iterator[tuple[str, str, str | None]]:
        """Pools with the same trouble are told together, and the broken ones first."""
        pools = [pool for each in self.fleet.sets.values() for pool in each.pools]
        alike: dict[tuple[str, str], list[PoolStatus]] = defaultdict(list)
        for pool in sorted(pools, key=lambda pool: pool.phase not in ("failed", "degraded")):
            if pool.reason and (pool.next_step or pool.wanted_back == Outdated.kind):
                alike[pool.reason, (pool.next_step or "").replace(pool.name, "POOL")].append(pool)
        for (reason, step), group in alike.items():
            names = [pool.name for pool in group]
            subject = ", ".join(names) if self.everything else _some(names)
            yield subject, reason, step if len(group) > 1 else group[0].next_step


def _some(names: Sequence[str]) -> str:
    if len(names) <= _NAMED:
        return ", ".join(names)
    return f"{names[0]} and {len(names) - 1} more"


def _set_troubles(each: SetStatus) -> Iterator[tuple[str, str, str | None]]:
    # A set that is merely growing has nothing wrong with it.
    if each.problems and (each.failed or each.running + each.creating < each.target):
        step = "`tpu-pools reconcile`, unless `autoscale` is running"
        if each.retry_in is not None:
            step = f"a round tries again in {age(each.retry_in)}, and `pulumi up` at once"
        yield f"{each.name} has {each.running} of {each.target}", "; ".join(each.problems), step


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
    return Text(_money(number) if isinstance(number, float) else f"{number:,}", style)


def _money(dollars: float) -> str:
    return f"{dollars:.2f}" if 0 < dollars < 10 else f"{dollars:,.0f}"


def _more(hidden: int) -> list[RenderableType]:
    return [Text(f"and {hidden:,} more; --all shows them", "dim")] if hidden else []
