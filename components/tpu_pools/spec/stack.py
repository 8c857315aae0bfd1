"""A stack file's `tpu-pools:` keys, read as a fleet and its foundation."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tpu_pools.errors import SpecError
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.input_size import TOO_DEEP
from tpu_pools.spec.schema import stack_file_schema
from tpu_pools.spec.values import segment


class StackConfig(FleetSpec):
    """Every key under `tpu-pools:`."""

    foundation: FoundationSpec = Field(
        default_factory=FoundationSpec,
        description="Resources to declare around the pools. Each part is off unless `true` or a"
        " mapping.",
    )


def parse_stack_config(config: Mapping[str, object]) -> tuple[FleetSpec, FoundationSpec]:
    """Read the keys, given without their prefix."""
    stack = StackConfig.parse({key: _decode(key, value) for key, value in config.items()})
    given = stack.model_fields_set & FleetSpec.model_fields.keys()
    fleet = FleetSpec.model_construct(**{name: getattr(stack, name) for name in given})
    return fleet, stack.foundation


def _decode(key: str, value: object) -> object:
    """Pulumi hands a program each structured value as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except RecursionError:
            raise SpecError.at(segment(key), TOO_DEEP) from None
        except ValueError:
            pass
    return value


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a whole stack file, for editors."""
    return stack_file_schema(StackConfig)
