"""Decides what the line leaves open: elastic jobs' extras, and each set's target and surplus.

It works from the asks' outcomes and the rest of the inventory. Sets share that by priority. Nothing
here waits or preempts, and a set takes nothing from one of equal priority.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice

from tpu_pools.allocator.headroom import Need
from tpu_pools.allocator.inventory import Inventory
from tpu_pools.allocator.teams import Teams
from tpu_pools.model.asks import Fit, Kind, Outcome, Share, Status
from tpu_pools.model.supply import SetSupply, Slice, Supply, When
from tpu_pools.spec.names import by_number
from tpu_pools.spec.scaling import Load


class Remainder:
    def __init__(
        self, supply: Supply, inventory: Inventory, teams: Teams, outcomes: Iterable[Outcome]
    ) -> None:
        self._supply, self._inventory, self._teams = supply, inventory, teams
        self._jobs: dict[str, list[Outcome]] = defaultdict(list)
        self._slices: dict[str, list[Slice]] = defaultdict(list)
        self._pending, self._replicas = Counter[str](), Counter[str]()
        self._elastic: dict[str, list[tuple[Outcome, Need]]] = defaultdict(list)
        self._spares = Counter[str]()
        """How many slices each set that follows demand has yet to create beyond its asks."""
        self._floor, self._lacking = inventory.floor.copy(), Counter[str]()
        self._just_needed: dict[str, list[float]] = defaultdict(list)
        self.deadlines: list[float] = []
        for slice_ in (*supply.slices, *inventory.new):
            self._slices[slice_.bucket.set].append(slice_)
            if slice_.needed_until > supply.now and inventory.is_idle(slice_):
                self._just_needed[slice_.bucket.set].append(slice_.needed_until)
        for outcome in outcomes:
            name = outcome.set if outcome.ask.kind is Kind.JOB else outcome.ask.set
            self._lacking[name] += outcome.lacking * (outcome.status is Status.WAITING)
            if outcome.ask.kind is Kind.JOB:
                self._jobs[name].append(outcome)
            elif outcome.ask.kind is Kind.PODS and outcome.is_demand:
                self._pending.update(it.bucket.set for it in outcome.slices)
                self._pending[name] += outcome.demand
                self._replicas[name] = max(self._replicas[name], outcome.ask.replicas)

    def share(self) -> Mapping[str, Share]:
        """Size each set, and create its extras and spares, one priority at a time."""
        shares: dict[str, Share] = {}
        for name, ends in self._just_needed.items():  # Only the line takes anything in a dip.
            idle = sum(n for bucket, n in self._inventory.idle.items() if bucket.set == name)
            can_spare = 0 if self._supply.sets[name].follows_demand else idle - len(ends)
            self._inventory.raise_floor(name, self._inventory.size[name] - can_spare)
        # A set that is being rolled gets back the chips that it has just freed.
        sets = list(self._supply.sets.values())
        sets.sort(key=lambda it: (-it.priority, -it.is_rolling, it.name))
        for tier in (list(it) for _, it in groupby(sets, key=lambda set_: set_.priority)):
            shares |= {set_.name: self._size(set_) for set_ in tier}
            self._inventory.protect(set_.name for set_ in tier)
            for set_ in tier:
                self._create_rest(set_, shares[set_.name].target)
        return shares

    def _size(self, set_: SetSupply) -> Share:
        """Work out a set's load, get its target from its policy, and choose its surplus."""
        inventory, slices, jobs = self._inventory, self._slices[set_.name], self._jobs[set_.name]
        held = {it.name: it for it in slices if it.occupant}
        requested = sum(self._grow_elastic(outcome, held) for outcome in jobs)
        others = len(held) - sum(len(outcome.ask.held) for outcome in jobs)
        load = Load(requested, others, self._pending[set_.name], self._supply.now)
        demand = requested + others + load.pending
        if set_.is_indexed:  # Replica i can only use slice i, so the highest replica decides.
            in_use = ((it.index or 0) + 1 for it in held.values())
            highest = max([self._replicas[set_.name], *in_use])
            load = Load(requested, others, load.pending + max(0, highest - demand), load.time)
        keep = target = set_.policy(load)

        slices = [it for it in slices if it not in inventory.given_up and it.is_sound]
        needed = {it for it in slices if it.occupant or not inventory.is_idle(it)}
        # An ask that waits may be waiting for a repair or a roll.
        in_repair = (it for it in slices if it.bucket.usable is When.SOON and not it.occupant)
        needed |= set(islice(sorted(in_repair, key=_by_worth), self._lacking[set_.name]))
        if set_.follows_demand:
            spare = max(0, target - demand)
            wanted = sum(not it.bucket.is_extra for it in needed) + spare
            keep = min(max(wanted, min(self._floor[set_.name], target)), set_.most)
            self._spares[set_.name] = keep - inventory.size[set_.name]
        return Share(load, target, *self._surplus(set_, slices, needed, keep, target))

    def _grow_elastic(self, outcome: Outcome, held: Mapping[str, Slice]) -> int:
        """Give an elastic job idle slices beyond its least. Returns the job's part of the load."""
        ask, fit = outcome.ask, outcome.ask.fits[0]
        has = len(ask.held) + len(outcome.slices) + outcome.demand
        if ask.most <= has or not (outcome.status is Status.WHOLE or outcome.demand):
            return has
        more = max(0, min(ask.most - has, self._teams.room_now(ask, fit.set)))
        if outcome.status is Status.WHOLE:
            own = outcome.slices[0] if outcome.slices else held[ask.held[0]]
            option = self._inventory.option_for(
                Need(fit, own.bucket.zone if ask.one_zone else None, more)
            )
            outcome.extras += self._inventory.take(option._replace(new=()))
            self._teams.charge(ask, fit.set, more)
            self._elastic[fit.set].append(
                (outcome, option.need._replace(slices=more - option.idle))
            )
        return has + more

    def _surplus(
        self, set_: SetSupply, slices: Sequence[Slice], needed: set[Slice], keep: int, target: int
    ) -> tuple[dict[str, int], set[str]]:
        """The slices beyond `keep`, with their places, and those that stay through a dip."""
        inventory, surplus = self._inventory, {}
        if set_.is_indexed:
            existing = (it for it in slices if it not in inventory.new)
            surplus = {
                it: it.index or 0 for it in existing if it.index is None or it.index >= target
            }
        counted = [it for it in slices if not (it.bucket.is_extra or it in surplus)]
        if len(counted) > keep:
            # A floor is kept on slices that exist, until those that take their place do.
            floor = min(self._floor[set_.name], keep)
            keep = max(keep, floor + sum(it in inventory.new for it in needed))
            held = [it for it in counted if it.occupant]
            others = [it for it in counted if not it.occupant]
            others.sort(key=lambda it: (it not in needed, it in inventory.new, _by_worth(it)))
            counted = (sorted(held, key=_by_worth) if len(held) > keep else held) + others
            surplus |= {it: place for place, it in enumerate(counted[keep:], keep)}
        # The dip spares as many as were just needed: those very slices, or else the spares.
        ends = self._just_needed[set_.name] if set_.follows_demand else []
        dipping = set(sorted(surplus, key=lambda it: -it.needed_until)[: len(ends)])
        self.deadlines += ends if any(not it.is_cooling for it in dipping) else ()
        for it in surplus:
            stays = it.is_cooling or it.occupant or it in dipping or not set_.can_shrink
            if it.bucket.deletable is When.NOW and not stays and inventory.is_idle(it):
                inventory.give_up(it, None)
        return {it.name: place for it, place in surplus.items()}, {it.name for it in dipping}

    def _create_rest(self, set_: SetSupply, target: int) -> None:
        """Create the elastic jobs' extras, and then the set's spares or the rest of its target."""
        inventory = self._inventory
        new, options = Fit(set_.name, only_new=True), []
        for outcome, need in self._elastic[set_.name]:
            options.append(inventory.option_for(need._replace(fit=new)))
            outcome.extras += inventory.take(options[-1])
        short = (
            self._spares[set_.name] if set_.follows_demand else target - inventory.size[set_.name]
        )
        if short > 0:
            options.append(inventory.option_for(Need(new, None, short)))
            inventory.take(options[-1])
        if any(option.lacking for option in options):
            self.deadlines += (min(ends) for ends in self._just_needed.values() if ends)


def _by_worth(set_: Slice) -> tuple[object, ...]:
    return set_.keep_rank, by_number(set_.name)
