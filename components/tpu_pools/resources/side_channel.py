"""Passing data from the provider to a `FleetStack`, among the lines that Pulumi relays."""

import base64
import json
import os
from typing import Any

VARIABLE = "TPU_POOLS_DATA"
"""Set by the `FleetStack` that runs the engine. Without it, no such line is printed."""
MARK = "::tpu-pools::"


def line_for(data: dict[str, Any]) -> str | None:
    """It is encoded, since the engine reads markup in every line."""
    if not (data and os.environ.get(VARIABLE)):
        return None
    return MARK + base64.b64encode(json.dumps(data).encode()).decode()


def data_in(line: str) -> dict[str, Any] | None:
    if not line.startswith(MARK):
        return None
    data: dict[str, Any] = json.loads(base64.b64decode(line.removeprefix(MARK)))
    return data
