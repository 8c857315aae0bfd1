"""Small fleets for the allocator: two or three sets on one reservation, in chips of their own."""

import random
from dataclasses import dataclass, field

from tpu_pools.allocator.line import assign
from tpu_pools.model.asks import Ask, Fit, Kind
from tpu_pools.model.supply import Bucket, CapacityEntry, Occupant, SetSupply, Slice, Supply

NOW, TEAMS = 100_000.0, ("red", "blue", "default")


@dataclass(frozen=True)
class Job:
    name: str
    set: str
    slices: int
    least: int
    team: str
    priority: int
    preemptible: bool


@dataclass
class Case:
    sets: dict[str, SetSupply]
    minimums: dict[str, int]
    jobs: list[Job]
    slices: list[Slice]
    chips: int
    guarantees: dict[str, int]
    caps: dict[str, int]
    asks: list[Ask] = field(default_factory=list)

    def assign(self, shuffle=None):
        slices, asks = list(self.slices), [*self.asks, *self._standing()]
        sets = list(self.sets.items())
        for each in (slices, asks, sets) if shuffle else ():
            shuffle(each)
        supply = Supply(
            now=NOW,
            sets=dict(sets),
            slices=slices,
            budgets={"res": self.chips},
            guarantees={(team, "v6e"): chips for team, chips in self.guarantees.items()},
            caps={(team, "v6e"): chips for team, chips in self.caps.items()},
        )
        return assign(supply, asks)

    def of(self, job):
        return [it.name for it in self.slices if it.occupant and it.occupant.job == job.name]

    def _standing(self):
        for name, least in self.minimums.items():
            fits = (Fit(name, only_new=True),)
            yield Ask(Kind.MINIMUM, f"set {name}", fits, least, is_gang=False)
        for it in (job for job in self.jobs if job.least < job.slices):
            terms = {"team": it.team, "priority": it.priority, "held": tuple(self.of(it))}
            yield Ask(
                Kind.JOB, it.name, (Fit(it.set),), it.least, it.slices, one_zone=True, **terms
            )


def drawn(seed, asks=1, zones=("x",)):
    """The reservation is in the first zone. Every minimum is met."""
    dice, sets, minimums, jobs, slices = random.Random(seed), {}, {}, [], []
    for name in "abc"[: dice.choice([1, 1, 2, 2, 3])]:
        chips, first = dice.choice([1, 1, 2, 3]), len(slices)
        for number in range(dice.choice([1, 2, 3] if sets else [2, 3, 4])):
            count, zone = dice.choice([1, 1, 2, 3]), dice.choice(zones)
            least = count if dice.random() < 0.7 else dice.randint(1, count)
            terms = dice.choice(TEAMS + TEAMS[1:2] * 3), dice.randrange(3), dice.random() < 0.85
            jobs.append(job := Job(f"{name}{number}", name, count, least, *terms))
            since = NOW - dice.choice([10, 20, 30] if asks == 1 else [10, 20, 30_000])
            occupant = Occupant(
                job.name, job.team, job.priority, since, preemptible=job.preemptible
            )
            slices += _slices(name, chips, zone, len(slices), count, occupant)
        for _ in range(dice.choice([0, 0, 0, 1, 2])):
            slices += _slices(name, chips, dice.choice(zones), len(slices), 1, None)
        size = len(slices) - first
        minimums[name] = dice.choice([0, 0, dice.randint(0, size)])
        sets[name] = SetSupply(
            name=name,
            chips=chips,
            generation="v6e",
            most=(most := size + dice.choice([0, 1, 4])),
            policy=_demand(minimums[name], most, dice.choice([0, 0, 1])),
            entries=[
                CapacityEntry(
                    zone, zone, "res" if zone == "x" else None, 2 if zone == "y" else None
                )
                for zone in zones
            ],
            priority=dice.choice([0, 0, 1]),
            follows_demand=True,
        )
    guarantees = {team: dice.randint(1, 9) for team in TEAMS[:2] if dice.random() < 0.8}
    caps = {
        team: guarantees.get(team, 1) + dice.randint(0, 5)
        for team in TEAMS[:2]
        if dice.random() < 0.3
    }
    used = sum(it.bucket.chips for it in slices if it.bucket.budget)
    case = Case(sets, minimums, jobs, slices, used + dice.choice([0, 0, 1, 2]), guarantees, caps)
    for number in range(asks):
        fits, least = (Fit(dice.choice([*sets])),), dice.choice([1, 1, 2, 3])
        terms = {
            "team": dice.choice(TEAMS + TEAMS[:1] * 2),
            "priority": dice.randrange(4),
            "one_zone": True,
        }
        since = NOW - dice.choice([1, 2] if asks == 1 else [1, 2, 25_000])
        case.asks.append(Ask(Kind.JOB, f"ask{number}", fits, least, least, since=since, **terms))
    return case


def _slices(set_name, chips, zone, first, count, occupant):
    bucket = Bucket(set_name, zone, zone, zone, "res" if zone == "x" else None, chips)
    return [
        Slice(f"s{first + it}", bucket, occupant, ready=True, ready_at=1.0) for it in range(count)
    ]


def _demand(least, most, spare):
    return lambda load: max(least, min(most, load.requested + load.held + load.pending + spare))
