"""Reading plain data that has Outputs in it, with UNKNOWN for each value that cannot be had."""

from collections.abc import Sequence
from typing import Any

import pulumi

from tpu_pools.spec.deferred import UNKNOWN, or_unknown
from tpu_pools.spec.values import plain_data


def masked(wire: object) -> Any:
    """The data as it is known now, before any Output has resolved."""
    return plain_data(wire, lambda container, key: or_unknown(container[key]))


async def resolved(wire: object) -> Any:
    """The data once its Outputs have resolved. Unlike `apply`, this works on a partial preview."""
    if isinstance(wire, pulumi.Output):
        return await wire.future() if await wire.is_known() else UNKNOWN
    if isinstance(wire, dict):
        return {key: await resolved(value) for key, value in wire.items()}
    if isinstance(wire, list):
        return [await resolved(value) for value in wire]
    return wire


async def secret_paths(wire: object, path: Sequence[str | int] = ()) -> list[list[str | int]]:
    if isinstance(wire, pulumi.Output):
        return [list(path)] if await wire.is_secret() else []
    if not isinstance(wire, dict | list):
        return []
    parts = wire.items() if isinstance(wire, dict) else enumerate(wire)
    return [it for key, part in parts for it in await secret_paths(part, (*path, key))]
