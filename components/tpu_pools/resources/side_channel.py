"""Data from a program and its provider for a `FleetStack`, among the lines that Pulumi relays."""

import base64
import json
import os
from pathlib import Path
from typing import Any

import msgspec

VARIABLE = "TPU_POOLS_DATA"
"""Set by the `FleetStack` that runs the engine. Without it, no such line is printed."""
DECLARATIONS = "TPU_POOLS_DECLARATIONS"
"""If set, the program is run only to list its fleets, secrets and all, in this file."""
MARK = "::tpu-pools::"


def is_open() -> bool:
    return bool(os.environ.get(VARIABLE))


def wants_declarations() -> bool:
    return DECLARATIONS in os.environ


def declare(config: object) -> None:
    with Path(os.environ[DECLARATIONS]).open("a") as file:
        print(json.dumps(config), file=file)


def line_for(data: dict[str, Any]) -> str:
    """The line that carries `data`, or "" if nobody listens. Base64 keeps markup out of it."""
    if not (data and is_open()):
        return ""
    return MARK + base64.b64encode(msgspec.json.encode(data)).decode()


def data_in(line: str) -> dict[str, Any] | None:
    if not line.startswith(MARK):
        return None
    data: dict[str, Any] = json.loads(base64.b64decode(line.removeprefix(MARK)))
    return data
