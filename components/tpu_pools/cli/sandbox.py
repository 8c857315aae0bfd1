"""`tpu-pools sandbox`: the local cloud, until Ctrl-C."""

import random
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tpu_pools.cli.options import option
from tpu_pools.cli.output import say
from tpu_pools.cli.signals import interruptible
from tpu_pools.errors import SpecError
from tpu_pools.spec.values import show
from tpu_sandbox.errors import SandboxError

if TYPE_CHECKING:
    from tpu_pools.cli.stack_copy import Compute, StackCopy
    from tpu_sandbox import Quirks, Sandbox

PORT = 8787
CLUSTER = "acme-ml/us-east5/training"
"""The port and the cluster that stacks/Pulumi.local.yaml names."""

_COPY = "project"
_contents = partial(option, panel="What it has")
_duration = partial(option, "TIME", panel="Durations")
_fault = partial(option, panel="Faults")


class Channel(StrEnum):
    RAPID = "rapid"
    REGULAR = "regular"
    STABLE = "stable"
    EXTENDED = "extended"


def sandbox(
    port: Annotated[
        int, option("N", "The GKE emulator's port; 0 for any.", min=0, max=65535)
    ] = PORT,
    directory: Annotated[Path | None, option("DIR", "Keep its logs and settings here.")] = None,
    stack: Annotated[
        str | None,
        _contents(
            "NAME",
            "Copy this stack's cluster name, reservations and workload policies.",
            "--stack",
            "-s",
        ),
    ] = None,
    cwd: Annotated[
        Path, _contents("DIR", "A directory in the Pulumi project.", "--cwd", "-C")
    ] = Path(),
    reservation: Annotated[
        list[str] | None,
        _contents("SPEC", "Add or resize one: `[PROJECT/]ZONE/NAME=GENERATION:CHIPS`. Repeatable."),
    ] = None,
    workload_policy: Annotated[
        list[str] | None, _contents("SPEC", "Add one: `NAME=TOPOLOGY`. Repeatable.")
    ] = None,
    release_channel: Annotated[
        Channel | None, _contents("NAME", "rapid, regular, stable or extended.")
    ] = None,
    controllers: Annotated[
        bool,
        typer.Option("--controllers", help="Run Kubernetes' controllers, so that Jobs make pods."),
    ] = False,
    create_time: Annotated[str, _duration("How long a create takes.")] = "3s",
    delete_time: Annotated[str, _duration("How long a delete takes.")] = "2s",
    update_time: Annotated[str, _duration("How long an update takes.")] = "1s",
    latency: Annotated[str, _duration("Added to each GKE request.")] = "0s",
    stock: Annotated[
        int | None, _fault("N", "Unreserved pools that fit before a stockout.", min=0)
    ] = None,
    spot_stock: Annotated[int | None, _fault("N", "The same for spot pools.", min=0)] = None,
    fail_creates: Annotated[
        int, _fault("N", "The first N creates end in a stockout.", min=0, max=10**6)
    ] = 0,
    throttle: Annotated[float, _fault("SHARE", "Requests that get 429 or 503.", min=0, max=1)] = 0,
    lose_replies: Annotated[
        float, _fault("SHARE", "Writes that are done but not answered.", min=0, max=1)
    ] = 0,
    operation_cap: Annotated[int, _fault("N", "The most operations at once.", min=1)] = 100,
    preempt_every: Annotated[
        str | None, _fault("TIME", "Preempt a random spot pool this often.")
    ] = None,
    quirk: Annotated[
        list[str] | None,
        _fault("NAME", "Break an assumption, as in removes-user-taints. Repeatable."),
    ] = None,
) -> None:
    """Run a local cloud on 127.0.0.1, for plain `pulumi` and `kubectl`.

    Prints the lines that point them at it. Ctrl-C stops it, and discards its pools and stacks.
    """
    from tpu_pools.cli.stack_copy import Compute, StackCopy
    from tpu_pools.client.arguments import duration, optional_duration
    from tpu_sandbox import Sandbox, Timings

    timings = Timings(
        create=duration("--create-time", create_time),
        delete=duration("--delete-time", delete_time),
        update=duration("--update-time", update_time),
        request=duration("--latency", latency),
    )
    if (every := optional_duration("--preempt-every", preempt_every)) == 0:
        raise SpecError.at("--preempt-every", "0 is no interval; give one such as 30s")

    quirks = _quirks(quirk or ())
    trial = None if stack is None else StackCopy.of(stack, cwd)
    cluster = CLUSTER
    if trial:
        real = trial.fleet.cluster
        cluster = f"{real.project}/{real.location}/{real.name}"
    compute = Compute.expected_by(trial.fleet) if trial else Compute()
    compute.add_reservations(reservation or (), project=cluster.partition("/")[0])
    compute.add_workload_policies(workload_policy or ())

    with (
        suppress(KeyboardInterrupt),
        interruptible(),
        Sandbox(port, timings, directory, cluster, controllers=controllers) as cloud,
    ):
        _add_to_compute(cloud, compute)
        cloud.gke.cluster.release_channel = release_channel.name if release_channel else None
        cloud.gke.quirks = quirks
        if stock is not None:
            cloud.gke.set_stock(stock)
        if spot_stock is not None:
            cloud.gke.set_stock(spot_stock, capacity="spot")
        cloud.gke.fail_next_creates(fail_creates)
        cloud.gke.throttle(throttle)
        cloud.gke.lose_replies(lose_replies)
        cloud.gke.operation_cap = operation_cap
        if trial:
            named = (each.version for each in trial.fleet.sets.values())
            cloud.gke.cluster.valid_versions += tuple(it for it in named if it[:1].isdigit())
            trial.write_copy(cloud.directory / _COPY, cloud.cluster)
        say(_instructions(cloud, _write_settings(cloud), trial))
        while True:
            time.sleep(every or 3600)
            if every:
                _preempt_one(cloud)


def _quirks(names: Iterable[str]) -> "Quirks":
    from tpu_sandbox import Quirks

    known = {each.name.replace("_", "-"): each.name for each in fields(Quirks)}
    for name in names:
        if name not in known:
            raise SpecError.at("--quirk", f"{show(name)} is unknown; use {', '.join(known)}")
    return Quirks(**{known[name]: True for name in names})


def _add_to_compute(cloud: "Sandbox", compute: "Compute") -> None:
    for (project, zone, name), it in compute.reservations.items():
        blocks = it.hosts_by_block()
        cloud.gke.add_reservation(
            name, zone, it.machine_type, it.chips, project=project, blocks=blocks
        )
        say(f"Reservation {project}/{zone}/{name} has {it.chips} chips.")
    for name, topology in compute.workload_policies.items():
        cloud.gke.add_workload_policy(name, topology)
        say(f"Workload policy {name} is for {topology}.")


def _write_settings(cloud: "Sandbox") -> Path:
    cluster = cloud.cluster
    variables = cloud.env | {
        "KUBECONFIG": str(cloud.kubeconfig),
        "TPU_POOLS_CLUSTER": "{project}/{location}/{name}".format(**cluster),
        "TPU_POOLS_GKE_API_ENDPOINT": cluster["gkeApiEndpoint"],
        "TPU_POOLS_COMPUTE_API_ENDPOINT": cluster["computeApiEndpoint"],
    }
    path = cloud.directory / "env.sh"
    path.touch(mode=0o600)
    path.write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
    return path


def _instructions(cloud: "Sandbox", settings: Path, trial: "StackCopy | None") -> str:
    url = cloud.cluster["gkeApiEndpoint"]
    if trial:
        stack = shlex.quote(trial.stack)
        where = f"to run a copy of stack {stack} that has no foundation"
        bring_up = [
            shlex.join(["cd", str(cloud.directory / _COPY)]),
            f"pulumi stack select --create {stack}",
            "pulumi up",
        ]
    else:
        stack, where = "local", "in the project's directory"
        moved = () if url.endswith(f":{PORT}") else ("gkeApiEndpoint", "computeApiEndpoint")
        bring_up = [
            "pulumi stack select --create local",
            *(f"pulumi config set --path tpu-pools:cluster.{key} {url}" for key in moved),
            "pulumi up",
        ]
    commands = [
        f". {shlex.quote(str(settings))}",
        *bring_up,
        f"tpu-pools status --stack {stack}",
        "kubectl get nodes",
    ]
    return "\n".join(
        [
            f"The sandbox is at {url}. In another terminal, {where}:\n",
            *(f"  {command}" for command in commands),
            "\nCtrl-C stops it, and forgets its pools and stacks.",
        ]
    )


def _preempt_one(cloud: "Sandbox") -> None:
    hosts, pools = cloud.gke.hosts(), cloud.gke.pools()
    if spot := [name for name in pools if hosts.get(name) and pools[name]["config"].get("spot")]:
        pool = random.choice(spot)
        with suppress(SandboxError):  # It has just been deleted.
            cloud.gke.preempt(pool)
            say(f"Preempted {pool}.")
