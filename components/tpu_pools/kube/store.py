"""The fleet's own objects, and its jobs' asks. Every write is a compare-and-swap."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from tpu_pools.errors import FleetError
from tpu_pools.kube import formats
from tpu_pools.kube.api import Conflict, Json, KubeApi, NotFound
from tpu_pools.kube.caches import Caches
from tpu_pools.kube.formats import KIND_LABEL, Value
from tpu_pools.kube.identity import Caller
from tpu_pools.kube.retry_on_conflict import retry_on_conflict
from tpu_pools.kube.source import Identity, Source, listed
from tpu_pools.model.snapshot import Snapshot, WatchSpan
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.base import Origin, Stored
from tpu_pools.model.stored.granter import Granter
from tpu_pools.model.stored.heartbeat import Heartbeat
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.writer import Writer
from tpu_pools.spec.names import SET_LABEL, asks_namespace, is_relayed, namespace
from tpu_pools.together import together

_LEASES = "/apis/coordination.k8s.io/v1/namespaces"


@dataclass(frozen=True)
class Documents:
    """The record, notes and pins. Each is decoded on use, so a bad one harms only its readers."""

    _found: Mapping[str, Json]
    _decoded: dict[str, Stored]
    """The last decoded values. Validating 200 sets is costly, so it is done once per version."""

    @property
    def record(self) -> Record | None:
        return self._read(Record, formats.decode)

    @property
    def notes(self) -> Notes:
        return self._read(Notes, formats.decode_or_empty) or Notes()

    @property
    def pins(self) -> Pins:
        return self._read(Pins, formats.decode_or_empty) or Pins()

    def _read(
        self, kind: type[Value], decode: Callable[[type[Value], Json], Value]
    ) -> Value | None:
        if (raw := self._found.get(kind.KIND)) is None:
            return None
        last, version = self._decoded.get(kind.KIND), Origin.of(raw)
        if not (isinstance(last, kind) and last.origin == version):
            last = self._decoded[kind.KIND] = decode(kind, raw)
        return last


LeaseItem = PoolLease | AskLease | Heartbeat | Granter | Json | str
"""A decoded Lease. The writer stays JSON, which few readers need; a string is an error."""


@dataclass(frozen=True)
class Leases:
    """One reading of the fleet's Leases and asks, by kind."""

    pools: dict[str, PoolLease]
    asks: list[AskLease]
    heartbeats: list[Heartbeat]
    unreadable: list[str]
    """What is wrong with each ask or heartbeat that is left out."""
    granter: Granter
    _writer: Json | None
    contact: WatchSpan

    @classmethod
    def of(cls, items: Sequence[LeaseItem], contact: WatchSpan) -> "Leases":
        return cls(
            {it.pool: it for it in items if isinstance(it, PoolLease)},
            [it for it in items if isinstance(it, AskLease)],
            [it for it in items if isinstance(it, Heartbeat)],
            [it for it in items if isinstance(it, str)],
            next((it for it in items if isinstance(it, Granter)), Granter()),
            next((it for it in items if isinstance(it, dict)), None),
            contact,
        )

    @property
    def writer(self) -> Writer:
        return formats.decode(Writer, self._writer) if self._writer else Writer()

    def snapshot(self, now: float, record: Record | None) -> Snapshot:
        return Snapshot(
            now=now,
            record=record,
            watched=self.contact,
            leases=self.pools,
            asks=self.asks,
            granter=self.granter,
            heartbeats=self.heartbeats,
        )


def _identity(raw: Json) -> Identity:
    metadata = raw["metadata"]
    return Identity(metadata["name"], metadata["resourceVersion"], metadata.get("labels", {}))


def _read_document(raw: Json) -> tuple[Identity, Json]:
    raw["metadata"].pop("managedFields", None)
    return _identity(raw), raw


def _read_lease(raw: Json) -> tuple[Identity, LeaseItem | None]:
    identity = _identity(raw)
    if identity.key.startswith(formats.POOL_PREFIX):
        return identity, formats.decode_pool_lease(raw)
    if identity.key == Writer.KIND:
        return _read_document(raw)
    if identity.key == Granter.KIND:
        return identity, formats.decode_or_empty(Granter, raw)
    kind = {it.KIND: it for it in (AskLease, Heartbeat)}.get(identity.labels.get(KIND_LABEL, ""))
    try:
        return identity, kind and formats.decode(kind, raw)  # type: ignore[return-value]
    except FleetError as error:
        return identity, str(error)


def _read_ask(raw: Json) -> tuple[Identity, LeaseItem]:
    try:
        return _identity(raw), formats.decode_ask(raw)
    except FleetError as error:  # Any job can write one, so it must not stop the fleet.
        return _identity(raw), str(error)


def _without_renewals(item: LeaseItem) -> object:
    return replace(item, renewed=0) if isinstance(item, AskLease | Heartbeat | Granter) else item


def no_fleet(name: str) -> FleetError:
    return FleetError(
        f"there is no fleet {name} on this cluster; check the name, or run `pulumi up`"
    )


class FleetStore:
    """Reads and writes the objects in a fleet's two namespaces."""

    def __init__(self, api: KubeApi, fleet: str, command: str | None = None) -> None:
        self.api = api
        self.fleet = fleet
        self.clock = api.clock
        self.namespace = namespace(fleet)
        self.config_maps_path = f"/api/v1/namespaces/{self.namespace}/configmaps"
        self.leases_path = f"{_LEASES}/{self.namespace}/leases"
        self.asks_path = f"{_LEASES}/{asks_namespace(fleet)}/leases"
        self.caller = Caller(api, command)
        self.caches = Caches(api)
        self.config_maps = Source(self.config_maps_path, dict, _read_document)
        self.lease_source = Source(self.leases_path, dict, _read_lease, _without_renewals)
        self.ask_source = Source(self.asks_path, dict, _read_ask, _without_renewals)
        self._decoded: dict[str, Stored] = {}

    def document_source(self, *kinds: type[Stored]) -> Source[Json]:
        names = (kind.KIND for kind in kinds or (Record, Notes, Pins))
        return self.config_maps.where(KIND_LABEL, *names)

    async def writer(self) -> Writer:
        raw = await self.api.get(f"{self.leases_path}/{Writer.KIND}")
        return formats.decode(Writer, raw) if raw else Writer()

    async def documents(self, *kinds: type[Stored], cached: bool = False) -> Documents:
        source = self.document_source(*kinds)
        found = await (self.caches.read(source) if cached else listed(self.api, source))
        return Documents({raw["metadata"]["name"]: raw for raw in found}, self._decoded)

    async def record(self) -> Record:
        if (record := (await self.documents(Record)).record) is None:
            raise no_fleet(self.fleet)
        return record

    async def leases(self, set_name: str | None = None, *, cached: bool = False) -> Leases:
        """The Leases and asks of a set, or all. `cached` allows an answer from open caches."""
        sources = [self.lease_source, self.ask_source]
        sources = [it.where(SET_LABEL, set_name) for it in sources] if set_name else sources
        read = self.caches.read if cached else partial(listed, self.api)
        async with together() as group:
            asks = group.create_task(read(sources[1]))
            found = await read(sources[0])
        now = WatchSpan(self.clock.latest())
        contacts = (self.caches.contact(source) or now for source in sources)
        return Leases.of([*found, *asks.result()], max(contacts, key=lambda it: it.since))

    async def servers(self) -> Leases:
        """The Leases that say who serves the fleet: the heartbeats and the granter."""
        source = self.lease_source.where(KIND_LABEL, Heartbeat.KIND, Granter.KIND)
        return Leases.of(await listed(self.api, source), WatchSpan())

    async def reread(self, value: Value) -> Value | None:
        """Read an object afresh. A damaged ask comes back as `value`, done and with `damage`."""
        if (raw := await self.api.get(self._path(value))) is None:
            return None
        try:
            return self._decode(value, raw)
        except FleetError as error:
            if not isinstance(value, AskLease):
                raise
            return replace(value, origin=Origin.of(raw), damage=str(error), done=True, has=None)

    async def save(self, value: Value) -> Value:
        """Create the object, or replace exactly the version that was read. Raises `Conflict`."""
        if isinstance(value, PoolLease) and value.signed("anyone") is not value:
            value = cast(Value, value.signed(await self.caller.actor()))
        body = formats.encode(value)
        if value.origin:
            raw = await self.api.write("PUT", self._path(value), body)
        else:
            raw = await self.api.write("POST", self._collection(value), body)
        return self._decode(value, raw)

    async def save_with_namespace(self, value: Value) -> Value:
        """`save`, first making the namespace if it is missing."""
        try:
            return await self.save(value)
        except NotFound:
            if value.origin:
                raise
        with suppress(Conflict):
            body = {"metadata": {"name": self._collection(value).split("/")[-2]}}
            await self.api.write("POST", "/api/v1/namespaces", body)
        return await self.save(value)

    async def remove(self, value: Stored) -> None:
        """Delete exactly the version that was read. Raises `Conflict` if it has changed since."""
        if value.origin:
            preconditions = {"uid": value.origin.uid, "resourceVersion": value.origin.version}
            with suppress(NotFound):
                await self.api.write("DELETE", self._path(value), {"preconditions": preconditions})

    async def change(self, known: Value, edit: Callable[[Value], Value | None]) -> Value | None:
        """Apply `edit` and save, again on conflict. None if it is gone, or `edit` gives None."""

        async def attempt(is_repeat: bool) -> Value | None:
            found = await self.reread(known) if is_repeat or not known.origin else known
            edited = found and edit(found)
            return edited and await self.save(edited)

        return await retry_on_conflict(attempt)

    def _decode(self, like: Value, raw: Json) -> Value:
        if isinstance(like, PoolLease):
            return cast(Value, formats.decode_pool_lease(raw))
        is_ask = self._collection(like) == self.asks_path
        return cast(Value, formats.decode_ask(raw)) if is_ask else formats.decode(type(like), raw)

    def _collection(self, value: Stored) -> str:
        if isinstance(value, AskLease) and value.serial and not is_relayed(value.holder):
            return self.asks_path
        return self.leases_path if isinstance(value, formats.KeptInLease) else self.config_maps_path

    def _path(self, value: Stored) -> str:
        return f"{self._collection(value)}/{formats.name_of(value)}"
