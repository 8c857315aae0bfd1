"""Whom to preempt for an ask that nothing else can serve.

A victim that asks again must rank behind the winner by more than age. Otherwise the two could
preempt each other in turn.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tpu_pools.allocator.stock import Need, Room
from tpu_pools.allocator.teams import Freed, Teams
from tpu_pools.model.asks import Ask, Kind, Outcome
from tpu_pools.model.supply import Account, Slice, Supply, Tenant
from tpu_pools.spec.names import by_number

_MOST_RETRIES = 5000
"""Only guarantees make the search go back on a choice. It is a knapsack, so it has a bound."""


@dataclass(frozen=True, eq=False)
class Victim:
    """Slices that go together: a whole job's, or some that it can do without."""

    slices: frozenset[Slice]
    set: str
    tenant: Tenant
    stops_its_job: bool
    asks_again: int
    """The chips that it would ask for."""


class Victims:
    def __init__(self, supply: Supply, teams: Teams, asks: Sequence[Ask]) -> None:
        self._supply, self._teams, self._asks = supply, teams, asks
        self.sets = {it.lot.set for it in supply.slices if it.tenant and it.tenant.preemptible}
        """Those that have any."""
        self.taken: dict[Slice, Ask] = {}
        self._known: dict[object, list[Victim]] = {}

    def outranks(self, winner: Outcome, set_name: str, tenant: Tenant) -> bool:
        """Another team's job must also be a borrower, which depends on who else goes."""
        ask, sets = winner.ask, self._supply.sets
        if not tenant.preemptible or tenant.is_leaving or ask.kind <= Kind.MINIMUM:
            return tenant.preemptible
        own, other = sets[ask.set], sets[set_name]
        is_higher = (own.priority, ask.priority) > (other.priority, tenant.priority)
        if tenant.team == ask.team:
            return is_higher
        account = self._teams.account(tenant.team, set_name)
        has_borrowed = self._teams.held[account] > self._teams.guarantee(account)
        may = not winner.borrows or (is_higher and other is not own)
        return may and (has_borrowed or not self._teams.has_quotas)

    def take(
        self, winner: Outcome, needs: Iterable[Need], room: Room, awaited: Container[str | None]
    ) -> tuple[Need, list[Slice]] | None:
        """The need that is met with the least harm, and the slices that it takes.

        Nothing is taken in the sets and budgets in `awaited`: it would go to an ask further ahead.
        """
        ways = [(it, self._find(winner, it, room, awaited)) for it in (needs if self.sets else ())]
        found = min((it for it in ways if it[1]), key=lambda it: _harm(it[1]), default=None)
        if found:
            self.taken |= dict.fromkeys(found[1], winner.ask)
            self._teams.preempt(found[1])
        return found

    def _find(
        self, winner: Outcome, need: Need, room: Room, awaited: Container[str | None]
    ) -> list[Slice]:
        ask, teams = winner.ask, self._teams

        def is_enough(chosen: Freed) -> bool:
            fits = teams.allows(ask, need, teams.charged - chosen.chips)
            return fits and not room.way(need, chosen.lots).lacking

        def candidates() -> Iterator[Victim]:
            for victim in self._candidates(winner, need, room):
                lots = (each.lot for each in victim.slices)
                if victim.set not in awaited and all(it.budget not in awaited for it in lots):
                    yield victim

        for spares_guarantees in (True, False) if self._supply.guarantees else (False,):
            search = _Search(teams, self.taken, winner, spares_guarantees, is_enough)
            if found := search.run(candidates):
                return sorted(found, key=lambda it: by_number(it.name))
        return []

    def _candidates(self, winner: Outcome, need: Need, room: Room) -> list[Victim]:
        """Those that have had notice, then elastic jobs' extras, borrowers, the low, the young."""
        ask, teams = winner.ask, self._teams
        budgets = {entry.budget for entry in room.entries(need) if entry.budget}
        capped = None if teams.allows(ask, need) else teams.account(ask.team, need.fit.set)

        def use_of(each: Slice) -> int:
            lot, team = each.lot, each.tenant.team if each.tenant else ""
            if room.usable(need, [lot]) or (lot.budget in budgets and lot.set != need.fit.set):
                return 2
            return lot.set == need.fit.set or teams.account(team, lot.set) == capped

        def order(victim: Victim) -> tuple[object, ...]:
            tenant, each = victim.tenant, self._supply.sets[victim.set]
            account = teams.account(tenant.team, victim.set)
            is_new = not all(it.tenant and it.tenant.has_notice for it in victim.slices)
            is_guaranteed = teams.held[account] <= teams.guarantee(account) > 0
            kind = not tenant.is_leaving, is_new, victim.stops_its_job, is_guaranteed
            return *kind, each.priority, tenant.priority, -tenant.since

        rank = ask.kind, ask.set, ask.team, ask.priority, winner.borrows
        if (key := (need.fit, need.zone, capped, rank, ask.held)) not in self._known:
            jobs = (own for own in self._jobs if not any(it.name in ask.held for it in own))
            found = (victim for own in jobs for victim in self._parts(own, use_of))
            lawful = (it for it in found if self.outranks(winner, it.set, it.tenant))
            self._known[key] = sorted(lawful, key=order)
        return self._known[key]

    @cached_property
    def _jobs(self) -> list[list[Slice]]:
        """The slices of each, highest first. A job-bound set counts as one job."""
        jobs = defaultdict(list)
        for each in sorted(self._supply.slices, key=lambda it: by_number(it.name), reverse=True):
            if (tenant := each.tenant) and each.lot.set in self.sets:
                is_indexed = self._supply.sets[each.lot.set].is_indexed
                job = each.name if tenant.is_leaving else None if is_indexed else tenant.job
                jobs[each.lot.set, job].append(each)
        return list(jobs.values())

    @cached_property
    def _least(self) -> dict[tuple[str, str | None], int]:
        """Of each elastic job, by set and name."""
        jobs = (ask for ask in self._asks if ask.kind is Kind.JOB and ask.most > ask.least)
        return {(ask.set, ask.owner): ask.least for ask in jobs}

    def _parts(self, own: list[Slice], use_of: Callable[[Slice], int]) -> Iterator[Victim]:
        """What may be taken of one job, if any of it is of use."""
        name, tenants = own[0].lot.set, {it: it.tenant for it in own if it.tenant}

        least = min(len(own), self._least.get((name, tenants[own[0]].job), len(own)))

        def victim(slices: Sequence[Slice], *, stops: bool = False) -> Iterator[Victim]:
            each = [tenants[it] for it in slices]
            if all(it.preemptible for it in each) and any(map(use_of, slices)):
                tenant = min(each, key=lambda it: (-it.priority, it.since))
                again = slices[0].lot.chips * (least if stops else 1)
                yield Victim(frozenset(slices), name, tenant, stops, again)

        if self._supply.sets[name].is_indexed:
            own = sorted(own, key=lambda it: -(it.index or 0))
            for count in range(len(own)):
                yield from victim(own[: count + 1])
            return

        def first_to_go(each: Slice) -> tuple[object, ...]:
            return -use_of(each), not tenants[each].has_notice, tenants[each].has_pods

        aged = sorted((it for it in own if tenants[it].preemptible), key=first_to_go)
        for each in aged[: len(own) - least]:
            yield from victim([each])
        yield from victim(own, stops=True)


def _harm(slices: Sequence[Slice]) -> int:
    return sum(it.lot.chips for it in slices if it.tenant and not it.tenant.has_notice)


@dataclass(frozen=True)
class _Choice:
    victims: tuple[Victim, ...] = ()
    slices: frozenset[Slice] = frozenset()
    freed: Freed = field(default_factory=Freed)
    smallest: Mapping[Account, int] = field(default_factory=dict)
    """For each other team, what its smallest victim would ask for again."""


@dataclass(frozen=True)
class _Search:
    """Takes candidates in their order until they are enough, and then spares whom it can."""

    teams: Teams
    taken: Mapping[Slice, object]
    winner: Outcome
    spares_guarantees: bool
    """Whether every other team is to keep its whole guarantee."""
    is_enough: Callable[[Freed], bool]

    def run(self, candidates: Callable[[], Iterable[Victim]]) -> frozenset[Slice]:
        choice, is_hindered = _Choice(), False
        for victim in candidates():
            more = self._plus(choice, victim)
            choice, is_hindered = more or choice, is_hindered or not more
            if more and self.is_enough(more.freed):
                return self._least_of(more)
        found = self._exhaustive(list(candidates())) if is_hindered else None
        return self._least_of(found) if found else frozenset()

    def _exhaustive(self, victims: Sequence[Victim]) -> _Choice | None:
        if not self.is_enough(self._freed(victims)):
            return None
        kinds = [
            (it.tenant.team, frozenset(Counter(each.lot for each in it.slices).items()))
            if it.stops_its_job and it.asks_again == sum(each.lot.chips for each in it.slices)
            else it
            for it in victims
        ]
        stack = [(0, _Choice(), frozenset[object]())]
        for _ in range(len(victims) + _MOST_RETRIES):
            if not stack:
                break
            place, choice, spared = stack.pop()
            if place < len(victims):
                # Once one is spared, so are all that are just like it.
                stack.append((place + 1, choice, spared | {kinds[place]}))
                if kinds[place] not in spared and (more := self._plus(choice, victims[place])):
                    if self.is_enough(more.freed):
                        return more
                    stack.append((place + 1, more, spared))
        return None

    def _plus(self, choice: _Choice, victim: Victim) -> _Choice | None:
        """None if some victim of another team would then be within its guarantee."""
        teams, ask = self.teams, self.winner.ask
        if not (more := self._slices([victim]) - choice.slices):
            return choice
        freed, smallest = choice.freed + teams.freed_by(more), dict(choice.smallest)
        account = teams.account(victim.tenant.team, victim.set)
        is_own = victim.tenant.team == ask.team
        if teams.guarantee(account) and not (is_own or victim.tenant.is_leaving):
            smallest[account] = min(victim.asks_again, smallest.get(account, victim.asks_again))
            beyond = teams.held[account] - freed.chips[account] - teams.guarantee(account)
            is_lawful = beyond + smallest[account] > 0 or ask.kind <= Kind.MINIMUM
            if not is_lawful or (self.spares_guarantees and beyond < 0):
                return None
        return _Choice((*choice.victims, victim), choice.slices | more, freed, smallest)

    def _least_of(self, choice: _Choice) -> frozenset[Slice]:
        chosen = list(choice.victims)
        for victim in reversed(choice.victims[:-1]):
            if self.is_enough(self._freed(it for it in chosen if it is not victim)):
                chosen.remove(victim)
        return frozenset(self._slices(chosen))

    def _slices(self, victims: Iterable[Victim]) -> set[Slice]:
        return {each for it in victims for each in it.slices if each not in self.taken}

    def _freed(self, victims: Iterable[Victim]) -> Freed:
        return self.teams.freed_by(self._slices(victims))
