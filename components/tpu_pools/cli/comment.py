"""A preview as Markdown, for a pull request. What matters most comes first."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from tpu_pools.cli.output import inert
from tpu_pools.report.plan_data import Action, Review, Totals
from tpu_pools.report.review import totals
from tpu_pools.spec.values import clipped

_NAMED, _LONGEST_CELL = 4, 300
_LONGEST_TABLE = 12_000
"""In characters. GitHub refuses a comment of over 65,536."""


def comment(review: Review, warnings: Sequence[str]) -> Iterator[str]:
    yield f"### Fleet {', '.join(map(_code, review.fleets))}"
    violations = (
        ("warns" if it.level == "advisory" else "**refuses**", _code(it.rule), _code(it.message))
        for it in sorted(review.violations, key=lambda it: it.level == "advisory")
    )
    yield from _table(("Policy", "Rule", "Why"), list(violations))
    if not review.plan_is_known:
        yield from ("", "The plan for the pools is not known.")
        return
    yield from _table(("", "Chips", "USD an hour"), [_total(*it) for it in totals(review)])
    yield from _table(("Set", "Action", "Pools", "Why"), list(_actions(review.actions)))
    if not review.actions:
        yield from ("", "No pool changes now.")
    settings = [(_code(it.path), _value(it.before), _value(it.after)) for it in review.settings]
    yield from _table(("Key", "Before", "After"), settings)
    yield from _table(("Warning",), [(_code(it),) for it in warnings])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from ("", f"| {' | '.join(header)} |", "|---" * len(header) + "|")
    room = _LONGEST_TABLE
    for number, line in enumerate(f"| {' | '.join(row)} |" for row in rows):
        if (room := room - len(line)) < 0:
            yield from ("", f"And {len(rows) - number:,} more rows; `--json` has them all.")
            return
        yield line


def _total(label: str, it: Totals | float) -> tuple[str, str, str]:
    if not isinstance(it, Totals):
        return label, "", f"{it:,.2f}"
    return (
        label,
        f"{it.chips_before:,} → {it.chips_after:,} ({it.chips_change:+,})",
        f"{it.cost_before:,.2f} → {it.cost_after:,.2f} (**{it.cost_change:+,.2f}**)",
    )


def _actions(actions: Sequence[Action]) -> Iterator[tuple[str, str, str, str]]:
    def alike(action: Action) -> tuple[bool, str, str, str]:
        return not action.deletes, action.set, action.verb, action.reason

    for group in (list(it) for _, it in groupby(sorted(actions, key=alike), key=alike)):
        first, names = group[0], [_code(it.pool) for it in group[:_NAMED] if it.pool]
        if more := len(group) - len(names):
            names.append(f"{more} more")
        verb = first.verb
        if first.deletes:
            verb = f"**{verb if verb in ('delete', 'roll', 'repair') else 'delete later'}**"
        yield _code(first.set), verb, ", ".join(names), _code(first.reason)


def _value(value: object) -> str:
    return "" if value is None else _code(json.dumps(value, ensure_ascii=False))


def _code(text: str) -> str:
    """The text as a code span, in which nothing is a link, a mention or HTML."""
    text = clipped(text, _LONGEST_CELL)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (len(fence) > 1)
    return text and fence + padding + inert(text).replace("|", r"\|") + padding + fence
