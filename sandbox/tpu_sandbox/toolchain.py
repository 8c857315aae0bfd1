"""Installs the programs that the sandbox runs, from conda-forge into a user cache."""

import asyncio
import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import filelock
import platformdirs

from tpu_sandbox.errors import SandboxError

PULUMI = ("pulumi-core >=3.125", "pulumi-sdk-python >=3.125")
KUBERNETES = ("kubernetes-server >=1.34", "etcd")


def cache_directory() -> Path:
    """Where programs are kept: `TPU_SANDBOX_CACHE`, or the user's cache directory."""
    chosen = os.environ.get("TPU_SANDBOX_CACHE")
    return (
        Path(chosen).expanduser().resolve()
        if chosen
        else platformdirs.user_cache_path("tpu-sandbox")
    )


def install(packages: Sequence[str], name: str) -> Path:
    """Return the `bin` directory of an environment with these packages, installing it if need be.

    Conda packages have their own path written into them, so an environment cannot be built
    elsewhere and renamed. It counts as installed only once its marker, written last, exists.
    """
    cache = cache_directory()
    digest = hashlib.sha256("\n".join(sorted(packages)).encode()).hexdigest()[:8]
    prefix = cache / f"{name}-{digest}"
    marker = prefix / ".complete"
    if marker.exists():
        return prefix / "bin"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache / "install.lock"):
            if not marker.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                print(f"Installing {name} into {prefix} (first use only)", file=sys.stderr)
                asyncio.run(_solve_and_install(packages, prefix, cache))
                marker.touch()
    except Exception as error:  # The installer's errors share no base class.
        raise SandboxError(
            f"Could not install {', '.join(packages)} from conda-forge into {prefix}: {error}\n"
            "Check the network, or set TPU_SANDBOX_CACHE to a directory that you can write to."
        ) from error
    return prefix / "bin"


async def _solve_and_install(packages: Sequence[str], prefix: Path, cache: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=True)


def kubernetes_bin() -> Path:
    """The directory with `etcd`, `kube-apiserver` and `kube-scheduler`."""
    return install(KUBERNETES, "kubernetes")


def search_path() -> str:
    """A PATH with this Python first, and with a `pulumi`: the user's own if there is one."""
    entries = [str(Path(sys.executable).parent), *os.get_exec_path()]
    if shutil.which("pulumi") is None:
        # Last, because the package brings a Python and other tools that must shadow nothing.
        entries.append(str(install(PULUMI, "pulumi")))
    return os.pathsep.join(dict.fromkeys(entries))
