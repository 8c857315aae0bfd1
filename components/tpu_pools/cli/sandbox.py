"""`tpu-pools sandbox`: the local cloud, until Ctrl-C."""

import random
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpu_pools.cli.output import say
from tpu_pools.errors import SpecError
from tpu_sandbox.errors import SandboxError

if TYPE_CHECKING:
    from tpu_sandbox import Sandbox

PORT = 8787
"""Where stacks/Pulumi.local.yaml looks for it."""

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _takes(what: str) -> Any:
    return typer.Option(metavar="TIME", help=what, rich_help_panel="Durations")


def _fault(metavar: str, what: str, **bounds: Any) -> Any:
    return typer.Option(metavar=metavar, help=what, rich_help_panel="Faults", **bounds)


def sandbox(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="GKE's port; 0 for any.")
    ] = PORT,
    directory: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep its logs and settings here.")
    ] = None,
    create_time: Annotated[str, _takes("Of a pool's create.")] = "3s",
    delete_time: Annotated[str, _takes("Of a pool's delete.")] = "2s",
    update_time: Annotated[str, _takes("Of an update in place.")] = "1s",
    latency: Annotated[str, _takes("Added to each GKE request.")] = "0s",
    stock: Annotated[int | None, _fault("N", "Pools that fit outside reservations.", min=0)] = None,
    spot_stock: Annotated[int | None, _fault("N", "Spot pools that fit.", min=0)] = None,
    fail_creates: Annotated[int, _fault("N", "Fail the first N creates.", min=0, max=10**6)] = 0,
    throttle: Annotated[float, _fault("SHARE", "Answered 429 or 503.", min=0, max=1)] = 0,
    lose_replies: Annotated[float, _fault("SHARE", "Writes left unanswered.", min=0, max=1)] = 0,
    operation_cap: Annotated[int, _fault("N", "Operations at once.", min=1)] = 100,
    preempt_every: Annotated[str | None, _fault("TIME", "Take a spot pool's nodes.")] = None,
) -> None:
    """Start a local cloud on 127.0.0.1, for plain pulumi and kubectl."""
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

    with suppress(KeyboardInterrupt), interruptible(), Sandbox(port, timings, directory) as cloud:
        if stock is not None:
            cloud.gke.set_stock(stock)
        if spot_stock is not None:
            cloud.gke.set_stock(spot_stock, capacity="spot")
        cloud.gke.fail_next_creates(fail_creates)
        cloud.gke.throttle(throttle)
        cloud.gke.lose_replies(lose_replies)
        cloud.gke.operation_cap = operation_cap
        say(_instructions(cloud, _write_settings(cloud)))
        while True:
            time.sleep(every or 3600)
            if every:
                _preempt_one(cloud)


@contextmanager
def interruptible() -> Iterator[None]:
    """Make SIGTERM and SIGHUP act as Ctrl-C, and let no second signal cut the clean-up short."""

    def interrupt(*_: object) -> None:
        for number in _ENDING:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in _ENDING}
    for number, handler in before.items():
        if number != signal.SIGHUP or handler != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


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


def _instructions(cloud: "Sandbox", settings: Path) -> str:
    url = cloud.cluster["gkeApiEndpoint"]
    moved = () if url.endswith(f":{PORT}") else ("gkeApiEndpoint", "computeApiEndpoint")
    commands = [
        f". {shlex.quote(str(settings))}",
        "pulumi stack select --create local",
        *(f"pulumi config set --path tpu-pools:cluster.{key} {url}" for key in moved),
        "pulumi up --policy-pack policies --policy-pack-config stacks/local.policy.json",
        "tpu-pools status --stack local",
        "kubectl get nodes",
    ]
    return "\n".join(
        [
            f"The sandbox is at {url}. In another terminal, in the project's directory:\n",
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
