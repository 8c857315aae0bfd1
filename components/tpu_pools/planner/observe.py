"""The first stage: from a snapshot to one view of each pool and each set."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tpu_pools.model.plan import Options
from tpu_pools.model.reasons import ReservationUnusable, Wording
from tpu_pools.model.snapshot import Snapshot, nodes_by_pool, pods_by_pool
from tpu_pools.model.stored.backoff import Backoff
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import Budget, DeclaredSet, FleetView, PoolView, RemovedSet
from tpu_pools.planner.adoption import adoption_refusal
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.failures import in_force, with_failed_calls, with_failed_pools
from tpu_pools.planner.joining import listed_pool, unanswered_create
from tpu_pools.spec.capacity import Offer


def observe(snapshot: Snapshot, record: Record, words: Wording, options: Options) -> FleetView:
    fleet, now = record.spec, snapshot.now
    by_set: dict[str, list[PoolView]] = defaultdict(list)
    for set_name, view in _our_pools(snapshot, record, words):
        by_set[set_name].append(view)
    views = {view.name: view for group in by_set.values() for view in group}
    orphans = [lease for name, lease in snapshot.leases.items() if name not in views]
    chips = budgets(fleet, snapshot, views.values())

    tended = (view for view in views.values() if options.adopt or not view.adopting)
    notes = with_failed_calls(snapshot.notes, fleet, tended, now)
    notes = with_failed_pools(notes, fleet, views.values(), orphans, now)

    def backoffs(name: str) -> Mapping[str, Backoff]:
        return in_force(notes, fleet, name, by_set.get(name, ()), options.backoffs_as_of or now)

    requests = defaultdict(list)
    for request in snapshot.requests:
        if request.is_live(now):
            requests[request.set].append(request)
    declared = {
        name: DeclaredSet(
            name=name,
            spec=fleet.sets[name],
            offers=fleet.offers(name),
            pools=by_set.get(name, ()),
            requests=requests[name],
            backoffs=backoffs(name),
            unusable=_unusable(fleet.offers(name), chips),
            rolling_from=notes.rolling.get(name, 0),
        )
        for name in sorted(fleet.sets, key=lambda name: (-fleet.sets[name].priority, name))
    }
    removed = {
        name: RemovedSet(
            name=name, pools=pools, backoffs=backoffs(name), last=record.removed.get(name)
        )
        for name, pools in by_set.items()
        if name not in declared
    }
    return FleetView(
        snapshot=snapshot,
        record=record,
        declared=declared,
        removed=removed,
        orphans=orphans,
        budgets=chips,
        notes=notes,
    )


def _our_pools(
    snapshot: Snapshot, record: Record, words: Wording
) -> Iterator[tuple[str, PoolView]]:
    """Each with its set's name. A set that the record does not know can appear."""
    fleet, now = record.spec, snapshot.now
    nodes, pods = nodes_by_pool(snapshot.nodes), pods_by_pool(snapshot.pods, snapshot.nodes)
    adopters = {pool: name for name, spec in fleet.sets.items() for pool in spec.adopt}
    for name, pool in sorted(snapshot.pools.items()):
        set_name = pool.set_in(fleet.fleet)
        if not set_name and name in adopters and not adoption_refusal(fleet, adopters[name], pool):
            set_name = adopters[name]
        if set_name is not None:
            stored = snapshot.leases.get(name)
            yield (
                set_name,
                listed_pool(record, set_name, pool, stored, nodes[name], pods[name], now, words),
            )

    unanswered = {call.pool for call in snapshot.writer.in_the_air(now) if call.creates}
    for name in sorted((unanswered & snapshot.leases.keys()) - snapshot.pools.keys()):
        lease = snapshot.leases[name]
        yield lease.set, unanswered_create(fleet, lease)


def _unusable(
    offers: Sequence[Offer], chips: Mapping[str, Budget]
) -> dict[str, ReservationUnusable]:
    problems = {offer.key: chips[offer.budget].problem for offer in offers if offer.budget}
    return {key: ReservationUnusable(problem) for key, problem in problems.items() if problem}
