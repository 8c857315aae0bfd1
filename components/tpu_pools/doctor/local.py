"""Checks of this machine and of the project's files."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.errors import SpecError
from tpu_pools.gke.sign_in import TOKEN_VARIABLE
from tpu_pools.resources.foundation import sdks
from tpu_pools.resources.foundation.kubeconfig import AUTH_PLUGIN, google_plugin_suffices
from tpu_pools.resources.policy_files import PolicyFiles
from tpu_pools.resources.stack_file import StackFile
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.versions import is_older

TOOLS, POLICIES = Check("tools"), Check("policies")

_OLDEST_PULUMI = "3.125.0"


def check_tools(
    spec: FleetSpec, foundation: FoundationSpec, google: Mapping[str, str]
) -> Iterator[Finding]:
    yield _pulumi()
    needed = sdks.needed(foundation)
    if missing := sdks.missing(*needed):
        yield TOOLS.failed(f"the foundation needs {missing}", f"Run {sdks.INSTALL}.")
    elif needed:
        yield TOOLS.ok("the foundation's SDKs are installed")
    token = os.environ.get(TOKEN_VARIABLE)
    signs_in = spec.cluster.kubeconfig or token or not google_plugin_suffices(google)
    if sdks.KUBERNETES in needed and not (signs_in or shutil.which(AUTH_PLUGIN)):
        yield TOOLS.failed(
            f"the foundation signs in to Kubernetes with {AUTH_PLUGIN}, which is not on PATH",
            f"Run `gcloud components install {AUTH_PLUGIN}`, or set {TOKEN_VARIABLE}.",
        )


def _pulumi() -> Finding:
    fix = f"Put Pulumi {_OLDEST_PULUMI} or later on PATH: https://www.pulumi.com/docs/install/"
    try:
        version = subprocess.run(
            ["pulumi", "version"],
            env=os.environ | {"PULUMI_SKIP_UPDATE_CHECK": "true"},
            capture_output=True,
            check=True,
            text=True,
            timeout=60,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError) as error:
        return TOOLS.failed(f"cannot run `pulumi`: {error}", fix)
    if is_older(version, _OLDEST_PULUMI):
        return TOOLS.failed(f"pulumi {version} is too old", fix)
    return TOOLS.ok(f"pulumi {version}")


def check_policies(stack: StackFile) -> Iterator[Finding]:
    path = stack.policy_file
    if not (files := PolicyFiles.in_project(stack.root, path)):
        yield POLICIES.warning(f"there is no {path}", "Write it, to set this stack's limits.")
        return
    try:
        files.load()
    except SpecError as error:
        yield from (POLICIES.failed(str(each), "Edit that file.") for each in error.problems)
    else:
        yield POLICIES.ok(f"{path.name} is valid")
