"""`tpu-pools preview`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from tpu_pools.cli.fleet_options import FleetOptions, selected_stack, shared_options, with_cloud
from tpu_pools.cli.output import AsJson, complain, print_json, say
from tpu_pools.errors import PolicyViolation, SpecError, Unavailable
from tpu_pools.spec.values import counted

if TYPE_CHECKING:
    from tpu_pools.report.plan_data import Review

_Outcome = tuple["Review", Sequence[str], Sequence[str]]
"""The review, the plan's lines, and the warnings."""
_REFUSED, _DELETES = 1, 3


@shared_options
def preview(
    options: FleetOptions,
    destroy: Annotated[
        bool, typer.Option("--destroy", help="Preview `pulumi destroy` instead.")
    ] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")
    ] = False,
    as_json: AsJson = False,
    fail_on_delete: Annotated[
        bool,
        typer.Option("--fail-on-delete", help="Exit 3 if a pool would be deleted, now or later."),
    ] = False,
) -> None:
    """Show what `pulumi up` would do to the pools and the bill.

    Runs `pulumi preview` with the stack's policies, and changes nothing. Exits 1 if a policy
    refuses the change, or if the plan cannot be known.
    """
    from tpu_pools.cli.comment import comment

    if markdown and as_json:
        raise SpecError.at("--markdown", "cannot go with --json; drop one")
    review, lines, warnings = _preview_destroy(options) if destroy else _preview_up(options)
    violations = [f"{it.rule}: {it.message}" for it in review.violations]
    others = [it for it in warnings if it not in violations]
    refusals = [it for it in review.violations if it.level != "advisory"]
    if as_json:
        print_json(_document(review) | {"warnings": list(warnings)})
    elif markdown:
        say("\n".join(comment(review, others)))
    else:
        say("\n".join([*(lines or ["No pool changes."]), *(f"warning: {it}" for it in warnings)]))
    if refusals:
        from tpu_pools.resources.policy_check import refusing

        complain(str(refusing([(it.rule, it.message) for it in refusals])))
        raise typer.Exit(_REFUSED)
    if fail_on_delete and (deleted := sum(it.deletes for it in review.actions)):
        complain(f"this change deletes {counted(deleted)}")
        raise typer.Exit(_DELETES)


def _document(review: "Review") -> dict[str, object]:
    change = review.change
    changes = {"chips_change": change.chips_change, "cost_change": change.cost_change}
    lists = ("actions", "settings", "violations")
    parts = {name: list(map(asdict, getattr(review, name))) for name in lists}
    worst = asdict(review.worst_case)
    about = {"fleets": review.fleets, "plan_is_known": review.plan_is_known}
    return {**about, **asdict(change), **changes, "worst_case": worst, **parts}


def _preview_up(options: FleetOptions) -> _Outcome:
    """Preview the whole stack, as `up` acts on it. `--fleet` is only checked."""
    from tpu_pools.automation import FleetStack
    from tpu_pools.resources.stack_file import StackFile

    if (stack := options.stack or selected_stack(options.cwd)) is None:
        fix = "run it in the project, with --stack NAME"
        raise SpecError.at("--stack", f"a preview runs the stack's program; {fix}")
    try:
        result = FleetStack.select(stack, StackFile.find(stack, options.cwd).root).preview()
    except PolicyViolation as refusal:
        if refusal.result is None:
            raise
        is_known = refusal.result.plan_is_known and bool(refusal.result.fleets)
        result = replace(refusal.result, plan_is_known=is_known)
        return result, result.plan or ["The plan is unknown."] * (not is_known), result.warnings
    if not result.plan_is_known:
        raise Unavailable("\n".join(["the plan is not known for sure", *result.plan]))
    if not result.fleets or options.fleet not in (None, *result.fleets):
        has, fix = ", ".join(result.fleets) or "no fleet", "check the name"
        raise SpecError.at("--fleet" if result.fleets else "--stack", f"{stack} has {has}; {fix}")
    return result, result.plan, result.warnings


def _preview_destroy(options: FleetOptions) -> _Outcome:
    from tpu_pools.provisioner.preview import preview_of_destroy

    seen, mark = with_cloud(*options.or_selected().resolve(), preview_of_destroy), "warning: "
    warnings = [line.removeprefix(mark) for line in seen.lines if line.startswith(mark)]
    return seen.review, [line for line in seen.lines if not line.startswith(mark)], warnings
