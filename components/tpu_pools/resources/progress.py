"""A long `up` in a few lines, since Pulumi repeats every one of them at the end."""

from collections.abc import Callable

from tpu_pools.errors import Unavailable
from tpu_pools.kube.api import Conflict
from tpu_pools.model.plan import Fate
from tpu_pools.model.reasons import BackingOff, Evicting
from tpu_pools.model.steps import Step
from tpu_pools.provisioner.converge import Listener
from tpu_pools.provisioner.rounds import Round
from tpu_pools.report.log import step_line
from tpu_pools.report.reasons import words
from tpu_pools.resources import host
from tpu_pools.spec.durations import format_duration

_QUIET = 10.0
_MOST_SETBACKS = 3


class Progress(Listener):
    def __init__(self, say: Callable[[str], None] = host.say) -> None:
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
        self._tell_of_evictions(this)
        for each in this.plan.sets.values():
            for backoff in each.backoffs:
                line = f"{backoff.set}: {words(BackingOff(backoff))}"
                self._once((backoff.set, backoff.entry), line)
        # Losing a race is routine. It is news only if it goes on.
        if this.setback and (waited > _QUIET or not isinstance(this.setback, Conflict)):
            self.waiting_out(this.setback)

        counts = _counts(this)
        if counts and counts != self._counts and waited >= self._counts_due:
            self._say(f"{format_duration(round(waited))}: {counts}")
            self._counts, self._counts_due = counts, waited + max(_QUIET, waited / 2)

    def _tell_of_evictions(self, this: Round) -> None:
        planned = (step for step in this.plan.steps if isinstance(step.reason, Evicting))
        self._evictions |= {step.pool: step for step in planned}
        # A swap can have won although its step then met a setback.
        leases = (*(step.lease for step in this.results.done), *this.snapshot.leases.values())
        for lease in leases:
            if lease and lease.forced and (step := self._evictions.get(lease.pool)):
                self._once(step.pool, f"{step.pool}: {step_line(step)}")

    def _once(self, key: object, line: str) -> bool:
        new = key not in self._said
        if new:
            self._said.add(key)
            self._say(line)
        return new


def _counts(this: Round) -> str:
    sets = this.plan.sets.values()
    under_way = {
        "being created": sum(each.creating + len(each.creates) for each in sets),
        "being deleted": sum(len(each.having(Fate.DELETE)) for each in sets),
        "being updated": sum(bool(pool.update.changes) for pool in this.plan.pools()),
    }
    parts = [f"{count} {doing}" for doing, count in under_way.items() if count]
    running, target = sum(e.running for e in sets), sum(e.target.pools for e in sets)
    return (
        ", ".join([f"{running} of {target} pools running"] * bool(target) + parts) if parts else ""
    )
