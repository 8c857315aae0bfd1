"""Pinning a set's size, and running rounds until it is reached."""

from collections.abc import Callable
from dataclasses import replace

from tpu_pools.client import arguments
from tpu_pools.client.run import ClientRun
from tpu_pools.errors import FleetError, NodePoolCreationError, NodePoolDeletionError
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.kube.store import no_fleet
from tpu_pools.model.plan import Disposition, PoolPlan, SetPlan, awaits_renewal
from tpu_pools.model.reasons import BeingDeleted, Reason, SetSkipped
from tpu_pools.model.stored.pins import MOST_BOUNDS, Bound, Pin, Pins
from tpu_pools.planner.goal import Goal
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Round
from tpu_pools.report.history import pin_words
from tpu_pools.report.outcome import failure_of_up, leftovers
from tpu_pools.report.phrases import shortfall
from tpu_pools.report.reasons import words
from tpu_pools.report.status import FleetStatus, status_of
from tpu_pools.spec.values import counted


async def pin(
    run: ClientRun, name: str, bound: Bound, lasts: float | None, reason: str | None
) -> None:
    spec = run.record.live_set(arguments.name_of("set", name))
    arguments.within("pools", bound.pools, name, spec)
    now = run.store.clock.latest()
    bound = replace(bound, since=now, until=None if lasts is None else now + lasts)
    before = (await run.store.documents(Pins)).pins.of(name, run.store.clock.now())
    await _change_pin(run, name, lambda old: old.plus(bound))
    # A script that renews its pin every minute makes no history.
    if all(replace(old, until=bound.until) != bound for old in before.in_effect):
        await run.provisioner.note("pinned", name, pin_words(bound, reason))


async def unpin(run: ClientRun, name: str, owner: str | None) -> None:
    run.record.live_set(arguments.name_of("set", name))
    if await _change_pin(run, name, lambda old: old.without(owner) if owner else Pin()):
        await run.provisioner.note("unpinned", name, owner and f"those of {owner}")


async def reconcile(run: ClientRun, *, wait: bool) -> FleetStatus:
    if wait:
        ending = await run.until(Goal(adopts=False))
        last = ending.last
        if error := failure_of_up(last.plan, ending.remaining, waited=True):
            raise error
    else:
        last = await run.send()
    if last.snapshot.record is None:
        raise no_fleet(run.store.fleet)
    return status_of(last.snapshot, last.plan)


async def grow(run: Run, name: str, pools: int, *, wait: bool) -> int:
    """Run rounds until the set has `pools` running, and return how many it has."""
    if not wait:
        return _plan_of(await run.send(), name).running

    def remaining(this: Round, goal: Goal) -> dict[str, Reason]:
        return {} if _has(_plan_of(this, name), pools) else goal.remaining(this.plan, [name])

    ending = await run.until(Goal(sizes={name: pools}, needs={name: pools}), remaining)
    set_plan = _plan_of(ending.last, name)
    if not _has(set_plan, pools):
        causes = ending.remaining | shortfall(set_plan)
        causes = causes or {name: f"its target is {words(set_plan.target.basis)}"}
        raise NodePoolCreationError(
            f"set {name} has {set_plan.running} of {pools} pools running:", causes
        )
    return set_plan.running


async def shrink(run: Run, name: str, pools: int, *, wait: bool) -> int:
    """Run rounds until the set is down to `pools`, and return how many more remain."""
    if not wait:
        return _beyond(_plan_of(await run.send(), name), pools)

    def remaining(this: Round, goal: Goal) -> dict[str, Reason]:
        set_plan = _plan_of(this, name)
        if not _beyond(set_plan, pools):
            return {}
        return {pool.name: BeingDeleted() for pool in set_plan.pools if _goes_by_itself(pool)}

    last = (await run.until(Goal(), remaining)).last
    set_plan = _plan_of(last, name)
    if count := _beyond(set_plan, pools):
        summary = f"set {name} still has {counted(count)} above {pools}:"
        raise NodePoolDeletionError(summary, leftovers(set_plan, last.plan.now))
    return 0


async def _change_pin(run: ClientRun, name: str, edit: Callable[[Pin], Pin]) -> bool:
    """Edit a set's pin, and return whether that changed anything."""

    async def attempt(_: bool) -> bool:
        pins = (await run.store.documents(Pins)).pins
        new = edit(pins.of(name, run.store.clock.now()))
        if len(new.bounds) > MOST_BOUNDS:
            raise FleetError(f"set {name} has {MOST_BOUNDS} pins; `unpin` some, or reuse an owner")
        if changed := pins.with_pin(name, new) != pins or pins.damage is not None:
            await run.store.save(pins.with_pin(name, new))
        return changed

    return await run.patiently(lambda: retry_on_conflict(attempt))


def _plan_of(this: Round, name: str) -> SetPlan:
    set_plan = this.plan.sets.get(name)
    if set_plan is None or set_plan.spec is None:
        raise FleetError(f"set {name} was removed from the fleet meanwhile")
    if set_plan.skipped:
        raise FleetError(words(SetSkipped(name, set_plan.skipped)))
    return set_plan


def _goes_by_itself(pool: PoolPlan) -> bool:
    """Whether waiting will see the pool deleted. A TTL is waited for; a live holder is not."""
    if awaits_renewal(pool.view, pool.verdict):
        return True
    if pool.disposition is Disposition.RETAIN:
        return not pool.view.lease.is_held
    return pool.disposition is Disposition.DELETE and not pool.obstacle


def _has(set_plan: SetPlan, pools: int) -> bool:
    """Whether the set has that many pools running. A set with `job` needs the lowest indices."""
    if set_plan.spec and set_plan.spec.job:
        staying = (it.view for it in set_plan.pools if it.disposition is not Disposition.DELETE)
        return {view.index for view in staying if view.running} >= set(range(pools))
    return set_plan.running >= pools


def _beyond(set_plan: SetPlan, pools: int) -> int:
    if set_plan.spec and set_plan.spec.job:
        return sum(it.view.index is None or it.view.index >= pools for it in set_plan.pools)
    return max(0, len(set_plan.pools) - pools)
