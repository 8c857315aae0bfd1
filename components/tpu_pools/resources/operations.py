"""The provider's work: from properties to rounds, and back to outputs."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

from tpu_pools.errors import ClusterNotFound
from tpu_pools.gke.auth import stack_credentials
from tpu_pools.gke.reading import Json
from tpu_pools.leasing.queue import by_number
from tpu_pools.model.plan import Fate, Options, Plan, SetPlan
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.preview import Preview, check_overrides, preview
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.reasons import words
from tpu_pools.resources import google_config, host
from tpu_pools.resources.overrides import Overrides
from tpu_pools.resources.progress import Progress
from tpu_pools.resources.props import Props
from tpu_pools.spec.deferred import has_unknowns
from tpu_pools.spec.fleet import FleetSpec


@dataclass(frozen=True)
class _Checked:
    """What `check` saw of a fleet. The engine's next calls need it, and pass nothing on."""

    preview: Preview
    cluster: tuple[float, Json] | None


_checked: dict[str, _Checked] = {}


def check(fleet: Props, token: str | None, stack: str | None) -> None:
    """Print the plan. This runs before the policies do, so it must not write."""
    if has_unknowns(fleet):
        host.say("The plan is unknown until the values that this fleet depends on are.")
        return
    spec = FleetSpec.parse(fleet)
    check_overrides(spec)

    async def look() -> _Checked:
        async with _connect(spec, stack) as cloud:
            seen = await preview(cloud, spec, token, _options(), take_over=_takes_over(spec))
            return _Checked(seen, cloud.description)

    checked = _checked[_key(spec)] = asyncio.run(look())
    if checked.preview.lines:
        host.say(f"Plan for fleet {spec.fleet}:")
    for line in checked.preview.lines:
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


def up(fleet: Props, token: str, stack: str | None) -> Props:
    spec, wait = FleetSpec.parse(fleet), Overrides.from_env(os.environ).wait

    async def converge() -> tuple[Plan, list[str]]:
        async with _connect(spec, stack) as cloud:
            if checked := _checked.pop(_key(spec), None):
                cloud.description = checked.cluster
            return await lifecycle.up(
                _run(cloud, spec), spec, token, take_over=_takes_over(spec), wait=wait
            )

    last, warnings = asyncio.run(converge())
    for warning in warnings:
        host.say(f"warning: {warning}")
    return _outputs(last)


def refresh(fleet: Props, stack: str | None) -> Props | None:
    spec = FleetSpec.parse(fleet, stored=True)

    async def look() -> Props | None:
        async with _connect(spec, stack) as cloud:
            snapshot = await Provisioner(cloud).snapshot()
            return _outputs(plan(snapshot, words)) if snapshot.record else None

    try:
        return asyncio.run(look())
    except ClusterNotFound:
        return None


def destroy(owner: Props, token: str, stack: str | None) -> None:
    spec = FleetSpec.parse(owner, stored=True)

    async def remove() -> bool:
        async with _connect(spec, stack) as cloud:
            return await lifecycle.destroy(_run(cloud, spec), token)

    if not asyncio.run(remove()):
        host.say(f"Fleet {spec.fleet} belongs to another stack, so nothing was touched.")


def _connect(spec: FleetSpec, stack: str | None) -> Cloud:
    """`stack` is named if its config says whom to sign in as."""
    credentials = stack_credentials(google_config.of_provider(stack), spec.cluster)
    return Cloud(spec.fleet, spec.cluster, credentials)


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
    staying = [pool.view for pool in each.pools if pool.fate is not Fate.DELETE]
    names = [*(view.name for view in staying), *(new.name for new in each.creates)]
    return {
        "target": each.target.pools,
        "running": each.running,
        "pools": sorted(names, key=by_number),
        "retained": {p.name: words(p.view.lease.user) for p in each.having(Fate.RETAIN)},
        "chips": sum(view.chips for view in staying if view.running),
    }
