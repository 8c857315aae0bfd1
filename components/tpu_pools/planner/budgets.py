"""How many chips of each reservation are the fleet's, and how many of those are spoken for."""

from collections.abc import Iterable, Iterator

from tpu_pools.model.grouping import group_by
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.views import Budget, PoolView, ReservationChips
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import chip_price


def reserved(fleet: FleetSpec) -> Iterator[tuple[str, Offer, str, float]]:
    """Each reservation's key, an entry on it, its generation, and the price of a chip."""
    offers = {o.budget: (o, name) for name in fleet.sets for o in fleet.offers(name) if o.budget}
    for key, (offer, name) in sorted(offers.items()):
        shape = fleet.sets[name].shape
        yield key, offer, shape.generation, chip_price(shape, offer.type, offer.zone, fleet.prices)


def budgets(fleet: FleetSpec, snapshot: Snapshot, pools: Iterable[PoolView]) -> dict[str, Budget]:
    """The fleet's budget on each reservation, by `Offer.budget`."""
    pools_on = group_by(pools, lambda view: view.budget)
    found = {}
    for key, offer, _, price in reserved(fleet):
        used = sum(view.chips for view in pools_on[key])
        if (reservation := snapshot.reservations.get(key)) is None:
            if offer.chips is None:  # A grant pass does not read Compute.
                chips, noted, problem = snapshot.notes.budgets.get(key, (0, 0, None))
                found[key] = Budget(max(chips, used), used, noted, problem, price=price)
            else:
                found[key] = Budget(offer.chips, used, price=price)
            continue
        others = max(0, reservation.in_use - used)
        if not all(view.running for view in pools_on[key]):
            # Compute may or may not count a pool that is coming or going, so subtracting ours
            # can hide others' use. The figure from before our pools were in flux cannot.
            others = max(others, snapshot.notes.others.get(key, 0))
        # A figure from Compute can stop growth. It is never a reason to give up a running pool.
        running = sum(view.chips for view in pools_on[key] if view.running)
        seen = ReservationChips(reservation.total, others, max(reservation.total - others, running))
        if offer.chips is None:
            problem, family = reservation.problem, reservation.family
            found[key] = Budget(seen.room, used, others, problem, family, price, seen)
        else:
            found[key] = Budget(offer.chips, used, price=price, account=seen if seen.size else None)
    return found
