"""How the fleet's values are laid out in ConfigMaps and Leases.

Each object holds one JSON document with a `format` number. A Lease keeps its holder and times in
its own spec, where `kubectl get leases` shows them, and the rest in an annotation. Writing starts
from the object as it was read, so whatever a later release has added survives.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from tpu_pools.errors import FleetError, SpecError
from tpu_pools.kube.api import Json
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.base import Origin, Stored
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.stored.writer import Writer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import SET_LABEL
from tpu_pools.spec.pool_set import PoolSet

Value = TypeVar("Value", bound=Stored)
Leased = PoolLease | SliceRequest | Writer

KIND_LABEL = "tpu-pools/kind"
HOLDER_LABEL = "tpu-pools/holder"
POOL_PREFIX = "pool-"
KINDS = (Record, Notes, Pins, Writer, PoolLease, SliceRequest)
_ANNOTATION = "tpu-pools/state"
_DATA = "state.json"
_IN_LEASE_SPEC = ("holder", "renewed", "duration")


def digest(text: str) -> str:
    """Stands for free text, such as a holder's name, in object names and selectors."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


def name_of(value: Stored) -> str:
    if isinstance(value, PoolLease):
        return POOL_PREFIX + value.pool
    if isinstance(value, SliceRequest):
        return f"{'waiter' if value.waiter else 'request'}-{digest(f'{value.set}/{value.holder}')}"
    return value.KIND


def micro_time(seconds: float) -> str:
    """Kubernetes rejects a MicroTime without exactly six digits, even on a whole second."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def encode(value: Stored) -> Json:
    raw = value.origin.raw if value.origin else {}
    metadata = {**raw.get("metadata", {}), "name": name_of(value)}
    metadata.pop("managedFields", None)
    if value.origin:
        # Without the uid, a PUT would bring a deleted Lease back to life.
        metadata |= {"uid": value.origin.uid, "resourceVersion": value.origin.version}
    labels = metadata["labels"] = {**metadata.get("labels", {}), KIND_LABEL: value.KIND}
    text = json.dumps(_updated(_document(raw) or {}, value), separators=(",", ":"))
    if not isinstance(value, Leased):
        return {**raw, "metadata": metadata, "data": {**raw.get("data", {}), _DATA: text}}

    metadata["annotations"] = {**metadata.get("annotations", {}), _ANNOTATION: text}
    labels[HOLDER_LABEL] = digest(value.holder) if value.holder else ""
    if not isinstance(value, Writer):
        labels[SET_LABEL] = value.set
    spec = {
        **raw.get("spec", {}),
        "holderIdentity": value.holder,
        "renewTime": micro_time(value.renewed) if value.renewed else None,
        "leaseDurationSeconds": math.ceil(value.duration) or None,
    }
    return {**raw, "metadata": metadata, "spec": spec}


def decode(kind: type[Value], raw: Json) -> Value:
    """Raises `FleetError` for what a later release wrote, or what cannot be read at all."""
    metadata = raw["metadata"]
    where = f"{metadata.get('namespace')}/{metadata['name']}"
    document = _document(raw)
    if document is None or not isinstance(document.get("format"), int):
        raise FleetError(f"{where} is damaged; delete it and run `pulumi up`")
    if document["format"] > kind.NEWEST_FORMAT:
        raise FleetError(
            f"{where} has format {document['format']}, and this release reads format "
            f"{kind.NEWEST_FORMAT}; upgrade tpu-pools"
        )
    if issubclass(kind, Leased):
        spec = raw.get("spec", {})
        renewed = spec.get("renewTime")
        document |= {
            "holder": spec.get("holderIdentity") or None,
            "renewed": datetime.fromisoformat(renewed).timestamp() if renewed else 0.0,
            "duration": spec.get("leaseDurationSeconds") or 0,
        }
    try:
        value: Any = _record(document) if kind is Record else msgspec.convert(document, kind)
    except (msgspec.ValidationError, SpecError, KeyError) as error:
        raise FleetError(f"cannot read {where}; upgrade tpu-pools ({error})") from None
    return dataclasses.replace(value, origin=_origin(raw))  # type: ignore[no-any-return]


def decode_pool_lease(raw: Json) -> PoolLease:
    """A lease that cannot be read gets a state that nobody knows, which counts as held."""
    try:
        return decode(PoolLease, raw)
    except FleetError:
        metadata = raw["metadata"]
        return PoolLease(
            pool=metadata["name"].removeprefix(POOL_PREFIX),
            set=metadata.get("labels", {}).get(SET_LABEL, ""),
            state="unreadable",
            origin=_origin(raw),
        )


def _origin(raw: Json) -> Origin:
    raw["metadata"].pop("managedFields", None)
    return Origin(raw["metadata"]["uid"], raw["metadata"]["resourceVersion"], raw)


def _document(raw: Mapping[str, Any]) -> Json | None:
    annotations = raw.get("metadata", {}).get("annotations", {})
    try:
        text = raw.get("data", {}).get(_DATA) or annotations.get(_ANNOTATION, "")
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:
        return None


def _updated(document: Json, value: Stored) -> Json:
    document = document | {"format": value.format}
    if isinstance(value, Record):
        return document | _record_fields(document, value)
    for field in dataclasses.fields(value):
        content = getattr(value, field.name)
        if field.name in ("origin", *_IN_LEASE_SPEC) or content == field.default:
            document.pop(field.name, None)
        else:
            document[field.name] = msgspec.to_builtins(content)
    return document


def _record(document: Json) -> Record:
    spec = FleetSpec.parse(document["spec"], stored=True)
    removed = {name: PoolSet.parse(last, stored=True) for name, last in document["removed"].items()}
    understood = {
        **{key: document[key] for key in ("format", "token", "closing")},
        "spec": spec.to_wire(),
        "removed": {name: last.to_wire() for name, last in removed.items()},
    }
    return Record(
        token=document["token"],
        spec=spec,
        removed=removed,
        closing=document["closing"],
        unknown_keys=tuple(_dropped(document, understood, "")),
    )


def _dropped(stored: object, read: object, path: str) -> Iterator[str]:
    """The paths of the keys in `stored` that reading it has lost."""
    if isinstance(stored, list):
        items = read if isinstance(read, list) else [read]
        for place, (item, kept) in enumerate(zip(stored, items, strict=False)):
            yield from _dropped(item, kept, f"{path}[{place}]")
    elif isinstance(stored, dict):
        for key, value in stored.items():
            at = f"{path}.{key}" if path else key
            if isinstance(read, dict) and key in read:
                yield from _dropped(value, read[key], at)
            elif value is not None and value != read:  # `{type: spot}` reads as `spot`.
                yield at


def _record_fields(old: Json, record: Record) -> Json:
    """A spec that reads the same as the stored one is left as it was written."""
    spec = record.spec.to_wire()
    if "spec" in old and FleetSpec.parse(old["spec"], stored=True).to_wire() == spec:
        spec = old["spec"]
    last = old.get("removed", {}) | old.get("spec", {}).get("sets", {})
    return {
        "token": record.token,
        "spec": spec,
        "removed": {
            name: last.get(name) or each.to_wire() for name, each in record.removed.items()
        },
        "closing": record.closing,
    }
