"""Reading the use of a fleet's reservations from Compute."""

import asyncio
from collections.abc import Iterable, Mapping

from tpu_pools.errors import CloudError, PermissionDenied
from tpu_pools.model.snapshot import Pool, ReservationUse
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.concurrency import for_each
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec

_LONGEST_READ, _FRESH_FOR, _AFTER_REFUSAL = 2.0, 60.0, 600.0


class Reservations:
    """Rounds need one with no stated budget, so that is read each time and has to succeed.

    One with a budget in `chips` serves only reports, so it is read seldom and may fail.
    """

    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._last: dict[str, tuple[float, int, ReservationUse | None]] = {}
        """For each stated budget: when a read is due, a hash of the pools, and the reading."""

    async def read(
        self, specs: Iterable[FleetSpec], pools: Mapping[str, Pool]
    ) -> dict[str, ReservationUse]:
        offers = [it for spec in specs for name in spec.sets for it in spec.offers(name)]
        # Where two specs differ, the read that has to succeed wins.
        offers.sort(key=lambda it: it.chips is None)
        wanted = {it.budget: it for it in offers if it.budget}
        found = await for_each(wanted, lambda key: self._one(key, wanted[key], pools))
        return {key: use for key, use in zip(wanted, found, strict=True) if use}

    async def _one(
        self, key: str, offer: Offer, pools: Mapping[str, Pool]
    ) -> ReservationUse | None:
        assert offer.reservation
        if offer.chips is None:
            return await self._cloud.gke.reservation(offer.reservation, offer.zone)
        now = asyncio.get_running_loop().time()
        state = hash(frozenset((name, pool.status) for name, pool in pools.items()))
        due, seen_at, found = self._last.get(key, (now, state, None))
        if now >= due or (found and state != seen_at):
            pause = _FRESH_FOR
            try:
                async with asyncio.timeout(_LONGEST_READ):
                    found = await self._cloud.gke.reservation(offer.reservation, offer.zone)
            except PermissionDenied:
                found, pause = None, _AFTER_REFUSAL
            except (CloudError, TimeoutError):
                pass  # The last reading stands.
            self._last[key] = now + pause, state, found
        return found
