"""The first stage: from a snapshot to one view of each pool and each set."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tpu_pools.leasing import recovery, transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model import reasons
from tpu_pools.model.grouping import group_by
from tpu_pools.model.plan import Options, PoolPlan
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.reasons import Reason, Wording
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Backoff, Notes
from tpu_pools.model.stored.freeze import Freeze, Write, against
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import Budget, DeclaredSet, FleetView, PoolView, RemovedSet
from tpu_pools.planner import readiness
from tpu_pools.planner.adoption import adoption_refusal
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.failures import (
    in_force,
    with_failed_calls,
    with_failed_pools,
    with_preemptions,
)
from tpu_pools.planner.joining import listed_pool, unanswered_create
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.cluster_checks import version_problem
from tpu_pools.spec.fleet import FleetSpec


def observe(
    snapshot: Snapshot,
    record: Record,
    words: Wording,
    options: Options,
    at_rest: Mapping[str, PoolPlan],
) -> FleetView:
    fleet, now = record.spec, snapshot.now
    joined = list(_our_pools(snapshot, record, at_rest))
    outage = readiness.outage(fleet, [it for it in joined if not it.is_shared], now)
    calm_since = snapshot.notes.calm_since
    calm_since = None if outage else now if calm_since is None else calm_since

    pending = list(snapshot.pending.values())
    views = {view.name: view for view in joined}
    fresh = [view for view in joined if view.name not in at_rest]
    for view in fresh:
        view = readiness.with_pod_wait(fleet, view, pending)
        views[view.name] = readiness.with_health(fleet, view, calm_since, now, words)
    orphans = [lease for name, lease in snapshot.leases.items() if name not in views]

    slices = (view for view in views.values() if not view.is_shared)
    managed = (view for view in fresh if options.adopt or not view.adopting)
    notes = replace(snapshot.notes, calm_since=calm_since, damage=None)
    notes = with_failed_calls(notes, fleet, managed, now)
    notes = with_preemptions(notes, fleet, slices, now, words)
    notes = with_failed_pools(notes, fleet, views.values(), orphans, now)

    asks = [request for request in snapshot.asks if not request.once]
    chips = budgets(fleet, snapshot, views.values())
    return replace(
        by_set(snapshot, record, views.values(), asks, chips, notes, options, at_rest),
        orphans=orphans,
        missing={
            lease.pool: current
            for lease in orphans
            if snapshot.nodes_of.get(lease.pool) and lease.pool not in snapshot.pools
            if not _has_left_with_its_pool(lease, snapshot)
            if options.force.isdisjoint((lease.pool, lease.node_pool, lease.set))
            if (current := _current(lease, snapshot, record)).in_use
        },
        outage=outage,
    )


def by_set(
    snapshot: Snapshot,
    record: Record,
    views: Collection[PoolView],
    asks: Iterable[AskLease],
    chips: Mapping[str, Budget],
    notes: Notes,
    options: Options,
    at_rest: Container[str] = (),
) -> FleetView:
    """Sort pools' views and asks into their sets. Grant passes build their view with this too."""
    fleet, now = record.spec, snapshot.now
    pools = group_by((it for it in views if not it.is_shared), lambda view: view.lease.set)
    shared = group_by((it for it in views if it.is_shared), lambda view: view.lease.set)
    requests = group_by((it for it in asks if it.wants(now)), lambda ask: ask.set)

    def backoffs(name: str) -> Mapping[str, Backoff]:
        if not notes.failures:
            return {}
        as_of = now if fleet.wait_for_capacity else options.backoffs_as_of or now
        return in_force(notes, fleet, name, pools[name] + shared[name], as_of)

    declared = {
        name: DeclaredSet(
            name=name,
            spec=fleet.sets[name].at(now),
            changed=[view for view in pools[name] if view.name not in at_rest],
            offers=fleet.offers(name),
            pools=pools[name],
            shared=shared[name],
            asks=requests[name],
            backoffs=backoffs(name),
            unusable=_unusable(fleet, name, snapshot.traits, chips, snapshot.writer.frozen(now)),
            rolling_from=notes.rolling.get(name, 0),
        )
        for name in sorted(fleet.sets, key=lambda name: (-fleet.sets[name].priority, name))
    }
    removed = {
        name: RemovedSet(
            name=name,
            pools=pools[name],
            shared=shared[name],
            backoffs=backoffs(name),
            last=record.removed.get(name),
            skipped=not (record.knows(name) or name in options.strays),
        )
        for name in list(pools | shared)
        if name not in declared
    }
    recovering = recovery.recovering_until(snapshot.leases.values(), fleet.limits, now)
    return FleetView(
        snapshot=snapshot,
        record=record,
        declared=declared,
        removed=removed,
        recovering=reasons.Recovering(recovering) if recovering else None,
        quotas=Quotas(record, [view.lease for view in views]),
        budgets=chips,
        notes=notes,
    )


def _has_left_with_its_pool(lease: PoolLease, snapshot: Snapshot) -> bool:
    pool = snapshot.pools.get(lease.parent or "")
    return pool is not None and not pool.is_shared


def _current(lease: PoolLease, snapshot: Snapshot, record: Record) -> PoolLease:
    ttl = Ttl.of(record.last_spec(lease.set))
    return transitions.observe(lease, snapshot.pods_on(lease.pool), snapshot.now, ttl)


def _our_pools(
    snapshot: Snapshot, record: Record, at_rest: Mapping[str, PoolPlan]
) -> Iterator[PoolView]:
    """A view of each pool of the fleet, including those of sets that the record does not know."""
    fleet, now = record.spec, snapshot.now
    calls = {call.pool for call in snapshot.writer.unanswered_at(now) if not call.creates}
    adopters = {pool: name for name, spec in fleet.sets.items() for pool in spec.adopt}
    shared: dict[str | None, PoolView] = {}
    # Shared pools come before their slices, which are ours if they are.
    for pool in sorted(snapshot.pools.values(), key=lambda it: (not it.is_shared, it.name)):
        if (name := pool.name) in at_rest:
            yield at_rest[name].view
            continue
        parent, nodes = shared.get(pool.parent), snapshot.nodes_of.get(name, ())
        set_name = parent.lease.set if parent else pool.set_in(fleet.fleet)
        if not set_name and name in adopters:
            refusal = adoption_refusal(fleet, adopters[name], pool, len(nodes))
            set_name = None if refusal else adopters[name]
        if set_name is not None:
            seen = ((), ()) if pool.is_shared else (nodes, snapshot.pods_on(name))
            stored = snapshot.leases.get(name)
            yield (view := listed_pool(record, set_name, pool, stored, *seen, now, calls, parent))
            shared |= {name: view} if pool.is_shared else {}

    unanswered = {call.pool for call in snapshot.writer.unanswered_at(now) if call.creates}
    for name in sorted((unanswered & snapshot.leases.keys()) - snapshot.pools.keys()):
        yield unanswered_create(fleet, snapshot.leases[name])


def _unusable(
    fleet: FleetSpec,
    name: str,
    traits: ClusterTraits,
    chips: Mapping[str, Budget],
    freezes: Sequence[Freeze],
) -> Mapping[str, Reason]:
    offers = fleet.offers(name)
    if freeze := against(freezes, name, Write.CREATES):
        return {offer.key: reasons.Frozen(freeze) for offer in offers}
    if traits.valid_versions and (problem := version_problem(fleet.sets[name].version, traits)):
        return {offer.key: reasons.VersionWithdrawn(name, problem) for offer in offers}
    problems = {offer.key: chips[offer.budget].problem for offer in offers if offer.budget}
    return {
        key: reasons.ReservationUnusable(problem) for key, problem in problems.items() if problem
    }
