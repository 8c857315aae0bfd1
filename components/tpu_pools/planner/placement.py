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
from tpu_pools.planner.members import Member
from tpu_pools.planner.targets import Target
from tpu_pools.spec.capacity import Offer

_Entry = tuple[str, str]
"""A set's name and the key of one of its capacity entries."""


@dataclass(frozen=True)
class Claim:
    """What one set brings to the table."""

    set: str
    priority: int
    chips: int
    target: Target
    offers: Sequence[Offer]
    blocked: frozenset[str]
    """Entries that take no new pools for now."""
    members: Sequence[Member]
    """Its sound pools on declared entries, those most worth keeping first."""
    rolled_out: int = 0
    """Pools that a roll has deleted and not yet replaced. Their chips are still the set's."""

    def on(self, offer: Offer) -> list[Member]:
        return [member for member in self.members if member.offer == offer]


@dataclass(frozen=True)
class Placement:
    kept: Sequence[Member] = ()
    new: Sequence[Offer] = ()
    """The entry for each pool that the set may add."""
    over_budget: frozenset[str] = frozenset()
    """Pools whose chips go to another set, or are no longer in the budget."""
    owed: frozenset[str] = frozenset()
    """Pools whose chips another set would have, if pools in use could be taken."""

    @property
    def size(self) -> int:
        return len(self.kept) + len(self.new)


def place(claims: Sequence[Claim], chips: Mapping[str, int]) -> dict[str, Placement]:
    """Place every set, given the chips that each budget has to share."""
    caps = {
        (claim.set, offer.key): sys.maxsize if offer.max is None else offer.max
        for claim in claims
        for offer in claim.offers
    }
    limits = dict(caps)
    while True:
        placed = {claim.set: _spread(claim, caps, caps) for claim in claims}
        asks = _asks(claims, placed, limits)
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
    wishes = {claim.set: _wish(claim, placed[claim.set], limits) for claim in claims}
    fair = _grants(_asks(claims, wishes, limits, in_use=False), chips)
    growth = caps | {entry: fair[entry] for entry in fair if fair[entry] < grants[entry]}
    return {
        claim.set: replace(
            _spread(claim, caps, growth),
            over_budget=_beyond(claim, {e: n for e, n in caps.items() if n < limits[e]}),
            owed=_beyond(claim, {e: n for e, n in growth.items() if n < caps[e]}),
        )
        for claim in claims
    }


def _spread(claim: Claim, keep: Mapping[_Entry, int], grow: Mapping[_Entry, int]) -> Placement:
    used: Counter[str] = Counter()
    kept: list[Member] = []
    for member in claim.members:
        assert member.offer
        key = member.offer.key
        if len(kept) < claim.target.pools and used[key] < keep[claim.set, key]:
            used[key] += 1
            kept.append(member)
    new: list[Offer] = []
    for offer in claim.offers:
        if offer.key not in claim.blocked:
            room = grow[claim.set, offer.key] - used[offer.key]
            new += [offer] * min(room, claim.target.pools - len(kept) - len(new))
    return Placement(kept, new)


def _wish(claim: Claim, placement: Placement, limits: Mapping[_Entry, int]) -> Placement:
    """A placement, with its shortfall put on the set's reservations regardless of their budgets."""
    new = list(placement.new)
    for offer in claim.offers:
        if offer.budget and offer.key not in claim.blocked:
            has = new.count(offer) + sum(member.offer == offer for member in placement.kept)
            short = claim.target.pools - len(placement.kept) - len(new)
            new += [offer] * min(short, limits[claim.set, offer.key] - has)
    return replace(placement, new=new)


def _asks(
    claims: Sequence[Claim],
    placed: Mapping[str, Placement],
    limits: Mapping[_Entry, int],
    *,
    in_use: bool = True,
) -> dict[str, list[Ask[_Entry]]]:
    asks: dict[str, list[Ask[_Entry]]] = defaultdict(list)
    for claim in claims:
        placement = placed[claim.set]
        slots = [*(member.offer for member in placement.kept), *placement.new]
        for position, offer in enumerate(claim.offers):
            if offer.budget is None:
                continue
            entry, members = (claim.set, offer.key), claim.on(offer)
            # Surplus pools that are in use or cooling keep their chips until somebody needs them.
            lingering = sum(bool(member.in_use or member.lease.cooling) for member in members)
            need = slots[: claim.target.need].count(offer)
            asks[offer.budget].append(
                Ask(
                    entry,
                    min=need,
                    firm=max(0, need - _unreserved_room(claim, slots)),
                    max=max(slots.count(offer), min(lingering, limits[entry])),
                    in_use=sum(member.in_use for member in members) if in_use else 0,
                    has=len(members) + claim.rolled_out,
                    unit=claim.chips,
                    priority=claim.priority,
                    # Among equals, the set with the fewest fall-backs left goes first.
                    since=len(claim.offers) - position,
                )
            )
    return asks


def _unreserved_room(claim: Claim, slots: Sequence[Offer | None]) -> int:
    """How many more pools the set could have without any reservation."""
    return sum(
        claim.target.need if offer.max is None else offer.max - slots.count(offer)
        for offer in claim.offers
        if offer.budget is None and offer.key not in claim.blocked
    )


def _grants(
    asks: Mapping[str, Sequence[Ask[_Entry]]], chips: Mapping[str, int]
) -> dict[_Entry, int]:
    grants: dict[_Entry, int] = {}
    for budget, group in asks.items():
        grants |= share(chips[budget], group)
    return grants


def _beyond(claim: Claim, counts: Mapping[_Entry, int]) -> frozenset[str]:
    return frozenset(
        member.name
        for offer in claim.offers
        if (claim.set, offer.key) in counts
        for member in claim.on(offer)[counts[claim.set, offer.key] :]
    )
