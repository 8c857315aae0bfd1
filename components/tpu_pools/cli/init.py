"""`tpu-pools init`."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tpu_pools.cli.fleet_options import Connection, parse_cluster, shared_options
from tpu_pools.cli.output import inert, say
from tpu_pools.cli.scaffold import project_files, write_project
from tpu_pools.errors import SpecError
from tpu_pools.spec.values import counted

if TYPE_CHECKING:
    from tpu_pools.cli.adoption import Adoption
    from tpu_pools.spec.cluster import Cluster

_HEADER = """\
# yaml-language-server: $schema=./stack.schema.json
# The TPU pools that `tpu-pools init` found. Each set has its pools' present size, or the bounds of
# their autoscaling. `abandon` keeps the pools if their set is removed.
"""


@shared_options
def init(
    connection: Connection,
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    from_cluster: Annotated[
        str | None,
        typer.Option(metavar="P/L/N", help="Write a stack that adopts this cluster's TPU pools."),
    ] = None,
    stack: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The name of that stack and its fleet. By default, prod."
        ),
    ] = None,
) -> None:
    """Write a new Pulumi project: program, stacks and policies.

    If any of the files exists, nothing is written.

    With `--from-cluster`, the stack adopts the cluster's TPU pools in place. Pools share a set if
    they agree in shape, zone, capacity, taints, service account, boot disk, workload policy, and
    the location hint, ICI and repair labels. Each set gets `deletionPolicy: abandon`, and its
    present size or its autoscaling bounds. Settings that new pools would lack are listed.

    A pool is left out, with the reason, if it belongs to a fleet, is not running, is an empty
    multi-host pool, has queued provisioning, or has a setting that no set may declare.
    """
    files = project_files(directory.resolve().name)
    if from_cluster is None:
        if stack is not None:
            raise SpecError.at("--stack", "names the stack for --from-cluster; give that too")
        write_project(directory, files)
        say(f"Wrote {counted(len(files), 'file')}. Stack local is ready; the others are examples.")
        _say_next(directory, "tpu-pools sandbox")
        return

    stack = _stack_name("prod" if stack is None else stack)
    cluster = connection.to(parse_cluster("--from-cluster", from_cluster))
    adoption = _survey(stack, cluster)
    example = re.compile(r"stacks/(Pulumi\.)?(dev|staging|prod)\.")
    files = {path: text for path, text in files.items() if not example.match(path)}
    policy = f"stacks/{stack}.policy.json"
    files |= {f"stacks/Pulumi.{stack}.yaml": _stack_file(stack, cluster, adoption), policy: "{}\n"}
    write_project(directory, files)

    say(f"Wrote {counted(len(files), 'file')}. Nothing on the cluster has changed.")
    for name, keys in adoption.sets.items():
        where = f" in {keys['zone']}" if "zone" in keys else ""
        say(f"  set {name} adopts {counted(len(keys.get('adopt', ())), 'pool')}{where}")
    for line in _omissions(adoption):
        say(f"  {line}")
    if not adoption.sets:
        say("  The cluster has no TPU pool to adopt, so the stack has no sets yet.")
    _say_next(
        directory,
        f"tpu-pools doctor --stack {stack}",
        f"pulumi stack init {stack}",
        "pulumi up",
    )


def _stack_name(name: str) -> str:
    from tpu_pools.spec.names import fleet_name

    if name == "local":
        raise SpecError.at("--stack", "local is the sandbox's stack; choose another name")
    try:
        return fleet_name(name)
    except ValueError as error:
        raise SpecError.at("--stack", str(error)) from None


def _survey(fleet: str, cluster: "Cluster") -> "Adoption":
    import asyncio

    from tpu_pools.cli.adoption import survey
    from tpu_pools.provisioner.cloud import Cloud

    async def look() -> "Adoption":
        async with Cloud(fleet, cluster) as cloud:
            return await survey(cloud.gke, fleet)

    return asyncio.run(look())


def _stack_file(fleet: str, cluster: "Cluster", adoption: "Adoption") -> str:
    from tpu_pools.resources.pulumi_yaml import to_yaml

    keys: dict[str, Any] = {"fleet": fleet, "cluster": cluster.to_wire()}
    if cluster.kubeconfig:
        keys["cluster"]["kubeconfig"] = str(Path(cluster.kubeconfig).expanduser().absolute())
    keys |= {"reservations": adoption.reservations, "sets": adoption.sets}
    notes = "".join(f"# {inert(line)}\n" for line in _omissions(adoption))
    config = {f"tpu-pools:{key}": value for key, value in keys.items() if value}
    return _HEADER + notes + to_yaml({"config": config})


def _omissions(adoption: "Adoption") -> Iterator[str]:
    for pool, why in adoption.left_out.items():
        yield f"left out {pool}: {why}"
    for name, settings in adoption.undeclared.items():
        yield f"set {name} does not declare these, so its new pools will lack them:"
        for setting, pools in settings.items():
            on = "" if pools == adoption.sets[name].get("adopt") else f" (on {', '.join(pools)})"
            yield f"  {setting}{on}"


def _say_next(directory: Path, *commands: str) -> None:
    move = [] if directory == Path() else [f"cd {shlex.quote(str(directory))}"]
    say("\n".join(["\nNext:", *(f"  {command}" for command in (*move, *commands))]))
