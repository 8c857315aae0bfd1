"""`FleetStack`: a stack's commands, for a script."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pulumi import automation as auto

from tpu_pools.automation import secrets
from tpu_pools.automation.editing import Edit
from tpu_pools.automation.engine import Engine, in_process
from tpu_pools.automation.results import Event, StackResult
from tpu_pools.automation.transcript import Transcript
from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.client.sync_client import FleetClient
from tpu_pools.errors import ClusterNotFound, SpecError
from tpu_pools.gke.auth import stack_credentials
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.preview import preview_of_destroy
from tpu_pools.report.plan_data import combined
from tpu_pools.resources.overrides import Overrides
from tpu_pools.resources.policy_files import PolicyFiles
from tpu_pools.resources.props import Props, plain
from tpu_pools.spec import names
from tpu_pools.spec.capacity import Reservation
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.sharing import Team

if TYPE_CHECKING:
    from tpu_pools.automation.inline import InlineFleetStack

_Config = Mapping[str, Any]
_Path = str | os.PathLike[str]
Names = str | Iterable[str]
Program = Callable[[Transcript], None]
_Verb = Literal["preview", "up", "destroy"]


class ProjectFiles(NamedTuple):
    """The directory that one Pulumi command runs in, and the stack's file if not the usual one."""

    work_dir: Path
    config_file: str | None = None


class FleetStack(ABC):
    """A Pulumi stack with a fleet, from `select` or `inline`. Safe for concurrent use."""

    def __init__(
        self, name: str, lock_timeout: Duration, on_event: Callable[[Event], None] | None
    ) -> None:
        self.name = name
        self._engine = Engine(name, arguments.duration("lock_timeout", lock_timeout), on_event)

    @staticmethod
    def select(
        stack: str,
        work_dir: _Path = ".",
        *,
        create: bool = False,
        lock_timeout: Duration = "10m",
        on_event: Callable[[Event], None] | None = None,
    ) -> "FleetStack":
        """A stack whose fleet is declared by the files in `work_dir`."""
        from tpu_pools.automation.checked_out import CheckedOutStack

        arguments.switch("create", create)
        arguments.name_of("stack", stack)
        selected = CheckedOutStack(stack, Path(work_dir).resolve(), lock_timeout, on_event)
        selected._state(create=create)
        return selected

    @staticmethod
    def inline(
        name: str,
        *,
        cluster: Cluster | _Config | str,
        policy_config: _Path | None = None,
        policy_pack: _Path | None = None,
        reservations: Mapping[str, Reservation | _Config] | None = None,
        limits: Limits | _Config | None = None,
        timeout: Duration | None = None,
        prices: _Config | None = None,
        teams: Mapping[str, Team | _Config] | None = None,
        wait_for_capacity: bool | None = None,
        provisioning_requests: bool | None = None,
        secrets_provider: str | None = None,
        lock_timeout: Duration = "10m",
        on_event: Callable[[Event], None] | None = None,
    ) -> "InlineFleetStack":
        """A stack that scripts own, created if need be. Its fleet has the same name."""
        from tpu_pools.automation.inline import InlineFleetStack, policy_files

        settings = FleetSpec.parse(
            {
                "fleet": arguments.name_of("name", name).rpartition("/")[2],
                "cluster": anchored(Cluster.parse(cluster), Path.cwd()),
                "reservations": reservations,
                "limits": limits,
                "timeout": timeout,
                "prices": prices,
                "teams": teams,
                "waitForCapacity": wait_for_capacity,
                "provisioningRequests": provisioning_requests,
            }
        )
        policy = policy_files(policy_config, policy_pack)
        secrets.check_provider(secrets_provider)
        stack = InlineFleetStack(name, settings, policy, lock_timeout, on_event, secrets_provider)
        stack._state(create=True, secrets_provider=secrets_provider)
        return stack

    def preview(self, *, force: Names = (), take_over: bool = False) -> StackResult:
        """What `up` would do. Changes nothing."""
        return self._declare("preview", Edit(), None, force, take_over)

    def up(
        self, *, wait: bool | None = None, force: Names = (), take_over: bool = False
    ) -> StackResult:
        """Declare the fleet and run its batch.

        For this call alone: `wait` overrides the stack's own, `force` names sets or pools whose
        jobs may be evicted, and `take_over` claims a fleet that another stack declared.
        """
        return self._declare("up", Edit(), wait, force, take_over)

    def destroy(self, *, force: Names = ()) -> StackResult:
        """Delete the fleet's pools and its record. The empty stack stays."""
        return self._run("destroy", Overrides(force=_forced(force)))

    def client(self) -> FleetClient:
        """A new client for the stack's fleet. Close it, or use it in `with`."""
        fleet, cluster = self._address()
        credentials = stack_credentials(self._google_config(), cluster)
        return FleetClient(fleet, cluster=cluster, credentials=credentials)

    @abstractmethod
    def _address(self) -> tuple[str, Cluster]:
        """The fleet's name and cluster."""

    @abstractmethod
    def _project(self) -> AbstractContextManager[ProjectFiles]: ...

    @abstractmethod
    def _pack_to_pass(self) -> PolicyFiles | None:
        """The policy pack for Pulumi to run, if the program's own check is not enough.

        Raises for a mistake in the pack's files.
        """

    def _program(self, edit: Edit, take_over: bool) -> Program | None:
        """The program to run in this process, or None for the project's own."""
        return None

    def _google_config(self) -> Mapping[str, str]:
        return {}

    def _add_removed_fleets(self, transcript: Transcript) -> None:
        """Add the plan of each fleet that has left the program.

        Pulumi calls no provider when it previews a delete.
        """

        async def add_plan(owner: Props) -> None:
            spec = FleetSpec.parse(owner, stored=True)
            cluster = anchored(spec.cluster, files.work_dir)
            credentials = stack_credentials(self._google_config(), cluster)
            async with Cloud(spec.fleet, cluster, credentials) as cloud:
                if await cloud.record():
                    seen = await preview_of_destroy(cloud)
                    transcript.add_plan(spec.fleet, seen.lines, seen.review)

        staying = combined(transcript.reviews)
        for owner in self._owners() if staying.plan_is_known else ():
            if owner["fleet"] not in staying.fleets:
                # The caller's thread may have a running loop.
                with self._project() as files, ThreadPoolExecutor(1) as thread:
                    adding = thread.submit(asyncio.run, add_plan(owner))
                with suppress(ClusterNotFound):
                    adding.result()

    def _config_file(self, project: ProjectFiles, stack: auto.Stack) -> str | None:
        return project.config_file

    def _declare(
        self, verb: _Verb, edit: Edit, wait: bool | None, force: Names, take_over: bool
    ) -> StackResult:
        wait = None if wait is None else arguments.switch("wait", wait)
        fleet = self._address()[0] if arguments.switch("take_over", take_over) else None
        overrides = Overrides(force=_forced(force), take_over=fleet, wait=wait)
        program, flags = self._program(edit, take_over), dict[str, Any]()
        if files := self._pack_to_pass():
            flags["policy_packs"] = [str(files.pack)]
            flags["policy_pack_configs"] = [str(files.config)] if files.config else []
            # In an update, the engine runs a stack policy only after the change.
            if verb == "up" and files.load().may_judge_the_stack:
                self._run("preview", overrides, program, quiet=True, **flags)
        return self._run(verb, overrides, program, **flags)

    def _run(
        self,
        verb: _Verb,
        overrides: Overrides,
        program: Program | None = None,
        *,
        quiet: bool = False,
        **options: Any,
    ) -> StackResult:
        if verb != "preview":
            options["show_secrets"] = False

        def call(stack: auto.Stack, transcript: Transcript) -> None:
            getattr(stack, verb)(
                program=program and in_process(program, transcript),
                config_file=self._config_file(project, stack),
                color="never",
                on_event=transcript.on_event,
                on_output=transcript.output.append,
                **options,
            )
            if verb == "preview" and not quiet and "delete" in transcript.changes:
                self._add_removed_fleets(transcript)

        with self._project() as project:
            transcript = self._engine.run(
                verb, project.work_dir, call, overrides.to_env(), quiet=quiet
            )
        return transcript.result(with_sets=verb == "up")

    def _state(self, **if_missing: Any) -> list[dict[str, Any]]:
        """The resources in the stack's state."""
        with self._project() as project:
            return self._engine.resources(project.work_dir, **if_missing)

    def _owners(self) -> list[Props]:
        """The name and the cluster of each fleet in the state."""
        owners = self._inputs(names.OWNER_TYPE)
        return [{key: it[key] for key in ("fleet", "cluster")} for it in owners]

    def _inputs(self, kind: str) -> list[Props]:
        return [plain(secrets.revealed(it["inputs"])) for it in self._state() if it["type"] == kind]


def anchored(cluster: Cluster, folder: Path) -> Cluster:
    """With its kubeconfig resolved against `folder`, since the provider runs elsewhere."""
    if not cluster.kubeconfig or cluster.kubeconfig.startswith("~"):
        return cluster
    return cluster.model_copy(update={"kubeconfig": str(folder / cluster.kubeconfig)})


def _forced(force: Names) -> frozenset[str]:
    listed = list(force) if isinstance(force, Iterable) and not isinstance(force, str) else [force]
    if not all(isinstance(name, str) and name and "," not in name for name in listed):
        fix = 'name the sets or pools whose jobs may be evicted, as in force=["sweeps"]'
        raise SpecError.at("force", f"{force!r} cannot be used; {fix}")
    return frozenset(listed)
