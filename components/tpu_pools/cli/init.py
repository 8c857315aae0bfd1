"""`tpu-pools init`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tpu_pools.cli.fleet_options import Connection, parse_cluster, shared_options
from tpu_pools.cli.options import option
from tpu_pools.cli.output import say
from tpu_pools.cli.scaffold import project_files, write_project
from tpu_pools.errors import SpecError
from tpu_pools.spec.values import counted


@shared_options
def init(
    connection: Connection,
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    from_cluster: Annotated[
        str | None, option("P/L/N", "Write a stack that adopts this cluster's TPU pools.")
    ] = None,
    stack: Annotated[
        str | None, option("NAME", "The name of that stack and its fleet. By default, prod.")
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

    from tpu_pools.cli.adoption import adopting_stack

    stack = _stack_name("prod" if stack is None else stack)
    cluster = connection.applied_to(parse_cluster("--from-cluster", from_cluster))
    stack_file, summary = adopting_stack(stack, cluster)
    example = re.compile(r"stacks/(Pulumi\.)?(dev|staging|prod)\.")
    files = {path: text for path, text in files.items() if not example.match(path)}
    files |= {f"stacks/Pulumi.{stack}.yaml": stack_file, f"stacks/{stack}.policy.json": "{}\n"}
    write_project(directory, files)

    say(f"Wrote {counted(len(files), 'file')}. Nothing on the cluster has changed.")
    for line in summary:
        say(f"  {line}")
    _say_next(
        directory, f"tpu-pools doctor --stack {stack}", f"pulumi stack init {stack}", "pulumi up"
    )


def _stack_name(name: str) -> str:
    from tpu_pools.spec.names import fleet_name

    if name == "local":
        raise SpecError.at("--stack", "local is the sandbox's stack; choose another name")
    try:
        return fleet_name(name)
    except ValueError as error:
        raise SpecError.at("--stack", str(error)) from None


def _say_next(directory: Path, *commands: str) -> None:
    move = [] if directory == Path() else [f"cd {shlex.quote(str(directory))}"]
    say("\n".join(["\nNext:", *(f"  {command}" for command in (*move, *commands))]))
