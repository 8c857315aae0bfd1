"""Putting a freeze on record, and lifting it."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace

from tpu_pools.errors import FleetError
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.model.stored.freeze import MOST_FREEZES, Freeze
from tpu_pools.model.stored.writer import Writer
from tpu_pools.provisioner.converge import Run

_LOOK_EVERY = 0.05


async def freeze(run: Run, new: Freeze) -> None:
    """Returns once nothing that was sent before can still reach GKE."""

    def added(freezes: Iterable[Freeze]) -> list[Freeze]:
        others = [old for old in freezes if (old.set, old.only) != (new.set, new.only)]
        if len(others) >= MOST_FREEZES:
            raise FleetError(f"{MOST_FREEZES} freezes are in force; thaw, and freeze the fleet")
        return [*others, new]

    writer, store = await _change(run, added), await run.provisioner.cloud.store()
    last = max((call.until for call in writer.unanswered), default=0.0)
    await asyncio.sleep(max(0.0, last - store.clock.now()))


async def thaw(run: Run, set_name: str | None) -> list[Freeze]:
    """Returns the freezes that are left."""
    writer = await _change(run, lambda old: [f for f in old if set_name not in (None, f.set)])
    return list(writer.freezes)


async def _change(run: Run, edit: Callable[[Iterable[Freeze]], list[Freeze]]) -> Writer:
    """Between two turns, so that no plan from before it is still being carried out."""
    store = await run.provisioner.cloud.store()

    async def attempt(_: bool) -> Writer:
        while True:
            writer, now = await store.writer(), store.clock.now()
            edited = replace(writer, freezes=tuple(edit(writer.frozen(now))))
            if edited == writer:
                return writer
            if now >= writer.free_at:
                return await store.save(edited)
            # A turn takes a moment, unless its process has died.
            await asyncio.sleep(max(_LOOK_EVERY, min(1.0, (now - writer.renewed) / 10)))

    return await run.patiently(lambda: retry_on_conflict(attempt))
