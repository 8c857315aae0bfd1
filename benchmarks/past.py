"""Giving a fleet a long past, through the archive's own writes."""

import random
from dataclasses import replace

from tpu_pools import AsyncFleetClient, HistoryEvent
from tpu_pools.kube.archive import SEGMENT, Archive
from tpu_pools.model.stored.ledger import DAY, Sums

_DAYS, _TEAMS = 400, 20


async def fill(client: AsyncFleetClient, events: int) -> None:
    archive, dice = Archive(await client.provisioner.cloud.store()), random.Random(0)
    first = await archive.ledger()
    pools, today = list(first.pools.items()), int(first.at // DAY)

    jobs: dict[str, str] = {}

    def event(number: int) -> HistoryEvent:
        """A week of leases, in which one event in a thousand is a stockout."""
        (pool, tracked), actor = dice.choice(pools), "scheduler@acme-ml.example (scheduler.py)"
        seen = HistoryEvent(first.at - 7 * DAY * (1 - number / events), "failed", tracked.set, pool)
        if dice.random() < 0.001:
            return seen._replace(reason="stockout: the zone does not have enough resources")
        seen = seen._replace(actor=actor, capacity="on-demand", chips=8)
        if pool in jobs:
            return seen._replace(kind="released", holder=jobs.pop(pool))
        jobs[pool], team = f"run-{dice.getrandbits(32):x}", f"team-{dice.randrange(_TEAMS)}"
        return seen._replace(kind="leased", holder=jobs[pool], team=team, waited=dice.random() * 99)

    def sums() -> list[Sums]:
        sets = sorted({tracked.set for _, tracked in pools})
        return [
            Sums(
                name,
                "on-demand",
                f"team-{dice.randrange(_TEAMS)}",
                dice.random() * 1e6,
                dice.random() * 1e3,
            )
            for name in sets
        ]

    for day in range(today - _DAYS, today, 10):
        old = await archive.ledger()
        await archive.save(
            old, replace(old, days={**old.days, **{day + i: sums() for i in range(10)}})
        )
    for start in range(0, events, SEGMENT):
        old = await archive.ledger()
        await archive.save(
            old, replace(old, events=[*old.events, *map(event, range(start, start + SEGMENT))])
        )
