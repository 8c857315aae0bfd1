"""What the line leaves: elastic jobs' extras, each set's target and spares, and its surplus.

Sets share it by priority. None of it is waited for, and a set takes nothing from its equal.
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
        self, supply: Supply, stock: Inventory, teams: Teams, outcomes: Iterable[Outcome]
    ) -> None:
        self._supply, self._inventory, self._teams = supply, stock, teams
        self._jobs: dict[str, list[Outcome]] = defaultdict(list)
        self._slices: dict[str, list[Slice]] = defaultdict(list)
        self._pending, self._replicas = Counter[str](), Counter[str]()
        self._elastic: dict[str, list[tuple[Outcome, Need]]] = defaultdict(list)
        self._spares = Counter[str]()
        """What each set that follows demand has yet to buy beyond its asks."""
        self._floor, self._lacking = stock.floor.copy(), Counter[str]()
        self._just_needed: dict[str, list[float]] = defaultdict(list)
        self.deadlines: list[float] = []
        for each in (*supply.slices, *stock.new):
            self._slices[each.bucket.set].append(each)
            if each.needed_until > supply.now and stock.is_idle(each):
                self._just_needed[each.bucket.set].append(each.needed_until)
        for outcome in outcomes:
            name = outcome.set if outcome.ask.kind is Kind.JOB else outcome.ask.set
            self._lacking[name] += outcome.lacking * (outcome.status is Status.WAITING)
            if outcome.ask.kind is Kind.JOB:
                self._jobs[name].append(outcome)
            elif outcome.ask.kind is Kind.PODS and outcome.is_demand:
                self._pending.update(
                    [it.bucket.set for it in outcome.slices] + [name] * outcome.demand
                )
                self._replicas[name] = max(self._replicas[name], outcome.ask.replicas)

    def share(self) -> Mapping[str, Share]:
        shares: dict[str, Share] = {}
        for name, ends in self._just_needed.items():  # Only the line takes anything in a dip.
            idle = sum(n for bucket, n in self._inventory.idle.items() if bucket.set == name)
            self._inventory.raise_floor(name, self._inventory.size[name] - idle + len(ends))
        # A set that is being rolled gets back the chips that it has just freed.
        sets = sorted(
            self._supply.sets.values(), key=lambda s: (-s.priority, -s.is_rolling, s.name)
        )
        for tier in (list(it) for _, it in groupby(sets, key=lambda each: each.priority)):
            shares |= {each.name: self._size(each) for each in tier}
            self._inventory.keep(each.name for each in tier)
            for each in tier:
                self._buy(each, shares[each.name].target)
        return shares

    def _size(self, each: SetSupply) -> Share:
        stock, slices, jobs = self._inventory, self._slices[each.name], self._jobs[each.name]
        held = {it.name: it for it in slices if it.occupant}
        requested = sum(self._stretch(outcome, held) for outcome in jobs)
        others = len(held) - sum(len(outcome.ask.held) for outcome in jobs)
        load = Load(requested, others, self._pending[each.name], self._supply.now)
        demand = requested + others + load.pending
        if each.is_indexed:  # Replica i can only use slice i, so the highest replica decides.
            highest = max(
                [self._replicas[each.name], *((it.index or 0) + 1 for it in held.values())]
            )
            load = Load(requested, others, load.pending + max(0, highest - demand), load.time)
        keep = target = each.policy(load)

        slices = [it for it in slices if it not in stock.given_up and it.is_sound]
        needed = {it for it in slices if it.occupant or not stock.is_idle(it)}
        # An ask that waits may be waiting for a repair or a roll.
        mending = (it for it in slices if it.bucket.usable is When.SOON and not it.occupant)
        needed |= set(islice(sorted(mending, key=_by_worth), self._lacking[each.name]))
        if each.follows_demand:
            spare = max(0, target - demand)
            wanted = sum(not it.bucket.is_extra for it in needed) + spare
            keep = min(max(wanted, min(self._floor[each.name], target)), each.most)
            self._spares[each.name] = keep - stock.size[each.name]
        return Share(load, target, *self._shed(each, slices, needed, keep, target))

    def _stretch(self, outcome: Outcome, held: Mapping[str, Slice]) -> int:
        """Give an elastic job idle slices beyond its least. Returns the job's part of the load."""
        ask, fit = outcome.ask, outcome.ask.fits[0]
        has = len(ask.held) + len(outcome.slices) + outcome.demand
        if ask.most <= has or not (outcome.status is Status.WHOLE or outcome.demand):
            return has
        more = max(0, min(ask.most - has, self._teams.room_now(ask, fit.set)))
        if outcome.status is Status.WHOLE:
            own = outcome.slices[0] if outcome.slices else held[ask.held[0]]
            way = self._inventory.way(Need(fit, own.bucket.zone if ask.one_zone else None, more))
            outcome.extras += self._inventory.take(way._replace(new=()))
            self._teams.charge(ask, fit.set, more)
            self._elastic[fit.set].append((outcome, way.need._replace(slices=more - way.idle)))
        return has + more

    def _shed(
        self, each: SetSupply, slices: Sequence[Slice], needed: set[Slice], keep: int, target: int
    ) -> tuple[dict[str, int], set[str]]:
        """The surplus, and the part of it that a dip in demand spares."""
        stock, surplus = self._inventory, {}
        if each.is_indexed:
            existing = (it for it in slices if it not in stock.new)
            surplus = {
                it: it.index or 0 for it in existing if it.index is None or it.index >= target
            }
        counted = [it for it in slices if not (it.bucket.is_extra or it in surplus)]
        if len(counted) > keep:
            # A floor is kept on slices that exist, until those that take their place do.
            floor = min(self._floor[each.name], keep)
            keep = max(keep, floor + sum(it in stock.new for it in needed))
            held = [it for it in counted if it.occupant]
            others = [it for it in counted if not it.occupant]
            others.sort(key=lambda it: (it not in needed, it in stock.new, _by_worth(it)))
            counted = (sorted(held, key=_by_worth) if len(held) > keep else held) + others
            surplus |= {it: place for place, it in enumerate(counted[keep:], keep)}
        # The dip spares as many as were just needed: those very slices, or else the spares.
        ends = self._just_needed[each.name] if each.follows_demand else []
        dipping = set(sorted(surplus, key=lambda it: -it.needed_until)[: len(ends)])
        self.deadlines += ends if any(not it.is_cooling for it in dipping) else ()
        for it in surplus:
            goes = it.bucket.deletable is When.NOW and not (
                it.is_cooling or it.occupant or it in dipping
            )
            if goes and each.can_shrink and stock.is_idle(it):
                stock.give_up(it, None)
        return {it.name: place for it, place in surplus.items()}, {it.name for it in dipping}

    def _buy(self, each: SetSupply, target: int) -> None:
        stock = self._inventory
        new, ways = Fit(each.name, only_new=True), []
        for outcome, need in self._elastic[each.name]:
            ways.append(stock.way(need._replace(fit=new)))
            outcome.extras += stock.take(ways[-1])
        short = self._spares[each.name] if each.follows_demand else target - stock.size[each.name]
        if short > 0:
            ways.append(stock.way(Need(new, None, short)))
            stock.take(ways[-1])
        if any(way.lacking for way in ways):
            self.deadlines += (min(ends) for ends in self._just_needed.values() if ends)


def _by_worth(each: Slice) -> tuple[object, ...]:
    return each.worth, by_number(each.name)
