"""`FleetStack`: a stack's commands, for a script."""

import asyncio
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Literal

from pulumi import automation as auto

from tpu_policies import PACK
from tpu_policies.config import is_pack
from tpu_pools.automation import secrets
from tpu_pools.automation.editing import Edit, next_fleet
from tpu_pools.automation.engine import Engine, inline
from tpu_pools.automation.projects import Checkout, ProjectFiles, scratch_project
from tpu_pools.automation.results import Event, StackResult
from tpu_pools.automation.transcript import Transcript
from tpu_pools.client import arguments
from tpu_pools.client.arguments import Duration
from tpu_pools.client.sync_client import FleetClient
from tpu_pools.errors import ClusterNotFound, FleetError, SpecError, TpuPoolsError
from tpu_pools.gke.auth import stack_credentials
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.preview import preview_of_destroy
from tpu_pools.report.plan_data import combined
from tpu_pools.resources import google_config, policy_check, side_channel
from tpu_pools.resources.components import TpuFleet
from tpu_pools.resources.overrides import Overrides
from tpu_pools.resources.policy_files import PolicyFiles
from tpu_pools.resources.props import Props, plain
from tpu_pools.resources.pulumi_yaml import to_yaml
from tpu_pools.spec import names
from tpu_pools.spec.capacity import Reservation
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec, Limits
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.sharing import Team
from tpu_pools.spec.stack import parse_stack_config
from tpu_pools.spec.values import within

_Config = Mapping[str, Any]
_Path = str | os.PathLike[str]
_Names = str | Iterable[str]
_Program = Callable[[Transcript], None]
_Verb = Literal["preview", "up", "destroy"]


class FleetStack(ABC):
    """Made by `select` or `inline`. Any number of threads and processes may use one stack."""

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
        arguments.switch("create", create)
        checkout = Checkout(Path(work_dir).resolve(), arguments.name_of("stack", stack))
        selected = CheckedOutStack(stack, checkout, lock_timeout, on_event)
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
        settings = FleetSpec.parse(
            {
                "fleet": arguments.name_of("name", name).rpartition("/")[2],
                "cluster": _anchored(Cluster.parse(cluster), Path.cwd()),
                "reservations": reservations,
                "limits": limits,
                "timeout": timeout,
                "prices": prices,
                "teams": teams,
                "waitForCapacity": wait_for_capacity,
                "provisioningRequests": provisioning_requests,
            }
        )
        policy = _policy_files(policy_config, policy_pack)
        secrets.check_provider(secrets_provider)
        stack = InlineFleetStack(name, settings, policy, lock_timeout, on_event, secrets_provider)
        stack._state(create=True, secrets_provider=secrets_provider)
        return stack

    def preview(self, *, force: _Names = (), take_over: bool = False) -> StackResult:
        """What `up` would do. It changes nothing."""
        return self._declare("preview", Edit(), None, force, take_over)

    def up(
        self, *, wait: bool | None = None, force: _Names = (), take_over: bool = False
    ) -> StackResult:
        """Declare the fleet and run its batch.

        For this call alone: `wait` overrides the stack's own, `force` names sets or pools whose
        jobs may be evicted, and `take_over` claims a fleet that another stack declared.
        """
        return self._declare("up", Edit(), wait, force, take_over)

    def destroy(self, *, force: _Names = ()) -> StackResult:
        """Delete the fleet's pools and its record. The empty stack stays."""
        return self._run("destroy", Overrides(force=_forced(force)))

    def client(self) -> FleetClient:
        """A new client for the stack's fleet. Close it, or use it in `with`."""
        fleet, cluster = self._address()
        credentials = stack_credentials(self._google_config(), cluster)
        return FleetClient(fleet, cluster=cluster, credentials=credentials)

    @abstractmethod
    def _address(self) -> tuple[str, Cluster]: ...

    @abstractmethod
    def _project(self) -> AbstractContextManager[ProjectFiles]: ...

    @abstractmethod
    def _pack_to_pass(self) -> PolicyFiles | None:
        """For what the program's own check cannot judge. It raises for a mistake in the files."""

    def _program(self, edit: Edit, take_over: bool) -> _Program | None:
        return None

    def _google_config(self) -> Mapping[str, str]:
        return {}

    def _add_removed_fleets(self, transcript: Transcript) -> None:
        """Pulumi calls no provider when it previews the delete of a fleet that left the program."""

        async def look(owner: Props) -> None:
            spec = FleetSpec.parse(owner, stored=True)
            cluster = _anchored(spec.cluster, files.work_dir)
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
                    looking = thread.submit(asyncio.run, look(owner))
                with suppress(ClusterNotFound):
                    looking.result()

    def _config_file(self, project: ProjectFiles, stack: auto.Stack) -> str | None:
        return project.config_file

    def _declare(
        self, verb: _Verb, edit: Edit, wait: bool | None, force: _Names, take_over: bool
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
        program: _Program | None = None,
        *,
        quiet: bool = False,
        **options: Any,
    ) -> StackResult:
        if verb != "preview":
            options["show_secrets"] = False

        def call(stack: auto.Stack, transcript: Transcript) -> None:
            getattr(stack, verb)(
                program=program and inline(program, transcript),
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
        with self._project() as project:
            return self._engine.resources(project.work_dir, **if_missing)

    def _owners(self) -> list[Props]:
        """The name and the cluster of each fleet in the state."""
        owners = self._inputs(names.OWNER_TYPE)
        return [{key: it[key] for key in ("fleet", "cluster")} for it in owners]

    def _inputs(self, kind: str) -> list[Props]:
        return [plain(secrets.revealed(it["inputs"])) for it in self._state() if it["type"] == kind]


class CheckedOutStack(FleetStack):
    def __init__(
        self,
        name: str,
        checkout: Checkout,
        lock_timeout: Duration,
        on_event: Callable[[Event], None] | None,
    ) -> None:
        super().__init__(name, lock_timeout, on_event)
        self._checkout = checkout

    @classmethod
    def at(cls, name: str, root: Path) -> "CheckedOutStack":
        """For reading, with no check yet that the stack exists."""
        return cls(name, Checkout(root, name), "10m", None)

    def declared(self, *, only_addresses: bool) -> list[Props]:
        """Each fleet, as config. A preview that fails after the program has run will do."""
        if only_addresses and (owners := self._owners()):
            return owners

        def call(stack: auto.Stack, transcript: Transcript) -> None:
            stack.preview(
                config_file=files.config_file, color="never", on_event=transcript.on_event
            )

        with self._project() as files, NamedTemporaryFile("r") as found:
            try:
                env = {side_channel.DECLARATIONS: found.name}
                self._engine.run("preview", files.work_dir, call, env, quiet=True)
            except TpuPoolsError:
                if not os.fstat(found.fileno()).st_size:
                    raise
            return list(map(json.loads, found))

    def _address(self) -> tuple[str, Cluster]:
        config = self._checkout.stack_file().plain
        fleet, cluster = config.get("fleet"), config.get("cluster")
        if not (fleet and cluster):
            # The program uses the components directly, so only its state can tell.
            if len(owners := self._owners()) != 1:
                raise FleetError(
                    f"stack {self.name} has {len(owners)} fleets, not one. Run `up` first, "
                    "or name the fleet: FleetClient(NAME, cluster=...)."
                )
            fleet, cluster = owners[0]["fleet"], owners[0]["cluster"]
        spec, _ = parse_stack_config({"fleet": fleet, "cluster": cluster})
        return spec.fleet, _anchored(spec.cluster, self._checkout.work_dir)

    def _project(self) -> AbstractContextManager[ProjectFiles]:
        return self._checkout.project()

    def _pack_to_pass(self) -> PolicyFiles | None:
        # Any program may have hand-written pools.
        if files := self._checkout.policy_files():
            files.load()
        return files

    def _google_config(self) -> Mapping[str, str]:
        return google_config.of_file(self._checkout.stack_file(), self.name)


class InlineFleetStack(FleetStack):
    """An edit is applied to the last declared fleet with the stack locked, so none is lost."""

    def __init__(
        self,
        name: str,
        settings: FleetSpec,
        policy: PolicyFiles | None,
        lock_timeout: Duration,
        on_event: Callable[[Event], None] | None,
        secrets_provider: str | None = None,
    ) -> None:
        super().__init__(name, lock_timeout, on_event)
        self._settings, self._policy = settings, policy
        self._secrets_provider = secrets_provider

    def put_set(
        self,
        name: str,
        spec: PoolSet | _Config,
        *,
        wait: bool = True,
        force: _Names = (),
        take_over: bool = False,
    ) -> StackResult:
        """Add a set, or replace its spec."""
        name = _set_name(name)
        try:
            edit = Edit(put={name: PoolSet.parse(spec)})
        except SpecError as error:
            raise SpecError(within(f"sets.{name}", error.problems)) from None
        return self._declare("up", edit, wait, force, take_over)

    def remove_set(
        self, name: str, *, wait: bool = True, force: _Names = (), take_over: bool = False
    ) -> StackResult:
        """Remove a set. One that is not declared is only a warning, so a retry is safe."""
        return self._declare("up", Edit(remove=_set_name(name)), wait, force, take_over)

    def _address(self) -> tuple[str, Cluster]:
        return self._settings.fleet, self._settings.cluster

    def _project(self) -> AbstractContextManager[ProjectFiles]:
        return scratch_project()

    def _pack_to_pass(self) -> PolicyFiles | None:
        return self._policy if self._policy and not self._policy.load().served else None

    def _config_file(self, project: ProjectFiles, stack: auto.Stack) -> str:
        state = stack.export_stack().deployment or {}
        path = project.work_dir / "settings.yaml"
        path.write_text(to_yaml(secrets.provider_settings(state, self._secrets_provider)))
        return str(path)

    def _program(self, edit: Edit, take_over: bool) -> _Program:
        def program(transcript: Transcript) -> None:
            spec = next_fleet(
                self._settings,
                edit,
                in_state=lambda: next((it["fleet"] for it in self._inputs(names.BATCH_TYPE)), None),
                take_over=take_over,
                warn=transcript.warn,
            )
            policy_check.use(
                self._policy, "the script gives no policy_config", transcript.reviews.append
            )
            TpuFleet.from_spec(spec)

        return program


def _policy_files(config: _Path | None, pack: _Path | None) -> PolicyFiles | None:
    if not (config or pack):
        return None
    files = PolicyFiles(Path(pack or PACK).resolve(), Path(config).resolve() if config else None)
    if not is_pack(files.pack):
        fix = "name the folder of a policy pack"
        raise SpecError.at("policy_pack", f"{files.pack} has no PulumiPolicy.yaml; {fix}")
    if files.config and not files.config.is_file():
        raise SpecError.at("policy_config", f"there is no file {files.config}; check the path")
    files.load()
    return files


def _anchored(cluster: Cluster, folder: Path) -> Cluster:
    """The provider runs in another directory than the script."""
    if not cluster.kubeconfig or cluster.kubeconfig.startswith("~"):
        return cluster
    return cluster.model_copy(update={"kubeconfig": str(folder / cluster.kubeconfig)})


def _set_name(name: str) -> str:
    try:
        return names.set_name(name)
    except ValueError as error:
        raise SpecError.at("name", str(error)) from None


def _forced(force: _Names) -> frozenset[str]:
    one_or_more = [force] if not isinstance(force, Iterable) or isinstance(force, str) else force
    listed = list(one_or_more)
    if not all(isinstance(name, str) and name and "," not in name for name in listed):
        fix = 'name the sets or pools whose jobs may be evicted, as in force=["sweeps"]'
        raise SpecError.at("force", f"{force!r} cannot be used; {fix}")
    return frozenset(listed)
