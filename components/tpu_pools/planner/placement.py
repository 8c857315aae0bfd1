"""Spreading each set's target over its capacity entries, while sets share reservations.

Pools that exist stay where they are; new ones go to the first entry with room. Where a reservation
cannot give a set what it asks, that entry is capped and the rest spills to the next, which may in
turn crowd another reservation. Caps only fall, so this settles.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tpu_pools.leasing.shares import Ask, share
from tpu_pools.model.plan import Target
from tpu_pools.model.views import PoolView
from tpu_pools.spec.capacity import Offer

_Entry = tuple[str, str]
"""A set's name and the key of one of its capacity entries."""


@dataclass(frozen=True)
class Bid:
    """What one set asks of its capacity entries."""

    set: str
    priority: int
    chips: int
    target: Target
    offers: Sequence[Offer]
    blocked: frozenset[str]
    """Entries that take no new pools for now."""
    pools: Sequence[PoolView]
    """Its sound pools on declared entries, those most worth keeping first."""
    keep: int
    """The most of them that count towards the target."""
    floor: int
    """The part of the target that any entry will do for."""
    wishes: Sequence[Sequence[str]]
    """For each new pool that pending pods wait for, the entries that they can run on."""
    rolled_out: int = 0
    """Pools that a roll has deleted and not yet replaced. Their chips are still the set's."""

    def on(self, offer: Offer) -> list[PoolView]:
        return [view for view in self.pools if view.offer == offer]


@dataclass(frozen=True)
class Placement:
    kept: Sequence[PoolView] = ()
    new: Sequence[Offer] = ()
    """The entry for each pool that the set may add."""
    unmet: Sequence[Sequence[str]] = ()
    """The wishes for which none of their entries has room."""
    over_budget: frozenset[str] = frozenset()
    """Pools whose chips go to another set, or are no longer in the budget."""
    owed: frozenset[str] = frozenset()
    """Pools whose chips another set would have, if pools in use could be taken."""


def place(bids: Sequence[Bid], chips: Mapping[str, int]) -> dict[str, Placement]:
    """Place every set, given the chips that each budget has to share."""
    caps = {
        (bid.set, offer.key): sys.maxsize if offer.max is None else offer.max
        for bid in bids
        for offer in bid.offers
    }
    limits = dict(caps)
    while True:
        placed = {bid.set: _spread(bid, caps, caps) for bid in bids}
        asks = _asks(bids, placed, limits)
        grants = _grants(asks, chips)
        cut = {
            ask.key: grants[ask.key]
            for group in asks.values()
            for ask in group
            if grants[ask.key] < min(ask.max, caps[ask.key])
        }
        if not cut:
            break
        caps |= cut

    # What would each entry get if nothing were in use? The difference is owed to sets left short.
    wishes = {bid.set: _wish(bid, placed[bid.set], limits) for bid in bids}
    fair = _grants(_asks(bids, wishes, limits, in_use=False), chips)
    growth = caps | {entry: fair[entry] for entry in fair if fair[entry] < grants[entry]}
    return {
        bid.set: replace(
            _spread(bid, caps, growth),
            over_budget=_beyond(bid, {e: n for e, n in caps.items() if n < limits[e]}),
            owed=_beyond(bid, {e: n for e, n in growth.items() if n < caps[e]}),
        )
        for bid in bids
    }


def _spread(bid: Bid, keep: Mapping[_Entry, int], grow: Mapping[_Entry, int]) -> Placement:
    used: Counter[str] = Counter()
    kept: list[PoolView] = []
    for view in bid.pools:
        assert view.offer
        key = view.offer.key
        if len(kept) < bid.keep and used[key] < keep[bid.set, key]:
            used[key] += 1
            kept.append(view)
    open_offers = [offer for offer in bid.offers if offer.key not in bid.blocked]
    room = {offer.key: grow[bid.set, offer.key] - used[offer.key] for offer in open_offers}
    new: list[Offer] = []
    unmet = []
    for keys in bid.wishes[: bid.target.pools - len(kept)]:
        if chosen := next((it for it in open_offers if it.key in keys and room[it.key] > 0), None):
            new.append(chosen)
            room[chosen.key] -= 1
        else:
            unmet.append(keys)
    size = max(bid.target.pools - len(unmet), min(bid.floor, bid.target.pools))
    for offer in open_offers:
        new += [offer] * min(room[offer.key], size - len(kept) - len(new))
    return Placement(kept, new, unmet)


def _wish(bid: Bid, placement: Placement, limits: Mapping[_Entry, int]) -> Placement:
    """A placement, with its shortfall put on the set's reservations regardless of their budgets."""
    new = list(placement.new)
    for offer in bid.offers:
        if offer.budget and offer.key not in bid.blocked:
            has = new.count(offer) + sum(view.offer == offer for view in placement.kept)
            short = bid.target.pools - len(placement.kept) - len(new)
            short -= sum(offer.key not in keys for keys in placement.unmet)
            new += [offer] * min(short, limits[bid.set, offer.key] - has)
    return replace(placement, new=new)


def _asks(
    bids: Sequence[Bid],
    placed: Mapping[str, Placement],
    limits: Mapping[_Entry, int],
    *,
    in_use: bool = True,
) -> dict[str, list[Ask[_Entry]]]:
    asks: dict[str, list[Ask[_Entry]]] = defaultdict(list)
    for bid in bids:
        placement = placed[bid.set]
        slots = [*(view.offer for view in placement.kept), *placement.new]
        for position, offer in enumerate(bid.offers):
            if offer.budget is None:
                continue
            entry, pools = (bid.set, offer.key), bid.on(offer)
            # Surplus pools that are in use or cooling keep their chips until somebody needs them.
            lingering = sum(bool(view.in_use or view.lease.use.cooling) for view in pools)
            need = slots[: bid.target.need].count(offer)
            asks[offer.budget].append(
                Ask(
                    entry,
                    min=need,
                    firm=max(0, need - _unreserved_room(bid, slots)),
                    max=max(slots.count(offer), min(lingering, limits[entry])),
                    in_use=sum(view.in_use for view in pools) if in_use else 0,
                    has=len(pools) + bid.rolled_out,
                    unit=bid.chips,
                    priority=bid.priority,
                    # Among equals, the set with the fewest fall-backs left goes first.
                    since=len(bid.offers) - position,
                )
            )
    return asks


def _unreserved_room(bid: Bid, slots: Sequence[Offer | None]) -> int:
    """How many more pools the set could have without any reservation."""
    return sum(
        bid.target.need if offer.max is None else offer.max - slots.count(offer)
        for offer in bid.offers
        if offer.budget is None and offer.key not in bid.blocked
    )


def _grants(
    asks: Mapping[str, Sequence[Ask[_Entry]]], chips: Mapping[str, int]
) -> dict[_Entry, int]:
    grants: dict[_Entry, int] = {}
    for budget, group in asks.items():
        grants |= share(chips[budget], group)
    return grants


def _beyond(bid: Bid, counts: Mapping[_Entry, int]) -> frozenset[str]:
    return frozenset(
        view.name
        for offer in bid.offers
        if (bid.set, offer.key) in counts
        for view in bid.on(offer)[counts[bid.set, offer.key] :]
    )
