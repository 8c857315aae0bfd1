"""How a busy fleet stands at one moment: what is held, who waits, and what could fit.

Nothing here hands out a slice. Where the design leaves a choice, or the fleet cannot know, each
question has two answers: what is `sure`, and what is only possible.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

MARGIN = 3.0
"""Times that are closer than this may be seen in either order."""
_MOST_VICTIMS = 3


class Ask(NamedTuple):
    """As its job made it."""

    holder: str
    set: str
    team: str
    priority: int
    least: int
    most: int
    since: float = 0.0

    def __str__(self):
        size = self.least if self.least == self.most else f"{self.least} to {self.most}"
        return (
            f"{self.holder} ({size} of {self.set}, team {self.team}, priority {self.priority}, "
            f"since {self.since:.0f})"
        )


class Entry(NamedTuple):
    kind: str
    zone: str

    @property
    def is_reserved(self):
        return self.kind == "reservation"


class Slice(NamedTuple):
    pool: str
    set: str
    entry: Entry
    is_ready: bool
    is_open: bool
    """Neither failed nor being returned."""
    holder: str | None = None
    since: float = 0.0
    claimant: str | None = None
    deadline: float = math.inf


class Declared:
    """A set, from its keys."""

    def __init__(self, name, keys):
        scaling, self.name = keys["scaling"], name
        self.least, self.most, self.spare = scaling["min"], scaling["max"], scaling["spare"]
        self.chips = int(keys["accelerator"].partition("-")[2])
        self.priority, self.ttl = keys["priority"], keys["ttlAfterFinished"]
        self.preemption = keys.get("preemption")
        self.entries = {
            Entry(it.get("type", "reservation"), it["zone"]): it.get("max", math.inf)
            for it in keys["capacity"]
        }
        self.zones = sorted({it.zone for it in self.entries})
        self.reserved = next((it for it in self.entries if it.is_reserved), None)


class Fleet:
    """A config with one reservation, sets that follow demand, and every time in seconds."""

    def __init__(self, config):
        self.sets = {name: Declared(name, keys) for name, keys in config["sets"].items()}
        self.teams, self.chips = config["teams"], config["reservations"]["res"]["chips"]
        limits = config["limits"]
        self.patience, self.retry_after = limits["patience"], limits["retryAfter"]
        self.dip = 3 * limits["settle"]

    def cap(self, team):
        return self.teams.get(team, {}).get("max", {}).get("v6e", math.inf)

    def guarantee(self, team):
        return self.teams.get(team, {}).get("guaranteed", {}).get("v6e", 0)

    def size(self, ask):
        """The chips of its least."""
        return ask.least * self.sets[ask.set].chips

    def urgency(self, ask):
        return self.sets[ask.set].priority, ask.priority

    def could_serve(self, ask):
        """Whether it fits when nothing else runs, and nothing is out of stock."""
        return Standing(self, 0, {}, {}, (), frozenset()).fits(ask, Counter(), sure=True)


@dataclass(frozen=True)
class Standing:
    """A *use* counts slices by set and by set and entry, and chips by team."""

    fleet: Fleet
    now: float
    slices: dict[str, Slice]
    jobs: dict[str, Ask]
    """The last ask of every holder."""
    waiting: tuple[Ask, ...]
    doubtful: frozenset[tuple[str, Entry]]
    """Where a set may be unable to buy, for a stockout or its back-off."""

    @cached_property
    def held(self):
        return [it for it in self.slices.values() if it.holder]

    @cached_property
    def holds(self):
        holds = {}
        for each in self.held:
            holds.setdefault(each.holder, []).append(each)
        return holds

    @cached_property
    def use(self):
        return self.use_of(self.held)

    def use_of(self, slices):
        use = Counter()
        for each in slices:
            use["set", each.set] += 1
            use[each.set, each.entry] += 1
            use["team", self.jobs[each.holder].team] += self.fleet.sets[each.set].chips
        return use

    def without(self, slices):
        return self.use - self.use_of(slices) if slices else self.use

    def open_in(self, name):
        return [it for it in self.slices.values() if it.set == name and it.is_open]

    def is_in_doubt(self, name):
        return any(it == name for it, _ in self.doubtful)

    # What fits

    def space(self, ask, zone, use, sure):
        """The slices, and the part of one, that it could have in a zone if idle ones gave way."""
        declared, total = self.fleet.sets[ask.set], 0
        for entry, most in declared.entries.items():
            if entry.zone != zone:
                continue
            if sure and (ask.set, entry) in self.doubtful:
                most = sum(it.entry == entry and it.is_ready for it in self.open_in(ask.set))
            if entry.is_reserved:
                most = min(most, self._chips_for(declared, use, sure) / declared.chips)
            total += max(0, most - use[ask.set, entry])
        return max(0, min(total, declared.most - use["set", ask.set], ask.least))

    def _chips_for(self, declared, use, sure):
        """What other sets leave of the reservation. A minimum with a fall-back might move off."""
        left = self.fleet.chips
        for name, other in self.fleet.sets.items():
            if other is not declared and other.reserved:
                has = use[name, other.reserved]
                kept = other.least if sure or len(other.entries) == 1 else 0
                left -= other.chips * max(has, kept)
        return left

    def zones_for(self, ask, use, sure):
        zones = self.fleet.sets[ask.set].zones
        return [zone for zone in zones if self.space(ask, zone, use, sure) == ask.least]

    def is_under_cap(self, ask, use):
        return use["team", ask.team] + self.fleet.size(ask) <= self.fleet.cap(ask.team)

    def fits(self, ask, use, sure):
        return self.is_under_cap(ask, use) and bool(self.zones_for(ask, use, sure))

    def fits_by_preempting(self, ask, sparing=()):
        """Whether it possibly does."""
        return self.fits(ask, self.without(self.prey(ask, sparing)), sure=False)

    def fits_beside_those_ahead(self, ask):
        """Whether it surely fits now, in whichever zone each of them takes its share."""
        if not self.fits(ask, self.use, sure=True):
            return False
        choices = itertools.product(*map(self._claims, self.ahead_of(ask)))
        return all(self.fits(ask, sum(claims, self.use), sure=True) for claims in choices)

    def _claims(self, ask):
        """The most that it may set aside, for each zone that it may choose."""
        cap = Counter({("team", ask.team): self.fleet.size(ask)})
        if self._waits_only_for_its_cap(ask):
            return [cap]
        entries = self.fleet.sets[ask.set].entries
        return [
            cap
            + Counter({("set", ask.set): ask.least})
            + Counter({(ask.set, it): ask.least for it in entries if it.zone == zone})
            for zone in self.zones_for(ask, Counter(), sure=False)
        ]

    def _waits_only_for_its_cap(self, ask):
        if self.is_under_cap(ask, self.without(self.prey(ask))) or self.rivals_of(ask):
            return False
        return bool(self.zones_for(ask, self.use, sure=True))

    # Who is in the line

    def is_in_line(self, ask, sure):
        return ask.holder in self._lines[sure]

    @cached_property
    def _lines(self):
        return {
            sure: {it.holder for it in self.waiting if self._can_be_served(it, sure)}
            for sure in (True, False)
        }

    def _can_be_served(self, ask, sure):
        def has_outlasted(hold):
            began = max(ask.since, hold.since)
            ends = began + max(self.fleet.patience, began - ask.since)
            return ends < self.now + (2 * MARGIN if sure else -2 * MARGIN)

        lasting = list(filter(has_outlasted, self.held))
        if lasting and sure:
            holders = {it.holder for it in lasting}
            lasting = [
                it
                for it in lasting
                if not self._is_plain_victim(ask, it.holder, holders, self._is_alone_within(ask))
            ]
        elif lasting:
            prey = self.prey(ask, however_young=True)
            lasting = [it for it in lasting if it not in prey]
        return self.fits(ask, self.use_of(lasting), sure)

    def _is_alone_within(self, ask):
        """Whether it is within its guarantee even if all its team's waiters count before it."""
        team = sum(self.fleet.size(it) for it in self.waiting if it.team == ask.team)
        return self.use["team", ask.team] + team <= self.fleet.guarantee(ask.team)

    def is_within(self, ask, sure):
        """Of its team's guarantee. An earlier borrower, or a victim's chips, may count or not."""
        if not sure:
            use = self.without([it for it in self.held if it.claimant])
            return use["team", ask.team] + self.fleet.size(ask) <= self.fleet.guarantee(ask.team)
        earlier = (
            it
            for it in self.waiting
            if it.team == ask.team and self.is_in_line(it, sure=False)
            if it.holder != ask.holder and not self._is_senior(ask, it)
        )
        chips = self.use["team", ask.team] + sum(map(self.fleet.size, (ask, *earlier)))
        return chips <= self.fleet.guarantee(ask.team)

    def _is_senior(self, ask, other):
        urgency = self.fleet.urgency
        return (urgency(ask), other.since) > (urgency(other), ask.since + MARGIN)

    def outranks(self, ask, other):
        """Whether it surely does."""
        worst, best = self.is_within(ask, sure=True), self.is_within(other, sure=False)
        return worst > best or (worst == best and self._is_senior(ask, other))

    def ahead_of(self, ask):
        """All who may be."""
        return [
            it
            for it in self.waiting
            if it.holder != ask.holder and self.is_in_line(it, sure=False)
            if not self.outranks(ask, it)
        ]

    def rivals_of(self, ask):
        """Those who may be ahead of it for its set, its reservation or its team's cap."""
        sets, is_capped = self.fleet.sets, self.fleet.cap(ask.team) < math.inf
        return [
            it
            for it in self.ahead_of(ask)
            if it.set == ask.set
            or (sets[it.set].reserved and sets[ask.set].reserved)
            or (it.team == ask.team and is_capped)
        ]

    # Who may be preempted

    def prey(self, ask, sparing=(), however_young=False):
        """Every slice that it might get by preemption, or that is under notice already."""
        return [
            each
            for holder, own in self.holds.items()
            if holder not in sparing
            for is_safe in [self.protection(ask, holder, own, own, however_young)]
            for each in own
            if each.claimant or not is_safe
        ]

    def protection(self, winner, holder, taken, all_taken, however_young=False):
        """Why the winner surely may not take these slices of a holder's, if so."""
        fleet, victim = self.fleet, self.jobs[holder]
        if not (terms := fleet.sets[victim.set].preemption):
            return "its set has no preemption"
        age = self.now - min(it.since for it in self.holds[holder])
        if age + MARGIN < terms["minRuntime"] and not however_young:
            return f"it has run for only {age:.0f} s"
        is_higher = fleet.urgency(winner) > fleet.urgency(victim)
        if victim.team == winner.team:
            return None if is_higher else "it is of the same team, and no lower"
        again = self.without(all_taken) + self.use_of(taken)
        waiting = sum(fleet.size(it) for it in self.waiting if it.team == victim.team)
        if again["team", victim.team] + waiting <= fleet.guarantee(victim.team):
            return "it would ask again within its team's guarantee"
        if self.is_within(winner, sure=False) or (is_higher and winner.set != victim.set):
            return None
        return "the winner is a borrower, and not a higher one of another set"

    def plain_victims(self, ask):
        """A few whole jobs that it surely may preempt, and that would surely make room."""
        is_within = self.is_within(ask, sure=True)
        lawful = [it for it in self.holds if self._is_plain_victim(ask, it, [it], is_within)]
        for count in range(1, _MOST_VICTIMS + 1):
            for holders in itertools.combinations(lawful, count):
                use = self.without([it for holder in holders for it in self.holds[holder]])
                if self.fits(ask, use, sure=True) and all(
                    self._is_plain_victim(ask, it, holders, is_within) for it in holders
                ):
                    return holders
        return ()

    def _is_plain_victim(self, winner, holder, all_victims, is_within):
        fleet, victim = self.fleet, self.jobs[holder]
        terms = fleet.sets[victim.set].preemption
        age = self.now - max(it.since for it in self.holds[holder])
        if not terms or age < terms["minRuntime"] + MARGIN:
            return False
        left = self.without([it for each in all_victims for it in self.holds[each]])
        borrows = left["team", victim.team] + fleet.size(victim) > fleet.guarantee(victim.team)
        is_higher = fleet.urgency(winner) > fleet.urgency(victim)
        if victim.team == winner.team:
            return is_higher and (borrows or is_within)
        return borrows and (is_within or (is_higher and winner.set != victim.set))
