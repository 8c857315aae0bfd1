"""What declaring a fleet would do. It only reads."""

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
    lines: list[str]
    plan: Plan | None = None
    """None if the fleet could not be read in full."""
    in_sync: bool = False
    """Whether an `up` would have nothing to do."""
    review: Review = field(default_factory=lambda: Review(plan_is_known=False))


def check_overrides(spec: FleetSpec) -> None:
    """Try each set's raw `nodePool` fields on Google's API types."""
    problems = [
        Problem(f"sets.{name}.nodePool", f"{problem} Use the fields of GKE's v1 NodePool.")
        for name, pool_set in spec.sets.items()
        if pool_set.node_pool
        if (
            problem := body_problem(
                node_pool_body(spec, name, 0, spec.offers(name)[0], ClusterTraits())
            )
        )
    ]
    if problems:
        raise SpecError(problems)


async def preview(
    cloud: Cloud, spec: FleetSpec, token: str | None, options: Options, *, take_over: bool
) -> Preview:
    """`token` is None while it is unknown, which is not taken to mean another stack."""
    observer = Observer(cloud)
    await check_placement(cloud.gke, spec)
    try:
        stored = await observer.snapshot(spec)
    except CloudError as error:
        return await _without_kubernetes(cloud, observer, spec, options, error)
    before = as_a_round_would_see(stored)
    ours = token or (before.record.token if before.record else "")
    after = declared(before, spec, ours, words, take_over=take_over)
    options = replace(options, strays=strays(after))
    frozen = freeze_against(before, after, words, options)
    outlook = plan(thawed(after) if frozen else after, words, options)
    damaged = before.record is not None and before.record.damage
    as_it_is = Plan(now=before.now) if damaged else plan(before, words)
    old = before.record.spec if before.record and not damaged else None
    review = review_of(old, spec, outlook, as_it_is)
    lines = describe(outlook, as_it_is, review)
    if before.record and not before.record.says(spec):
        lines += for_new_pools_only(before.record.spec, spec, outlook)
    if frozen:
        lines.append(f"warning: `up` will be refused: {words(frozen)}")
    lines += (f"warning: {words(short)}" for short in _short_reservations(before, outlook))
    lines += (f"warning: {warning}" for warning in missing_adoptees(before, spec))
    if token is None and before.record and not take_over:
        lines.append(f"Fleet {spec.fleet} exists. If another stack made it, `up` will be refused.")

    recorded = (
        before.record is not None and before.record.says(spec) and before.record.token == ours
    )
    settled = not (Goal().remaining(outlook) or failure_of_up(outlook, {}, waited=True))
    mends = any(_mends(step, before) for step in outlook.steps) or _awaits_a_pass(stored, before)
    if recorded and mends and not lines:
        lines.append("No pool changes; leases and taints are brought up to date.")
    in_sync = recorded and settled and not (mends or frozen)
    return Preview(lines, outlook, in_sync, review)


async def preview_of_destroy(cloud: Cloud) -> Preview:
    """Pulumi calls no provider when it previews a delete, so this is asked for apart from it."""
    before = as_a_round_would_see(await Observer(cloud).snapshot())
    if before.record is None:
        raise no_fleet(cloud.fleet)
    record, as_it_is = closed(before.record), plan(before, words)
    after = replace(before, record=record)
    options = Options(adopt=True, strays=strays(after))
    outlook = plan(thawed(after), words, options)
    review = review_of(before.record.spec, record.spec, outlook, as_it_is)
    lines = describe(outlook, as_it_is, review)
    if frozen := freeze_against(before, after, words, options):
        lines.append(f"warning: `destroy` will be refused: {words(frozen)}")
    return Preview(lines, outlook, review=review)


def _short_reservations(snapshot: Snapshot, outlook: Plan) -> Iterator[ReservationShort]:
    """A budget in `chips` is the stack's own word, which rounds do not check against Compute."""
    needed: Counter[str | None] = Counter()
    drawn = set[str | None]()
    for each in outlook.sets.values():
        for pool in each.having(Disposition.DELETE):
            needed[pool.view.budget] -= pool.view.chips
        for offer in (new.offer for new in each.creates if new.offer.chips is not None):
            needed[offer.budget] += each.spec.shape.chips if each.spec else 0
            drawn.add(offer.budget)
    for key, found in snapshot.reservations.items():
        if key in drawn and needed[key] > (free := found.total - found.in_use):
            yield ReservationShort(key, needed[key], free, found.problem)


def _mends(step: Step, snapshot: Snapshot) -> bool:
    """Whether a step is more than a note of how things stand, which is not worth an update."""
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
    return grants(stored, revised, words).has_work and not is_autoscaled(
        stored.heartbeats, stored.now
    )


async def _without_kubernetes(
    cloud: Cloud, observer: Observer, spec: FleetSpec, options: Options, cause: CloudError
) -> Preview:
    try:
        pools = await with_slices(cloud, await cloud.gke.pools(), [spec], {}, False)
        reservations = await observer.reservations([spec], pools)
    except CloudError as error:
        return Preview([f"The plan is unknown: {error}"])
    idle = {
        name: PoolLease(pool=name, set="")
        for name, pool in pools.items()
        if pool.set_in(spec.fleet)
    }
    blind = Snapshot(now=0.0, record=None, pools=pools, leases=idle, reservations=reservations)
    after = declared(blind, spec, "", words, take_over=False)
    lines = describe_sets(plan(after, words, options), Plan(now=0.0))
    return Preview(
        [f"Holders are unknown, so this plan takes every pool for idle: {cause}", *lines]
    )
