"""The provider's work: from properties to rounds, and back to outputs."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from tpu_pools.errors import CloudError, ClusterNotFound, FleetError
from tpu_pools.gke.auth import stack_credentials
from tpu_pools.gke.reading import Json
from tpu_pools.model.plan import Disposition, Options, Plan, SetPlan
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.preview import Preview, check_overrides, preview
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.plan_data import Review
from tpu_pools.report.reasons import words
from tpu_pools.resources import google_config, host, side_channel
from tpu_pools.resources.overrides import Overrides
from tpu_pools.resources.progress import Progress
from tpu_pools.resources.props import SIGN_IN, STACK, Props, without_secrets
from tpu_pools.resources.pulumi_cli import has_owner
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import by_number

# The engine passes nothing from one call to the next, so these keep what was read, by `_key`.
_descriptions: dict[str, tuple[float, Json] | None] = {}
_previews: dict[str, Preview] = {}
_taking_over: dict[str, bool] = {}


async def check(fleet: Props, token: str | None, props: Props, olds: Props) -> None:
    """Print the plan. This runs before a policy pack does, so it must not write."""
    if side_channel.wants_declarations():
        return
    if has_unknowns(fleet):
        why = "The plan is unknown until the values that this fleet depends on are."
        host.say(why, review=Review(plan_is_known=False))
        return
    spec = FleetSpec.parse(fleet)
    check_overrides(spec)
    async with _connect(spec, props) as cloud:
        take_over = _is_told_to_take_over(spec)
        with suppress(CloudError):  # The preview says what it could not read.
            take_over = take_over or bool(await _predecessor(cloud, token, props))
        seen = await preview(cloud, spec, token, _options(), take_over=take_over)
    _previews[_key(spec)], _taking_over[_key(spec)] = seen, take_over
    # The review ends up in a pull request. A fleet's name is no secret: it is its Owner's ID.
    review = without_secrets(msgspec.to_builtins(seen.review), props, olds)
    host.say("", review=review | {"fleets": seen.review.fleets})
    if seen.lines:
        host.say(f"Plan for fleet {spec.fleet}:")
    for line in without_secrets(seen.lines, props, olds):
        host.say(f"  {line}")


def has_drifted(fleet: Props, outputs: Props | None) -> bool:
    """Whether `check` found work to do, or found the stored outputs out of date."""
    if has_unknowns(fleet):
        return True
    spec = FleetSpec.parse(fleet)
    seen = _previews.get(_key(spec))
    if seen is None or seen.plan is None or not seen.in_sync:
        return True
    if stale := _outputs(seen.plan) != outputs:
        host.say(f"No pool of fleet {spec.fleet} changes; its outputs are brought up to date.")
    return stale


async def up(fleet: Props, props: Props) -> Props:
    """Write the record and run the batch. Returns the Batch's output `sets`."""
    spec, wait = FleetSpec.parse(fleet), Overrides.from_env(os.environ).wait
    _previews.pop(_key(spec), None)
    take_over = _taking_over.pop(_key(spec), False) or _is_told_to_take_over(spec)
    async with _connect(spec, props) as cloud:
        run, token = _run(cloud, spec), props["token"]
        last, warnings = await lifecycle.up(run, spec, token, take_over=take_over, wait=wait)
    for warning in warnings:
        host.say(f"warning: {warning}")
    return _outputs(last)


async def refresh(fleet: Props, props: Props) -> Props | None:
    """The Batch's output `sets` as it is now, or None if the record or the cluster is gone."""
    with suppress(ClusterNotFound):
        async with _connect_stored(FleetSpec.parse(fleet, stored=True), props) as cloud:
            snapshot = await Provisioner(cloud).snapshot()
            return _outputs(plan(snapshot, words)) if snapshot.record else None
    return None


async def inherit(owner: Props, token: str, props: Props) -> None:
    """Give a new Owner its stack's fleet, so that the old Owner's delete touches nothing.

    An unreachable cluster fails this only if the stack has had an Owner of the fleet. A first `up`
    goes on, and reports the problem in its plan.
    """
    spec = FleetSpec.parse(owner, stored=True)
    async with _connect(spec, props) as cloud:
        try:
            old = await _predecessor(cloud, token, props)
        except CloudError:
            if has_owner(props[STACK], spec.fleet):
                raise
            return
        if old:
            await lifecycle.hand_over(_run(cloud, spec), old, token)


async def restore_sets(fleet: Props, props: Props) -> None:
    """Before a destroy, declare again any of the stack's sets that the record has lost."""
    spec = FleetSpec.parse(fleet, stored=True)
    async with _connect_stored(spec, props) as cloud:
        await lifecycle.redeclare_lost_sets(_run(cloud, spec), spec, props["token"])


async def destroy(owner: Props, props: Props, *, still_declared: bool) -> None:
    """Destroy the Owner's fleet, unless the running program still declares it."""
    spec, token = FleetSpec.parse(owner, stored=True), props["token"]
    async with _connect_stored(spec, props, "pulumi destroy") as cloud:
        if still_declared and await _owner_on_record(cloud) == token:
            raise FleetError(
                f"Pulumi is deleting the Owner of fleet {spec.fleet}, which the program still "
                "declares, so nothing was touched. Run `pulumi up` without deleteBeforeReplace."
            )
        if not still_declared and not await lifecycle.destroy(_run(cloud, spec), token):
            host.say(
                f"Fleet {spec.fleet} belongs to another stack or Owner, so nothing was touched."
            )


async def _predecessor(cloud: Cloud, token: str | None, props: Props) -> str | None:
    """The token on record, if it is that of another Owner in this same stack."""
    on_record = await _owner_on_record(cloud)
    if on_record is None or on_record == token:
        return None
    return on_record if has_owner(props[STACK], on_record) else None


async def _owner_on_record(cloud: Cloud) -> str | None:
    record = await cloud.record()
    return record.token if record else None


@asynccontextmanager
async def _connect(spec: FleetSpec, props: Props) -> AsyncIterator[Cloud]:
    """Connect for a resource that the program declares. One `up` describes the cluster once."""
    credentials = stack_credentials(google_config.for_update(props.get(SIGN_IN)), spec.cluster)
    async with Cloud(spec.fleet, spec.cluster, credentials, command="pulumi up") as cloud:
        cloud.description = _descriptions.pop(_key(spec), None)
        yield cloud
        _descriptions[_key(spec)] = cloud.description


def _connect_stored(spec: FleetSpec, stored: Props, command: str = "pulumi up") -> Cloud:
    """Connect for a resource that comes from the state, and not from the program."""
    config = google_config.for_stored(stored.get(SIGN_IN) or stored.get(STACK), SIGN_IN in stored)
    return Cloud(spec.fleet, spec.cluster, stack_credentials(config, spec.cluster), command=command)


def _run(cloud: Cloud, spec: FleetSpec) -> Run:
    return Run(Provisioner(cloud), spec.limits, spec.timeout, _options(), Progress())


def _options() -> Options:
    return Options(force=Overrides.from_env(os.environ).force, adopt=True)


def _is_told_to_take_over(spec: FleetSpec) -> bool:
    return Overrides.from_env(os.environ).take_over == spec.fleet


def _key(spec: FleetSpec) -> str:
    return f"{spec.cluster.path}/{spec.fleet}"


def _outputs(last: Plan) -> Props:
    return {name: _set_outputs(set_plan) for name, set_plan in last.sets.items() if set_plan.spec}


def _set_outputs(set_plan: SetPlan) -> dict[str, Any]:
    staying = [pool.view for pool in set_plan.pools if pool.disposition is not Disposition.DELETE]
    names = {view.lease.node_pool for view in staying}
    names |= {new.parent or new.name for new in set_plan.creates}
    retained = set_plan.having(Disposition.RETAIN)
    return {
        "target": set_plan.target.pools,
        "running": set_plan.running,
        "pools": sorted(names, key=by_number),
        "retained": {pool.name: words(pool.view.lease.user) for pool in retained},
        "chips": sum(view.chips for view in staying if view.running),
    }
