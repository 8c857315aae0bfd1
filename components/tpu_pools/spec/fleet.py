"""A fleet: the sets that one stack manages on one cluster."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from tpu_pools.errors import Problem
from tpu_pools.spec import names
from tpu_pools.spec.capacity import Capacity, Offer, Reservation, alias_name, resolve_offer
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.deferred import or_unknown
from tpu_pools.spec.fields import Duration, Flag, PositiveDuration, Range
from tpu_pools.spec.fleet_checks import fleet_problems
from tpu_pools.spec.model import Spec
from tpu_pools.spec.pool_set import Account, PoolSet
from tpu_pools.spec.prices import read_prices
from tpu_pools.spec.sharing import Team, team_name
from tpu_pools.spec.values import Reader, map_of, mapping

T = TypeVar("T")


class Limits(Spec):
    """How hard a round may press GKE, and how long it waits for things."""

    operations: Annotated[int, Range(1, 10_000)] = Field(
        default=100, description="The most GKE operations in flight at once."
    )
    writes_per_minute: Annotated[int, Range(1, 10**6)] = Field(
        default=600, description="The most GKE writes in a minute."
    )
    poll: PositiveDuration = Field(default=1.0, description="The shortest pause between rounds.")
    settle: Duration = Field(
        default=5.0,
        description="The wait between tainting a pool and the last check for pods. A dip is three"
        " times this.",
    )
    request_timeout: PositiveDuration = Field(
        default=20.0, description="The deadline of one HTTP request."
    )
    lease_duration: PositiveDuration = Field(
        default=60.0,
        description="How long a lease outlives its last renewal. `acquire` takes `2s` to `168h`.",
    )
    retry_after: PositiveDuration = Field(
        default=60.0, description="The first back-off after a stockout."
    )
    patience: PositiveDuration = Field(
        default=21_600.0, description="How long an ask keeps others waiting for one hold to end."
    )


def _named(read_name: Reader[str]) -> WrapValidator:
    """Validates a mapping by name, and refuses two keys that read as one name."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        specs = handler(written := mapping(value))
        return specs if len(specs) == len(written) else map_of(read_name, lambda it: it)(written)

    return WrapValidator(validate)


_Reservations = dict[Annotated[str, BeforeValidator(alias_name)], Reservation]
_Sets = dict[Annotated[str, BeforeValidator(names.set_name)], PoolSet]
_Teams = dict[Annotated[str, BeforeValidator(team_name)], Team]


class FleetSpec(Spec):
    """Everything that a stack declares about its pools."""

    fleet: Annotated[str, BeforeValidator(names.fleet_name)] = Field(
        description="A name of up to 53 characters, unique on the cluster."
    )
    cluster: Cluster = Field(
        description="The GKE cluster, as `PROJECT/LOCATION/NAME` or a mapping."
    )
    reservations: Annotated[_Reservations, _named(alias_name)] = Field(
        default_factory=dict, description="Reservations by alias, with their budgets."
    )
    sets: Annotated[_Sets, _named(names.set_name)] = Field(
        default_factory=dict,
        description="Sets by name (up to 63 characters). At most 200, with 2,000 pools in all.",
    )
    teams: Annotated[_Teams, _named(team_name)] = Field(
        default_factory=dict, description="Teams by name, with their quotas and members."
    )
    default_service_account: Account | None = Field(
        default=None,
        description="The service account of new pools whose set names none. Changing it replaces"
        " no pool.",
    )
    provisioning_requests: Flag = Field(
        default=False,
        description="Whether rounds serve ProvisioningRequests of the class `tpu-pools-FLEET`, as"
        " Kueue makes them.",
    )
    wait: Flag = Field(
        default=True,
        description="Whether `up` waits until the pools have been created and deleted.",
    )
    wait_for_capacity: Flag = Field(
        default=False,
        description="Whether `up` keeps trying through stockouts, exhausted quotas and full"
        " reservations.",
    )
    timeout: PositiveDuration = Field(default=2700.0, description="How long `up` waits.")
    limits: Limits = Field(default_factory=Limits, description="Rate limits and timings.")
    prices: Annotated[dict[str, dict[str, float]], BeforeValidator(read_prices)] = Field(
        default_factory=dict,
        description="Overrides of list prices, in USD per chip-hour, by generation and kind of"
        " capacity.",
    )

    @property
    def shares_pools(self) -> bool:
        return any(spec.slices_per_pool > 1 for spec in self.sets.values())

    def offers(self, set: str) -> tuple[Offer, ...]:
        """The set's capacity entries, resolved, in order of preference."""
        return self.remember(FleetSpec._resolve_offers, set)

    def remember(self, compute: Callable[["FleetSpec", str], T], set: str) -> T:
        """`compute(fleet, set)`, cached, since a round needs the same for every pool."""
        if (compute, set) not in self._remembered:
            self._remembered[compute, set] = compute(self, set)
        return cast(T, self._remembered[compute, set])

    def team_of(self, namespace: str) -> str:
        """The team that owns a namespace. In a fleet without teams, each namespace is one."""
        owners = (name for name, team in self.teams.items() if namespace in team.namespaces)
        return next(owners, names.DEFAULT_TEAM if self.teams else namespace)

    def team_named(self, name: str) -> str:
        """The team of that name, or the default team if it has been removed."""
        return name if name in self.teams else names.DEFAULT_TEAM

    def cap(self, team: str, generation: str) -> int | None:
        """The most chips that a team may have, or None for no limit."""
        return self.teams[team].max.get(generation) if team in self.teams else None

    def guarantee(self, team: str, generation: str) -> int:
        return self.teams[team].guaranteed.get(generation, 0) if team in self.teams else 0

    def zone_of(self, spec: PoolSet, entry: Capacity) -> str | None:
        """The entry's zone, else the set's, the reservation's, or a zonal cluster's."""
        if zone := entry.zone or spec.zone:
            return zone
        alias = self.reservations.get(entry.reservation) if entry.reservation else None
        return (alias and alias.zone) or self.cluster.zone

    @cached_property
    def _remembered(self) -> dict[tuple[object, str], object]:
        return {}

    def _resolve_offers(self, set: str) -> tuple[Offer, ...]:
        spec, project = self.sets[set], or_unknown(self.cluster.project)
        # Only a removed set that has outlived its alias can be without a zone.
        zones = (self.zone_of(spec, entry) or self.cluster.region for entry in spec.capacity)
        return tuple(
            resolve_offer(entry, zone, project, self.reservations)
            for entry, zone in zip(spec.capacity, zones, strict=True)
        )

    def _check(self, stored: bool) -> Iterable[Problem]:
        # A record also holds removed sets, which need not agree with what is declared now.
        return () if stored else fleet_problems(self)
