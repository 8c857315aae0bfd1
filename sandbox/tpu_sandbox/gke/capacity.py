"""Whether there are chips for a pool: the zone's stock, or room in its reservation."""

from collections.abc import Collection

from tpu_sandbox.gke import failures
from tpu_sandbox.gke.failures import Failure
from tpu_sandbox.gke.pool import Pool
from tpu_sandbox.gke.replies import Refusal
from tpu_sandbox.gke.reservations import Reservation


class Capacity:
    def __init__(self) -> None:
        self.reservations: dict[tuple[str, str, str], Reservation] = {}
        """By project, zone and name."""
        self._stock: dict[tuple[str | None, str | None], int] = {}

    def set_stock(self, slices: int | None, zone: str | None, capacity: str | None) -> None:
        if slices is not None:
            self._stock[zone, capacity] = slices
            return
        for limited in list(self._stock):
            if zone in (None, limited[0]) and capacity in (None, limited[1]):
                del self._stock[limited]

    def check(self, pool: Pool, pools: Collection[Pool]) -> None:
        """Refuse what Compute objects to before an operation starts."""
        if not pool.reservation:
            return
        _, name, block, sub_block = pool.reservation
        where = f'for node pool "{pool.name}" at zone "{pool.zones[0]}"'
        found = self.reservation_of(pool)
        if not found or (block and found.block_size(block, sub_block) is None):
            message = f'Google Compute Engine: reservation "{name}" not found {where}.'
            raise Refusal("NOT_FOUND", message)
        if not found.aggregate and found.suits(pool) and not found.has_room(pool, pools, pool.size):
            raise Refusal(
                "RESOURCE_EXHAUSTED",
                "Reservation does not have enough resources for the request: specific "
                f'reservation "{name}" is insufficient {where}: {pool.size} VMs are needed.',
            )

    def shortage(self, pool: Pool, pools: Collection[Pool]) -> Failure | None:
        """Why this pool cannot have its nodes now, if it cannot."""
        if reservation := self.reservation_of(pool):
            if not reservation.suits(pool):
                return failures.reservation_mismatch(reservation.name)
            if not reservation.has_room(pool, pools, pool.size):
                return failures.reservation_full(pool.name)
        for (zone, capacity), slices in self._stock.items():
            if _draws_on(pool, zone, capacity):
                taken = sum(other.granted and _draws_on(other, zone, capacity) for other in pools)
                if taken >= slices:
                    return failures.caused_by("stockout", pool.name, pool.zones[0], pool.size)
        return None

    def reservation_of(self, pool: Pool) -> Reservation | None:
        if not pool.reservation:
            return None
        project, name, *_ = pool.reservation
        return self.reservations.get((project, pool.zones[0], name))


def _draws_on(pool: Pool, zone: str | None, capacity: str | None) -> bool:
    return (
        pool.machine is not None
        and pool.reservation is None
        and capacity in (None, pool.capacity)
        and (zone is None or zone in pool.zones)
    )
