"""A long `up` in a few lines, since Pulumi repeats every one of them at the end."""

from collections.abc import Callable

from tpu_pools.errors import Unavailable
from tpu_pools.kube.api import Conflict
from tpu_pools.model.plan import Disposition, Plan
from tpu_pools.model.reasons import BackingOff, Evicting
from tpu_pools.model.steps import Step
from tpu_pools.provisioner.converge import Listener
from tpu_pools.provisioner.rounds import Round
from tpu_pools.report.log import step_line
from tpu_pools.report.preview import describe_sets
from tpu_pools.report.reasons import words
from tpu_pools.resources import host
from tpu_pools.spec.durations import format_duration

_QUIET = 10.0
_MOST_SETBACKS = 3


class Progress(Listener):
    def __init__(self, say: Callable[..., None] = host.say) -> None:
        self._say = say
        self._said: set[object] = set()
        self._evictions: dict[str, Step] = {}
        self._setbacks = 0
        self._counts = ""
        self._counts_due = 0.0

    def about_to_try(self) -> None:
        host.stop_if_orphaned()

    def waiting_out(self, error: Unavailable) -> None:
        if self._setbacks < _MOST_SETBACKS and self._once(type(error), f"waiting: {error}"):
            self._setbacks += 1

    def round_done(self, this: Round, waited: float) -> None:
        record = this.snapshot.record
        if record and record.closing and "plan" not in self._said:
            self._said.add("plan")  # Pulumi's own preview of a delete cannot show it.
            for line in describe_sets(this.plan, Plan(now=this.plan.now)):
                self._say(line)
        self._tell_of_evictions(this)
        for each in this.plan.sets.values():
            for backoff in each.backoffs:
                line = f"{backoff.set}: {words(BackingOff(backoff))}"
                self._once(
                    (backoff.set, backoff.entry), line, set=backoff.set, reason=BackingOff.kind
                )
        # Losing a race is routine. It is news only if it goes on.
        if this.setback and (waited > _QUIET or not isinstance(this.setback, Conflict)):
            self.waiting_out(this.setback)

        numbers = _numbers(this)
        counts = _counts(**numbers)
        if counts and counts != self._counts and waited >= self._counts_due:
            self._say(f"{format_duration(round(waited))}: {counts}", counts=numbers)
            self._counts, self._counts_due = counts, waited + max(_QUIET, waited / 2)

    def _tell_of_evictions(self, this: Round) -> None:
        planned = (step for step in this.plan.steps if isinstance(step.reason, Evicting))
        self._evictions |= {step.pool: step for step in planned}
        # A swap can have won although its step then met a setback.
        leases = (*(step.lease for step in this.results.done), *this.snapshot.leases.values())
        for lease in leases:
            if lease and lease.orders.forced and (step := self._evictions.get(lease.pool)):
                about = {"set": step.set, "pool": step.pool, "reason": Evicting.kind}
                self._once(step.pool, f"{step.pool}: {step_line(step)}", **about)

    def _once(self, key: object, line: str, **data: object) -> bool:
        new = key not in self._said
        if new:
            self._said.add(key)
            self._say(line, **data)
        return new


def _numbers(this: Round) -> dict[str, int]:
    sets = this.plan.sets.values()
    return {
        "running": sum(each.running for each in sets),
        "target": sum(each.target.pools for each in sets),
        "creating": sum(each.creating + len(each.creates) for each in sets),
        "deleting": sum(len(each.having(Disposition.DELETE)) for each in sets),
        "updating": sum(bool(pool.update.changes) for pool in this.plan.everything()),
    }


def _counts(running: int, target: int, creating: int, deleting: int, updating: int) -> str:
    under_way = {"created": creating, "deleted": deleting, "updated": updating}
    parts = [f"{count} being {done}" for done, count in under_way.items() if count]
    return (
        ", ".join([f"{running} of {target} pools running"] * bool(target) + parts) if parts else ""
    )
