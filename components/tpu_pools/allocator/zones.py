"""Decides which zone and entries serve an ask, and how long a gang keeps a part.

A gang has a *part* where it has some of its slices, and GKE refuses the rest or others use the
chips for them. It keeps the part through one back-off, or longer if it has nowhere else to go.
"""

import random
from collections.abc import Collection, Sequence

from tpu_pools.allocator.headroom import Option
from tpu_pools.allocator.inventory import Inventory
from tpu_pools.model.asks import Ask
from tpu_pools.model.reasons import ZoneSplit
from tpu_pools.model.supply import Supply
from tpu_pools.spec.names import by_number

_JITTER = (2, 12)
"""In multiples of `limits.retryAfter`."""


def best(supply: Supply, inventory: Inventory, ask: Ask, whole: Sequence[Option]) -> Option:
    """Prefer ready slices, then coming ones, then the first set and entries with room."""

    def preference(option: Option) -> tuple[object, ...]:
        idle, entries = inventory.best_idle(option), supply.sets[option.need.fit.set].entries
        if not option.new:
            return 0, sum(not it.ready for it in idle), by_number(idle[0].name)
        # A gang that has begun in a later zone stays there when an earlier one recovers.
        has_begun = any((it.ready_at or supply.now) >= ask.since for it in idle)
        return 1, ask.fits.index(option.need.fit), not has_begun, entries.index(option.new[-1][0])

    return min(whole, key=preference) if len(whole) > 1 else whole[0]


def split(ask: Ask, options: Collection[Option]) -> ZoneSplit | None:
    """The reason to give if the zones together have enough for the ask, and no one zone has."""
    found = (
        sorted(option.need.slices - option.lacking for option in options) if ask.one_zone else []
    )
    is_split = len(found) > 1 and found[-1] < ask.least <= sum(found)
    return ZoneSplit(ask.least, found[-1], sum(found[:-1])) if is_split else None


def has_part(supply: Supply, option: Option) -> bool:
    """Whether the option has some idle slices, and GKE or others' use denies it the rest."""
    return _refusals(supply, option) is not None


def in_first_backoff(supply: Supply, option: Option) -> bool:
    """Whether the option has a part, and GKE has refused the rest just once."""
    return _refusals(supply, option) == 1


def keeps_part_until(supply: Supply, inventory: Inventory, ask: Ask, option: Option) -> float:
    """When a gang lets its part go. Jittered, so that of two fleets one lets go first."""
    since = max(ask.since, *(it.ready_at or supply.now for it in inventory.best_idle(option)))
    dice = random.Random(f"{supply.fleet} {ask.owner} {since:.0f}")
    return since + dice.uniform(*_JITTER) * supply.retry_after


def _refusals(supply: Supply, option: Option) -> int | None:
    """How often GKE has refused a part's rest: 0 if others use it; None if there is no part."""
    need, entries = option.need, supply.sets[option.need.fit.set].entries
    short = [it for it in entries if need.takes(it.key, it.zone) and (it.refusals or it.is_shared)]
    if not (short and option.idle and option.lacking):
        return None
    return min((it.refusals for it in short if it.refusals), default=0)
