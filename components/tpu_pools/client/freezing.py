"""Putting a freeze on record, and lifting it."""

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.client.run import ClientRun
from tpu_pools.errors import FleetError, SpecError
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.model.stored.freeze import MOST_FREEZES, Freeze, Write
from tpu_pools.model.stored.writer import Writer
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.fleet import Limits
from tpu_pools.spec.values import show

_SHORTEST_POLL = 0.05


def checked_ttl(reason: str, ttl: Duration | None, only: str | None) -> float | None:
    """Check a freeze's arguments, and return its TTL in seconds."""
    arguments.reason(reason)
    if only not in (None, Write.CREATES, Write.DELETES):
        raise SpecError.at("only", f"{show(only)} cannot be used; give creates or deletes")
    if (lasts := arguments.optional_duration("ttl", ttl)) == 0:
        raise SpecError.at("ttl", "0 is no time at all; give one such as 2h, or leave it out")
    return lasts


async def freeze(
    run: ClientRun, set_name: str | None, reason: str, lasts: float | None, only: str | None
) -> Freeze:
    """Store a freeze, and wait until nothing that was sent before it can still reach GKE."""
    arguments.known_set(set_name, run.record, optional=True)
    by, now = await run.store.caller.name(), run.store.clock.latest()
    until = None if lasts is None else now + lasts
    new = Freeze(set=set_name, only=only, reason=reason, by=by, since=now, until=until)

    def added(freezes: Iterable[Freeze]) -> list[Freeze]:
        others = [old for old in freezes if (old.set, old.only) != (new.set, new.only)]
        if len(others) >= MOST_FREEZES:
            raise FleetError(f"{MOST_FREEZES} freezes are in force; thaw, and freeze the fleet")
        return [*others, new]

    writer = await _change(run, added)
    last = max((call.until for call in writer.unanswered), default=0.0)
    await asyncio.sleep(max(0.0, last - run.store.clock.now()))
    await run.provisioner.note("frozen", set_name, reason)
    return new


async def lift(provisioner: Provisioner, set_name: str | None) -> list[Freeze]:
    """`thaw`, with the set's name checked and an event in the history."""
    store = await provisioner.cloud.store()
    before = (await store.writer()).freezes
    if set_name is None or all(it.set != set_name for it in before):
        arguments.known_set(set_name, await store.record(), optional=True)
    left = await thaw(Run(provisioner, Limits(), math.inf), set_name)
    if len(left) < len(before):
        await provisioner.note("thawed", set_name, None)
    return left


async def thaw(run: Run, set_name: str | None) -> list[Freeze]:
    """Remove a set's own freezes, or all, and return the rest."""
    writer = await _change(run, lambda old: [it for it in old if set_name not in (None, it.set)])
    return list(writer.freezes)


async def _change(run: Run, edit: Callable[[Iterable[Freeze]], list[Freeze]]) -> Writer:
    """Edit the freezes between two turns, so that no older plan is still being carried out."""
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
            await asyncio.sleep(max(_SHORTEST_POLL, min(1.0, (now - writer.renewed) / 10)))

    return await run.patiently(lambda: retry_on_conflict(attempt))
