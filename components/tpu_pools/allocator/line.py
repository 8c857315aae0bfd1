"""Orders all of the fleet's asks in one line, and decides each one's outcome in turn.

Minimums go first, then asks within their team's guarantee, then borrowers; each group by set
priority, job priority and age. An ask gets its least from idle slices, new ones or victims'.
Failing that, it sets aside what it can use, so that nobody behind it takes that; or, if it could
never be served, it stands aside.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tpu_pools.allocator import zones
from tpu_pools.allocator.feasibility import Feasibility
from tpu_pools.allocator.headroom import Need, Option
from tpu_pools.allocator.inventory import Inventory
from tpu_pools.allocator.remainder import Remainder
from tpu_pools.allocator.teams import AheadInTeam, Teams
from tpu_pools.allocator.victims import Victims
from tpu_pools.model import reasons
from tpu_pools.model.asks import Ask, Assignment, Kind, Outcome, Status
from tpu_pools.model.supply import Supply


def assign(supply: Supply, asks: Iterable[Ask]) -> Assignment:
    """Share out the supply. The result does not depend on the order of the asks or slices."""

    def rank(ask: Ask) -> tuple[object, ...]:
        return -supply.sets[ask.set].priority, -ask.priority, ask.since, ask.key

    asks = sorted(asks, key=rank)
    line = _Line(supply, asks)
    successors = [ask for ask in asks if ask.kind is Kind.SUCCESSOR]

    line.meet_minimums([ask for ask in asks if ask.kind <= Kind.MINIMUM])
    line.serve_successors(ask for ask in successors if ask.least)
    jobs = [ask for ask in asks if ask.kind in (Kind.PIN, Kind.JOB, Kind.PODS)]
    # A gang ahead could wait for ever for the slices that a job with a lost one still holds.
    line.serve(ask for ask in jobs if ask.is_running)
    line.serve(ask for ask in jobs if not ask.is_running)
    remainder = Remainder(supply, line.inventory, line.teams, line.outcomes)
    shares = remainder.share()
    line.serve_successors(ask for ask in successors if not ask.least)

    return Assignment(
        outcomes={outcome.ask.key: outcome for outcome in line.outcomes},
        shares=shares,
        new=list(line.inventory.new),
        given_up={it.name: why for it, why in line.inventory.given_up.items() if why},
        draining={it.name: why for it, why in line.inventory.draining.items()},
        victims={it.name: winner for it, winner in line.victims.taken.items()},
        deadlines=[*line.deadlines, *remainder.deadlines],
    )


class _Line:
    def __init__(self, supply: Supply, asks: Sequence[Ask]) -> None:
        self._supply, self._sets = supply, supply.sets
        self.inventory = Inventory(supply, {ask.set for ask in asks if ask.kind >= Kind.JOB})
        self.teams = Teams(supply)
        self.victims = Victims(supply, self.teams, asks)
        self._feasibility = Feasibility(supply, self.inventory, self.teams, self.victims)
        self.outcomes: list[Outcome] = []
        self._waiting: dict[str, list[str]] = defaultdict(list)
        """The owners of the asks that wait, by `SetSupply.line`."""
        self.deadlines: list[float] = []
        self._spoken_for: set[str | None] = set()
        """The sets and budgets in which whatever comes free is spoken for."""
        self._alike: dict[object, Outcome] = {}
        """Outcomes that changed nothing. An equivalent ask copies one, so a crowd costs little."""

    def meet_minimums(self, asks: Sequence[Ask]) -> None:
        """Serve firm minimums first, each kind by set priority. Equals never take from equals."""
        self.inventory.fit_budgets({ask.set: ask.least for ask in asks if ask.kind is Kind.MINIMUM})
        ordered = sorted(asks, key=lambda ask: ask.kind)
        for _, tier in groupby(ordered, key=lambda ask: (ask.kind, self._sets[ask.set].priority)):
            equals = list(tier)
            for ask in equals:
                self.inventory.raise_floor(ask.set, ask.least)
            for ask in equals:
                self._serve(Outcome(ask))
        self._feasibility = Feasibility(
            self._supply, self.inventory.copy(), self.teams, self.victims
        )

    def serve(self, asks: Iterable[Ask]) -> None:
        """Serve the asks within their team's guarantee, and then the borrowers."""
        borrowers, ahead = [], AheadInTeam(self._supply, self.inventory, self.teams)
        for ask in asks:
            has_guarantee = self.teams.has_guarantee(ask)
            if has_guarantee and not (self.teams.borrows(ask) or ahead.holds_back(ask)):
                self._serve(Outcome(ask))
                continue
            borrowers.append(outcome := Outcome(ask, borrows=True))
            if has_guarantee and ask.waits:
                ahead.add(ask, self._feasible_needs(outcome))
        for outcome in borrowers:
            self._serve(outcome)

    def serve_successors(self, successors: Iterable[Ask]) -> None:
        """Find room for each surge's new slice. A successor never waits in line."""
        for ask in successors:
            found = self.inventory.take_surge(ask.fits[0])
            self.outcomes.append(Outcome(ask, Status.WHOLE if found else Status.OUT, found))

    def _serve(self, outcome: Outcome) -> None:
        ask, inventory = outcome.ask, self.inventory
        self.outcomes.append(outcome)
        left = ask.least if ask.need(ask.fits[0]) else 0
        if ask.kind.sizes_a_set:
            inventory.raise_floor(ask.set, ask.least)
            self._feasibility.raise_floor(ask.set, ask.least)
            left -= inventory.size[ask.set]
        if left <= 0:
            return
        version, key = inventory.version, self._equivalence_key(outcome, left)
        if alike := self._alike.get(key):
            outcome.status, outcome.lacking, outcome.why = alike.status, alike.lacking, alike.why
        elif (left := self._fill(outcome, left)) > 0:
            outcome.status = Status.OUT
            if ask.waits and not self._wait(outcome, left) and inventory.version == version:
                self._alike[key] = outcome
        if outcome.status in (Status.WAITING, Status.CAPPED):
            self.teams.charge(ask, ask.set, outcome.lacking)
            if self.teams.has_quotas:  # Its team's later asks get that room if it stands aside.
                self.deadlines.append(self._feasibility.next_change(ask))
        if outcome.status <= Status.WAITING and not outcome.is_ready:
            waiting = self._waiting[self._sets[ask.set].line]
            outcome.place, outcome.line = len(waiting), waiting
            waiting.append(ask.owner)

    def _fill(self, outcome: Outcome, left: int) -> int:
        """Serve a gang whole, and any other ask slice by slice. Returns what is left of it."""
        ask = outcome.ask
        while left > 0 and (option := self._complete(outcome)):
            self._take(outcome, option)
            left = 0 if ask.is_gang else left - option.need.fit.unit
        return left

    def _complete(self, outcome: Outcome) -> Option | None:
        """Find an option that serves the ask now, preempting if nothing else will."""
        ask, inventory = outcome.ask, self.inventory
        needs = self._needs(ask, 1)
        options = [inventory.option_for(need) for need in needs if self.teams.allows(ask, need)]
        whole = [it for it in options if not it.lacking]
        if not ask.waits:
            outcome.why = zones.split(ask, options)
            idle = (it for it in whole if not it.new)
            ready = (it for it in idle if all(slice_.ready for slice_ in inventory.best_idle(it)))
            return next(ready, None)
        # A gang keeps its part through one back-off. Meanwhile it creates nothing elsewhere, and
        # may preempt only where that part is.
        retrying = [it.need for it in options if zones.in_first_backoff(self._supply, it)]
        if whole:
            option = zones.best(self._supply, inventory, ask, whole)
            return None if retrying and option.new else option
        needs = [it for it in retrying or needs if it.fit.set not in self._spoken_for]
        needs = [it for it in needs if self._fits_set(ask, it)]
        if found := self.victims.take(outcome, needs, inventory, self._spoken_for):
            need, freed = found
            inventory.add(freed)
            return inventory.option_for(need)
        return None

    def _wait(self, outcome: Outcome, left: int) -> bool:
        """Let an unserved ask wait or stand aside. Returns whether any idle slice suits it."""
        ask, inventory, supply = outcome.ask, self.inventory, self._supply
        # For an ask that is not a gang, the next slice decides, and then all of it is set aside.
        needs = dict(zip(self._needs(ask, 1), self._needs(ask, left), strict=True))
        needs = {it: whole for it, whole in needs.items() if self._fits_set(ask, it)}
        under_cap = (it for it in needs if self.teams.allows(ask, it))
        options = {it: inventory.option_for(needs[it]) for it in under_cap}
        feasible = [it for it in needs if self._feasibility.is_feasible(outcome, it)]
        parts = [
            option
            for need, option in options.items()
            if zones.has_part(supply, option)
            and self._feasibility.without_stockouts.is_feasible(outcome, need)
        ]

        if retrying := [it for it in parts if zones.in_first_backoff(supply, it)]:
            self._keep_part(outcome, min(retrying, key=_fraction_lacking))
        elif allowed := [options[it] for it in feasible if it in options]:
            self._set_aside(outcome, min(allowed, key=_fraction_lacking))
        elif feasible:
            outcome.status, outcome.why = Status.CAPPED, self.teams.over_cap(ask)
            outcome.lacking = needs[feasible[0]].slices
        else:
            ends = {it: zones.keeps_part_until(supply, inventory, ask, it) for it in parts}
            if kept := [it for it in ends if supply.now < ends[it]]:
                self._keep_part(outcome, option := min(kept, key=_fraction_lacking))
                self.deadlines.append(ends[option])
            else:
                self._stand_aside(outcome, list(needs), list(options.values()))
        outcome.why = outcome.why or zones.split(ask, options.values())
        return any(option.idle for option in options.values())

    def _keep_part(self, outcome: Outcome, option: Option) -> None:
        """Take the option's idle slices, and its new ones only if the set wants them anyway."""
        creates = not self._sets[option.need.fit.set].follows_demand
        taken = self._take(outcome, option if creates else option._replace(new=()))
        outcome.status, outcome.lacking = Status.WAITING, option.need.slices - taken

    def _set_aside(self, outcome: Outcome, option: Option) -> None:
        """Keep the ask's part, and room for the rest. Lower sets drain to free its chips."""
        ask, inventory, own = outcome.ask, self.inventory, self._sets[option.need.fit.set]
        before = inventory.version, len(self._spoken_for)
        self._keep_part(outcome, option)
        lacking = inventory.set_aside(option.need._replace(slices=outcome.lacking))
        self._spoken_for |= {own.name, *lacking}
        others = (it for it in self._sets.values() if it is not own)
        lower = [it.name for it in others if it.priority < own.priority or ask.kind <= Kind.MINIMUM]
        for budget, chips in lacking.items():
            inventory.mark_draining(budget, chips, lower)
        if (inventory.version, len(self._spoken_for)) != before:
            self.deadlines.append(self._feasibility.next_change(ask))
        if any(self._sets[name].line == own.line for name in self.victims.sets):
            outcome.why = reasons.NoVictims()

    def _stand_aside(self, outcome: Outcome, needs: list[Need], options: list[Option]) -> None:
        ask = outcome.ask
        if not needs:
            slices = len(ask.held) + ask.need(ask.fits[0])
            outcome.why = reasons.TooLarge(slices, self._sets[ask.set].most)
        elif any(self._feasibility.is_possible(outcome, need) for need in needs):
            outcome.why = reasons.OutOfPatience(self._supply.patience)
        elif not options:
            outcome.why = self.teams.over_cap(ask)
        else:  # There is no capacity for it. It still shows as demand.
            outcome.lacking = options[0].need.slices

    def _take(self, outcome: Outcome, option: Option) -> int:
        taken = self.inventory.take(option)
        if outcome.ask.kind.sizes_a_set:
            self.inventory.add(taken)
        else:
            outcome.slices += taken
            self.teams.charge(outcome.ask, option.need.fit.set, len(taken))
            outcome.awaits_victims |= self.teams.awaits_victims(outcome, option.need.fit.set)
        return len(taken)

    def _needs(self, ask: Ask, amount: int) -> list[Need]:
        """A need for each set and zone that the ask fits: its whole gang, or else `amount`."""
        return [
            Need(fit, zone, ask.need(fit) if ask.is_gang else -(-amount // fit.unit))
            for fit in ask.fits
            for zone in (self.inventory.zones(fit.set, ask.held) if ask.one_zone else [None])
        ]

    def _feasible_needs(self, outcome: Outcome) -> Iterator[Need]:
        for need in self._needs(outcome.ask, outcome.ask.least):
            if self._feasibility.is_feasible(outcome, need):
                yield need

    def _fits_set(self, ask: Ask, need: Need) -> bool:
        return len(ask.held) + need.slices <= self._sets[need.fit.set].most

    def _equivalence_key(self, outcome: Outcome, left: int) -> object:
        """All that decides an ask's outcome, given the inventory as it is now."""
        ask, teams = outcome.ask, self.teams
        what = ask.kind, ask.fits, left, ask.held, ask.is_gang, ask.waits, ask.team
        rank = self.victims.sets and (ask.priority, outcome.borrows)
        least = ((it.set, ask.need(it) if ask.is_gang else 1) for it in ask.fits)
        capped = teams.has_quotas and tuple(teams.room(ask, name) < n for name, n in least)
        return what, rank or None, capped, self._feasibility.lasting(ask), self.inventory.version


def _fraction_lacking(option: Option) -> float:
    return option.lacking / option.need.slices
