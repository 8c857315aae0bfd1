"""One fleet's connections to GKE and to Kubernetes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from tpu_pools.command import this_command
from tpu_pools.errors import SpecError, TpuPoolsError
from tpu_pools.gke import reading
from tpu_pools.gke.api import Gke
from tpu_pools.gke.auth import GoogleAuth, on_loopback
from tpu_pools.gke.endpoint import cluster_ca, control_plane
from tpu_pools.gke.wire import GoogleWire, Wire
from tpu_pools.kube.api import KubeApi
from tpu_pools.kube.store import FleetStore
from tpu_pools.kube.transport import HttpTransport, Transport
from tpu_pools.model.stored.record import Record
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.cluster import Cluster
from tpu_pools.spec.fleet import FleetSpec

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

_DESCRIPTION_LIFETIME = 600.0


class Cloud:
    """Connects on first use. Tests can pass a `wire` and a `transport` of their own."""

    def __init__(
        self,
        fleet: str,
        cluster: Cluster,
        credentials: "Credentials | None" = None,
        *,
        wire: Wire | None = None,
        transport: Transport | None = None,
        command: str | None = None,
    ) -> None:
        self.fleet, self.cluster, self._command = fleet, cluster, command or this_command()
        self._auth = GoogleAuth(credentials, loopback=on_loopback(cluster))
        self.gke = Gke(cluster, wire or GoogleWire(cluster, self._auth))
        self._store = FleetStore(KubeApi(transport), fleet, self._command) if transport else None
        self.description: tuple[float, reading.Json] | None = None
        """The cluster as GKE last described it, and when, in the event loop's time."""
        self._versions: tuple[object, tuple[str, ...]] = None, ()
        """What GKE's valid versions were last read for, and those versions."""
        self._connecting = asyncio.Lock()

    async def record(self) -> Record | None:
        return (await (await self.store()).documents()).record

    async def store(self) -> FleetStore:
        """The fleet's store. KUBECONFIG is ignored: the wrong cluster would show all pools idle."""
        async with self._connecting:
            if self._store is None:
                if path := self.cluster.kubeconfig:
                    transport = HttpTransport.from_kubeconfig(path, self.cluster.context)
                else:
                    async with self._described() as cluster:
                        plane = control_plane(cluster, self.cluster.control_plane)
                    transport = HttpTransport.to(plane.url, plane.ca, self._auth)
                self._store = FleetStore(KubeApi(transport), self.fleet, self._command)
            return self._store

    async def traits(self, *specs: FleetSpec) -> ClusterTraits:
        """The cluster's traits, with GKE's valid versions if a set names a version."""
        named = {it.version for spec in specs for it in spec.sets.values()} - {""}
        async with self._described() as cluster:
            if self.cluster.kubeconfig:
                self._check_kubeconfig(cluster)
            if named and self._versions[0] != (wanted := (named, self.description)):
                self._versions = wanted, await self.gke.valid_versions(cluster)
            return replace(reading.traits(cluster), valid_versions=self._versions[1])

    @asynccontextmanager
    async def _described(self) -> AsyncIterator[reading.Json]:
        """The cluster's cached description. An error in the block drops it, as it may be stale."""
        now = asyncio.get_running_loop().time()
        if self.description is None or now >= self.description[0] + _DESCRIPTION_LIFETIME:
            self.description = now, await self.gke.describe()
        try:
            yield self.description[1]
        except TpuPoolsError:
            self.description = None
            raise

    def _check_kubeconfig(self, cluster: reading.Json) -> None:
        transport = self._store and self._store.api.transport
        theirs = transport.ca if isinstance(transport, HttpTransport) else None
        ours = cluster_ca(cluster).strip()
        if theirs and ours and not (ours in theirs or theirs.strip() in ours):
            raise SpecError.at(
                "cluster.kubeconfig",
                f"{self.cluster.kubeconfig} trusts another cluster than {self.cluster.path}, so "
                "every pool would look idle. Name the right `context`, or leave `kubeconfig` out.",
            )

    async def aclose(self) -> None:
        await self.gke.wire.aclose()
        if self._store:
            await self._store.caches.aclose()
            await self._store.api.transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
