"""A job to replay, and whether a fleet could ever run it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tpu_pools.errors import Problem, SpecError
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import DEFAULT_TEAM
from tpu_pools.spec.values import show, suggest


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    place: str
    """Where it was read, for messages."""
    submit: float
    duration: float
    slices: int
    set: str = ""
    priority: int = 0
    team: str = DEFAULT_TEAM


def fitted(jobs: Iterable[Job], fleet: FleetSpec) -> list[Job]:
    """The jobs in order of submission, each with its set. Raises if any could never run."""
    only = next(iter(fleet.sets)) if len(fleet.sets) == 1 else ""
    found = [  # A fleet without teams ignores the jobs' teams.
        replace(job, set=job.set or only, team=job.team if fleet.teams else DEFAULT_TEAM)
        for job in jobs
    ]
    if problems := [Problem(job.place, why) for job in found for why in _misfits(job, fleet)]:
        raise SpecError(problems)
    return sorted(found, key=lambda job: job.submit)


def _misfits(job: Job, fleet: FleetSpec) -> Iterator[str]:
    if not job.set:
        yield f"names no set; add a column `set`, with one of {', '.join(fleet.sets)}"
    elif (spec := fleet.sets.get(job.set)) is None:
        yield f"the fleet has no set {show(job.set)}; {suggest(job.set, fleet.sets)}"
    elif job.team != DEFAULT_TEAM and job.team not in fleet.teams:
        yield f"the fleet has no team {show(job.team)}; {suggest(job.team, fleet.teams)}"
    elif job.slices > (most := spec.scaling.largest[1]):
        yield f"{job.slices} slices never fit set {job.set}, whose maximum is {most}; raise that"
    elif (cap := fleet.cap(job.team, spec.shape.generation)) is not None and (
        job.slices * spec.shape.chips > cap
    ):
        yield f"{job.slices} slices never fit team {job.team}, whose max is {cap} chips; raise that"
