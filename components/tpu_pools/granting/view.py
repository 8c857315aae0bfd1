"""The fleet as its Leases and nodes show it, so that a grant waits for no call to GKE."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tpu_pools.leasing import transitions
from tpu_pools.model import reasons
from tpu_pools.model.plan import Options
from tpu_pools.model.snapshot import Node, Snapshot, is_ready
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Cause, Failure
from tpu_pools.model.stored.pool_lease import PoolLease, State
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.observe import by_set
from tpu_pools.planner.readiness import down_at
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import pool_index

_OUTDATED = (reasons.SettingChanged(None),)


def view_of(
    snapshot: Snapshot,
    leases: Iterable[PoolLease],
    nodes: Mapping[str, Sequence[Node]],
    asks: Iterable[AskLease],
) -> FleetView:
    """The view for a grant pass. Facts from GKE and Compute are as the last round noted them."""
    assert snapshot.record
    spec, notes = snapshot.record.spec, snapshot.notes
    views = [_pool(snapshot, spec, lease, nodes.get(lease.pool, ())) for lease in leases]
    chips = budgets(spec, snapshot, views)
    fleet = by_set(snapshot, snapshot.record, views, asks, chips, notes, Options())
    declared = dict(fleet.declared)
    for name in notes.obstacles.keys() & declared.keys():
        for why in map(reasons.noted, notes.obstacles[name]):
            if isinstance(why, reasons.VersionWithdrawn):
                closed = {offer.key: why for offer in declared[name].offers}
                declared[name] = replace(declared[name], unusable=closed)
    return replace(fleet, declared=declared)


def _pool(
    snapshot: Snapshot, spec: FleetSpec, stored: PoolLease, nodes: Sequence[Node]
) -> PoolView:
    is_returning = stored.phase.state == State.RETURNING
    lease, facts = transitions.undo_return(stored) if is_returning else stored, stored.facts
    offers = spec.offers(lease.set) if lease.set in spec.sets else ()
    offer = next((it for it in offers if it.key == facts.entry), None)
    has_run = nodes or facts.ready_at or facts.dormant or facts.unready_since is not None
    index = pool_index(spec.fleet, lease.set, lease.pool)
    is_misshapen = bool(offers) and facts.chips not in (0, spec.sets[lease.set].shape.chips)
    view = PoolView(
        name=lease.pool,
        pool=None,
        status="RUNNING" if has_run else "PROVISIONING",
        stored=stored,
        lease=lease,
        offer=offer,
        index=lease.applied.index if index is None else index,
        chips=facts.chips,
        budget=offer.budget if offer else lease.applied.budget,
        nodes=nodes,
        pods=snapshot.pods_on(lease.pool),
        ready=is_ready(lease, nodes),
        failure=Failure(Cause.ERROR, facts.failure) if facts.failure else None,
        outdated=_OUTDATED if lease.phase.outdated or is_misshapen else (),
    )
    if view.ready or not (facts.ready_at or facts.unready_since):
        return view
    return replace(view, down=snapshot.now >= (down_at(spec, view) or 0))
