"""Where history and usage are kept: the ledger, and two rings of ConfigMaps behind it.

Only what the stored ledger already holds is copied to a ring, and the next ledger drops it. So a
copy can be repeated, by anyone, and nothing is lost or counted twice.
"""

import base64
import dataclasses
import gzip
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from tpu_pools.kube.api import Conflict, Json
from tpu_pools.kube.formats import LaterFormat
from tpu_pools.kube.migrations import ledger_of_format_1
from tpu_pools.kube.source import Source, listed
from tpu_pools.kube.store import FleetStore
from tpu_pools.model.stored.base import Origin
from tpu_pools.model.stored.ledger import DAY, Days, HistoryEvent, Ledger, date_of

Document = TypeVar("Document")
LABEL = "tpu-pools/log"
"""These objects' label. It is not `tpu-pools/kind`, so that lists of the others skip them."""
SEGMENT, SEGMENTS, MONTHS = 500, 200, 14
_HISTORY, _USAGE, _KEY = "history", "usage", "state.json.gz"
_UNTIL = "tpu-pools/until"
_GZIP, _LARGEST = 16 + zlib.MAX_WBITS, 2**27
"""A ConfigMap can unpack to a gigabyte. What is cut off at this size counts as damaged."""


class _Versioned(msgspec.Struct):
    format: int


class _Segment(msgspec.Struct):
    number: int
    events: list[HistoryEvent]


class _Month(msgspec.Struct):
    month: int
    days: Days


class Archive:
    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self.ledger_source = self._source(Ledger.KIND)
        self._last = Ledger()

    async def ledger(self, *, cached: bool = False) -> Ledger:
        """The stored ledger, or an empty one if it is missing or damaged."""
        store, source = self._store, self.ledger_source
        found = await (store.caches.read(source) if cached else listed(store.api, source))
        raw = next((it for it in found if it["metadata"]["name"] == Ledger.KIND), None)
        if raw is None:
            return Ledger()
        if (origin := dataclasses.replace(Origin.of(raw), raw={})) != self._last.origin:
            self._last = dataclasses.replace(_decoded(raw, Ledger) or Ledger(), origin=origin)
        return self._last

    async def save(self, old: Ledger, new: Ledger) -> None:
        """Replace `old` by `new`, which extends it. Raises `Conflict` unless `old` is stored."""
        full = len(old.events) // SEGMENT
        for place in range(full):
            number, events = old.segments + place, old.events[place * SEGMENT :][:SEGMENT]
            body = _config_map(_HISTORY, number % SEGMENTS, _Segment(number, list(events)))
            body["metadata"]["annotations"] = {_UNTIL: f"{max(it.time for it in events) + 1:.0f}"}
            await self._overwrite(body)
        closed = {day: rows for day, rows in old.days.items() if day < old.at // DAY}
        await self._archive(closed)
        new = dataclasses.replace(
            new,
            events=new.events[full * SEGMENT :],
            segments=old.segments + full,
            days={day: rows for day, rows in new.days.items() if day not in closed},
            origin=None,
        )
        await self._swap(_config_map(Ledger.KIND, None, new), old.origin)

    async def events(self, ledger: Ledger, since: float) -> list[HistoryEvent]:
        """The events that are older than the ledger's own. Some may be from before `since`."""
        segments = []
        for raw in await listed(self._store.api, self._source(_HISTORY)):
            until = raw["metadata"].get("annotations", {}).get(_UNTIL, "")
            if not (until.isdecimal() and float(until) < since):
                segments.append(_decoded(raw, _Segment))
        found = sorted(filter(None, segments), key=lambda it: it.number)
        return [event for it in found if it.number < ledger.segments for event in it.events]

    async def days(self) -> Days:
        """The usage of the days that the ledger has closed."""
        months = (_decoded(raw, _Month) for raw in await self._months())
        return {day: rows for it in months if it for day, rows in it.days.items()}

    async def _archive(self, days: Days) -> None:
        stored = {raw["metadata"]["name"]: raw for raw in await self._months()} if days else {}
        for month in sorted(set(map(_month_of, days)))[-MONTHS:]:
            raw = stored.get(f"{_USAGE}-{month % MONTHS}")
            before = _decoded(raw, _Month) if raw else None
            kept = before.days if before and before.month == month else {}
            added = {day: rows for day, rows in days.items() if _month_of(day) == month}
            body = _config_map(_USAGE, month % MONTHS, _Month(month, {**kept, **added}))
            await self._swap(body, Origin.of(raw) if raw else None)

    async def _months(self) -> Sequence[Json]:
        return await listed(self._store.api, self._source(_USAGE))

    def _source(self, kind: str) -> Source[Json]:
        return self._store.config_maps.where(LABEL, kind)

    async def _swap(self, body: Json, origin: Origin | None) -> None:
        api, path, metadata = self._store.api, self._store.config_maps_path, body["metadata"]
        if origin is None:
            await api.write("POST", path, body)
        else:
            metadata |= {"uid": origin.uid, "resourceVersion": origin.version}
            await api.write("PUT", f"{path}/{metadata['name']}", body)

    async def _overwrite(self, body: Json) -> None:
        api, path = self._store.api, self._store.config_maps_path
        try:
            await api.write("POST", path, body)
        except Conflict:
            await api.write("PUT", f"{path}/{body['metadata']['name']}", body)


def _month_of(day: int) -> int:
    when = date_of(day)
    return 12 * when.year + when.month - 1


def _config_map(kind: str, slot: int | None, content: Any) -> Json:
    document = {"format": Ledger.NEWEST_FORMAT} | msgspec.to_builtins(content)
    packed = gzip.compress(msgspec.json.encode(document), compresslevel=3, mtime=0)
    return {
        "metadata": {"name": kind if slot is None else f"{kind}-{slot}", "labels": {LABEL: kind}},
        "binaryData": {_KEY: base64.b64encode(packed).decode()},
    }


def _decoded(raw: Json, kind: type[Document]) -> Document | None:
    with suppress(KeyError, TypeError, ValueError, RecursionError, zlib.error, msgspec.DecodeError):
        packed = base64.b64decode(raw["binaryData"][_KEY])
        text = zlib.decompressobj(_GZIP).decompress(packed, _LARGEST)
        if (found := msgspec.json.decode(text, type=_Versioned).format) > Ledger.NEWEST_FORMAT:
            raise LaterFormat(f"{raw['metadata']['name']} has format {found}; upgrade tpu-pools")
        if found == 1 and kind is Ledger:
            migrated = ledger_of_format_1(msgspec.json.decode(text))
            return msgspec.convert(migrated, kind, str_keys=True)
        return msgspec.json.decode(text, type=kind)
    return None
