"""Field types that several specs share: each pairs a reader with its JSON Schema."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, GetCoreSchemaHandler, PlainValidator, WithJsonSchema

from tpu_pools.spec import values
from tpu_pools.spec.deferred import is_deferred
from tpu_pools.spec.durations import seconds
from tpu_pools.spec.model import WRITTEN_AS_DURATION

MAX_SETS = 200
MAX_POOLS = 2000

STRING = {"type": "string"}
SCALAR = {"type": ["string", "integer", "boolean"]}
SWITCH = {"anyOf": [{"type": "boolean"}, {"enum": list(values.FLAGS)}]}


def deferrable(read: values.Reader[str]) -> PlainValidator:
    """Annotates text that may be a Pulumi Output, which is checked when parsed again, resolved."""
    return PlainValidator(
        lambda it: it if is_deferred(it) else read(it), json_schema_input_type=str
    )


def one_or_more(item: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [item, {"type": "array", "items": item}]})


@dataclass(frozen=True)
class Range:
    """Annotates a whole number with its limits."""

    least: int
    most: int

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler(Annotated[source, BeforeValidator(values.whole(self.least, self.most))])

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        limits = {"minimum": self.least, "maximum": self.most}
        return {"type": ["integer", "string"], "pattern": "^[+-]?[0-9]+$", **limits}


def _positive_duration(value: object) -> float:
    if not (amount := seconds(value)):
        raise ValueError(f"{values.show(value)} is no time at all; write a duration above zero")
    return amount


_AS_DURATION = WithJsonSchema(
    {"type": ["string", "number"], "minimum": 0, "pattern": r"^\+?([0-9.]|[nuµμm]?s|m|h)+$"}
)

Duration = Annotated[float, BeforeValidator(seconds), _AS_DURATION, WRITTEN_AS_DURATION]
PositiveDuration = Annotated[
    float, BeforeValidator(_positive_duration), _AS_DURATION, WRITTEN_AS_DURATION
]
Flag = Annotated[bool, BeforeValidator(values.flag), WithJsonSchema(SWITCH)]
Text = Annotated[str, BeforeValidator(values.text)]
PoolCount = Annotated[int, Range(0, MAX_POOLS)]
