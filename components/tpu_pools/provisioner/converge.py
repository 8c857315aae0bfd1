"""Running rounds until a batch is done, or its time is up."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from tpu_pools.errors import PermissionDenied, Unavailable
from tpu_pools.model.plan import Options
from tpu_pools.model.reasons import BeingCreated, Reason
from tpu_pools.model.steps import Create
from tpu_pools.planner.goal import Goal, hosts_awaited
from tpu_pools.provisioner.pacing import LONGEST_PAUSE, Pacer
from tpu_pools.provisioner.rounds import Provisioner, Round
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import Limits

Result = TypeVar("Result")
Remaining = Callable[[Round, Goal], dict[str, Reason]]

_FOR_AN_EMPTY_POOL = 600.0
_TIMEOUTS_PER_OUTAGE = 15
"""How many request timeouts an outage may last. A control plane's upgrade takes minutes."""


class Listener:
    """Callbacks for a run's progress."""

    def before_attempt(self) -> None:
        """Called before each attempt, with nothing half done, so it may raise to stop the run."""

    def after_round(self, this: Round, waited: float) -> None: ...

    def on_outage(self, error: Unavailable) -> None: ...


@dataclass(frozen=True)
class Ending:
    last: Round
    remaining: dict[str, str]
    """What was still under way, by pool or set. Empty if the batch is done."""


def _whole_goal(this: Round, goal: Goal) -> dict[str, Reason]:
    return goal.remaining(this.plan)


def _timed_out(last: Round, left: dict[str, Reason]) -> Ending:
    why = f" ({last.transient_error})" if last.transient_error else ""
    sent = {step.pool for step in last.results.done if isinstance(step.call, Create)}
    left |= dict.fromkeys(sent & left.keys(), BeingCreated())
    return Ending(last, {name: words(doing) + why for name, doing in left.items()})


def _sent_nothing(this: Round) -> bool:
    """Whether a round had its turn and calls to send, and met only transient errors."""
    has_calls, results = any(step.call for step in this.plan.steps), this.results
    return has_calls and results.took_turn and bool(results.transient_errors) and not this.sent


class Run:
    """One command's rounds, under one deadline."""

    def __init__(
        self,
        provisioner: Provisioner,
        limits: Limits,
        timeout: float,
        options: Options | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.provisioner = provisioner
        self._limits = limits
        self.options = options or Options()
        self._listener = listener or Listener()
        self._clock = asyncio.get_running_loop().time
        self._pacer = Pacer()
        self._started = self._tried = self._clock()
        self._deadline = self._started + timeout
        self.denied: PermissionDenied | None = None
        """A permission that a round lacked, which explains a failure better than its effects do."""

    async def patiently(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Repeat `call` through an outage, for as long as one can be expected to last."""
        give_up = min(
            self._deadline, self._clock() + _TIMEOUTS_PER_OUTAGE * self._limits.request_timeout
        )
        while True:
            self._listener.before_attempt()
            self._tried = self._clock()
            try:
                return await call()
            except Unavailable as error:
                if self._clock() >= give_up:
                    raise
                self._listener.on_outage(error)
                await self._pause(troubled=True)

    async def until(self, goal: Goal, remaining: Remaining = _whole_goal) -> Ending:
        """Run rounds until nothing remains and the last plan is on record."""
        with self.provisioner.informers.running():
            while True:
                this = await self._round()
                goal = goal.after(this.plan)
                left = remaining(this, goal)
                if not left and this.complete:
                    return Ending(this, {})
                if self._clock() >= self._deadline:
                    return _timed_out(this, left)
                await self._pause_after(this)

    async def send(self) -> Round:
        """Send what can be sent, and wait for no operation.

        It does wait for pools that are being returned to settle. Otherwise they would stay tainted
        and billed until somebody else ran a round. It also waits for a new slice's shared pool.
        """
        allowance = self._limits.settle + 5 * self._limits.request_timeout
        latest = min(self._deadline, self._clock() + _FOR_AN_EMPTY_POOL)
        self._deadline, fruitless = min(self._deadline, self._clock() + allowance), 0
        with self.provisioner.informers.running():
            while True:
                this = await self._round()
                if awaits_a_pool := any(it.is_brief for it in this.plan.held_back.values()):
                    self._deadline = max(self._deadline, min(latest, self._clock() + allowance))
                fruitless = fruitless + 1 if _sent_nothing(this) else 0
                is_done = this.complete and not (this.plan.settling or awaits_a_pool)
                if is_done or fruitless > 2 or self._clock() >= self._deadline:
                    return this
                await self._pause_after(this)

    async def _round(self) -> Round:
        this = await self.patiently(lambda: self.provisioner.round(self.options))
        if self.options.backoffs_as_of is None:
            self.options = replace(self.options, backoffs_as_of=this.plan.now)
        self.denied = this.results.denied or self.denied
        if this.sent:
            self._pacer.progressed()
        self._listener.after_round(this, self._clock() - self._started)
        return this

    async def _pause_after(self, this: Round) -> None:
        wake_at = this.plan.wake_at
        store = await self.provisioner.cloud.store()
        await self._pause(
            troubled=bool(this.results.transient_errors),
            at_most=LONGEST_PAUSE if wake_at is None else wake_at - store.clock.now() + 0.01,
            hosts=hosts_awaited(this.plan),
        )

    async def _pause(
        self, *, troubled: bool, at_most: float = LONGEST_PAUSE, hosts: Mapping[str, int] = {}
    ) -> None:
        now = self._clock()
        usual = self._pacer.pause(self._limits, troubled=troubled)
        if not troubled:
            # The round's own time counts towards the pause, up to half of it.
            usual -= min(now - self._tried, usual / 2)
        latest = now + max(0, min(usual, at_most, self._deadline - now))
        soonest = min(latest, self._tried + self._limits.poll)
        if await self.provisioner.informers.until_nodes({} if troubled else hosts, soonest, latest):
            self._pacer.progressed()
