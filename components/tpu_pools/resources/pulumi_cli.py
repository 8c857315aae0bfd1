"""Asking the Pulumi CLI about a stack, for what the engine does not tell a provider."""

import json
import subprocess
from pathlib import Path
from typing import Any

from tpu_pools.errors import StackError
from tpu_pools.spec.names import OWNER_TYPE


def ask_pulumi(*command: str, stack: str, failure: str, project: Path = Path()) -> Any:
    """The JSON that a command prints. `failure` opens the error, if it fails."""
    words = ["pulumi", *command, "--non-interactive", "--stack", stack]
    try:
        done = subprocess.run(words, cwd=project, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        why = str(getattr(error, "stderr", error)).strip()
        raise StackError(f"{failure}: {why}") from None
    return json.loads(done.stdout)


def running_stack() -> str:
    """The running program's stack, as `--stack` takes it. A provider cannot find this out."""
    import pulumi

    # A self-managed backend has no organizations, and reports the placeholder "organization".
    return f"{pulumi.get_organization()}/{pulumi.get_stack()}".removeprefix("organization/")


def has_owner(stack: str, value: str) -> bool:
    """Whether the stack's state has an Owner with this token or fleet name.

    A provider is not told that a resource replaces another, or is an old one renamed.
    """
    failure = f"`pulumi stack export` cannot say whether {stack} owns the fleet"
    state = ask_pulumi("stack", "export", stack=stack, failure=failure)
    resources = (state.get("deployment") or {}).get("resources") or ()
    owners = (it.get("outputs", {}) for it in resources if it["type"] == OWNER_TYPE)
    return any(value in (owner.get("token"), owner.get("fleet")) for owner in owners)
