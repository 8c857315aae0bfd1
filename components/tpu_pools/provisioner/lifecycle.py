"""Declaring a fleet and bringing it up, and destroying it."""

from contextlib import suppress
from dataclasses import replace

from tpu_pools.errors import ClusterNotFound, FleetError, NodePoolDeletionError, Unavailable
from tpu_pools.kube.api import Conflict
from tpu_pools.model.plan import Disposition, Plan, PoolPlan
from tpu_pools.model.reasons import BeingUpdated, Reason
from tpu_pools.model.snapshot import Pool, Snapshot
from tpu_pools.model.stored.base import Stored
from tpu_pools.model.stored.record import Record
from tpu_pools.planner.declaring import (
    closed,
    declared,
    freeze_against,
    missing_adoptees,
    strays,
    unknown_forces,
)
from tpu_pools.planner.goal import Goal
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner.concurrency import for_each
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.placement import check_placement
from tpu_pools.provisioner.rounds import Provisioner, Round
from tpu_pools.report.history import declaration
from tpu_pools.report.outcome import failure_of_up, leftovers, refused_by, warnings_of_up
from tpu_pools.report.reasons import words
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.names import AUTOSCALING_LABEL
from tpu_pools.spec.values import counted


async def up(
    run: Run, spec: FleetSpec, token: str, *, take_over: bool = False, wait: bool | None = None
) -> tuple[Plan, list[str]]:
    """Write the record and run the batch. Returns the last plan and what to warn of.

    `wait` overrides the spec's for this run, and is not recorded.
    """
    wait = spec.wait if wait is None else wait
    await check_placement(run.provisioner.cloud.gke, spec)
    with run.provisioner.informers.running():
        snapshot = await run.patiently(lambda: _declare(run, spec, token, take_over))
        if wait:
            ending = await run.until(Goal())
            last, remaining = ending.last, ending.remaining
        else:
            if _adopts_or_abandons(snapshot, spec):
                # That can take several updates, and no later round may come to send the rest.
                await run.until(Goal(), _ownership_updates)
            last, remaining = await run.send(), {}
    if error := failure_of_up(last.plan, remaining, waited=wait):
        raise run.denied or error
    warnings = [*missing_adoptees(snapshot, spec), *warnings_of_up(last.snapshot, last.plan)]
    warnings += unknown_forces(snapshot, spec.fleet, run.options.force)
    if remaining:
        warnings.append(f"the time ran out with {counted(len(remaining))} under way")
    elif last.transient_error:
        warnings.append(f"some work is left for the next run: {last.transient_error}")
    return last.plan, warnings


async def destroy(run: Run, token: str) -> bool:
    """Delete or abandon every pool, then the record. False if the fleet is another stack's."""
    provisioner = run.provisioner

    def remaining(this: Round, goal: Goal) -> dict[str, Reason]:
        record = this.snapshot.record
        if record and not (record.closing and record.token == token):
            raise FleetError(f"fleet {record.spec.fleet} was declared again while being destroyed")
        return goal.remaining(this.plan)

    with suppress(ClusterNotFound), provisioner.informers.running():
        if not await run.patiently(lambda: _close(run, token)):
            return False
        last = (ending := await run.until(Goal(), remaining)).last.plan
        causes = {p: why for it in last.sets.values() for p, why in leftovers(it, last.now).items()}
        causes |= {pool: words(why) for pool, why in last.missing.items()}
        if causes := causes | _still_tainted(ending.last):
            raise run.denied or NodePoolDeletionError(
                _summary(causes, ending.remaining), causes | ending.remaining
            )
        await run.patiently(lambda: _delete_record(provisioner, token))
    return True


async def redeclare_lost_sets(run: Run, spec: FleetSpec, token: str) -> None:
    """Declare the stack's sets again if the record has lost some, before a `destroy` reads it.

    A record from an old backup knows nothing of their `deletionPolicy`.
    """

    async def is_behind() -> bool:
        await run.provisioner.cloud.traits()
        record = await run.provisioner.cloud.record()
        if record is None or record.token != token or record.closing:
            return False
        if all(map(record.knows, spec.sets)):
            return False
        return not strays(await run.provisioner.snapshot(spec)).isdisjoint(spec.sets)

    with suppress(ClusterNotFound):
        if await run.patiently(is_behind):
            await run.patiently(lambda: _declare(run, spec, token, take_over=False))


async def hand_over(run: Run, old: str, new: str) -> None:
    """Change the record's owner token from `old` to `new`, and nothing else."""
    store = await run.provisioner.cloud.store()

    async def swap() -> None:
        if (record := (await store.documents()).record) and record.token == old:
            await store.save(replace(record, token=new))

    await run.patiently(swap)


def _adopts_or_abandons(snapshot: Snapshot, spec: FleetSpec) -> bool:
    """Whether a pool is to be adopted, or to be abandoned in several updates."""
    named = (snapshot.pools.get(pool) for it in spec.sets.values() for pool in it.adopt)
    sets = {it.set_in(spec.fleet) for it in snapshot.pools.values() if _is_abandoned_in_steps(it)}
    is_adopting = any(pool and not pool.set_in(spec.fleet) for pool in named)
    return is_adopting or bool(sets - {None, *spec.sets})


def _ownership_updates(this: Round, _: Goal) -> dict[str, Reason]:
    """The pools whose adoption or abandonment is still under way."""

    def is_under_way(plan: PoolPlan) -> bool:
        changes, pool = plan.update.changes, plan.view.pool
        if plan.disposition is Disposition.ABANDON:
            return pool is not None and _is_abandoned_in_steps(pool) and not plan.obstacle
        return bool(changes and plan.view.adopting) or "autoscaling" in changes

    return {it.name: BeingUpdated() for it in this.plan.everything() if is_under_way(it)}


def _is_abandoned_in_steps(pool: Pool) -> bool:
    return not pool.parent and (pool.is_shared or AUTOSCALING_LABEL in pool.live.labels)


async def _declare(run: Run, spec: FleetSpec, token: str, take_over: bool) -> Snapshot:
    """Write the spec to the record, and return the snapshot as it then is."""
    provisioner = run.provisioner
    async with provisioner.lock:
        before = await provisioner.snapshot(spec)
        after = declared(before, spec, token, words, take_over=take_over)
        assert after.record
        _claim_strays(run, before, after)
        # Notes first: after a crash between the two, an old back-off would block a new spec.
        changes: list[Stored] = [] if after.notes == before.notes else [after.notes]
        if not _same(before.record, after.record):
            changes.append(after.record)
        await _save(provisioner, before, spec.limits, changes)
        return after


def _claim_strays(run: Run, before: Snapshot, after: Snapshot) -> None:
    """Let the run remove sets that the record does not know, and refuse it under a freeze.

    The record may be from an old backup, so only `up` and `destroy`, which have the config, do so.
    """
    run.options = replace(run.options, strays=strays(after))
    if frozen := freeze_against(before, after, words, run.options):
        raise FleetError(refused_by(frozen))


async def _save(
    provisioner: Provisioner, snapshot: Snapshot, limits: Limits, values: list[Stored]
) -> None:
    if values or provisioner.turns.unreleased:
        async with provisioner.turns.take(snapshot, limits) as turn:
            for value in values:
                await turn.declare(value)
    for record in (value for value in values if isinstance(value, Record)):
        await provisioner.note("declared", *declaration(snapshot.record, record))


def _same(old: Record | None, new: Record) -> bool:
    return old is not None and old.says(new.spec) and old.token == new.token


async def _close(run: Run, token: str) -> bool:
    """Mark the record as closing. False if the fleet is another stack's."""
    provisioner = run.provisioner
    # GKE first: through a kubeconfig, a cluster that is gone would look like an outage.
    await provisioner.cloud.traits()
    async with provisioner.lock:
        snapshot = await provisioner.snapshot(reservations=False)
        record, fleet = snapshot.record, provisioner.cloud.fleet
        if record is None:
            if snapshot.now < snapshot.writer.free_at:
                raise Conflict(f"{snapshot.writer.holder} may be about to declare the fleet")
            if pools := [name for name, pool in snapshot.pools.items() if pool.set_in(fleet)]:
                raise FleetError(
                    f"the record of fleet {fleet} is gone, but {len(pools)} pools, such as "
                    f"{pools[0]}, have its labels. Run `pulumi up` to restore it, then destroy."
                )
            return True
        if record.token != token:
            return False
        closing = record if record.closing else closed(record)
        _claim_strays(run, snapshot, replace(snapshot, record=closing))
        changes: list[Stored] = [] if record.closing else [closing]
        if snapshot.notes.failures:  # Like an `up`, a `destroy` tries once more.
            changes.append(snapshot.notes.only(()))
        await _save(provisioner, snapshot, record.spec.limits, changes)
        return True


async def _delete_record(provisioner: Provisioner, token: str) -> None:
    """Delete the record under the writer Lease, if a new snapshot shows no pool left."""
    async with provisioner.lock:
        snapshot = await provisioner.snapshot()
        record = snapshot.record
        if record is None or record.token != token or not record.closing:
            return
        if left := [pool.name for pool in plan(snapshot, words).everything()]:
            raise Unavailable(f"{', '.join(left)} appeared during the destroy; run it again")
        store = await provisioner.cloud.store()
        relayed = (it for it in snapshot.asks if it.relayed)
        leases = *snapshot.leases.values(), *relayed, *snapshot.heartbeats, snapshot.granter
        async with provisioner.turns.take(snapshot, record.spec.limits):
            await for_each((*leases, snapshot.pins, snapshot.notes), store.remove)
            await store.remove(record)


def _still_tainted(this: Round) -> dict[str, str]:
    """Abandoned pools that still have our taints. Only their Leases tell a later round so."""
    refused = {step.pool: f": {failure.message}" for step, failure in this.results.refused}
    return {
        step.pool: f"abandoned, but its nodes have the fleet's taints{refused.get(step.pool, '')}"
        for step in this.plan.steps
        if step.forget and step.nodes and step not in this.results.done
    }


def _summary(causes: dict[str, str], remaining: dict[str, str]) -> str:
    count = "1 pool is" if len(causes) == 1 else f"{len(causes)} pools are"
    if remaining:
        return f"{count} not gone yet. The time ran out; run it again to carry on:"
    return f"{count} left. Try again once free, or evict with TPU_POOLS_FORCE=<set or pool>:"
