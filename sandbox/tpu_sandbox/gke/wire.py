"""GKE's JSON, read and written by Google's own schema for it."""

import re
from functools import cache
from importlib import import_module
from typing import Any

from google.cloud import container_v1
from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]

from tpu_sandbox.gke.replies import invalid
from tpu_sandbox.types import Json


def parse(message: str, body: Json | None, api: str = "v1") -> Json:
    """Check a body against a message type; return it with enum names and without zero values."""
    parsed = getattr(import_module(f"google.cloud.container_{api}"), message).pb()()
    try:
        json_format.ParseDict(body or {}, parsed)
    except (json_format.ParseError, TypeError) as error:
        problem = str(error).splitlines()[0]
        if unknown := re.search(r'no field named "(.*?)" at "(.*?)"', problem):
            problem = f"Unknown name \"{unknown[1]}\" at '{unknown[2]}': Cannot find field."
        raise invalid(f"Invalid JSON payload received. {problem}") from None
    normalised: Json = json_format.MessageToDict(parsed)
    return normalised


def parse_create(body: Json | None, api: str) -> Json:
    """The NodePool of a CreateNodePoolRequest, without what the v1 API would not show of it."""
    pool: Json = parse("CreateNodePoolRequest", body, api).get("nodePool", {})
    pool.get("config", {}).pop("hostMaintenancePolicy", None)
    return pool


def parse_update(body: Json | None) -> Json:
    """An UpdateNodePoolRequest, with the `maintenancePolicy` that the v1 API has.

    google-cloud-container has it there from 2.66, which needs a newer protobuf than pulumi-policy
    allows. So it is checked as the same field of a NodePool.
    """
    fields = dict(body or {})
    policy = parse("NodePool", {"maintenancePolicy": fields.pop("maintenancePolicy", None)})
    return parse("UpdateNodePoolRequest", fields) | policy


def with_integer_enums(message: str, body: Json) -> Json:
    """The reply to a client that asked for `enum-encoding=int`."""
    numbered: Json = _number(getattr(container_v1, message).pb().DESCRIPTOR, body)
    return numbered


def _number(schema: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [_number(schema, item) for item in value]
    if isinstance(value, str) and hasattr(schema, "values_by_name"):
        return schema.values_by_name[value].number
    if not isinstance(value, dict):
        return value
    typed = _typed_fields(schema)
    return {key: _number(typed[key], item) if key in typed else item for key, item in value.items()}


@cache
def _typed_fields(schema: Any) -> dict[str, Any]:
    """The fields of a message that are enums or may hold one."""
    return {
        field.json_name: inner
        for field in schema.fields
        if (inner := field.enum_type or field.message_type)
        and not (field.message_type and inner.GetOptions().map_entry)
    }
