"""Plain data with an Output in it only where one of its inputs was an Output."""

from collections.abc import Callable
from typing import Any

from tpu_pools.spec.deferred import is_deferred
from tpu_pools.spec.names import FLEET_LABEL

Manifest = dict[str, Any]


def derive(make: Callable[..., Any], *values: Any) -> Any:
    """`make(*values)`: now if the values are plain, else as an Output."""
    waiting = next((i for i, value in enumerate(values) if is_deferred(value)), None)
    if waiting is None:
        return make(*values)
    before, after = values[:waiting], values[waiting + 1 :]
    return values[waiting].apply(lambda known: derive(make, *before, known, *after))


def manifest(
    fleet: str, api_version: str, kind: str, name: str, within: str | None = None, **fields: Any
) -> Manifest:
    metadata = {"name": name, "labels": {FLEET_LABEL: fleet}}
    if within:
        metadata["namespace"] = within
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
