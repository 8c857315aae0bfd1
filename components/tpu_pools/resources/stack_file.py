"""A stack's `tpu-pools:` config, read from the project's files with no Pulumi and no login."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_pools.errors import Problem, SpecError
from tpu_pools.gke.sign_in import CONFIG_KEYS
from tpu_pools.resources.pulumi_yaml import read_yaml, scalar_text
from tpu_pools.spec.names import CONFIG_PREFIX

_PROJECT_FILES = ("Pulumi.yaml", "Pulumi.yml", "Pulumi.json")


@dataclass(frozen=True)
class StackFile:
    root: Path
    """The project's directory, where Pulumi runs the program."""
    path: Path
    config: dict[str, Any]
    """The keys without their prefix, over the project's defaults."""
    sign_in: dict[str, Any]
    """The `gcp:` keys that say whom to sign in as."""

    @classmethod
    def read(cls, project_file: Path, stack: str) -> "StackFile":
        """Read a stack's config. Its own file need not exist."""
        project = _read_project(project_file)
        path = _stack_path(project_file, project, stack)
        name = scalar_text(project.get("name"))
        config = {key: _default(value) for key, value in _keys(project_file, project, name)}
        if os.path.isfile(path):  # noqa: PTH113  (`is_file` raises for a name that is too long)
            config |= _keys(path, read_yaml(path), name)
        return cls(
            project_file.parent,
            path,
            {
                key.removeprefix(CONFIG_PREFIX): _as_program_sees(value)
                for key, value in config.items()
                if key.startswith(CONFIG_PREFIX)
            },
            {key: config[key] for key in CONFIG_KEYS if config.get(key)},
        )

    @classmethod
    def find(cls, stack: str, cwd: Path) -> "StackFile":
        """Read the stack that `--stack` names, in the project at or above `--cwd`."""
        found = cls.read(_project_file(cwd), stack)
        path = found.path
        files = sorted(path.parent.glob(f"Pulumi.*{path.suffix}"))
        # A stack that has no config may have no file. Only Pulumi can tell whether it exists.
        if files and path not in files:
            known = ", ".join(file.stem.removeprefix("Pulumi.") for file in files)
            raise SpecError.at("--stack", f"there is no {path}; use one of {known}")
        return found

    @property
    def policy_file(self) -> Path:
        return _policy_beside(self.path)

    def readable(self, *keys: str) -> dict[str, Any]:
        """These keys, or all of them. A secret among them is refused, as `up` refuses it."""
        chosen = {key: value for key, value in self.config.items() if not keys or key in keys}
        refuse_secrets(key for key, value in chosen.items() if _has_secret(value))
        return chosen

    @property
    def plain(self) -> dict[str, Any]:
        """The keys that hold no secret."""
        return {key: value for key, value in self.config.items() if not _has_secret(value)}

    def plain_sign_in(self) -> dict[str, str] | None:
        """The `sign_in` keys as a program would get them, or None if one is a secret."""
        if _has_secret(self.sign_in):
            return None
        return {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.sign_in.items()}


def refuse_secrets(keys: Iterable[str]) -> None:
    why = "the fleet's record and GKE's pools keep settings in plain text"
    message = f"holds a secret, and {why}; set it without --secret, or remove it"
    if problems := [Problem(key, message) for key in keys]:
        raise SpecError(problems)


def project_above(directory: Path) -> Path | None:
    """The nearest project file, at or above the directory."""
    start = directory.absolute()
    files = (folder / name for folder in (start, *start.parents) for name in _PROJECT_FILES)
    return next(filter(Path.is_file, files), None)


def policy_file_of(project_file: Path, stack: str) -> Path:
    """The path of a stack's policy file, found without reading the stack's own long file."""
    return _policy_beside(_stack_path(project_file, _read_project(project_file), stack))


def _project_file(cwd: Path) -> Path:
    start = cwd.expanduser().absolute()
    if not start.is_dir():
        raise SpecError.at("--cwd", f"{cwd} is not a directory; give the Pulumi project's")
    if found := project_above(start):
        return found
    raise SpecError.at("--cwd", f"no Pulumi.yaml in {start} or above; give the project's directory")


def _read_project(project_file: Path) -> dict[str, Any]:
    project = read_yaml(project_file)
    if isinstance(project.get("config"), str):  # The older spelling, which Pulumi still reads.
        return project | {"stackConfigDir": project["config"], "config": None}
    return project


def _stack_path(project_file: Path, project: dict[str, Any], stack: str) -> Path:
    directory = project_file.parent / scalar_text(project.get("stackConfigDir"))
    # A full name is ORGANIZATION/PROJECT/STACK.
    return directory / f"Pulumi.{stack.rpartition('/')[2]}{project_file.suffix}"


def _policy_beside(stack_path: Path) -> Path:
    return stack_path.with_name(f"{stack_path.stem.removeprefix('Pulumi.')}.policy.json")


def _keys(path: Path, document: dict[str, Any], project: str) -> Iterator[tuple[str, Any]]:
    config = document.get("config") or {}
    if not isinstance(config, dict):
        raise SpecError.at(str(path), "`config` is not a mapping; write key: value pairs")
    for full, value in config.items():
        namespace, _, key = full.replace(":config:", ":").rpartition(":")
        yield f"{namespace or project}:{key}", value


def _default(entry: Any) -> Any:
    """A key's value in the project file, where it may be declared with a type."""
    return entry.get("value", entry.get("default")) if isinstance(entry, dict) else entry


def _as_program_sees(value: Any) -> Any:
    return value if isinstance(value, dict | list) else scalar_text(value) or None


def _has_secret(value: object) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"secure"} or any(map(_has_secret, value.values()))
    return isinstance(value, list) and any(map(_has_secret, value))
