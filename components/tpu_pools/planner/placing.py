"""Which shared pool each new slice of a set goes into, and under which name."""

from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from itertools import count

from tpu_pools.model.plan import NewPool
from tpu_pools.model.stored.backoff import against_update
from tpu_pools.model.views import DeclaredSet, FleetView, PoolView
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.drift import recreate_reasons
from tpu_pools.spec.live import single_node_body
from tpu_pools.spec.settings import explicit_fields

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


class SlicePlacer:
    def __init__(
        self,
        fleet: FleetView,
        set_view: DeclaredSet,
        names: Iterator[tuple[str, int]],
        *,
        adopts: bool,
    ) -> None:
        """`names` yields a name and an index for each new shared pool."""
        self._fleet, self._most, self._names = fleet, set_view.spec.slices_per_pool, names
        self._sizes = Counter(view.lease.parent for view in set_view.pools)
        self._open = open_pools(fleet, set_view, self._sizes, adopts=adopts)
        self._taken, self._serials = {it.name for it in set_view.pools}, count()
        self.new_pools: list[NewPool] = []

    def slice_on(self, offer: Offer, supersedes: str | None) -> NewPool:
        parent = self._pool_on(offer)
        self._sizes[parent] += 1
        pool = self._fleet.snapshot.pools.get(parent)
        group = pool and pool.group_in(offer.zone)
        stem = group.rpartition("/")[2].removesuffix("-grp") if group else parent
        return NewPool(self._unused(stem), None, offer, supersedes, parent=parent)

    def _pool_on(self, offer: Offer) -> str:
        there = (it.name for it in self._open if takes(it, offer))
        coming = (it.name for it in self.new_pools if it.offer == offer)
        if name := next((it for it in (*there, *coming) if self._sizes[it] < self._most), None):
            return name
        self.new_pools.append(NewPool(*next(self._names), offer, is_shared=True))
        return self.new_pools[-1].name

    def _unused(self, stem: str) -> str:
        """A VM name in GKE's style. It is as good as random, so no order outlives its slice."""
        while True:
            digest = sha256(f"{stem} {self._fleet.now} {next(self._serials)}".encode()).digest()
            name = f"{stem}-{''.join(_DIGITS[byte % len(_DIGITS)] for byte in digest[:4])}"
            if name not in self._taken and name not in self._fleet.snapshot.leases:
                self._taken.add(name)
                return name


def open_pools(
    fleet: FleetView, set_view: DeclaredSet, sizes: Counter[str | None], *, adopts: bool
) -> list[PoolView]:
    """The shared pools that take new slices: adopted ones, then the fullest, so others empty."""

    def is_open(view: PoolView) -> bool:
        lease, is_stuck = view.lease, against_update(set_view.backoffs, view.name)
        if view.adopting and (is_stuck or not (adopts or lease.phase.awaited)):
            return False
        is_closed = lease.orders.condemned or lease.orders.drained or lease.is_unreadable
        is_unfit = view.outdated or view.failure or view.deleting
        has_room = sizes[view.name] < set_view.spec.slices_per_pool
        return has_room and not (is_closed or is_unfit) and is_as_declared(view)

    def is_as_declared(view: PoolView) -> bool:
        """Whether it matches the spec. Even drift that rolls nothing must not reach new slices."""
        if view.pool is None or not (view.is_adopted or sizes[view.name]):
            return True
        body = view.pool.body
        wanted = explicit_fields(set_view.spec)["config"].get("resourceLabels", {})
        differs = view.is_adopted and recreate_reasons(
            fleet.spec, set_view.name, single_node_body(body)
        )
        return not differs and wanted.items() <= body["config"].get("resourceLabels", {}).items()

    return sorted(
        filter(is_open, set_view.shared), key=lambda it: (not it.is_adopted, -sizes[it.name])
    )


def takes(view: PoolView, offer: Offer) -> bool:
    """Whether a shared pool can take slices on this capacity entry."""
    return view.pool.live.covers(offer) if view.pool else view.offer == offer
