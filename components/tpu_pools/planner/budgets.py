"""How many chips of each reservation are the fleet's, and how many of those are spoken for."""

from collections import defaultdict
from collections.abc import Iterable

from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.views import Budget, PoolView
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import chip_price


def budgets(fleet: FleetSpec, snapshot: Snapshot, pools: Iterable[PoolView]) -> dict[str, Budget]:
    """By `Offer.budget`."""
    on: dict[str | None, list[PoolView]] = defaultdict(list)
    for view in pools:
        on[view.budget].append(view)
    offers = {o.budget: (o, name) for name in fleet.sets for o in fleet.offers(name) if o.budget}
    found = {}
    for key, (offer, name) in sorted(offers.items()):
        price = chip_price(fleet.sets[name].shape, offer.type, offer.zone, fleet.prices)
        used = sum(view.chips for view in on[key])
        if offer.chips is not None:
            found[key] = Budget(offer.chips, used, price=price)
            continue
        if (reservation := snapshot.reservations.get(key)) is None:  # This is a grant pass.
            chips, others, problem = snapshot.notes.budgets.get(key, (0, 0, None))
            found[key] = Budget(max(chips, used), used, others, problem, price=price)
            continue
        others = max(0, reservation.in_use - used)
        if not all(view.running for view in on[key]):
            # Compute may or may not count a pool that is coming or going, so subtracting ours
            # can hide others' use. The figure from before our pools were in flux cannot.
            others = max(others, snapshot.notes.others.get(key, 0))
        # A figure from Compute can stop growth. It is never a reason to give up a running pool.
        running = sum(view.chips for view in on[key] if view.running)
        chips = max(reservation.total - others, running)
        found[key] = Budget(chips, used, others, reservation.problem, reservation.family, price)
    return found
