"""The base of every spec: frozen, strict about keys, and reporting all its mistakes at once.

Pydantic skips checks across fields once any field is wrong. To report both kinds together, a spec
that fails is rebuilt as a *draft* that lacks the wrong fields, and its checks run on that. A check
that reaches for a missing field drops out; the field's own mistake is already on the list.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    ModelWrapValidatorHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import core_schema, to_jsonable_python

from tpu_pools.errors import Problem, SpecError
from tpu_pools.spec.deferred import is_deferred
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.input_size import check_data
from tpu_pools.spec.values import Reader, mapping, segment, show, suggest, within

Check = Callable[[], Iterable[Problem]]

WRITTEN_AS_DURATION = object()


class _Mistakes(ValueError):
    """Carries problems through pydantic, which gathers only ValueErrors."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)


def _is_stored(info: ValidationInfo) -> bool:
    return bool(info.context and info.context.get("stored"))


class ReadsNested:
    """Annotates a field with a reader that also learns whether the input is a stored one."""

    def __init__(self, read: Callable[[Any, bool], object]) -> None:
        self._read = read

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        # The field's own type is kept for the JSON Schema; the reader alone validates.
        return core_schema.with_info_wrap_validator_function(self._validate, handler(source))

    def _validate(self, value: object, _handler: object, info: ValidationInfo) -> object:
        try:
            return self._read(value, _is_stored(info))
        except SpecError as error:
            raise _Mistakes(error.problems) from None


class Reads(ReadsNested):
    """Annotates a field with its reader."""

    def __init__(self, read: Reader[object]) -> None:
        super().__init__(lambda value, _stored: read(value))


class Spec(BaseModel):
    """Build one with snake-case keywords, or `parse` the camel-case form of a stack file."""

    model_config = ConfigDict(frozen=True, defer_build=True, alias_generator=to_camel)

    positional: ClassVar[tuple[str, ...]] = ()
    # Advice for keys that people bring from other tools, which no near spelling would give.
    key_hints: ClassVar[Mapping[str, str]] = {}

    def __init__(self, /, *args: Any, **values: Any) -> None:
        by_position = dict(zip(self.positional, args, strict=False))
        if len(args) > len(by_position) or by_position.keys() & values.keys():
            raise TypeError(f"{type(self).__name__}() got too many positional arguments")
        check_data(by_position | values)
        try:
            super().__init__(**by_position, **values)
        except ValidationError as error:
            raise SpecError(_problems(error)) from None

    # Or pydantic would build nested specs through __init__, and stop at the first SpecError.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def parse(cls, mapping: object, stored: bool = False) -> Self:
        """Read the config form. A stored one may come from a later release, with more keys."""
        if not stored:
            check_data(mapping)
        try:
            return cls.model_validate(mapping, context={"stored": stored})
        except ValidationError as error:
            raise SpecError(_problems(error)) from None

    def to_wire(self) -> dict[str, Any]:
        """The config form of what the user set, as plain data that `parse` reads back."""
        wire = {}
        for name, field in type(self).model_fields.items():
            if name in self.model_fields_set and (value := getattr(self, name)) is not None:
                is_duration = WRITTEN_AS_DURATION in field.metadata
                wire[field.alias or name] = format_duration(value) if is_duration else _wire(value)
        return wire

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy without the original's cached properties, which an update would make stale."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[cached]
        return copy

    @classmethod
    def _expand(cls, data: object) -> object:
        """Turn a short form into the mapping that it stands for."""
        return data

    def _checks(self, stored: bool) -> Iterator[Check]:
        """The checks that span fields."""
        yield from ()

    @classmethod
    def _salvage(cls, name: str, value: object, context: object) -> object | None:
        """What the checks can still use of a field that has a mistake somewhere inside."""
        return None

    @model_validator(mode="wrap")
    @classmethod
    def _validate(
        cls, data: object, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if isinstance(data, cls):
            return data
        values, problems = cls._sort_keys(data, info.context)
        try:
            spec = handler(values)
        except ValidationError as error:
            problems += _problems(error, cls)
            spec = cls.draft(data, info.context)
        for check in spec._checks(_is_stored(info)):
            try:
                problems.extend(check())
            except (AttributeError, ValueError):
                if not problems:
                    raise
        if problems:
            raise _Mistakes(dict.fromkeys(problems))
        return spec

    @classmethod
    def _sort_keys(cls, data: object, context: Any) -> tuple[dict[str, Any], list[Problem]]:
        """The values of the known keys, and a problem for each other key. Null means unset."""
        in_python = context is None
        aliases = {name: field.alias or name for name, field in cls.model_fields.items()}
        known = {alias: alias for alias in aliases.values()} | (aliases if in_python else {})
        values, problems = {}, []
        for key, value in mapping(cls._expand(data)).items():
            if key in known:
                if value is not None:
                    values[known[key]] = value
            elif in_python or not context.get("stored"):
                fix = cls.key_hints.get(key) or suggest(str(key), aliases if in_python else known)
                problems.append(Problem(segment(key), f"unknown key; {fix}"))
        return values, problems

    @classmethod
    def draft(cls, data: object, context: object) -> Self:
        """An unchecked spec with only the fields that can be read, for finding more mistakes."""
        if isinstance(data, cls):
            return data
        draft = cls.model_construct()
        try:
            values, _ = cls._sort_keys(data, context)
        except ValueError:
            vars(draft).clear()
            return draft
        for name, field in cls.model_fields.items():
            if field.alias not in values:
                continue
            vars(draft).pop(name, None)
            value = values[field.alias]
            try:
                vars(draft)[name] = _adapter(cls, name).validate_python(value, context=context)
            except ValidationError:
                with suppress(ValueError):
                    if (part := cls._salvage(name, value, context)) is not None:
                        vars(draft)[name] = part
            draft.model_fields_set.add(name)
        return draft


@cache
def _adapter(spec: type[Spec], name: str) -> TypeAdapter[Any]:
    field = spec.model_fields[name]
    # Annotated refuses a bare type, so the name is there for fields with no metadata.
    annotated: Any = Annotated[field.annotation, *field.metadata, name]
    return TypeAdapter(annotated)


def _problems(error: ValidationError, spec: type[Spec] | None = None) -> list[Problem]:
    fields = spec.model_fields.values() if spec else ()
    descriptions = {field.alias: field.description for field in fields}
    problems = []
    for item in error.errors(include_url=False):
        path = ".".join(segment(step) for step in item["loc"])
        cause = item.get("ctx", {}).get("error")
        if isinstance(cause, _Mistakes):
            problems += within(path, cause.problems)
        elif isinstance(cause, Exception):
            problems.append(Problem(path, str(cause)))
        elif item["type"] == "missing":
            problems.append(Problem(path, f"is required. {descriptions.get(path) or 'Add it.'}"))
        elif item["type"] != "default_factory_not_called":
            problems.append(Problem(path, f"{show(item['input'])} does not fit. {item['msg']}"))
    return problems


def _wire(value: Any) -> Any:
    if is_deferred(value):
        return value
    if isinstance(value, Mapping):
        return {key: _wire(value[key]) for key in sorted(value) if value[key] is not None}
    if isinstance(value, list | tuple):
        return [_wire(item) for item in value]
    return value.to_wire() if hasattr(value, "to_wire") else to_jsonable_python(value)
