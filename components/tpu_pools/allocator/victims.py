"""Decides whose jobs an ask may preempt, and in which order, from ranks and guarantees.

A victim that asks again must rank behind the winner by more than age. Otherwise the two could
preempt each other in turn.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property
from itertools import chain

from tpu_pools.allocator.headroom import Headroom, Need
from tpu_pools.allocator.search import Victim, VictimSearch, VictimUse
from tpu_pools.allocator.teams import Teams
from tpu_pools.model.asks import Ask, Kind, Outcome
from tpu_pools.model.supply import Occupant, Slice, Supply
from tpu_pools.spec.names import by_number


class Victims:
    def __init__(self, supply: Supply, teams: Teams, asks: Sequence[Ask]) -> None:
        self._supply, self._teams, self._asks = supply, teams, asks
        preemptible = (it for it in supply.slices if it.occupant and it.occupant.preemptible)
        self.sets = {it.bucket.set for it in preemptible}
        """The sets that have a preemptible job."""
        self.taken: dict[Slice, Ask] = {}
        self._known: dict[object, list[tuple[Victim, int]]] = {}

    def outranks(self, winner: Outcome, set_name: str, occupant: Occupant) -> bool:
        """Whether the winner may preempt an occupant. `search` rechecks other teams' borrowing."""
        ask, sets = winner.ask, self._supply.sets
        if not occupant.preemptible or occupant.is_leaving or ask.kind <= Kind.MINIMUM:
            return occupant.preemptible
        own, other = sets[ask.set], sets[set_name]
        is_higher = (own.priority, ask.priority) > (other.priority, occupant.priority)
        if occupant.team == ask.team:
            return is_higher
        may_reclaim = not winner.borrows or (is_higher and other is not own)
        return may_reclaim and self._teams.has_borrowed(occupant.team, set_name)

    def take(
        self,
        winner: Outcome,
        needs: Iterable[Need],
        headroom: Headroom,
        spoken_for: Set[str | None],
    ) -> tuple[Need, list[Slice]] | None:
        """Preempt for the need that does the least harm. Returns it with its victims' slices.

        Nothing is taken in the sets and budgets of `spoken_for`: an ask further ahead would get it.
        """
        options = []
        for need in needs if self.sets else ():
            search = VictimSearch(
                self._teams, headroom, winner.ask, need, self.taken.keys(), self._teams.charged
            )
            candidates = self._candidates(winner, need, headroom, spoken_for)
            if slices := search.run(candidates, has_guarantees=bool(self._supply.guarantees)):
                options.append((need, sorted(slices, key=lambda it: by_number(it.name))))
        if found := min(options, key=lambda it: _chips_newly_preempted(it[1]), default=None):
            self.taken |= dict.fromkeys(found[1], winner.ask)
            self._teams.preempt(winner, found[1])
        return found

    def would_suffice(self, winner: Outcome, search: VictimSearch) -> bool:
        """Whether preemption could meet the need at a later time. Nothing is taken."""
        candidates = self._candidates(winner, search.need, search.headroom, set())
        return bool(search.run(candidates, has_guarantees=False))

    def _candidates(
        self, winner: Outcome, need: Need, headroom: Headroom, spoken_for: Set[str | None]
    ) -> list[tuple[Victim, int]]:
        """The victims that the winner may take, each with its `VictimUse` bits."""
        ask, teams = winner.ask, self._teams
        rank = ask.kind, ask.set, ask.team, ask.priority, winner.borrows, ask.held
        if (key := (need.fit, need.zone, rank, len(spoken_for))) in self._known:
            return self._known[key]
        budgets = {entry.budget for entry in headroom.entries(need) if entry.budget}
        quota = teams.quota_key(ask.team, need.fit.set)

        def use_of(victim: Victim) -> int:
            is_allowed = self.outranks(winner, victim.set, victim.occupant)
            if not (is_allowed and spoken_for.isdisjoint(victim.where)):
                return 0
            use = VictimUse.CAP * (teams.quota_key(victim.occupant.team, victim.set) == quota)
            if victim.set != need.fit.set:
                return use | VictimUse.CHIPS * (not budgets.isdisjoint(victim.where))
            is_usable = headroom.usable(need, victim.freed.buckets)
            return use | (VictimUse.SLICES if is_usable else VictimUse.ROOM)

        examples, victims = self._kinds
        uses = [use_of(victim) for victim in examples]
        found = [(victim, uses[kind]) for victim, kind in victims if uses[kind]]
        if ask.held:
            found = [it for it in found if all(each.name not in ask.held for each in it[0].job)]
        return self._known.setdefault(key, found)

    @cached_property
    def _kinds(self) -> tuple[list[Victim], list[tuple[Victim, int]]]:
        """One example of each kind of equivalent victim, and every victim with its kind."""
        kinds: dict[object, tuple[int, Victim]] = {}
        every = []
        for victim in self._all():
            standing = victim.occupant.team, victim.occupant.priority, victim.occupant.is_leaving
            key = *standing, *sorted(victim.freed.buckets)
            every.append((victim, kinds.setdefault(key, (len(kinds), victim))[0]))
        return [victim for _, victim in kinds.values()], every

    def _all(self) -> list[Victim]:
        """All victims in order: under notice, elastic extras, borrowers, low priority, young."""
        supply, jobs = self._supply, defaultdict(list)
        for slice_ in sorted(supply.slices, key=lambda it: by_number(it.name), reverse=True):
            if (occupant := slice_.occupant) and slice_.bucket.set in self.sets:
                # A job-bound set counts as one job for each team, since victims are judged by team.
                job = occupant.team if supply.sets[slice_.bucket.set].is_indexed else occupant.job
                jobs[slice_.bucket.set, slice_.name if occupant.is_leaving else job].append(slice_)
        elastic = (ask for ask in self._asks if ask.kind is Kind.JOB and ask.most > ask.least)
        least: dict[object, int] = {(ask.set, ask.owner): ask.least for ask in elastic}

        def order(victim: Victim) -> tuple[object, ...]:
            occupant = victim.occupant
            is_new = not all(it.occupant and it.occupant.has_notice for it in victim.slices)
            is_guaranteed = not self._teams.has_borrowed(occupant.team, victim.set)
            kind = not occupant.is_leaving, is_new, victim.stops_its_job, is_guaranteed
            rank = supply.sets[victim.set].priority, occupant.priority, -occupant.since
            return *kind, *rank, occupant.has_pods

        parts = (self._parts(own, least.get(key, len(own))) for key, own in jobs.items())
        return sorted(chain.from_iterable(parts), key=order)

    def _parts(self, own: list[Slice], least: int) -> Iterator[Victim]:
        """What may be taken of one job: its highest replicas, or its extras, or all of it."""
        job, least = frozenset(own), min(least, len(own))
        if self._supply.sets[own[0].bucket.set].is_indexed:
            own = sorted(own, key=lambda it: -(it.index or 0))
            parts, least = [own[: count + 1] for count in range(len(own))], 0
        else:
            parts = [*([each] for each in own if least < len(own)), own]
        for part in parts:
            occupants = [each.occupant for each in part if each.occupant]
            if all(occupant.preemptible for occupant in occupants):
                occupant = min(occupants, key=lambda it: (-it.priority, it.since))
                yield Victim(frozenset(part), job, least, occupant, self._teams.freed_by(part))


def _chips_newly_preempted(slices: Sequence[Slice]) -> int:
    return sum(it.bucket.chips for it in slices if it.occupant and not it.occupant.has_notice)
