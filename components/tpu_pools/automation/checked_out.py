"""The stack of `FleetStack.select`, whose fleet a project's files declare."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from pulumi import automation as auto

from tpu_pools.automation.results import Event
from tpu_pools.automation.stack import FleetStack, ProjectFiles, anchored
from tpu_pools.automation.transcript import Transcript
from tpu_pools.client.arguments import Duration
from tpu_pools.errors import FleetError, SpecError, TpuPoolsError
from tpu_pools.resources import google_config, side_channel
from tpu_pools.resources.policy_files import PolicyFiles
from tpu_pools.resources.props import Props
from tpu_pools.resources.stack_file import StackFile, policy_file_of
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.stack import parse_stack_config


class CheckedOutStack(FleetStack):
    """A stack of the project in `work_dir`. Constructing one does not check that it exists."""

    def __init__(
        self,
        name: str,
        work_dir: Path,
        lock_timeout: Duration = "10m",
        on_event: Callable[[Event], None] | None = None,
    ) -> None:
        self._work_dir, self._project_file = work_dir, work_dir / "Pulumi.yaml"
        if not self._project_file.is_file():
            fix = "name the project's folder"
            raise SpecError.at("work_dir", f"{work_dir} has no Pulumi.yaml; {fix}")
        super().__init__(name, lock_timeout, on_event)

    def declared(self, *, only_addresses: bool) -> list[Props]:
        """The config of each fleet that the program declares, from a preview.

        The preview may fail once the program has run. For names and clusters, the state is enough.
        """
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
        config = self._stack_file().plain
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
        return spec.fleet, anchored(spec.cluster, self._work_dir)

    def _stack_file(self) -> StackFile:
        """Read afresh, since a script can outlive a `git pull`."""
        return StackFile.read(self._project_file, self.name)

    @contextmanager
    def _project(self) -> Iterator[ProjectFiles]:
        """Pulumi gets a copy of the stack's file, since it adds a salt to one that has none."""
        path = self._stack_file().path
        with TemporaryDirectory(prefix="tpu-pools-") as scratch:
            copy = shutil.copyfile(path, Path(scratch, path.name)) if path.exists() else None
            yield ProjectFiles(self._work_dir, str(copy) if copy else None)

    def _pack_to_pass(self) -> PolicyFiles | None:
        # Any program may declare pools by hand, and only the pack sees those.
        config = policy_file_of(self._project_file, self.name)
        if files := PolicyFiles.in_project(self._work_dir, config):
            files.load()
        return files

    def _google_config(self) -> Mapping[str, str]:
        return google_config.of_file(self._stack_file(), self.name)
