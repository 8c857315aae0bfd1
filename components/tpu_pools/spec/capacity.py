"""Where a set's chips come from: capacity entries and reservations, as written and as resolved."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from tpu_pools.errors import Problem
from tpu_pools.spec.cluster import PROJECT, Zone, project_id
from tpu_pools.spec.fields import Flag, PoolCount, PositiveDuration, Range
from tpu_pools.spec.model import Spec
from tpu_pools.spec.values import matching, one_of, show

CapacityType = Literal["on-demand", "spot", "flex-start", "reservation"]
CAPACITY_TYPES: tuple[CapacityType, ...] = get_args(CapacityType)
_MAX_WAIT = 3600.0

_NAME = r"[a-z0-9][a-z0-9-]{0,62}"
_ALIAS = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
_REF = re.compile(
    rf"(?:projects/({PROJECT})/reservations/)?({_NAME})"
    rf"(?:/reservationBlocks/({_NAME})(?:/reservationSubBlocks/({_NAME}))?)?"
)
_REF_FORMS = (
    "write NAME or projects/PROJECT/reservations/NAME, and then, if wanted,"
    " /reservationBlocks/BLOCK and /reservationSubBlocks/SUB_BLOCK"
)

capacity_type = one_of("a kind of capacity", CAPACITY_TYPES)
alias_name = matching(_ALIAS, "an alias", "use letters, digits, hyphens and underscores")
_ref = matching(_REF.pattern, "a reservation", _REF_FORMS)
_alias_or_ref = matching(f"{_ALIAS}|{_REF.pattern}", "an alias or a reservation", _REF_FORMS)


@dataclass(frozen=True)
class ReservationRef:
    """A reservation, or a block of one. Short and long forms are equal; `str` is as written."""

    project: str
    name: str
    block: str | None = None
    sub_block: str | None = None
    names_project: bool = field(default=True, compare=False)

    @classmethod
    def parse(cls, text: str, project: str) -> "ReservationRef":
        """Read a reference. `project` owns the reservation unless the text names another."""
        if not (parts := _REF.fullmatch(text)):
            raise ValueError(f"{show(text)} is not a reservation; {_REF_FORMS}")
        owner, name, block, sub_block = parts.groups()
        return cls(owner or project, name, block, sub_block, names_project=owner is not None)

    def budget(self, zone: str) -> str:
        """The key of the whole reservation's budget, on which all its blocks draw."""
        return f"{self.project}/{zone}/{self.name}"

    def __str__(self) -> str:
        return "".join(
            [
                f"projects/{self.project}/reservations/" if self.names_project else "",
                self.name,
                f"/reservationBlocks/{self.block}" if self.block else "",
                f"/reservationSubBlocks/{self.sub_block}" if self.sub_block else "",
            ]
        )


class Reservation(Spec):
    """A reservation under a short alias, with this fleet's share of it."""

    name: Annotated[str, BeforeValidator(_ref)] = Field(
        description="The reservation's name, or a reference to it or to one of its blocks."
    )
    project: Annotated[str, BeforeValidator(project_id)] | None = Field(
        default=None, description="The reservation's owner, if not the cluster's project."
    )
    zone: Zone | None = Field(
        default=None,
        description="The reservation's zone. A set that uses it in another is refused.",
    )
    chips: Annotated[int, Range(0, 10**7)] | None = Field(
        default=None,
        description="The budget: chips that this fleet may use. Unset, read from Compute."
        " Required for another project's reservation.",
    )

    def ref(self, cluster_project: str) -> ReservationRef:
        if self.project and not self.name.startswith("projects/"):
            return ReservationRef.parse(
                f"projects/{self.project}/reservations/{self.name}", self.project
            )
        return ReservationRef.parse(self.name, cluster_project)

    def _check(self, stored: bool) -> Iterator[Problem]:
        if self.project and (owner := self.ref(self.project).project) != self.project:
            yield Problem("project", f"is {self.project}, but name says {owner}; keep one")


class Capacity(Spec):
    """One source of chips for a set."""

    key_hints: ClassVar[Mapping[str, str]] = {
        "spot": "write type: spot, in an entry of its own if there is also a reservation"
    }

    reservation: Annotated[str, BeforeValidator(_alias_or_ref)] | None = Field(
        default=None, description="An alias from `reservations`, or a reference to a reservation."
    )
    type: Annotated[CapacityType, BeforeValidator(capacity_type)] = Field(
        default="reservation",
        description="`on-demand`, `spot` or `flex-start`. Leave it out beside `reservation`.",
    )
    zone: Zone | None = Field(default=None, description="This entry's zone, if not the set's.")
    max: PoolCount | None = Field(default=None, description="The most pools on this entry.")
    max_wait: PositiveDuration = Field(
        default=_MAX_WAIT,
        description="How long a pool may lack its nodes while work waits. Then `status` warns,"
        " and it counts as a stockout if there is another entry.",
    )
    any_reservation: Flag = Field(
        default=False,
        description="For `on-demand`: omits `NO_RESERVATION`, should GKE refuse it. New pools may"
        " then use any open reservation, outside every budget.",
    )

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: object) -> object:
        return data if isinstance(data, Mapping) else {"type": capacity_type(data)}

    def _check(self, stored: bool) -> Iterator[Problem]:
        if self.type == "reservation" and self.reservation is None:
            yield Problem(
                "", "names no capacity; write on-demand, spot, flex-start or {reservation: NAME}"
            )
        elif self.type != "reservation" and self.reservation is not None:
            yield Problem(
                "",
                f"{self.type} cannot use the reservation {self.reservation}; to fall back from one"
                f" to the other, write [{{reservation: {self.reservation}}}, {self.type}]",
            )
        if self.any_reservation and self.type != "on-demand":
            yield Problem("anyReservation", f"is for on-demand entries, not {self.type}; remove it")


@dataclass(frozen=True)
class Offer:
    """A capacity entry with its zone, alias and budget resolved."""

    key: str  # Unique in its set, and the same however the entry is spelt or placed.
    type: CapacityType
    zone: str
    max: int | None = None
    reservation: ReservationRef | None = None
    budget: str | None = None
    chips: int | None = None  # The configured budget; None means ask Compute.
    max_wait: float = _MAX_WAIT
    any_reservation: bool = False


def left_over(pools: int, offers: Iterable[Offer]) -> int:
    """How many of `pools` do not fit on these entries, and so have to go on the set's others."""
    return max(0, pools - sum(pools if offer.max is None else offer.max for offer in offers))


def resolve_offer(
    entry: Capacity, zone: str, project: str, aliases: Mapping[str, Reservation]
) -> Offer:
    """The offer for an entry whose pools go in `zone`, on a cluster in `project`."""
    offer = Offer(
        f"{entry.type}/{zone}",
        entry.type,
        zone,
        entry.max,
        max_wait=entry.max_wait,
        any_reservation=entry.any_reservation,
    )
    if entry.reservation is None:
        return offer
    if entry.reservation in aliases:
        ref = aliases[entry.reservation].ref(project)
    elif _REF.fullmatch(entry.reservation):
        ref = ReservationRef.parse(entry.reservation, project)
    else:  # A removed set can outlive its alias.
        ref = ReservationRef(project, entry.reservation, names_project=False)
    budget = ref.budget(zone)
    shares = (a.chips for a in aliases.values() if a.ref(project).budget(a.zone or zone) == budget)
    chips = next((share for share in shares if share is not None), None)
    owner = None if ref.project == project else f"{ref.project}:"
    target = "/".join(filter(None, (ref.name, ref.block, ref.sub_block)))
    key = f"reservation/{zone}/{owner or ''}{target}"
    return replace(offer, key=key, reservation=ref, budget=budget, chips=chips)
