"""The types of rules' settings.

The engine checks a policy file against their JSON Schemas before the pack sees it. So each reader
is as strict as its schema, or `check_policy_file` would pass a file that the engine refuses.
"""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, WithJsonSchema

from tpu_pools.spec.capacity import ReservationRef
from tpu_pools.spec.model import Spec
from tpu_pools.spec.values import Reader, list_of, map_of, show, whole

T = TypeVar("T")


class Settings(Spec):
    """One rule's keys in a policy file. A limit that is left out is no limit."""

    @classmethod
    def properties(cls) -> dict[str, dict[str, Any]]:
        """Each key's JSON Schema, as the engine wants it."""
        schemas: dict[str, dict[str, Any]] = cls.model_json_schema()["properties"]
        for schema in schemas.values():
            del schema["title"]
            if "default" in schema and schema["default"] is None:
                del schema["default"]
                schema.update(schema.pop("anyOf")[0])
        return schemas


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{show(value)} is not a number; write one such as 64, without quotes")
    return value


def integer(least: int, most: int) -> Reader[int]:
    return lambda value: whole(least, most)(_number(value))


def amount(most: float = 10**12) -> Reader[float]:
    def read_amount(value: object) -> float:
        if not 0 <= (number := _number(value)) <= most:
            raise ValueError(f"{show(value)} is out of range; use 0 to {most:,}")
        return number

    return read_amount


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{show(value)} is not a switch; write true or false, without quotes")
    return value


def words(read: Reader[T]) -> Reader[tuple[T, ...]]:
    """A reader of a JSON list of strings."""

    def read_word(value: object) -> T:
        if not isinstance(value, str):
            raise ValueError(f"{show(value)} is not text; write it in quotes")
        return read(value)

    def read_words(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError(f"{show(value)} is not a list; put it in square brackets")
        return list_of(read_word)(value)

    return read_words


def reservation_name(value: str) -> str:
    """Read a reference, and keep its form: a short name's project is the judged cluster's."""
    return str(ReservationRef.parse(value.strip(), ""))


def by_reservation(read: Reader[T]) -> Reader[Mapping[str, T]]:
    def whole_reservation(value: str) -> str:
        if "/reservationBlocks/" in (name := reservation_name(value)):
            raise ValueError(f"{show(value)} is a block; name the whole reservation")
        return name

    return map_of(whole_reservation, read)


_NUMBER = {"type": "number", "minimum": 0}
read_chips = integer(0, 10**9)

Chips = Annotated[
    int, BeforeValidator(read_chips), WithJsonSchema({"type": "integer", "minimum": 0})
]
Priority = Annotated[int, BeforeValidator(integer(-(10**9), 10**9))]
Seconds = Annotated[float, BeforeValidator(amount()), WithJsonSchema(_NUMBER)]
Dollars = Annotated[float, BeforeValidator(amount()), WithJsonSchema(_NUMBER)]
Percent = Annotated[
    float, BeforeValidator(amount(100)), WithJsonSchema({**_NUMBER, "maximum": 100})
]
Switch = Annotated[bool, BeforeValidator(_switch)]
