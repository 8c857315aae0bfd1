"""Where an ask is served, and how long a gang keeps a part whose rest GKE refuses."""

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
    """Ready slices, or else coming ones, or else the first set and entries that can complete it."""

    def preference(option: Option) -> tuple[object, ...]:
        idle, entries = inventory.best_idle(option), supply.sets[option.need.fit.set].entries
        if not option.new:
            return 0, sum(not it.ready for it in idle), by_number(idle[0].name)
        # A gang that has begun in a later zone stays there when an earlier one recovers.
        has_begun = any((it.ready_at or supply.now) >= ask.since for it in idle)
        return 1, ask.fits.index(option.need.fit), not has_begun, entries.index(option.new[-1][0])

    return min(whole, key=preference) if len(whole) > 1 else whole[0]


def split(ask: Ask, options: Collection[Option]) -> ZoneSplit | None:
    """If the zones together have what no one of them has."""
    found = (
        sorted(option.need.slices - option.lacking for option in options) if ask.one_zone else []
    )
    is_split = len(found) > 1 and found[-1] < ask.least <= sum(found)
    return ZoneSplit(ask.least, found[-1], sum(found[:-1])) if is_split else None


def has_part(supply: Supply, option: Option) -> bool:
    """Whether a gang has some slices there, and GKE or others' use keeps it from the rest."""
    return _refusals(supply, option) is not None


def in_first_backoff(supply: Supply, option: Option) -> bool:
    """Whether GKE has refused the rest just once."""
    return _refusals(supply, option) == 1


def keeps_part_until(supply: Supply, inventory: Inventory, ask: Ask, option: Option) -> float:
    """The time is jittered, so that of two fleets with a part each, one lets go first."""
    since = max(ask.since, *(it.ready_at or supply.now for it in inventory.best_idle(option)))
    dice = random.Random(f"{supply.fleet} {ask.owner} {since:.0f}")
    return since + dice.uniform(*_JITTER) * supply.retry_after


def _refusals(supply: Supply, option: Option) -> int | None:
    """0 if it is others' use of a reservation that leaves too little. None if there is no part."""
    need, entries = option.need, supply.sets[option.need.fit.set].entries
    short = [it for it in entries if need.takes(it.key, it.zone) and (it.refusals or it.is_shared)]
    if not (short and option.idle and option.lacking):
        return None
    return min((it.refusals for it in short if it.refusals), default=0)
