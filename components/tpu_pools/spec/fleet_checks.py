"""Mistakes that show only with the whole fleet in view: zones, aliases, names and totals."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tpu_pools.errors import Problem
from tpu_pools.spec import names
from tpu_pools.spec.capacity import Capacity
from tpu_pools.spec.cluster import region_of
from tpu_pools.spec.deferred import UNKNOWN, or_unknown
from tpu_pools.spec.fields import MAX_POOLS, MAX_SETS
from tpu_pools.spec.model import indexed
from tpu_pools.spec.settings import set_labels
from tpu_pools.spec.values import suggest

if TYPE_CHECKING:
    from tpu_pools.spec.fleet import FleetSpec

_LABEL_BUDGET = 1023


def fleet_problems(fleet: "FleetSpec") -> Iterator[Problem]:
    for alias, reservation in fleet.reservations.items():
        yield from _in_region(fleet, f"reservations.{alias}.zone", reservation.zone)
        yield from _shared_budget(fleet, alias)
        yield from _one_budget(fleet, alias)
    for set, spec in fleet.sets.items():
        yield from _in_region(fleet, f"sets.{set}.zone", spec.zone)
        for of_set in (_entry_zones, _known_aliases, _distinct_offers, _label_budget):
            yield from of_set(fleet, set)
    for of_fleet in (_size, _adoptions, _pool_names, _namespaces):
        yield from of_fleet(fleet)


def _in_region(fleet: "FleetSpec", path: str, zone: str | None) -> Iterator[Problem]:
    region = fleet.cluster.region
    if zone and region not in (UNKNOWN, region_of(zone)):
        yield Problem(path, f"{zone} is outside the cluster's region; use a zone of {region}")


def _shared_budget(fleet: "FleetSpec", alias: str) -> Iterator[Problem]:
    """Another project's reservation needs `chips`."""
    reservation, project = fleet.reservations[alias], or_unknown(fleet.cluster.project)
    owner = reservation.ref(project).project
    if reservation.chips is None and project not in (UNKNOWN, owner):
        yield Problem(
            f"reservations.{alias}.chips",
            f"is required, as {owner} may share this reservation with others;"
            " give the chips that this fleet may use",
        )


def _one_budget(fleet: "FleetSpec", alias: str) -> Iterator[Problem]:
    """Aliases of one reservation must agree on `chips`."""
    this, project = fleet.reservations[alias], or_unknown(fleet.cluster.project)
    for name, other in fleet.reservations.items():
        if name == alias:
            return
        mine = this.ref(project).budget(this.zone or other.zone or "")
        theirs = other.ref(project).budget(other.zone or this.zone or "")
        if mine == theirs and len({this.chips, other.chips} - {None}) == 2:
            yield Problem(
                f"reservations.{alias}.chips",
                f"is {this.chips}, but {name} gives {other.chips} for the same reservation,"
                " which is one budget; give the total in both",
            )


def _entries(fleet: "FleetSpec", set: str) -> list[tuple[str, Capacity]]:
    return indexed(f"sets.{set}.capacity", fleet.sets[set].capacity)


def _entry_zones(fleet: "FleetSpec", set: str) -> Iterator[Problem]:
    for path, entry in _entries(fleet, set):
        yield from _in_region(fleet, f"{path}.zone", entry.zone)
        zone = fleet.zone_of(fleet.sets[set], entry)
        alias = fleet.reservations.get(entry.reservation or "")
        if zone is None:
            region = fleet.cluster.region
            yield Problem(
                f"sets.{set}.zone", f"is required on a regional cluster; add a zone of {region}"
            )
        elif alias and alias.zone not in (None, zone):
            yield Problem(
                path,
                f"the reservation {entry.reservation} is in {alias.zone}, not {zone};"
                f" give this entry zone: {alias.zone}",
            )


def _known_aliases(fleet: "FleetSpec", set: str) -> Iterator[Problem]:
    """Bare reservation names that match no alias, which in a fleet with aliases are typos."""
    for path, entry in _entries(fleet, set):
        name = entry.reservation
        if name is None or name in fleet.reservations or "/" in name:
            continue
        project = or_unknown(fleet.cluster.project)
        if not fleet.reservations:
            if name != name.lower() or "_" in name:
                yield Problem(
                    f"{path}.reservation",
                    f"{name} is not a reservation's name; declare it as an alias in reservations",
                )
            continue
        refs = (alias.ref(project) for alias in fleet.reservations.values())
        if not any(ref.name == name and project in (ref.project, UNKNOWN) for ref in refs):
            yield Problem(
                f"{path}.reservation",
                f"{name} is not an alias in reservations ({suggest(name, fleet.reservations)});"
                f" for a reservation without one, write projects/PROJECT/reservations/{name}",
            )


def _distinct_offers(fleet: "FleetSpec", set: str) -> Iterator[Problem]:
    keys = [offer.key for offer in fleet.offers(set)]
    for index, (path, entry) in enumerate(_entries(fleet, set)):
        names_nothing = entry.type == "reservation" and entry.reservation is None
        if keys[index] in keys[:index] and not names_nothing:
            yield Problem(path, f"repeats {keys[index]}; remove it, or give it another zone")


def _label_budget(fleet: "FleetSpec", set: str) -> Iterator[Problem]:
    labels = set_labels(fleet.fleet, set, fleet.sets[set], index=0)
    used = sum(len(key) + len(value) for key, value in labels.items())
    if used > _LABEL_BUDGET:
        yield Problem(
            f"sets.{set}.labels",
            f"come to {used:,} characters with the fleet's own, and GKE allows"
            f" {_LABEL_BUDGET:,}; shorten or remove some",
        )


def _size(fleet: "FleetSpec") -> Iterator[Problem]:
    if len(fleet.sets) > MAX_SETS:
        yield Problem(
            "sets", f"there are {len(fleet.sets)} sets, and a fleet holds {MAX_SETS}; split it"
        )
    pools = sum(spec.scaling.largest[1] for spec in fleet.sets.values())
    if pools > MAX_POOLS:
        yield Problem(
            "sets",
            f"the maximums add up to {pools:,} pools, and a fleet holds {MAX_POOLS:,};"
            " lower some, or split it",
        )


def _adoptions(fleet: "FleetSpec") -> Iterator[Problem]:
    adopters: dict[str, str] = {}
    for set, spec in fleet.sets.items():
        for pool in spec.adopt:
            if (first := adopters.setdefault(pool, set)) != set:
                yield Problem(f"sets.{set}.adopt", f"{pool} is adopted by {first} too; keep one")


def _pool_names(fleet: "FleetSpec") -> Iterator[Problem]:
    owners: dict[str, str] = {}
    for set in fleet.sets:
        if (first := owners.setdefault(names.pool_prefix(fleet.fleet, set), set)) != set:
            yield Problem(f"sets.{set}", f"shortens to the same pool names as {first}; rename it")


def _namespaces(fleet: "FleetSpec") -> Iterator[Problem]:
    owners: dict[str, str] = {}
    for name, team in fleet.teams.items():
        for namespace in team.namespaces:
            if (first := owners.setdefault(namespace, name)) != name:
                yield Problem(
                    f"teams.{name}.namespaces", f"{namespace} is in {first} too; keep one"
                )
