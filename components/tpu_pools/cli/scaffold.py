"""The files of a new project.

The files in template/ are links to this project's own, so they are tested with it. The suffix `.in`
keeps its programs from passing for modules of this package.
"""

import json
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from tpu_pools.errors import SpecError, TpuPoolsError

_TEMPLATE = Path(__file__).parent / "template"
_PROJECT = """\
name: {name}
description: Fleets of GKE TPU node pools, one stack for each environment.
# No virtualenv: the program runs with the Python on PATH, which needs requirements.txt.
runtime:
  name: python
  options:
    toolchain: pip # Or Pulumi would follow any uv.lock above this folder to another Python.
stackConfigDir: stacks
"""


def project_files(name: str) -> dict[str, str]:
    """Each file's text, by its path in the project."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:100] or "tpu-fleet"
    origin = metadata.distribution("tpu-pools").read_text("direct_url.json")
    return {
        "Pulumi.yaml": _PROJECT.format(name=json.dumps(name)),
        "requirements.txt": requirements(origin),
    } | {
        path.relative_to(_TEMPLATE).as_posix().removesuffix(".in"): path.read_text("utf-8")
        for path in sorted(_TEMPLATE.rglob("*"))
        if path.suffix in (".csv", ".in", ".json", ".yaml")
    }


def requirements(direct_url: str | None) -> str:
    """A requirements.txt with the source that pip recorded. On PyPI the name is not ours."""
    note = "# tpu-pools is not on PyPI, so this must say where it comes from.\n"
    if not direct_url:
        return f"{note}# tpu-pools[foundation] @ git+https://HOST/PATH@COMMIT\n"
    origin = json.loads(direct_url)
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"{note}tpu-pools[foundation] @ {url}\n"


def write_project(directory: Path, files: Mapping[str, str]) -> None:
    """Write all the files, or none if any is in the way."""
    paths = [directory / name for name in files]
    folders = {folder for path in paths for folder in path.parents}
    try:
        taken = [path for path in paths if path.exists() or path.is_symlink()]
        taken += sorted(folder for folder in folders if folder.exists() and not folder.is_dir())
        if taken:
            more = f" and {len(taken) - 1} more exist" if taken[1:] else " exists"
            raise SpecError.at(
                "", f"{taken[0]}{more}, and init overwrites nothing; name a new directory"
            )
        for path, text in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise TpuPoolsError(f"cannot write {error.filename}: {error.strerror}") from None
