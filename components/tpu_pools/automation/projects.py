"""Where a stack's program and files are: in a checkout, or made up for each command."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from tpu_pools.automation.policies import Policies, is_pack
from tpu_pools.errors import SpecError

INLINE_PROJECT = "tpu-pools-inline"
"""Not the name of a checkout's project, so that a script cannot replace a stack kept in git."""


@dataclass(frozen=True)
class Site:
    """Where one command runs."""

    work_dir: Path
    config_file: str | None = None


class Checkout:
    def __init__(self, work_dir: Path, stack: str) -> None:
        self.work_dir = work_dir
        project = work_dir / "Pulumi.yaml"
        if not project.is_file():
            fix = "name the project's folder"
            raise SpecError.at("work_dir", f"{work_dir} has no Pulumi.yaml; {fix}")
        folder = work_dir / str(_read(project).get("stackConfigDir") or ".")
        name = stack.rpartition("/")[2]
        self._stack_file = folder / f"Pulumi.{name}.yaml"
        self._policy_file = folder / f"{name}.policy.json"

    def policies(self) -> Policies:
        if not self._policy_file.exists():
            return Policies(None, None)
        own = self.work_dir / "policies"
        return Policies(self._policy_file, own if is_pack(own) else None)

    def config(self) -> dict[str, Any]:
        stack = _read(self._stack_file) if self._stack_file.exists() else {}
        return dict(stack.get("config") or {})

    @contextmanager
    def site(self) -> Iterator[Site]:
        """Pulumi gets a copy of the stack's file, since it adds a salt to one that has none."""
        with TemporaryDirectory(prefix="tpu-pools-") as scratch:
            copy = Path(scratch, self._stack_file.name)
            if self._stack_file.exists():
                shutil.copyfile(self._stack_file, copy)
            yield Site(self.work_dir, str(copy) if copy.exists() else None)


@contextmanager
def scratch_site() -> Iterator[Site]:
    with TemporaryDirectory(prefix="tpu-pools-") as scratch:
        Path(scratch, "Pulumi.yaml").write_text(f"name: {INLINE_PROJECT}\nruntime: python\n")
        yield Site(Path(scratch))


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_text())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SpecError.at(str(path), f"cannot be read: {error}") from None
    return content if isinstance(content, dict) else {}
