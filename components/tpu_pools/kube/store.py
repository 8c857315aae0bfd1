"""The fleet's own objects, in its namespace. Every write is a compare-and-swap."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tpu_pools.errors import FleetError
from tpu_pools.kube import formats
from tpu_pools.kube.api import Conflict, Json, KubeApi, NotFound
from tpu_pools.kube.formats import KIND_LABEL, Value
from tpu_pools.model.stored.backoff import Notes
from tpu_pools.model.stored.base import Origin, Stored
from tpu_pools.model.stored.pins import Pins
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.model.stored.request import SliceRequest
from tpu_pools.model.stored.writer import Writer
from tpu_pools.spec.names import SET_LABEL, namespace

_SWAPS = 20


@dataclass(frozen=True)
class Documents:
    """Each is decoded when it is asked for, so one that cannot be read harms only its readers."""

    _found: Mapping[str, Json]
    _decoded: dict[str, Stored]
    """Validating 200 sets is the dearest part of a read, so it is done once per version."""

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


@dataclass(frozen=True)
class Leases:
    pools: dict[str, PoolLease]
    requests: list[SliceRequest]
    unreadable: list[str]
    """What is wrong with each request that is left out."""


def no_fleet(name: str) -> FleetError:
    return FleetError(
        f"there is no fleet {name} on this cluster; check the name, or run `pulumi up`"
    )


def select(set_name: str, holder: str | None = None) -> str:
    """A label selector for the leases and requests of one set, or of one holder in it."""
    selector = f"{SET_LABEL}={set_name}"
    return f"{selector},{formats.HOLDER_LABEL}={formats.digest(holder)}" if holder else selector


class FleetStore:
    def __init__(self, api: KubeApi, fleet: str) -> None:
        self.api = api
        self.fleet = fleet
        self.clock = api.clock
        self.namespace = namespace(fleet)
        self.config_maps_path = f"/api/v1/namespaces/{self.namespace}/configmaps"
        self.leases_path = f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases"
        self._decoded: dict[str, Stored] = {}

    async def writer(self) -> Writer:
        raw = await self.api.get(f"{self.leases_path}/{Writer.KIND}")
        return formats.decode(Writer, raw) if raw else Writer()

    async def documents(self) -> Documents:
        found = {
            raw["metadata"]["name"]: raw
            for raw in await self.api.items(self.config_maps_path, labelSelector=KIND_LABEL)
        }
        return Documents(found, self._decoded)

    async def record(self) -> Record:
        if (record := (await self.documents()).record) is None:
            raise no_fleet(self.fleet)
        return record

    async def leases(self, selector: str = "") -> Leases:
        found = Leases({}, [], [])
        for raw in await self.api.items(self.leases_path, labelSelector=selector):
            if raw["metadata"]["name"].startswith(formats.POOL_PREFIX):
                lease = formats.decode_pool_lease(raw)
                found.pools[lease.pool] = lease
            elif raw["metadata"].get("labels", {}).get(KIND_LABEL) == SliceRequest.KIND:
                if "deletionTimestamp" in raw["metadata"]:
                    continue
                try:
                    found.requests.append(formats.decode(SliceRequest, raw))
                except FleetError as error:  # Any job can write one, so it must not stop the fleet.
                    found.unreadable.append(str(error))
        return found

    async def pool_lease(self, pool: str) -> PoolLease | None:
        raw = await self.api.get(f"{self.leases_path}/{formats.POOL_PREFIX}{pool}")
        return formats.decode_pool_lease(raw) if raw else None

    async def reread(self, value: Value) -> Value | None:
        raw = await self.api.get(self._path(value))
        return formats.decode(type(value), raw) if raw else None

    async def save(self, value: Value) -> Value:
        """Create the object, or replace exactly the version that was read. Raises `Conflict`."""
        body = formats.encode(value)
        if value.origin:
            raw = await self.api.write("PUT", self._path(value), body)
        else:
            raw = await self.api.write("POST", self._collection(value), body)
        return formats.decode(type(value), raw)

    async def save_anywhere(self, value: Value) -> Value:
        """`save`, first making the namespace if it is missing."""
        try:
            return await self.save(value)
        except NotFound:
            with suppress(Conflict):
                body = {"metadata": {"name": self.namespace}}
                await self.api.write("POST", "/api/v1/namespaces", body)
            return await self.save(value)

    async def remove(self, value: Stored) -> None:
        """Delete exactly the version that was read. Raises `Conflict` if it has changed since."""
        if value.origin:
            preconditions = {"uid": value.origin.uid, "resourceVersion": value.origin.version}
            with suppress(NotFound):
                await self.api.write("DELETE", self._path(value), {"preconditions": preconditions})

    async def change(
        self, lease: PoolLease, edit: Callable[[PoolLease], PoolLease | None]
    ) -> PoolLease | None:
        """Apply `edit` to a lease, reading it again after each lost swap.

        Returns None if the lease has gone, or if `edit` declines by returning None.
        """
        current: PoolLease | None = lease
        for _ in range(_SWAPS):
            if current is None or (edited := edit(current)) is None:
                return None
            try:
                return await self.save(edited)
            except Conflict:
                current = await self.pool_lease(lease.pool)
        raise Conflict(f"the lease of {lease.pool} keeps changing")

    def _collection(self, value: Stored) -> str:
        return self.leases_path if isinstance(value, formats.Leased) else self.config_maps_path

    def _path(self, value: Stored) -> str:
        return f"{self._collection(value)}/{formats.name_of(value)}"
