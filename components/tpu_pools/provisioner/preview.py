"""Previews of `up` and `destroy`. They only read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tpu_pools.errors import CloudError, Problem, SpecError
from tpu_pools.gke.calls import body_problem
from tpu_pools.granting.grants import grants
from tpu_pools.kube.store import no_fleet
from tpu_pools.leasing.holds import as_a_round_would_see
from tpu_pools.model.plan import Disposition, Options, Plan
from tpu_pools.model.reasons import ReservationShort
from tpu_pools.model.snapshot import FleetTaint, Snapshot
from tpu_pools.model.steps import Step
from tpu_pools.model.stored.heartbeat import is_autoscaled
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.declaring import (
    closed,
    declared,
    freeze_against,
    missing_adoptees,
    strays,
    thawed,
)
from tpu_pools.planner.goal import Goal
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.observer import Observer
from tpu_pools.provisioner.placement import check_placement
from tpu_pools.provisioner.reservations import Reservations
from tpu_pools.provisioner.shared_pools import with_slices
from tpu_pools.report.outcome import failure_of_up
from tpu_pools.report.plan_data import Review
from tpu_pools.report.preview import describe_sets, for_new_pools_only
from tpu_pools.report.reasons import words
from tpu_pools.report.review import describe, review_of
from tpu_pools.spec.body import ClusterTraits, node_pool_body
from tpu_pools.spec.fleet import FleetSpec


@dataclass(frozen=True)
class Preview:
    """The plan of an `up` or a `destroy`, as text and as data."""

    lines: list[str]
    plan: Plan | None = None
    """None if the fleet could not be read in full."""
    in_sync: bool = False
    """Whether an `up` would have nothing to do."""
    review: Review = field(default_factory=lambda: Review(plan_is_known=False))


def check_overrides(spec: FleetSpec) -> None:
    """Check each set's raw `nodePool` fields against Google's API types."""
    problems = []
    for name in (name for name, pool_set in spec.sets.items() if pool_set.node_pool):
        body = node_pool_body(spec, name, 0, spec.offers(name)[0], ClusterTraits())
        if problem := body_problem(body):
            fix = "Use the fields of GKE's v1 NodePool."
            problems.append(Problem(f"sets.{name}.nodePool", f"{problem} {fix}"))
    if problems:
        raise SpecError(problems)


async def preview(
    cloud: Cloud, spec: FleetSpec, token: str | None, options: Options, *, take_over: bool
) -> Preview:
    """Plan an `up`. A `token` of None is not known yet, which is not taken for another stack's."""
    await check_placement(cloud.gke, spec)
    try:
        stored = await Observer(cloud).snapshot(spec)
    except CloudError as error:
        return await _without_kubernetes(cloud, spec, options, error)
    before = as_a_round_would_see(stored)
    ours = token or (before.record.token if before.record else "")
    after = declared(before, spec, ours, words, take_over=take_over)
    options = replace(options, strays=strays(after))
    frozen = freeze_against(before, after, words, options)
    planned = plan(thawed(after) if frozen else after, words, options)
    damaged = before.record is not None and before.record.damage
    current = Plan(now=before.now) if damaged else plan(before, words)
    old = before.record.spec if before.record and not damaged else None
    review = review_of(old, spec, planned, current)
    lines = describe(planned, current, review)
    if before.record and not before.record.says(spec):
        lines += for_new_pools_only(before.record.spec, spec, planned)
    if frozen:
        lines.append(f"warning: `up` will be refused: {words(frozen)}")
    lines += (f"warning: {words(short)}" for short in _short_reservations(before, planned))
    lines += (f"warning: {warning}" for warning in missing_adoptees(before, spec))
    if token is None and before.record and not take_over:
        lines.append(f"Fleet {spec.fleet} exists. If another stack made it, `up` will be refused.")

    recorded = (
        before.record is not None and before.record.says(spec) and before.record.token == ours
    )
    settled = not (Goal().remaining(planned) or failure_of_up(planned, {}, waited=True))
    has_drift = any(_corrects_drift(step, before) for step in planned.steps) or _awaits_a_pass(
        stored, before
    )
    if recorded and has_drift and not lines:
        lines.append("No pool changes; leases and taints are brought up to date.")
    in_sync = recorded and settled and not (has_drift or frozen)
    return Preview(lines, planned, in_sync, review)


async def preview_of_destroy(cloud: Cloud) -> Preview:
    """Plan a `destroy`. Pulumi calls no provider to preview a delete, so the CLI calls this."""
    before = as_a_round_would_see(await Observer(cloud).snapshot())
    if before.record is None:
        raise no_fleet(cloud.fleet)
    record, current = closed(before.record), plan(before, words)
    after = replace(before, record=record)
    options = Options(adopt=True, strays=strays(after))
    planned = plan(thawed(after), words, options)
    review = review_of(before.record.spec, record.spec, planned, current)
    lines = describe(planned, current, review)
    if frozen := freeze_against(before, after, words, options):
        lines.append(f"warning: `destroy` will be refused: {words(frozen)}")
    return Preview(lines, planned, review=review)


def _short_reservations(snapshot: Snapshot, planned: Plan) -> Iterator[ReservationShort]:
    """Reservations that lack the chips for the plan. Rounds trust a budget in `chips`."""
    needed: Counter[str | None] = Counter()
    drawn = set[str | None]()
    for set_plan in planned.sets.values():
        for pool in set_plan.having(Disposition.DELETE):
            needed[pool.view.budget] -= pool.view.chips
        for offer in (new.offer for new in set_plan.creates if new.offer.chips is not None):
            needed[offer.budget] += set_plan.spec.shape.chips if set_plan.spec else 0
            drawn.add(offer.budget)
    for key, found in snapshot.reservations.items():
        if key in drawn and needed[key] > (free := found.total - found.in_use):
            yield ReservationShort(key, needed[key], free, found.problem)


def _corrects_drift(step: Step, snapshot: Snapshot) -> bool:
    """Whether a step does more than bookkeeping, which alone is not worth an update."""
    # Closing follows the hosts' readiness, which is no drift either.
    retaints = any(node.taints ^ step.taints != {FleetTaint.CLOSED} for node in step.nodes)
    if step.verb or retaints or step.start_settling or step.forget or step.evict or step.call:
        return True
    old, new = snapshot.leases.get(step.pool), step.lease
    if old is None or new is None:
        return new is not None
    return (
        bool(old.phase.draining) != bool(new.phase.draining)
        or old.facts.dormant != new.facts.dormant
    )


def _awaits_a_pass(stored: Snapshot, revised: Snapshot) -> bool:
    """Whether holds or fences are out of date, and no autoscaler is there to see to that."""
    has_work = grants(stored, revised, words).has_work
    return has_work and not is_autoscaled(stored.heartbeats, stored.now)


async def _without_kubernetes(
    cloud: Cloud, spec: FleetSpec, options: Options, cause: CloudError
) -> Preview:
    """A preview from GKE alone, which takes every pool for idle."""
    try:
        pools = await with_slices(cloud, await cloud.gke.pools(), [spec], {}, False)
        reservations = await Reservations(cloud).read([spec], pools)
    except CloudError as error:
        return Preview([f"The plan is unknown: {error}"])
    idle = {
        name: PoolLease(pool=name, set="")
        for name, pool in pools.items()
        if pool.set_in(spec.fleet)
    }
    gke_only = Snapshot(now=0.0, record=None, pools=pools, leases=idle, reservations=reservations)
    after = declared(gke_only, spec, "", words, take_over=False)
    lines = describe_sets(plan(after, words, options), Plan(now=0.0))
    return Preview(
        [f"Holders are unknown, so this plan takes every pool for idle: {cause}", *lines]
    )
