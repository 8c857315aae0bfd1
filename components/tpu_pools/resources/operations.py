"""The provider's work: from properties to rounds, and back to outputs."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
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
from tpu_pools.resources import google_config, host, own_state, side_channel
from tpu_pools.resources.overrides import Overrides
from tpu_pools.resources.progress import Progress
from tpu_pools.resources.props import SIGN_IN, STACK, Props, without_secrets
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import by_number


@dataclass(frozen=True)
class _Checked:
    """What `check` saw of a fleet. The engine's next calls need it, and pass nothing on."""

    preview: Preview
    cluster: tuple[float, Json] | None
    take_over: bool


_checked: dict[str, _Checked] = {}


def check(fleet: Props, token: str | None, props: Props, olds: Props) -> None:
    """Print the plan. This runs before the policies do, so it must not write."""
    if side_channel.wants_declarations():
        return
    if has_unknowns(fleet):
        why = "The plan is unknown until the values that this fleet depends on are."
        host.say(why, review=Review(plan_is_known=False))
        return
    spec = FleetSpec.parse(fleet)
    check_overrides(spec)

    async def look() -> _Checked:
        async with _connect(spec, props) as cloud:
            take_over = _takes_over(spec)
            with suppress(CloudError):  # The preview says what it could not read.
                take_over = take_over or bool(await _predecessor(cloud, token, props))
            seen = await preview(cloud, spec, token, _options(), take_over=take_over)
            return _Checked(seen, cloud.description, take_over)

    checked = _checked[_key(spec)] = asyncio.run(look())
    seen = checked.preview
    # It ends up in a pull request. A fleet's name is no secret, since it is its Owner's ID.
    review = without_secrets(msgspec.to_builtins(seen.review), props, olds)
    host.say("", review=review | {"fleets": seen.review.fleets})
    if seen.lines:
        host.say(f"Plan for fleet {spec.fleet}:")
    for line in without_secrets(seen.lines, props, olds):
        host.say(f"  {line}")


def has_drifted(fleet: Props, outputs: Props | None) -> bool:
    if has_unknowns(fleet):
        return True
    spec = FleetSpec.parse(fleet)
    checked = _checked.get(_key(spec))
    seen = checked.preview if checked else None
    if seen is None or seen.plan is None or not seen.in_sync:
        return True
    if stale := _outputs(seen.plan) != outputs:
        host.say(f"No pool of fleet {spec.fleet} changes; its outputs are brought up to date.")
    return stale


def up(fleet: Props, props: Props) -> Props:
    spec, wait = FleetSpec.parse(fleet), Overrides.from_env(os.environ).wait

    async def converge() -> tuple[Plan, list[str]]:
        async with _connect(spec, props) as cloud:
            take_over = _takes_over(spec)
            if checked := _checked.pop(_key(spec), None):
                cloud.description, take_over = checked.cluster, checked.take_over
            run = _run(cloud, spec)
            return await lifecycle.up(run, spec, props["token"], take_over=take_over, wait=wait)

    last, warnings = asyncio.run(converge())
    for warning in warnings:
        host.say(f"warning: {warning}")
    return _outputs(last)


def refresh(fleet: Props, props: Props) -> Props | None:
    spec = FleetSpec.parse(fleet, stored=True)

    async def look() -> Props | None:
        async with _reconnect(spec, props) as cloud:
            snapshot = await Provisioner(cloud).snapshot()
            return _outputs(plan(snapshot, words)) if snapshot.record else None

    try:
        return asyncio.run(look())
    except ClusterNotFound:
        return None


def succeed(owner: Props, token: str, props: Props) -> None:
    """Hand the fleet to a new Owner if its stack owns it, so that the old Owner's delete is idle.

    With the cluster out of reach there is no telling. A first `up` goes on, to say so in its plan.
    """
    spec = FleetSpec.parse(owner, stored=True)

    async def take() -> None:
        async with _connect(spec, props) as cloud:
            try:
                old = await _predecessor(cloud, token, props)
            except CloudError:
                if own_state.has_owner(props[STACK], spec.fleet):
                    raise
                return
            if old:
                await lifecycle.hand_over(_run(cloud, spec), old, token)

    asyncio.run(take())


def recall(fleet: Props, props: Props) -> None:
    spec = FleetSpec.parse(fleet, stored=True)

    async def declare() -> None:
        async with _reconnect(spec, props) as cloud:
            await lifecycle.recall(_run(cloud, spec), spec, props["token"])

    asyncio.run(declare())


def destroy(owner: Props, props: Props, *, still_declared: bool) -> None:
    spec, token = FleetSpec.parse(owner, stored=True), props["token"]

    async def remove() -> bool:
        async with _reconnect(spec, props, "pulumi destroy") as cloud:
            if not still_declared:
                return await lifecycle.destroy(_run(cloud, spec), token)
            if await _owner_on_record(cloud) == token:
                raise FleetError(
                    f"Pulumi is deleting the Owner of fleet {spec.fleet}, which the program still "
                    "declares, so nothing was touched. Run `pulumi up` without deleteBeforeReplace."
                )
            return True

    if not asyncio.run(remove()):
        host.say(f"Fleet {spec.fleet} belongs to another stack or Owner, so nothing was touched.")


async def _predecessor(cloud: Cloud, token: str | None, props: Props) -> str | None:
    """The token on record, if it is that of another Owner in this same stack."""
    on_record = await _owner_on_record(cloud)
    if on_record is None or on_record == token:
        return None
    return on_record if own_state.has_owner(props[STACK], on_record) else None


async def _owner_on_record(cloud: Cloud) -> str | None:
    record = await cloud.record()
    return record.token if record else None


def _connect(spec: FleetSpec, props: Props) -> Cloud:
    credentials = stack_credentials(google_config.for_update(props.get(SIGN_IN)), spec.cluster)
    return Cloud(spec.fleet, spec.cluster, credentials, command="pulumi up")


def _reconnect(spec: FleetSpec, stored: Props, command: str = "pulumi up") -> Cloud:
    """For a resource that comes from the state, and not from the program."""
    config = google_config.for_stored(stored.get(SIGN_IN) or stored.get(STACK), SIGN_IN in stored)
    return Cloud(spec.fleet, spec.cluster, stack_credentials(config, spec.cluster), command=command)


def _run(cloud: Cloud, spec: FleetSpec) -> Run:
    return Run(Provisioner(cloud), spec.limits, spec.timeout, _options(), Progress())


def _options() -> Options:
    return Options(force=Overrides.from_env(os.environ).force, adopt=True)


def _takes_over(spec: FleetSpec) -> bool:
    return Overrides.from_env(os.environ).take_over == spec.fleet


def _key(spec: FleetSpec) -> str:
    return f"{spec.cluster.path}/{spec.fleet}"


def _outputs(last: Plan) -> Props:
    return {name: _set_outputs(each) for name, each in last.sets.items() if each.spec}


def _set_outputs(each: SetPlan) -> dict[str, Any]:
    staying = [pool.view for pool in each.pools if pool.disposition is not Disposition.DELETE]
    names = {it.lease.node_pool for it in staying} | {it.parent or it.name for it in each.creates}
    return {
        "target": each.target.pools,
        "running": each.running,
        "pools": sorted(names, key=by_number),
        "retained": {p.name: words(p.view.lease.user) for p in each.having(Disposition.RETAIN)},
        "chips": sum(view.chips for view in staying if view.running),
    }
