"""Pinning a set's size, and running rounds until it is reached."""

from collections.abc import Callable

from tpu_pools.errors import FleetError, NodePoolCreationError, NodePoolDeletionError
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.plan import Disposition, PoolPlan, SetPlan, awaits_renewal
from tpu_pools.model.reasons import BeingDeleted, LeftAlone, Reason
from tpu_pools.model.stored.pins import MOST_BOUNDS, Pin, Pins
from tpu_pools.planner.goal import Goal
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.rounds import Round
from tpu_pools.report.outcome import leftovers
from tpu_pools.report.phrases import shortfall
from tpu_pools.report.reasons import words
from tpu_pools.spec.values import counted


async def change_pin(run: Run, store: FleetStore, name: str, edit: Callable[[Pin], Pin]) -> bool:
    """False if there was nothing to change."""

    async def attempt(_: bool) -> bool:
        pins = (await store.documents(Pins)).pins
        pin = edit(pins.of(name, store.clock.now()))
        if len(pin.bounds) > MOST_BOUNDS:
            raise FleetError(f"set {name} has {MOST_BOUNDS} pins; `unpin` some, or reuse an owner")
        if changed := pins.with_pin(name, pin) != pins or pins.damage is not None:
            await store.save(pins.with_pin(name, pin))
        return changed

    return await run.patiently(lambda: retry_on_conflict(attempt))


async def grow(run: Run, name: str, pools: int, *, wait: bool) -> int:
    """Returns how many pools are running."""
    if not wait:
        return _set(await run.send(), name).running

    def remaining(this: Round, goal: Goal) -> dict[str, Reason]:
        return {} if _has(_set(this, name), pools) else goal.remaining(this.plan, [name])

    ending = await run.until(Goal(sizes={name: pools}, needs={name: pools}), remaining)
    each = _set(ending.last, name)
    if not _has(each, pools):
        causes = ending.remaining | shortfall(each)
        causes = causes or {name: f"its target is {words(each.target.basis)}"}
        raise NodePoolCreationError(
            f"set {name} has {each.running} of {pools} pools running:", causes
        )
    return each.running


async def shrink(run: Run, name: str, pools: int, *, wait: bool) -> int:
    """Returns how many pools beyond `pools` still exist. A TTL is waited for; a holder is not."""
    if not wait:
        return _beyond(_set(await run.send(), name), pools)

    def remaining(this: Round, goal: Goal) -> dict[str, Reason]:
        each = _set(this, name)
        if not _beyond(each, pools):
            return {}
        return {pool.name: BeingDeleted() for pool in each.pools if _goes_by_itself(pool)}

    last = (await run.until(Goal(), remaining)).last
    each = _set(last, name)
    if count := _beyond(each, pools):
        summary = f"set {name} still has {counted(count)} above {pools}:"
        raise NodePoolDeletionError(summary, leftovers(each, last.plan.now))
    return 0


def _set(this: Round, name: str) -> SetPlan:
    each = this.plan.sets.get(name)
    if each is None or each.spec is None:
        raise FleetError(f"set {name} was removed from the fleet meanwhile")
    if each.left_alone:
        raise FleetError(words(LeftAlone(name, each.left_alone)))
    return each


def _goes_by_itself(pool: PoolPlan) -> bool:
    if pool.disposition is Disposition.RETAIN:
        return awaits_renewal(pool.view, pool.verdict) or not pool.view.lease.is_held
    return awaits_renewal(pool.view, pool.verdict) or (
        pool.disposition is Disposition.DELETE and not pool.obstacle
    )


def _has(each: SetPlan, pools: int) -> bool:
    """On a job-bound set, only the indices below `pools` will do."""
    if each.spec and each.spec.job:
        running = {
            v.view.index
            for v in each.pools
            if v.view.running and v.disposition is not Disposition.DELETE
        }
        return running >= set(range(pools))
    return each.running >= pools


def _beyond(each: SetPlan, pools: int) -> int:
    if each.spec and each.spec.job:
        return sum(v.view.index is None or v.view.index >= pools for v in each.pools)
    return max(0, len(each.pools) - pools)
