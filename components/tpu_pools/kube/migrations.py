"""Documents that earlier releases stored, in today's layout."""

import msgspec

from tpu_pools.kube.api import Json
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.base import Stored
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pins import Bound, Pins
from tpu_pools.model.stored.pool_lease import RECORD_OF, RECORDS, PoolLease, State
from tpu_pools.spec.names import DEFAULT_TEAM

_OPEN = ("free", "held", "cooling")
_FLAT = [name for name in RECORD_OF if name not in ("hold", "former", "may_return", "state")]
"""The fields that format 1 has at its top level."""


class _Pin(msgspec.Struct):
    floors: list[tuple[int, float | None]] = []
    ceiling: int | None = None
    bounds: list[Bound] = []
    """If there are any, they include `floors` and `ceiling`."""


class _Stamp(msgspec.Struct):
    holder: str
    since: float
    renewed: float
    priority: int = 0
    expired: bool = False


class _Lease(msgspec.Struct):
    holder: str | None
    renewed: float
    duration: float
    state: str = "free"
    ttl: float | None = None
    grace_until: float | None = None
    reprieve: float = 0.0
    stamp: _Stamp | None = None
    team: str | None = None
    ended: float = 0.0


def migrated(kind: type[Stored], document: Json) -> Json:
    """A document in its kind's newest layout. Raises `msgspec.ValidationError` if damaged."""
    if kind is Pins and document["format"] == 1:
        sets = msgspec.convert(document.get("sets", {}), dict[str, _Pin])
        return {"sets": {name: {"bounds": _bounds(pin)} for name, pin in sets.items()}}
    if kind is PoolLease and document["format"] == 1:
        return _in_records(document)
    if kind is AskLease and not document.get("serial"):
        return document | {"done": document.get("waiter", False)}  # It could read no answer.
    return document


def ledger_of_format_1(document: Json) -> Json:
    """Migrate a ledger of format 1, which has one team for a pool's pods instead of their jobs."""
    pools = msgspec.convert(document.get("pools", {}), dict[str, list[object]])
    for pool in pools.values():
        pool[7:8] = [[["", team, 1]] if team else [] for team in pool[7:8]]
    return document | {"pools": pools}


def in_format_1(document: Json, lease: PoolLease) -> Json:
    """Encode in format 1, for a job that renews the Lease itself and would misread any other."""
    assert lease.use.hold
    flat = {name: getattr(getattr(lease, RECORD_OF[name]), name) for name in _FLAT}
    return document | msgspec.to_builtins(flat) | {"reprieve": lease.use.hold.reprieve}  # type: ignore[no-any-return]


def _in_records(document: Json) -> Json:
    lease = msgspec.convert(document, _Lease)
    records: dict[str, Json] = {name: {} for name in RECORDS}
    for name in document.keys() & _FLAT:
        records[RECORD_OF[name]][name] = document[name]
    records["phase"]["state"] = State.OPEN if lease.state in _OPEN else lease.state
    hold, expired = _hold(lease)
    if lease.holder:
        records["use"]["hold"] = hold
    else:
        unknown = Hold(holder="", reprieve=lease.grace_until) if lease.grace_until else None
        records["use"] |= {"hold": unknown, "former": hold, "may_return": expired}
    return document | records


def _bounds(pin: _Pin) -> list[Bound]:
    ceiling = [] if pin.ceiling is None else [Bound(pin.ceiling, is_ceiling=True)]
    return pin.bounds or [*(Bound(*floor) for floor in pin.floors), *ceiling]


def _hold(lease: _Lease) -> tuple[Hold | None, bool]:
    """The present or last hold, and whether it expired. A stamp has to be of the last renewal."""
    stamp, holder = lease.stamp, lease.holder
    if not (stamp and holder in (None, stamp.holder) and _is_same(stamp.renewed, lease.renewed)):
        stamp = _Stamp(holder, lease.renewed, lease.renewed) if holder else None
    if stamp is None:
        return None, False
    hold = Hold(
        holder=stamp.holder,
        team=(stamp is lease.stamp and lease.team) or DEFAULT_TEAM,
        priority=stamp.priority,
        ttl=lease.ttl,
        duration=lease.duration,
        since=stamp.since,
        renewed=lease.renewed,
        reprieve=lease.reprieve,
        taints=False,
        inherited=True,
    )
    return hold, stamp.expired or _is_same(lease.ended, lease.renewed + lease.duration)


def _is_same(one: float, other: float) -> bool:
    """A Lease's spec keeps its times to the microsecond."""
    return abs(one - other) < 1e-5
