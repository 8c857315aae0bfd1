"""The base of every spec: a frozen pydantic model whose mistakes are raised as one SpecError.

Input is read in two passes. Pydantic validates every field of every nested spec. If all are valid,
each spec's `_check` then reports the mistakes that span fields.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails, to_jsonable_python

from tpu_pools.errors import Problem, SpecError
from tpu_pools.spec.deferred import is_deferred
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.input_size import check_data
from tpu_pools.spec.values import ReadError, mapping, segment, show, suggest, within

T = TypeVar("T")
S = TypeVar("S", bound="Spec")

WRITTEN_AS_DURATION = object()


class _Constructor(type(BaseModel)):  # type: ignore[misc]
    """Gives a spec's constructor positional arguments, the second pass and SpecError.

    An `__init__` cannot, as pydantic would call it for each nested spec too.
    """

    def __call__(cls, /, *args: Any, **values: Any) -> Any:
        if not _has_own_init(cls):
            by_position = dict(zip(cls.positional, args, strict=False))
            if len(args) > len(by_position) or by_position.keys() & values.keys():
                raise TypeError(f"{cls.__name__}() got too many positional arguments")
            args, values = (), by_position | values
        check_data(values)
        try:
            return _checked(super().__call__(*args, **values))
        except ValidationError as error:
            raise SpecError(_problems(error.errors())) from None


# Type checkers derive each constructor from pydantic's metaclass, so they are not shown this one.
class Spec(BaseModel, **{"metaclass": _Constructor}):
    """Build one with snake-case keywords, or `parse` the camel-case form of a stack file."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, alias_generator=to_camel
    )

    positional: ClassVar[tuple[str, ...]] = ()
    # Advice for keys that people bring from other tools, which no near spelling would give.
    key_hints: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse(cls, mapping: object, stored: bool = False) -> Self:
        """Read the config form. A stored one may come from a later release, with more keys."""
        if isinstance(mapping, cls):
            return mapping
        if not stored:
            check_data(mapping)
        try:
            spec = cls.model_validate(mapping, context={"stored": stored})
        except ValidationError as error:
            raise SpecError(_problems(error.errors())) from None
        return spec if stored else _checked(spec)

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

    def _check(self, stored: bool) -> Iterable[Problem]:
        """The mistakes that span fields. A nested spec may still fail its own `_check`."""
        return ()

    @model_validator(mode="before")
    @classmethod
    def _by_alias(cls, data: object, info: ValidationInfo) -> dict[str, Any]:
        """The input without its nulls, which mean unset, and without a later release's keys."""
        aliases = {name: field.alias for name, field in cls.model_fields.items()}
        known, values = set(aliases.values()), {}
        for written, value in mapping(data).items():
            key = aliases.get(written, written) if _is_python(info) else written
            ignored = value is None if key in known else is_stored(info)
            if not ignored:
                values[key if isinstance(key, str) else segment(key)] = value
        return values

    @model_validator(mode="wrap")
    @classmethod
    def _with_fixes(
        cls, data: object, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        """Explain unknown and missing keys here, where the class and its fields are known."""
        if _has_own_init(cls) and isinstance(data, Mapping):  # Pydantic calls it with no context.
            data = cls._by_alias(data, info)  # type: ignore[operator]
        try:
            spec = handler(data)
        except ValidationError as error:
            raise ReadError(cls._explain(error, _is_python(info))) from None
        except SpecError as error:  # From that constructor.
            raise ReadError(error.problems) from None
        # A damaged record is salvaged set by set, so one set's mistake must not hide another's.
        if is_stored(info) and (problems := list(spec._check(stored=True))):
            raise ReadError(problems)
        return spec

    @classmethod
    def _explain(cls, error: ValidationError, in_python: bool) -> Iterator[Problem]:
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        # Unknown keys go first, since a misspelt key is often why another is missing.
        for item in sorted(error.errors(), key=lambda it: it["type"] != "extra_forbidden"):
            match item["type"], item["loc"]:
                case "extra_forbidden", [key]:
                    known = cls.model_fields if in_python else fields
                    fix = cls.key_hints.get(str(key)) or suggest(str(key), known)
                    yield Problem(segment(key), f"unknown key; {fix}")
                case "missing", [str(key)] if key in fields:
                    yield Problem(key, f"is required. {fields[key].description or 'Add it.'}")
                case _:
                    yield from _problems([item])


def _has_own_init(spec: Any) -> bool:
    """Whether the class, which is then a user's, defines a constructor."""
    return spec.__init__ is not BaseModel.__init__


def is_stored(info: ValidationInfo) -> bool:
    """Whether the input was stored by some release, and not just written by a user."""
    return bool(info.context and info.context.get("stored"))


def _is_python(info: ValidationInfo) -> bool:
    """Whether the input is a constructor's arguments."""
    return info.context is None


def list_or_single(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
    """Validate a list of specs, where a single one may stand without brackets."""
    if isinstance(value, list | tuple):
        return handler(value)
    try:
        return handler([value])
    except ValidationError as error:
        unindexed: list[ErrorDetails] = [{**it, "loc": it["loc"][1:]} for it in error.errors()]
        raise ReadError(_problems(unindexed)) from None


def indexed(path: str, items: Sequence[T]) -> list[tuple[str, T]]:
    """Each item with its path. A single one has no index, as it needs no brackets."""
    return [(f"{path}[{i}]" if len(items) > 1 else path, item) for i, item in enumerate(items)]


def _problems(errors: Iterable[ErrorDetails]) -> Iterator[Problem]:
    for item in errors:
        steps = item["loc"]
        match steps:
            case [*outer, key, "[key]"]:  # Pydantic's mark on a mistake in a mapping's key.
                steps = (*outer, str(key))
        path = "".join(f"[{it}]" if isinstance(it, int) else f".{segment(it)}" for it in steps)
        path, cause = path.removeprefix("."), item.get("ctx", {}).get("error")
        if isinstance(cause, ReadError):
            yield from within(path, cause.problems)
        elif isinstance(cause, Exception):
            yield Problem(path, str(cause))
        elif item["type"] != "default_factory_not_called":
            yield Problem(path, f"{show(item['input'])} does not fit. {item['msg']}")


def _checked(spec: S) -> S:
    """The second pass."""
    if problems := dict.fromkeys(_across_fields("", spec)):
        raise SpecError(problems)
    return spec


def _across_fields(path: str, value: object) -> Iterator[Problem]:
    """What `_check` finds in each spec within a value, innermost first."""
    if isinstance(value, Spec):
        problems: list[Problem] = []
        for name, field in type(value).model_fields.items():
            if name in value.model_fields_set:
                problems += _across_fields(field.alias or name, getattr(value, name))
        try:
            problems += value._check(stored=False)
        except ValueError as error:  # From a user's policy, which the specs around it read too.
            if all(it.message != str(error) for it in problems):
                problems.append(Problem("", str(error)))
        yield from within(path, problems)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _across_fields(f"{path}.{key}", item)
    elif isinstance(value, list | tuple):
        for place, item in indexed(path, value):
            yield from _across_fields(place, item)


def _wire(value: Any) -> Any:
    if is_deferred(value):
        return value
    if isinstance(value, Mapping):
        return {key: _wire(value[key]) for key in sorted(value) if value[key] is not None}
    if isinstance(value, list | tuple):
        return [_wire(item) for item in value]
    return value.to_wire() if hasattr(value, "to_wire") else to_jsonable_python(value)
