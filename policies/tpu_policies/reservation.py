"""What must be reserved, on whose reservations, and how much of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field, WithJsonSchema

from tpu_policies.hand_written import HandWrittenPool
from tpu_policies.rule import fleet_rule, listed, set_rule
from tpu_policies.settings import (
    Chips,
    Settings,
    by_reservation,
    read_chips,
    reservation_name,
    words,
)
from tpu_policies.subjects import Fleet, Pools, Unknown, Unreadable, known
from tpu_policies.totals import count, fewest_slices, largest_parts, most_slices
from tpu_pools.spec.capacity import Offer, ReservationRef
from tpu_pools.spec.catalogue import generation_name
from tpu_pools.spec.cluster import project_id, read_zone
from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.model import Spec

T = TypeVar("T")


def _covers(name: str, ref: ReservationRef, project: str) -> bool:
    """Whether a name in a policy file stands for this reservation, or a larger part of it."""
    named = ReservationRef.parse(name, project)
    if named.name != ref.name or named.block not in (None, ref.block):
        return False
    if named.sub_block not in (None, ref.sub_block):
        return False
    if named.project != ref.project:
        if UNKNOWN in (named.project, ref.project):
            raise Unknown("cluster.project")
        if "" in (named.project, ref.project):
            raise Unreadable(f"cannot tell whether {ref} is {name}; set project on the node pool")
    return named.project == ref.project


def _is_listed(ref: ReservationRef, names: Iterable[str], project: str) -> bool:
    # A name in the same form needs no project to compare.
    alike_first = sorted(names, key=lambda name: name.startswith("projects/") != ref.names_project)
    return any(_covers(name, ref, project) for name in alike_first)


def _entries(table: Mapping[str, T], ref: ReservationRef, project: str) -> list[T]:
    return [value for name, value in table.items() if _covers(name, ref, project)]


class Required(Settings):
    above_chips: Chips | None = Field(
        default=None, description="The chips of the largest slice that needs no reservation."
    )


@set_rule(Required)
def reservation_required(pools: Pools, settings: Required) -> Iterator[str]:
    """A slice of more than `aboveChips` chips uses only reservations, fall-backs included."""
    most = settings.above_chips
    if most is None:
        return
    others = [kind for kind in pools.kinds if kind != "reservation"]
    if others and pools.shape.chips > most:
        yield (
            f"a {pools.shape.name} slice has {pools.shape.chips:,} chips, and above {most:,} it"
            f" must be reserved; replace {listed(others)} with a reservation, or use a smaller"
            " shape"
        )


class Allowed(Settings):
    reservations: Annotated[tuple[str, ...], BeforeValidator(words(reservation_name))] | None = (
        Field(
            default=None,
            description="The reservations that may be used. A listed block allows only itself.",
        )
    )
    projects: Annotated[tuple[str, ...], BeforeValidator(words(project_id))] | None = Field(
        default=None, description="The projects whose reservations may be used."
    )


@set_rule(Allowed)
def reservation_allowed(pools: Pools, settings: Allowed) -> Iterator[str]:
    """Each reservation in use is listed, and so is its owner."""
    names, projects = settings.reservations, settings.projects
    if names is None and projects is None:
        return
    if not isinstance(pools, HandWrittenPool):
        if any(offer.any_reservation for offer in pools.offers):
            yield "can draw on any open reservation; remove anyReservation"
    elif pools.takes_any_reservation:
        yield (
            "can draw on any open reservation; set reservationAffinity to NO_RESERVATION,"
            " or to SPECIFIC_RESERVATION with one that is allowed"
        )
    # Those with a known owner go first, so that an unknown one puts off only itself.
    for ref in sorted(pools.reservations, key=lambda ref: ref.project == UNKNOWN):
        if names is not None and not _is_listed(ref, names, pools.project):
            yield f"the reservation {ref} is not allowed here; use one of: {listed(names)}"
        elif projects is not None and known(ref.project, "cluster.project") not in projects:
            yield (
                f"the reservation {ref} belongs to {ref.project or 'an unnamed project'};"
                f" use one owned by: {listed(projects)}"
            )


class ReservationFacts(Spec):
    """What a policy file states about one reservation."""

    zone: Annotated[str, BeforeValidator(read_zone)] | None = None
    generation: Annotated[str, BeforeValidator(generation_name)] | None = None


class Matches(Settings):
    reservations: Annotated[
        Mapping[str, ReservationFacts],
        BeforeValidator(by_reservation(ReservationFacts.parse)),
        WithJsonSchema({"type": "object", "additionalProperties": {"type": "object"}}),
    ] = Field(
        default={}, description="What each reservation holds, as `{NAME: {zone, generation}}`."
    )


@fleet_rule(Matches)
def reservation_matches_set(fleet: Fleet, settings: Matches) -> Iterator[str]:
    """Sets use a reservation in its zone and generation, and never share one across generations."""
    first_users: dict[str | None, Pools] = {}
    for pools, offer, ref in _reserved(fleet):
        first = first_users.setdefault(offer.budget, pools)
        stated = _entries(settings.reservations, ref, pools.project)
        for facts in stated:
            if facts.generation not in (None, pools.generation):
                yield (
                    f"{pools.label} is {pools.generation}, and the reservation {ref} holds"
                    f" {facts.generation}; change its accelerator or its capacity"
                )
            if facts.zone and facts.zone != known(offer.zone, "cluster.location"):
                yield (
                    f"{pools.label} looks for the reservation {ref} in {offer.zone}, and it is in"
                    f" {facts.zone}; use that zone"
                )
        if first.generation != pools.generation and not any(facts.generation for facts in stated):
            yield (
                f"{first.label} is {first.generation} and {pools.label} is {pools.generation},"
                f" and the reservation {ref} holds one generation; move one to other capacity"
            )


def _reserved(fleet: Fleet) -> list[tuple[Pools, Offer, ReservationRef]]:
    """Each capacity entry that names a reservation, with its set."""
    return [
        (pools, offer, offer.reservation)
        for pools in fleet.members
        if pools.reservations
        for offer in pools.offers
        if offer.reservation
    ]


def _chips_on(fleet: Fleet, budget: str) -> list[tuple[Pools, int]]:
    return [
        (pools, most_slices(pools, lambda offer: offer.budget == budget) * pools.shape.chips)
        for pools in fleet.members
    ]


class Budgets(Settings):
    chips: Annotated[Mapping[str, Chips], BeforeValidator(by_reservation(read_chips))] = Field(
        default={}, description="The most chips that a fleet may use, as `{NAME: CHIPS}`."
    )


@fleet_rule(Budgets)
def reservation_budget(fleet: Fleet, settings: Budgets) -> Iterator[str]:
    """The sets' minimums fit this budget and the stack's own. The fleet cannot outgrow this one."""
    budgets: dict[str, tuple[ReservationRef, int]] = {}
    for pools, offer, ref in _reserved(fleet):
        share = min(_entries(settings.chips, ref, pools.project), default=None)
        limits = [chips for chips in (share, offer.chips) if chips is not None]
        if not offer.budget or offer.budget in budgets or not limits:
            continue
        budgets[offer.budget] = ref, min(limits)
        # Rounds know only the stack's own budget, so that is what has to hold the share.
        parts = _chips_on(fleet, offer.budget)
        reach = sum(chips for _, chips in parts)
        reach = reach if offer.chips is None else min(reach, offer.chips)
        if share is not None and reach > share:
            yield (
                f"can take {reach:,} chips of the reservation {ref} ({largest_parts(parts, count)})"
                f", and its share is {share:,}; give the reservation chips: {share}, or lower a"
                " maximum"
            )
    yield from _minimums_over(fleet, budgets)


def _minimums_over(
    fleet: Fleet, budgets: Mapping[str, tuple[ReservationRef, int]]
) -> Iterator[str]:
    """Minimums that exceed one budget, or a group of budgets that one set can spread over."""
    if not budgets:
        return
    groups: set[tuple[str, ...]] = {(key,) for key in budgets}
    for pools in fleet.members:
        groups.add(tuple(key for key in budgets if any(o.budget == key for o in pools.offers)))
    for group in sorted(groups - {()}):
        parts = [(pools, _needs(pools, group)) for pools in fleet.members]
        need, have = sum(chips for _, chips in parts), sum(budgets[key][1] for key in group)
        if need > have:
            yield (
                f"the minimums need {need:,} chips ({largest_parts(parts, count)}) of"
                f" {' and '.join(str(budgets[key][0]) for key in group)}, and the budget is"
                f" {have:,}; lower a minimum, or add a fall-back"
            )


def _needs(pools: Pools, group: tuple[str, ...]) -> int:
    return fewest_slices(pools, lambda offer: offer.budget in group) * pools.shape.chips


@fleet_rule(Settings, "advisory")
def reservation_idle(fleet: Fleet, _: Settings) -> Iterator[str]:
    """No set runs on spot or on demand while its slices would fit an idle reservation.

    Needs the stack to give `chips`. An elastic set counts at its maximum, others at their minimum.
    """
    budgeted = {
        offer.budget: (pools, offer, ref) for pools, offer, ref in _reserved(fleet) if offer.chips
    }
    if not budgeted:
        return
    at_rest = _at_rest(fleet)
    for budget, (user, offer, ref) in budgeted.items():
        for pools in fleet.members:
            if pools.generation != user.generation or not (spill := _spill(pools, budget)):
                continue
            kind, before = spill
            others = sum(chips for other, chips in at_rest[budget] if other is not pools)
            idle = (offer.chips or 0) - others - before * pools.shape.chips
            if idle >= pools.shape.chips:
                yield (
                    f"{idle:,} of the {offer.chips:,} chips of the reservation {ref} can sit idle"
                    f" while {pools.label} runs {pools.shape.chips}-chip slices on {kind};"
                    " put the reservation first in its capacity, with no max"
                )


def _at_rest(fleet: Fleet) -> dict[str | None, list[tuple[Pools, int]]]:
    """By budget, the chips that each set has on it when no job wants any."""
    uses: dict[str | None, list[tuple[Pools, int]]] = defaultdict(list)
    for pools in sorted(fleet.members, key=lambda pools: -pools.priority):
        left = pools.at_rest
        for offer in pools.offers:
            slices = left if offer.max is None else min(left, offer.max)
            if offer.chips is not None:
                free = offer.chips - sum(chips for _, chips in uses[offer.budget])
                slices = min(slices, free // pools.shape.chips)
            uses[offer.budget].append((pools, slices * pools.shape.chips))
            left -= slices
    return uses


def _spill(pools: Pools, budget: str | None) -> tuple[str, int] | None:
    """The set's first spot or on-demand entry, and the slices that it puts on the budget first."""
    most, before = pools.bounds[1], 0
    for offer in pools.offers:
        if offer.budget == budget:
            before += most if offer.max is None else offer.max
        elif offer.type in ("spot", "on-demand") and before < most:
            return offer.type, before
    return None
