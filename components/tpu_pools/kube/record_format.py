"""The record's JSON document."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from tpu_pools.errors import SpecError
from tpu_pools.kube.api import Json
from tpu_pools.model.stored.record import Record
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.values import clipped, segment


class _Core(msgspec.Struct):
    """The fields without which nothing can be made of a record."""

    token: str
    spec: dict[str, Any]


class _Whole(_Core):
    removed: dict[str, Any]
    closing: bool


def read_record(document: Json, where: str) -> Record:
    """Decode a record. A damaged one keeps its sound sets, so that their jobs can go on."""
    try:
        return _whole(document)
    except (msgspec.ValidationError, SpecError) as error:
        how = str(error.problems[0] if isinstance(error, SpecError) else error)
        damage = f"{where} is damaged ({clipped(how, 200)}); `pulumi up` writes it afresh"
        return replace(_salvaged(document), damage=damage)


def _whole(document: Json) -> Record:
    found = msgspec.convert(document, _Whole)
    spec = FleetSpec.parse(found.spec, stored=True)
    removed = {name: PoolSet.parse(last, stored=True) for name, last in found.removed.items()}
    understood = {
        **{key: document[key] for key in ("format", "token", "closing")},
        "spec": spec.to_wire(),
        "removed": {name: last.to_wire() for name, last in removed.items()},
    }
    return Record(
        token=found.token,
        spec=spec,
        removed=removed,
        closing=found.closing,
        unknown_keys=tuple(_dropped(document, understood, "")),
    )


def _salvaged(document: Json) -> Record:
    found = msgspec.convert(document, _Core)
    sets = msgspec.convert(found.spec.get("sets") or {}, Json)
    try:
        spec = FleetSpec.parse(found.spec, stored=True)
    except SpecError as error:
        faulty = {tuple(problem.path.split(".")[:2]) for problem in error.problems}
        sound = {name: it for name, it in sets.items() if ("sets", segment(name)) not in faulty}
        spec = FleetSpec.parse(found.spec | {"sets": sound}, stored=True)
    return Record(token=found.token, spec=spec, closing=document.get("closing") is True)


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


def record_fields(old: Json, record: Record) -> Json:
    """The record's fields to store. A spec that reads the same stays as it was written."""
    spec, last = record.spec.to_wire(), {}
    with suppress(msgspec.ValidationError, SpecError):  # There is none, or it is damaged.
        if _whole(old).spec.to_wire() == spec:
            spec = old["spec"]
        last = old["removed"] | old["spec"].get("sets", {})
    return {
        "token": record.token,
        "spec": spec,
        "removed": {name: last.get(name) or it.to_wire() for name, it in record.removed.items()},
        "closing": record.closing,
    }
