"""The options that name a fleet, which every command on one shares."""

import functools
import inspect
import os
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from tpu_pools.cli.options import option
from tpu_pools.errors import SpecError
from tpu_pools.spec.values import within

if TYPE_CHECKING:
    from tpu_pools.client.sync_client import FleetClient
    from tpu_pools.provisioner.cloud import Cloud
    from tpu_pools.resources.stack_file import StackFile
    from tpu_pools.spec.cluster import Cluster
    from tpu_pools.spec.fleet import FleetSpec
    from tpu_pools.spec.foundation import FoundationSpec

T = TypeVar("T")

_FLEET_VARIABLE, _CLUSTER_VARIABLE = "TPU_POOLS_FLEET", "TPU_POOLS_CLUSTER"
_naming = functools.partial(option, panel="Which fleet")


def _reaching(name: str, metavar: str, help: str) -> Any:
    variable = f"TPU_POOLS_{name.upper().replace('-', '_')}"
    panel = "How to reach it (or TPU_POOLS_<OPTION>)"
    return option(metavar, help, f"--{name}", panel=panel, envvar=variable, show_envvar=False)


@dataclass(frozen=True, kw_only=True)
class Connection:
    """The options for reaching a cluster, which override a stack file's."""

    control_plane: Annotated[
        str | None,
        _reaching("control-plane", "KIND", "Which endpoint: auto, dns, private or public."),
    ] = None
    kubeconfig: Annotated[
        str | None,
        _reaching("kubeconfig", "FILE", "Reach Kubernetes with this. `KUBECONFIG` is never read."),
    ] = None
    context: Annotated[str | None, _reaching("context", "NAME", "A context in that file.")] = None
    gke_api_endpoint: Annotated[
        str | None, _reaching("gke-api-endpoint", "URL", "Another address for the GKE API.")
    ] = None
    compute_api_endpoint: Annotated[
        str | None, _reaching("compute-api-endpoint", "URL", "Another address for the Compute API.")
    ] = None

    def applied_to(self, cluster: "Cluster") -> "Cluster":
        names = inspect.signature(Connection).parameters
        given = {name: value for name in names if (value := getattr(self, name))}
        return type(cluster)(**cluster.model_dump(exclude_unset=True) | given)


@dataclass(frozen=True, kw_only=True)
class FleetOptions(Connection):
    """A fleet, as the command line named it."""

    stack: Annotated[
        str | None, _naming("NAME", "The stack that declares the fleet.", "--stack", "-s")
    ] = None
    cwd: Annotated[Path, _naming("DIR", "A directory in the Pulumi project.", "--cwd", "-C")] = (
        Path()
    )
    fleet: Annotated[
        str | None,
        _naming(
            "NAME",
            f"The fleet's name, or `{_FLEET_VARIABLE}`. With `--stack`, picks one of several.",
            "--fleet",
        ),
    ] = None
    cluster: Annotated[
        str | None,
        _naming("P/L/N", f"PROJECT/LOCATION/NAME, or `{_CLUSTER_VARIABLE}`.", "--cluster"),
    ] = None

    def resolve(self) -> tuple[str, "Cluster"]:
        """The fleet's name and cluster. A mistake in the stack's sets does not stand in the way."""
        if self.stack is not None:
            spec, _ = self.load("fleet", "cluster")
            return spec.fleet, spec.cluster
        fleet = self.fleet or os.environ.get(_FLEET_VARIABLE)
        cluster = self.cluster or os.environ.get(_CLUSTER_VARIABLE)
        if not (fleet and cluster):
            fix = "give --stack NAME, or --fleet NAME and --cluster PROJECT/LOCATION/NAME"
            raise SpecError.at("", f"which fleet? {fix}")
        return fleet, self.applied_to(parse_cluster("--cluster", cluster))

    def or_selected(self) -> "FleetOptions":
        """With the stack that Pulumi has selected, if nothing names a fleet. For reading only."""
        named = self.stack or self.fleet or self.cluster or os.environ.get(_FLEET_VARIABLE)
        return self if named else replace(self, stack=selected_stack(self.cwd))

    def load(self, *keys: str) -> tuple["FleetSpec", "FoundationSpec"]:
        """As `load_stack`, with the connection options applied."""
        if self.cluster:
            raise SpecError.at("--stack", "names the cluster already; drop --cluster")
        spec, foundation = load_stack(self.required_stack(), self.cwd, *keys, fleet=self.fleet)
        return spec.model_copy(update={"cluster": self.applied_to(spec.cluster)}), foundation

    def required_stack(self) -> str:
        if self.stack is None:
            raise SpecError.at("--stack", "is required; give the name of a stack, such as prod")
        return self.stack

    def stack_file(self) -> "StackFile":
        from tpu_pools.resources.stack_file import StackFile

        return StackFile.find(self.required_stack(), self.cwd)

    def google_keys(self) -> dict[str, str]:
        """The stack's `gcp:` keys that say whom `up` signs in as."""
        from tpu_pools.resources import google_config

        return google_config.of_file(self.stack_file(), self.required_stack())

    def client(self) -> "FleetClient":
        from tpu_pools.client.sync_client import FleetClient

        fleet, cluster = self.resolve()
        return FleetClient(fleet, cluster=cluster)


def with_cloud(fleet: str, cluster: "Cluster", read: Callable[["Cloud"], Awaitable[T]]) -> T:
    """Connect, run `read` to its end, and disconnect."""
    import asyncio

    from tpu_pools.provisioner.cloud import Cloud

    async def connected() -> T:
        async with Cloud(fleet, cluster) as cloud:
            return await read(cloud)

    return asyncio.run(connected())


def selected_stack(cwd: Path) -> str | None:
    """The stack that Pulumi has selected in the project at or above `cwd`, if any."""
    words = ["pulumi", "stack", "--show-name", "--non-interactive"]
    env = os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"}
    folders = (cwd.absolute(), *cwd.absolute().parents)
    if not any(any(folder.glob("Pulumi.y*ml")) for folder in folders):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        name = subprocess.check_output(
            words, cwd=cwd, env=env, stderr=subprocess.DEVNULL, text=True, timeout=30
        )
        return name.strip() or None
    return None


def parse_cluster(flag: str, text: str) -> "Cluster":
    from tpu_pools.spec.cluster import Cluster

    try:
        return Cluster.parse(text)
    except SpecError as error:
        raise SpecError(within(flag, error.problems)) from None


def load_stack(
    stack: str, cwd: Path | str, *keys: str, fleet: str | None = None
) -> tuple["FleetSpec", "FoundationSpec"]:
    """What `pulumi up` would declare for this stack of the project at or above `cwd`.

    With `keys`, only those keys of the config are read.
    """
    from tpu_pools.cli.declared import config_of
    from tpu_pools.resources.stack_file import StackFile
    from tpu_pools.spec.stack import parse_stack_config

    file = StackFile.find(stack, Path(cwd))
    spec, foundation = parse_stack_config(config_of(file, stack, fleet, *keys))
    if kubeconfig := spec.cluster.kubeconfig:
        # Pulumi runs in the project's directory, and this command may not.
        connection = Connection(kubeconfig=str(file.root / Path(kubeconfig).expanduser()))
        spec = spec.model_copy(update={"cluster": connection.applied_to(spec.cluster)})
    return spec, foundation


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's first parameter, a `FleetOptions` or a `Connection`, into its options."""
    first, *own = inspect.signature(command, eval_str=True).parameters.values()
    shared = sorted(
        inspect.signature(first.annotation).parameters.values(),
        key=lambda it: hasattr(Connection, it.name),
    )

    @functools.wraps(command)
    def with_options(**values: Any) -> None:
        options = first.annotation(**{it.name: values.pop(it.name) for it in shared})
        command(options, **values)

    vars(with_options)["__signature__"] = inspect.Signature([*own, *shared])
    with_options.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return with_options
