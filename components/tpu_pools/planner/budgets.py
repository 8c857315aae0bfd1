"""How many chips of each reservation are the fleet's, and how many of those are spoken for."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tpu_pools.model.snapshot import Snapshot
from tpu_pools.planner.members import Member
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.shapes import Shape


@dataclass(frozen=True)
class Budget:
    chips: int
    used: int
    """By every pool of ours that exists or may, failed and departing ones too."""
    others: int | None = None
    """Other people's use, where the budget comes from Compute."""
    problem: str | None = None
    family: str | None = None

    def mismatch(self, shape: Shape) -> str | None:
        if self.family in (None, GENERATIONS[shape.generation].reservation_family):
            return None
        return (
            f"the reservation is for {self.family} machines, and the set needs {shape.machine_type}"
        )


def budgets(fleet: FleetSpec, snapshot: Snapshot, members: Iterable[Member]) -> dict[str, Budget]:
    """By `Offer.budget`."""
    on: dict[str | None, list[Member]] = defaultdict(list)
    for member in members:
        on[member.budget].append(member)
    offers = {o.budget: o for name in fleet.sets for o in fleet.offers(name) if o.budget}
    found = {}
    for key, offer in sorted(offers.items()):
        used = sum(member.chips for member in on[key])
        if offer.chips is not None:
            found[key] = Budget(offer.chips, used)
            continue
        reservation = snapshot.reservations[key]
        others = max(0, reservation.in_use - used)
        if not all(member.running for member in on[key]):
            # Compute may or may not count a pool that is coming or going, so subtracting ours
            # can hide others' use. The figure from before our pools were in flux cannot.
            others = max(others, snapshot.notes.others.get(key, 0))
        # A figure from Compute can stop growth. It is never a reason to give up a running pool.
        running = sum(member.chips for member in on[key] if member.running)
        chips = max(reservation.total - others, running)
        found[key] = Budget(chips, used, others, reservation.problem, reservation.family)
    return found
