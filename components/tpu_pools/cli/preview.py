"""`tpu-pools preview`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from tpu_pools.cli.fleet_options import FleetOptions, shared_options
from tpu_pools.cli.output import AsJson, inert, print_json, say
from tpu_pools.errors import SpecError, Unavailable

if TYPE_CHECKING:
    from tpu_pools.report.plan_data import Action, Change

_Outcome = tuple[Sequence[str], Sequence[str], Sequence["Action"], "Change"]
"""The lines, the warnings, the actions and the change."""
_NAMED, _MOST_ROWS = 4, 100


@shared_options
def preview(
    options: FleetOptions,
    destroy: Annotated[bool, typer.Option("--destroy", help="Of `destroy`, not `up`.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="For a pull request.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what `pulumi up` would do to the pools, and to the bill. Changes nothing."""
    if markdown and as_json:
        raise SpecError.at("--markdown", "cannot go with --json; drop one")
    options = options.or_selected()
    fleet, _ = options.resolve()
    lines, warnings, actions, change = _of_destroy(options) if destroy else _of_up(options)
    if as_json:
        totals = asdict(change) | {
            "chips_change": change.chips_change,
            "cost_change": change.cost_change,
        }
        print_json({"actions": list(map(asdict, actions)), **totals, "warnings": list(warnings)})
    elif markdown:
        say("\n".join(_markdown(fleet, actions, change, warnings)))
    else:
        say("\n".join([*(lines or ["No pool changes."]), *(f"warning: {it}" for it in warnings)]))


def _of_up(options: FleetOptions) -> _Outcome:
    from tpu_pools.automation import FleetStack

    result = FleetStack.select(options.required_stack(), options.stack_file().root).preview()
    if not result.plan_is_known:
        raise Unavailable("\n".join(["the plan is not known for sure", *result.plan]))
    return result.plan, result.warnings, result.actions, result.change


def _of_destroy(options: FleetOptions) -> _Outcome:
    import asyncio

    from tpu_pools.provisioner.cloud import Cloud
    from tpu_pools.provisioner.preview import Preview, preview_of_destroy
    from tpu_pools.report.preview import actions_of

    async def look() -> Preview:
        async with Cloud(*options.resolve()) as cloud:
            return await preview_of_destroy(cloud)

    seen, mark = asyncio.run(look()), "warning: "
    assert seen.plan
    warnings = [line.removeprefix(mark) for line in seen.lines if line.startswith(mark)]
    lines = [line for line in seen.lines if not line.startswith(mark)]
    return lines, warnings, actions_of(seen.plan), seen.change


def _markdown(
    fleet: str, actions: Sequence["Action"], change: "Change", warnings: Sequence[str]
) -> Iterator[str]:
    def alike(action: "Action") -> tuple[str, str, str]:
        return action.set, action.verb, action.reason

    sign = "-" if change.cost_change < 0 else "+"
    yield from (f"### Fleet {_code(fleet)}", "")
    yield (
        f"{change.chips_before:,} → {change.chips_after:,} chips ({change.chips_change:+,}), "
        f"{change.cost_before:,.2f} → {change.cost_after:,.2f} USD an hour "
        f"(**{sign}{abs(change.cost_change):,.2f}**)"
    )
    groups = [list(group) for _, group in groupby(sorted(actions, key=alike), key=alike)]
    groups.sort(key=lambda group: not group[0].deletes)
    yield from (
        ("", "| Set | Action | Pools | Why |", "|---|---|---|---|")
        if groups
        else ("", "No pool changes.")
    )
    for group in groups[:_MOST_ROWS]:
        first, names = group[0], [_code(it.pool) for it in group[:_NAMED] if it.pool]
        more = len(group) - len(names)
        pools = ", ".join(names + [f"{more} more"] * bool(more))
        verb = f"**{first.verb}**" if first.deletes else first.verb
        yield f"| {_code(first.set)} | {verb} | {pools} | {_code(first.reason)} |"
    if hidden := sum(map(len, groups[_MOST_ROWS:])):
        yield from ("", f"And {hidden:,} more actions; `--json` has them all.")
    for warning in warnings:
        yield from ("", f"> **Warning:** {_code(warning)}")


def _code(text: str) -> str:
    """Inside a code span, nothing is a link, a mention or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (len(fence) > 1)
    return text and fence + padding + inert(text).replace("|", r"\|") + padding + fence
