"""The progress of `up` and `destroy`, in few lines, since Pulumi repeats them all at the end."""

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
_MOST_ERRORS = 3


class Progress(Listener):
    def __init__(self) -> None:
        self._said: set[object] = set()
        self._evictions: dict[str, Step] = {}
        self._errors = 0
        self._last_line, self._line_due = "", 0.0

    def before_attempt(self) -> None:
        host.stop_if_orphaned()

    def on_outage(self, error: Unavailable) -> None:
        if self._errors < _MOST_ERRORS and self._once(type(error), f"waiting: {error}"):
            self._errors += 1

    def after_round(self, this: Round, waited: float) -> None:
        record = this.snapshot.record
        if record and record.closing and "plan" not in self._said:
            self._said.add("plan")  # Pulumi's own preview of a delete cannot show it.
            for line in describe_sets(this.plan, Plan(now=this.plan.now)):
                host.say(line)
        self._report_evictions(this)
        for set_plan in this.plan.sets.values():
            for backoff in set_plan.backoffs:
                line = f"{backoff.set}: {words(BackingOff(backoff))}"
                self._once(
                    (backoff.set, backoff.entry), line, set=backoff.set, reason=BackingOff.kind
                )
        # Losing a race is routine. It is worth a line only if it goes on.
        if this.transient_error and (
            waited > _QUIET or not isinstance(this.transient_error, Conflict)
        ):
            self.on_outage(this.transient_error)

        counts = _counts_of(this)
        line = _counts_line(**counts)
        if line and line != self._last_line and waited >= self._line_due:
            host.say(f"{format_duration(round(waited))}: {line}", counts=counts)
            self._last_line, self._line_due = line, waited + max(_QUIET, waited / 2)

    def _report_evictions(self, this: Round) -> None:
        planned = (step for step in this.plan.steps if isinstance(step.reason, Evicting))
        self._evictions |= {step.pool: step for step in planned}
        # A step's write to its Lease can have succeeded although the step then failed.
        leases = (*(step.lease for step in this.results.done), *this.snapshot.leases.values())
        for lease in leases:
            if lease and lease.orders.forced and (step := self._evictions.get(lease.pool)):
                about = {"set": step.set, "pool": step.pool, "reason": Evicting.kind}
                self._once(step.pool, f"{step.pool}: {step_line(step)}", **about)

    def _once(self, key: object, line: str, **data: object) -> bool:
        new = key not in self._said
        if new:
            self._said.add(key)
            host.say(line, **data)
        return new


def _counts_of(this: Round) -> dict[str, int]:
    sets = this.plan.sets.values()
    return {
        "running": sum(each.running for each in sets),
        "target": sum(each.target.pools for each in sets),
        "creating": sum(each.creating + len(each.creates) for each in sets),
        "deleting": sum(len(each.having(Disposition.DELETE)) for each in sets),
        "updating": sum(bool(pool.update.changes) for pool in this.plan.everything()),
    }


def _counts_line(running: int, target: int, creating: int, deleting: int, updating: int) -> str:
    under_way = {"created": creating, "deleted": deleting, "updated": updating}
    parts = [f"{count} being {done}" for done, count in under_way.items() if count]
    if parts and target:
        parts.insert(0, f"{running} of {target} pools running")
    return ", ".join(parts)
