"""Decides which candidates are preempted: enough to meet a need, and none that it can do without.

It takes candidates greedily, in the order that `victims` gives, and then spares each one that turns
out not to be needed. Where teams' guarantees or a set's maximum defeat that, it backtracks.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property

from tpu_pools.allocator.headroom import Headroom, Need
from tpu_pools.allocator.teams import Freed, Teams
from tpu_pools.model.asks import Ask, Kind
from tpu_pools.model.supply import Occupant, QuotaKey, Slice, When

_MOST_RETRIES = 5000
"""Guarantees make the choice a knapsack problem, so the backtracking is bounded."""


class VictimUse:
    """Bits for what a victim gives the winner, or what the winner lacks."""

    SLICES, ROOM, CHIPS, CAP = 1, 2, 4, 8


@dataclass(frozen=True, eq=False)
class Victim:
    """Slices that are preempted together: a whole job's, or some that it can do without."""

    slices: frozenset[Slice]
    job: frozenset[Slice]
    least: int
    """How many of the job's slices it cannot do without."""
    occupant: Occupant
    freed: Freed

    @cached_property
    def set(self) -> str:
        return next(iter(self.slices)).bucket.set

    @cached_property
    def where(self) -> Set[str | None]:
        """The victim's set and budgets."""
        return {self.set, *(bucket.budget for bucket in self.freed.buckets if bucket.budget)}

    @property
    def stops_its_job(self) -> bool:
        return len(self.job) - len(self.slices) < self.least

    @property
    def asks_again(self) -> int:
        """The chips that its job would ask for again, once preempted."""
        return next(iter(self.slices)).bucket.chips * (self.least if self.stops_its_job else 1)


@dataclass(frozen=True)
class _Choice:
    victims: tuple[Victim, ...] = ()
    slices: frozenset[Slice] = frozenset()
    freed: Freed = field(default_factory=Freed)
    smallest: Mapping[QuotaKey, int] = field(default_factory=dict)
    """For each other team, the least that one of its victims would ask for again."""


@dataclass
class VictimSearch:
    """One search for the victims of one need."""

    teams: Teams
    headroom: Headroom
    ask: Ask
    need: Need
    taken: Set[Slice]
    """Slices that go to asks further ahead, or whose holds end anyway."""
    charged: Counter[QuotaKey]
    ending: Freed | None = None
    """If given, the search is for a later time, when these holds have ended."""
    spares_guarantees: bool = False

    def run(self, candidates: Sequence[tuple[Victim, int]], *, has_guarantees: bool) -> Set[Slice]:
        """The slices to preempt, if any will do. Prefers to leave each team its guarantee."""
        for spares in (True, False) if has_guarantees else (False,):
            self.spares_guarantees = spares
            choice, is_sure = self._greedy(candidates)
            if choice := choice if is_sure else self._exhaustive([it for it, _ in candidates]):
                return self._minimal(choice)
            if is_sure:
                break
        return frozenset()

    def _greedy(self, candidates: Iterable[tuple[Victim, int]]) -> tuple[_Choice | None, bool]:
        """Take each candidate that helps. The flag is false if another choice might succeed."""
        choice, is_sure = _Choice(), True
        lacks = self._lacks(choice.freed)
        for victim, use in candidates:
            if use & lacks and not victim.slices <= self.taken:
                if more := self._with_victim(choice, victim):
                    choice, lacks = more, self._lacks(more.freed)
                    if not lacks:
                        return choice, True
                is_sure = is_sure and more is not None and not use & VictimUse.ROOM
        return None, is_sure

    def _exhaustive(self, victims: Sequence[Victim]) -> _Choice | None:
        if self._lacks(self._freed(victims)):
            return None
        kinds = [
            (it.occupant.team, frozenset(it.freed.buckets.items()))
            if it.least == len(it.job)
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
                more = kinds[place] not in spared and self._with_victim(choice, victims[place])
                if more and more is not choice:
                    if not self._lacks(more.freed):
                        return more
                    stack.append((place + 1, more, spared))
        return None

    def _lacks(self, freed: Freed) -> int:
        """What the need would still lack with `freed`, as `VictimUse` bits."""
        teams, by = self.teams, When.SOON if self.ending else When.NOW
        freed = freed + self.ending if self.ending else freed
        option = self.headroom.option_for(self.need, freed.buckets, by)
        charged = self.charged - freed.chips if teams.has_quotas else None
        is_capped = not teams.allows(self.ask, self.need, charged)
        slices = (VictimUse.SLICES | VictimUse.ROOM) * bool(option.lacking)
        return slices | VictimUse.CHIPS * option.has_room | VictimUse.CAP * is_capped

    def _with_victim(self, choice: _Choice, victim: Victim) -> _Choice | None:
        """The choice with one more victim, if the rules allow that.

        They do not if an elastic job would go below its least, or if another team's job would be
        within its guarantee when it asked again.
        """
        teams, more = self.teams, self._slices([victim]) - choice.slices
        if not more:
            return choice
        slices, smallest = choice.slices | more, dict(choice.smallest)
        if not victim.stops_its_job:
            left = sum(it not in slices and it not in self.taken for it in victim.job)
            if left < victim.least:
                return None
        freed = choice.freed + (victim.freed if more == victim.slices else teams.freed_by(more))
        quota = teams.quota_key(victim.occupant.team, victim.set)
        is_own = victim.occupant.team == self.ask.team
        if teams.guarantee(quota) and not (is_own or victim.occupant.is_leaving):
            smallest[quota] = min(victim.asks_again, smallest.get(quota, victim.asks_again))
            beyond = teams.held[quota] - freed.chips[quota] - teams.guarantee(quota)
            beyond -= self.ending.chips[quota] if self.ending else 0
            is_allowed = beyond + smallest[quota] > 0 or self.ask.kind <= Kind.MINIMUM
            if not is_allowed or (self.spares_guarantees and beyond < 0):
                return None
        return _Choice((*choice.victims, victim), slices, freed, smallest)

    def _minimal(self, choice: _Choice) -> Set[Slice]:
        """Spare each victim that the others make needless, latest first. The last is needed."""
        chosen = list(choice.victims)
        for victim in reversed(choice.victims[:-1]):
            if not self._lacks(self._freed(it for it in chosen if it is not victim)):
                chosen.remove(victim)
        return self._slices(chosen)

    def _slices(self, victims: Iterable[Victim]) -> frozenset[Slice]:
        return frozenset(each for it in victims for each in it.slices if each not in self.taken)

    def _freed(self, victims: Iterable[Victim]) -> Freed:
        return self.teams.freed_by(self._slices(victims))
