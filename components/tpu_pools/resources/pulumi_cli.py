"""Asking the Pulumi CLI about a stack, from a process that the engine does not tell."""

import json
import subprocess
from pathlib import Path
from typing import Any

from tpu_pools.errors import StackError


def ask_pulumi(*command: str, stack: str, failure: str, project: Path = Path()) -> Any:
    """The JSON that a command prints. `failure` opens the error, if it fails."""
    words = ["pulumi", *command, "--non-interactive", "--stack", stack]
    try:
        said = subprocess.run(words, cwd=project, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        why = str(getattr(error, "stderr", error)).strip()
        raise StackError(f"{failure}: {why}") from None
    return json.loads(said)
