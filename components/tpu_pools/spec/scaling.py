"""Scaling policies: how many slices to ask for, and what a job does with those it is granted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, ValidationInfo, WrapValidator

from tpu_pools.errors import Problem
from tpu_pools.spec.fields import MAX_POOLS, Duration, PoolCount
from tpu_pools.spec.model import Spec, is_stored, list_or_single
from tpu_pools.spec.schedule import Window
from tpu_pools.spec.values import ReadError, mapping, show, suggest, text

ENTRY_POINT_GROUP = "tpu_pools.scaling_policies"
_MOST_WINDOWS = 20
_Schedule = Sequence[Window | Mapping[str, object]]


@dataclass(frozen=True)
class Load:
    """The demand on a set, in slices. `held` counts those in use without a request."""

    requested: int = 0
    held: int = 0
    pending: int = 0
    time: float = field(default=0.0, compare=False)
    """Seconds since 1970, by the API server's clock."""


@dataclass(frozen=True)
class Noop:
    """Carry on as before."""


@dataclass(frozen=True)
class Resize:
    """Start, or restart, on this many slices."""

    slices: int


Decision = Noop | Resize


def _few_enough(windows: tuple[Window, ...]) -> tuple[Window, ...]:
    if len(windows) > _MOST_WINDOWS:
        raise ValueError(f"has {len(windows)} windows; use at most {_MOST_WINDOWS}")
    return windows


_Windows = Annotated[tuple[Window, ...], WrapValidator(list_or_single), AfterValidator(_few_enough)]


class ScalingPolicy(Spec):
    """Bounds, an ask and a decision. The defaults are those of `Elastic`.

    A policy of your own has the fields `min` and `max`, sets `policy` to its name in the entry
    point group `tpu_pools.scaling_policies`, and overrides `ask` or `decide`.
    """

    policy: ClassVar[str]
    follows_demand: ClassVar[bool] = False

    interval: Duration = Field(
        default=60.0,
        description="How often a running job reconsiders its size. A fixed job never does.",
    )
    schedule: _Windows = Field(
        default=(),
        description="Up to 20 windows of the week with other bounds. The first that is open wins.",
    )

    @property
    def bounds(self) -> tuple[int, int]:
        return self.min, self.max  # type: ignore[attr-defined]

    @property
    def windows(self) -> Sequence[Window]:
        """The schedule's windows. A user's policy may give `schedule` another meaning."""
        ours = isinstance(self.schedule, tuple)
        return [it for it in self.schedule if isinstance(it, Window)] if ours else ()

    @property
    def largest(self) -> tuple[int, int]:
        """The highest minimum and the highest maximum, over all windows."""
        lows, highs = zip(
            self.bounds, *(self._during(it).bounds for it in self.windows), strict=True
        )
        return max(lows), max(highs)

    def at(self, now: float) -> Self:
        """The policy with the bounds that its schedule gives it at that time."""
        return next((self._during(it) for it in self.windows if it.is_open(now)), self)

    def next_change(self, now: float) -> float | None:
        """When a window next opens or closes. None without a schedule."""
        times = (time for window in self.windows for span in window.spans(now) for time in span)
        return min((time for time in times if time > now), default=None)

    def _during(self, window: Window) -> Self:
        known = {key: it for key, it in window.overrides.items() if key in type(self).model_fields}
        return self.model_copy(update=known)

    def ask(self, load: Load) -> int:
        """The slices to ask for."""
        return self.bounds[1]

    def due(self, running: int, waited: float) -> bool:
        """Whether a job should reconsider its size, `waited` seconds after it last did."""
        return running == 0 or waited >= self.interval

    def decide(self, granted: int, running: int, waited: float) -> Decision:
        """What a job on `running` slices (0 if not running) does with `granted` ready ones."""
        least, most = self.bounds
        usable = min(granted, most)
        if not self.due(running, waited) or usable < max(least, 1) or usable == running:
            return Noop()
        return Resize(usable)

    def to_wire(self) -> dict[str, Any]:
        wire = {"policy": self.policy, **super().to_wire()}
        if type(self) not in BUILT_IN.values():
            # A process that lacks the class cannot know its defaults, yet needs its bounds.
            wire["min"], wire["max"] = self.bounds
        return wire

    def _check(self, stored: bool) -> Iterator[Problem]:
        if not hasattr(self, "policy"):
            fix = 'add policy = "NAME" to the class'
            yield Problem("", f"{type(self).__name__} has no name; {fix}")
            return
        least, most = self.bounds
        if least > most:
            yield Problem("min", f"{least} is above max, {most}; lower min or raise max")
        elif least < 0 or most > MAX_POOLS:
            yield Problem("", f"{least} to {most} is out of range; stay within 0 to {MAX_POOLS:,}")
        if not stored:
            yield from self._check_windows()

    def _check_windows(self) -> Iterator[Problem]:
        fields = type(self).model_fields
        for place, window in enumerate(self.windows):
            for key in sorted(window.overrides.keys() - fields.keys()):
                fix = f"use {' or '.join(it for it in fields if it in Window.model_fields)}"
                yield Problem(f"schedule[{place}].{key}", f"{self.policy} has no {key}; {fix}")
            least, most = self._during(window).bounds
            if least > most:
                fix = "lower min or raise max"
                yield Problem(f"schedule[{place}]", f"min, {least}, is above max, {most}; {fix}")


class Fixed(ScalingPolicy):
    """Exactly `size` slices. A job starts when all are there, and never resizes."""

    policy = "fixed"
    positional = ("size",)

    size: PoolCount = Field(description="The number of slices.")

    if TYPE_CHECKING:

        def __init__(self, size: int, *, schedule: _Schedule = ()) -> None: ...

    @property
    def bounds(self) -> tuple[int, int]:
        return self.size, self.size

    def due(self, running: int, waited: float) -> bool:
        return running == 0


class Elastic(ScalingPolicy):
    """Always asks for `max` slices, and makes do with `min`."""

    policy = "elastic"
    positional = ("min", "max", "interval")

    min: PoolCount = Field(description="The fewest slices that are of use.")
    max: PoolCount = Field(description="The slices to ask for.")

    if TYPE_CHECKING:

        def __init__(
            self,
            min: int,
            max: int,
            interval: str | float | timedelta = 60,
            *,
            schedule: _Schedule = (),
        ) -> None: ...


class Demand(ScalingPolicy):
    """Follows requests, leases and pending pods, with `spare` slices kept warm on top."""

    policy = "demand"
    positional = ("min", "max", "spare")
    follows_demand = True

    min: PoolCount = Field(default=0, description="The slices to keep with no demand at all.")
    max: PoolCount = Field(description="The most slices, whatever the demand.")
    spare: PoolCount = Field(default=0, description="Idle slices to keep beyond the demand.")

    if TYPE_CHECKING:

        def __init__(
            self, min: int = 0, max: int = ..., spare: int = 0, *, schedule: _Schedule = ()
        ) -> None: ...

    def ask(self, load: Load) -> int:
        wanted = load.requested + load.held + load.pending + self.spare
        return max(self.min, min(wanted, self.max))


class UnloadedPolicy(ScalingPolicy):
    """A stand-in for a stored policy whose class this process lacks. Rounds skip its set."""

    policy = "unloaded"

    name: str
    min: PoolCount
    max: PoolCount
    wire: dict[str, Any] = Field(default_factory=dict)

    def to_wire(self) -> dict[str, Any]:
        return {**self.wire, "policy": self.name, "min": self.min, "max": self.max}


BUILT_IN: dict[str, type[ScalingPolicy]] = {p.policy: p for p in (Fixed, Elastic, Demand)}
_installed: dict[str, type[ScalingPolicy]] = {}


def parse_policy(value: object, stored: bool = False) -> ScalingPolicy:
    """Read `{policy: NAME, ...}` as the policy of that name."""
    if isinstance(value, ScalingPolicy):
        return value
    policy, settings = _class_and_settings(value, stored)
    return policy.parse(settings, stored)


def validate_policy(value: object, info: ValidationInfo) -> ScalingPolicy:
    """`parse_policy` for a field of another spec, whose second pass will check it."""
    if isinstance(value, ScalingPolicy):
        return value
    policy, settings = _class_and_settings(value, is_stored(info))
    return policy.model_validate(settings, context=info.context)


def _class_and_settings(value: object, stored: bool) -> tuple[type[ScalingPolicy], dict[str, Any]]:
    try:
        settings = dict(mapping(value))
        name = text(settings.pop("policy")).strip()
    except (KeyError, ValueError):
        raise ReadError.at(
            "",
            f"{show(value)} names no policy; write {{policy: fixed, size: 4}},"
            " {policy: elastic, min: 2, max: 8} or {policy: demand, max: 8}",
        ) from None
    try:
        policy = BUILT_IN.get(name.lower()) or _installed.get(name) or _load(name)
    except ValueError as error:
        if not stored:
            raise ReadError.at("policy", str(error)) from None
        return UnloadedPolicy, {**settings, "name": name, "wire": settings}
    return policy, settings


def _load(name: str) -> type[ScalingPolicy]:
    from importlib.metadata import entry_points  # Slow to import, and rarely needed.

    points = entry_points(group=ENTRY_POINT_GROUP)
    if name not in points.names:
        fix = suggest(name, [*BUILT_IN, *sorted(points.names)])
        raise ValueError(f"{show(name)} is not an installed scaling policy; {fix}")
    point = points[name]
    try:
        policy = point.load()
    except Exception as error:
        raise ValueError(f"{name} failed to load ({error}); mend {point.value}") from error
    is_policy = isinstance(policy, type) and issubclass(policy, ScalingPolicy)
    if not is_policy or getattr(policy, "policy", None) != name:
        raise ValueError(f"{point.value} must be a ScalingPolicy subclass with policy = {name!r}")
    _installed[name] = policy
    return _installed[name]
