"""The stack of `FleetStack.inline`, whose fleet scripts declare a set at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pulumi import automation as auto

from tpu_policies import PACK
from tpu_policies.config import is_pack
from tpu_pools.automation import secrets
from tpu_pools.automation.editing import Edit, next_fleet
from tpu_pools.automation.results import Event, StackResult
from tpu_pools.automation.stack import FleetStack, Names, Program, ProjectFiles
from tpu_pools.automation.transcript import Transcript
from tpu_pools.client.arguments import Duration
from tpu_pools.errors import SpecError
from tpu_pools.resources import policy_check
from tpu_pools.resources.components import TpuFleet
from tpu_pools.resources.policy_files import PolicyFiles
from tpu_pools.resources.pulumi_yaml import to_yaml
from tpu_pools.spec import names
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.values import within

_PROJECT = "tpu-pools-inline"
"""A project name of its own, so that a script cannot replace a stack that is kept in git."""


class InlineFleetStack(FleetStack):
    """A stack that scripts edit.

    Each edit is applied to the last declared fleet with the stack locked, so none is lost.
    """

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
        spec: PoolSet | Mapping[str, Any],
        *,
        wait: bool = True,
        force: Names = (),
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
        self, name: str, *, wait: bool = True, force: Names = (), take_over: bool = False
    ) -> StackResult:
        """Remove a set. One that is not declared is only a warning, so a retry is safe."""
        return self._declare("up", Edit(remove=_set_name(name)), wait, force, take_over)

    def _address(self) -> tuple[str, Cluster]:
        return self._settings.fleet, self._settings.cluster

    @contextmanager
    def _project(self) -> Iterator[ProjectFiles]:
        with TemporaryDirectory(prefix="tpu-pools-") as scratch:
            Path(scratch, "Pulumi.yaml").write_text(f"name: {_PROJECT}\nruntime: python\n")
            yield ProjectFiles(Path(scratch))

    def _pack_to_pass(self) -> PolicyFiles | None:
        return self._policy if self._policy and not self._policy.load().served else None

    def _config_file(self, project: ProjectFiles, stack: auto.Stack) -> str:
        state = stack.export_stack().deployment or {}
        path = project.work_dir / "settings.yaml"
        path.write_text(to_yaml(secrets.provider_settings(state, self._secrets_provider)))
        return str(path)

    def _program(self, edit: Edit, take_over: bool) -> Program:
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


def policy_files(
    config: str | os.PathLike[str] | None, pack: str | os.PathLike[str] | None
) -> PolicyFiles | None:
    """The arguments `policy_config` and `policy_pack`, checked."""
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


def _set_name(name: str) -> str:
    try:
        return names.set_name(name)
    except ValueError as error:
        raise SpecError.at("name", str(error)) from None
