"""How the fleet's values are laid out in ConfigMaps and Leases.

Each object holds one JSON document with a `format` number. A Lease keeps its holder and times in
its own spec, where `kubectl get leases` shows them, and the rest in an annotation. Writing starts
from the object as it was read, so whatever a later release has added survives.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from tpu_pools.errors import FleetError, SpecError
from tpu_pools.kube.api import Json
from tpu_pools.kube.migrations import in_format_1, migrated
from tpu_pools.kube.record_format import read_record, record_fields
from tpu_pools.model.stored.ask_lease import LONGEST_DURATION, AskLease
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.base import Origin, Stored
from tpu_pools.model.stored.granter import Granter
from tpu_pools.model.stored.heartbeat import Heartbeat
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import RECORDS, Phase, PoolLease, State
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.writer import Writer
from tpu_pools.spec.fields import MAX_POOLS
from tpu_pools.spec.names import HOLDER_LABEL, SET_LABEL, is_relayed, set_name
from tpu_pools.spec.values import clipped, show

Value = TypeVar("Value", bound=Stored)
KeptInLease = PoolLease | AskLease | Writer | Granter | Heartbeat

KIND_LABEL = "tpu-pools/kind"
OWNER, TEAM = "tpu-pools/owner", "tpu-pools/team"
"""An ask's annotations, which the admission policy checks."""
POOL_PREFIX = "pool-"
KINDS = (Record, Notes, Pins, Writer, Granter, PoolLease, AskLease, Heartbeat)
_ANNOTATION = "tpu-pools/state"
_WRITTEN_TO = "tpu-pools/uid"
"""The uid of the Lease that was written. In a copy, such as a restored backup, it is another's."""
_DATA = "state.json"
_DEEPEST = 80
_IN_LEASE_SPEC = ("holder", "renewed", "duration")


class LaterFormat(FleetError):
    """A later release wrote the object."""


def digest(text: str) -> str:
    """A hash that stands for free text, such as a holder's name, in names and selectors."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


def name_of(value: Stored) -> str:
    if value.origin and (name := value.origin.raw.get("metadata", {}).get("name")):
        return str(name)
    return _own_name(value)


def _own_name(value: Stored) -> str:
    if isinstance(value, PoolLease):
        return POOL_PREFIX + value.pool
    if isinstance(value, AskLease) and is_relayed(value.holder):
        return f"relayed-{digest(value.holder)}"  # It can move from set to set.
    if isinstance(value, AskLease):
        return f"{'waiter' if value.waiter else 'request'}-{digest(f'{value.set}/{value.holder}')}"
    if isinstance(value, Heartbeat):
        return f"{value.KIND}-{digest(f'{value.holder}/{value.since}')}"
    return value.KIND


def micro_time(seconds: float) -> str:
    """Kubernetes rejects a MicroTime without exactly six digits, even on a whole second."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def encode(value: Stored) -> Json:
    """The Kubernetes object for a value, based on the one that it was read from."""
    raw = value.origin.raw if value.origin else {}
    metadata = {**raw.get("metadata", {}), "name": name_of(value)}
    metadata.pop("managedFields", None)
    if value.origin:
        # Without the uid, a PUT would bring a deleted Lease back to life.
        metadata |= {"uid": value.origin.uid, "resourceVersion": value.origin.version}
    labels = metadata["labels"] = {**metadata.get("labels", {}), KIND_LABEL: value.KIND}
    old = {} if value.damage else _document(raw) or {}
    text = json.dumps(_updated(old, value), separators=(",", ":"))
    if not isinstance(value, KeptInLease):
        return {**raw, "metadata": metadata, "data": {**raw.get("data", {}), _DATA: text}}

    metadata["annotations"] = {**metadata.get("annotations", {}), _ANNOTATION: text}
    if isinstance(value, PoolLease) and value.origin:
        metadata["annotations"][_WRITTEN_TO] = value.origin.uid
    if isinstance(value, AskLease):
        metadata["annotations"] |= {OWNER: value.owner or "", TEAM: value.team}
    if isinstance(value, PoolLease | AskLease):
        labels[SET_LABEL] = value.set
    term = value.use.hold or Hold(holder="") if isinstance(value, PoolLease) else value
    labels[HOLDER_LABEL] = digest(term.holder) if term.holder else ""
    spec = {
        **raw.get("spec", {}),
        "holderIdentity": term.holder or None,
        "renewTime": micro_time(term.renewed) if term.renewed else None,
        "leaseDurationSeconds": math.ceil(term.duration) or None,
    }
    return {**raw, "metadata": metadata, "spec": spec}


def decode(kind: type[Value], raw: Json) -> Value:
    """The value in an object. Raises `FleetError` if it is damaged, or `LaterFormat`."""
    metadata = raw["metadata"]
    where = f"{metadata.get('namespace')}/{metadata['name']}"
    document = _document(raw)
    if document is None or not isinstance(document.get("format"), int):
        raise FleetError(_damaged(kind, where, "it is not a JSON document of ours"))
    if document["format"] > kind.NEWEST_FORMAT:
        raise LaterFormat(
            f"{where} has format {show(document['format'])}, and this release reads format "
            f"{kind.NEWEST_FORMAT}; upgrade tpu-pools"
        )
    try:
        if issubclass(kind, KeptInLease):
            spec = raw.get("spec", {})
            document |= {
                "holder": spec.get("holderIdentity") or None,
                "renewed": _seconds(spec.get("renewTime")),
                "duration": spec.get("leaseDurationSeconds") or 0,
            }
        value: Any = (
            read_record(document, where)
            if kind is Record
            else msgspec.convert(migrated(kind, document) | {"origin": None, "damage": None}, kind)
        )
        _check_place(value, metadata)
    except (msgspec.ValidationError, SpecError, ValueError) as error:
        raise FleetError(_damaged(kind, where, str(error))) from None
    return dataclasses.replace(value, origin=_origin(raw))  # type: ignore[no-any-return]


def decode_or_empty(kind: type[Value], raw: Json) -> Value:
    """`decode`, but a damaged object reads as empty: for what a fleet can do without."""
    try:
        return decode(kind, raw)
    except LaterFormat:
        raise
    except FleetError as error:
        return kind(origin=_origin(raw), damage=str(error))


def decode_pool_lease(raw: Json) -> PoolLease:
    """Decode a pool's Lease. An unreadable one gets an unknown state, which counts as held."""
    metadata = raw["metadata"]
    try:
        lease = decode(PoolLease, raw)
    except FleetError as error:
        return PoolLease(
            pool=metadata["name"].removeprefix(POOL_PREFIX),
            set=metadata.get("labels", {}).get(SET_LABEL, ""),
            phase=Phase(state="unreadable"),
            origin=_origin(raw),
            damage=str(error),
        )
    written_to = metadata["annotations"].get(_WRITTEN_TO, "")
    # Format 1 has `@` and a time in a Lease that has not been written since it was made.
    if written_to in ("", metadata["uid"]) or written_to.startswith("@") or lease.is_unreadable:
        return lease
    # The pool may have gone back to work since the backup, so orders to delete it are dropped.
    lease = lease.having(state=State.OPEN, reason=None, tainted_at=None, awaited=False)
    lease = lease.having(condemned=False, forced=False)
    return dataclasses.replace(lease, restored_at=_seconds(metadata.get("creationTimestamp")))


def decode_ask(raw: Json) -> AskLease:
    """Decode an ask. A job wrote it, so it is checked against what Kubernetes vouches for."""
    ask, metadata = decode(AskLease, raw), raw["metadata"]
    vetted = (metadata["annotations"].get(key) for key in (OWNER, TEAM))
    is_sound = ask.serial > 0 and not (ask.relayed or is_relayed(ask.holder))
    if (*vetted, metadata["name"]) != (ask.owner, ask.team, _own_name(ask)) or not is_sound:
        where = f"{metadata.get('namespace')}/{metadata['name']}"
        raise FleetError(_damaged(AskLease, where, "its name or annotations disagree with it"))
    made = _seconds(metadata.get("creationTimestamp"))
    is_deleting = "deletionTimestamp" in metadata
    return dataclasses.replace(
        ask,
        since=max(ask.since, made),
        renewed=max(ask.renewed, made),
        duration=min(ask.duration, LONGEST_DURATION),
        cancelled="its Lease is being deleted" if is_deleting else ask.cancelled,
    )


def _damaged(kind: type[Stored], where: str, how: str) -> str:
    fixes = {
        Record: "delete it and run `pulumi up`",
        Notes: "the next round starts it afresh",
        Pins: "no pool goes for lack of demand until a `pin` or an `unpin` starts it afresh",
        AskLease: "it is ignored until it is deleted",
    }
    return f"{where} is damaged ({clipped(how, 200)}); {fixes.get(kind, 'delete it')}"


def _check_place(value: Stored, metadata: Json) -> None:
    """Check that a Lease's content is in range, and agrees with the object's name."""
    if isinstance(value, PoolLease) and metadata["name"] != _own_name(value):
        raise ValueError(f"it names the pool {show(value.pool)}")
    if isinstance(value, PoolLease | AskLease):
        set_name(value.set)
    if isinstance(value, AskLease) and not 0 <= value.min <= value.max <= MAX_POOLS:
        raise ValueError(f"it asks for {show(value.min)} to {show(value.max)} slices")


def _seconds(time: str | None) -> float:
    return datetime.fromisoformat(time).timestamp() if time else 0.0


def _origin(raw: Json) -> Origin:
    raw["metadata"].pop("managedFields", None)
    return Origin.of(raw)


def _document(raw: Mapping[str, Any]) -> Json | None:
    metadata = raw.get("metadata", {})
    text = raw.get("data", {}).get(_DATA) or metadata.get("annotations", {}).get(_ANNOTATION, "")
    try:
        document = msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None
    is_flat = text.count("[") + text.count("{") <= _DEEPEST
    return document if is_flat or _is_within(document, _DEEPEST) else None


def _is_within(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_within(item, levels - 1) for item in items)


def _updated(document: Json, value: Stored) -> Json:
    """The stored document with the value's fields, less those at their defaults."""
    if isinstance(value, PoolLease):
        if value.use.hold and value.use.hold.inherited:
            return in_format_1(document, value)
        document = document if document.get("format") == value.NEWEST_FORMAT else {}
    document["format"] = value.NEWEST_FORMAT
    if isinstance(value, Record):
        return document | record_fields(document, value)
    for field in dataclasses.fields(value):
        content = getattr(value, field.name)
        if field.name in ("origin", "damage", *_IN_LEASE_SPEC) or content == field.default:
            document.pop(field.name, None)
        else:
            document[field.name] = _without_defaults(content)
    return document


def _without_defaults(content: Any) -> Any:
    """Plain data. A pool's records have many fields that are seldom set, so those are left out."""
    if not isinstance(content, (Hold, *RECORDS.values())):
        return msgspec.to_builtins(content)
    record: Any = content
    values = ((it, getattr(content, it.name)) for it in dataclasses.fields(record))
    return {it.name: _without_defaults(value) for it, value in values if value != it.default}
