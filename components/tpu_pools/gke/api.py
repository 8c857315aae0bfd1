"""One cluster's corner of the GKE and Compute APIs."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import tenacity

from tpu_pools.errors import CloudError, PermissionDenied, Unavailable
from tpu_pools.gke import calls, reading
from tpu_pools.gke.errors import NotFound, error_for
from tpu_pools.gke.reading import Json
from tpu_pools.gke.wire import Api, Request, Wire
from tpu_pools.model.snapshot import Pool, ReservationUse
from tpu_pools.model.steps import Call, Create, Delete
from tpu_pools.spec.capacity import ReservationRef
from tpu_pools.spec.cluster import Cluster

_POOL_NAME = re.compile(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?")


@dataclass(frozen=True)
class Gke:
    """The reads and calls for one cluster. Reads are retried; calls are not."""

    cluster: Cluster
    wire: Wire

    async def describe(self) -> Json:
        return await self.read(self.cluster.path, "read the cluster")

    async def pools(
        self, needs_operations: Callable[[Json], bool] = lambda _: False
    ) -> dict[str, Pool]:
        return await self.with_operations(await self.list_pools(), needs_operations)

    async def list_pools(self) -> dict[str, Json]:
        """Every pool of the cluster, in one request."""
        listed = await self.read(f"{self.cluster.path}/nodePools", "list node pools")
        return {body["name"]: body for body in listed.get("nodePools", ())}

    async def get_pool(self, name: str) -> Json | None:
        """One pool's JSON, by a direct read, which settles what a list leaves in doubt."""
        if not _POOL_NAME.fullmatch(name):
            return None
        try:
            return await self.read(f"{self.cluster.path}/nodePools/{name}", f"read pool {name}")
        except NotFound:
            return None

    async def pool(self, name: str) -> Pool | None:
        body = await self.get_pool(name)
        return None if body is None else reading.pool(body, self.cluster.project, None)

    async def with_operations(
        self, bodies: Mapping[str, Json], needs_operations: Callable[[Json], bool]
    ) -> dict[str, Pool]:
        """Decode pools, with their operations if any pool needs them.

        The list of operations covers the whole project and cannot be filtered, so it is seldom
        read. It is read second, so that it is never older than the pools.
        """
        cluster, operations = self.cluster, None
        if any(map(needs_operations, bodies.values())):
            path = f"projects/{cluster.project}/locations/{cluster.location}/operations"
            listed = await self.read(path, "list operations")
            operations = reading.latest_operations(listed.get("operations", ()), cluster.name)
        return {name: reading.pool(it, cluster.project, operations) for name, it in bodies.items()}

    async def valid_versions(self, description: Json) -> tuple[str, ...]:
        """The node versions that the cluster can run, or none without container.clusters.list."""
        path = f"projects/{self.cluster.project}/locations/{self.cluster.location}/serverConfig"
        with suppress(PermissionDenied):
            config = await self.read(path, "list GKE's versions")
            return reading.valid_versions(config, description)
        return ()

    async def end_of_support(self, pools: Iterable[Pool], *, extended: bool) -> dict[str, str]:
        """Dates by minor version, from one pool of each. One that cannot be read is left out."""
        key = f"endOf{'Extended' if extended else 'Standard'}SupportTimestamp"
        dates = {}
        for minor, name in {pool.minor_version: pool.node_pool for pool in pools}.items():
            path = f"{self.cluster.path}/nodePools/{name}:fetchNodePoolUpgradeInfo"
            with suppress(CloudError):
                if date := (await self.read(path, "read upgrade info")).get(key):
                    dates[minor] = date[:10]
        return dates

    async def reservation(self, ref: ReservationRef, zone: str) -> ReservationUse:
        try:
            return reading.reservation(await self.describe_reservation(ref, zone))
        except NotFound:
            return ReservationUse(0, 0, f"there is no reservation {ref.name} in {zone}")
        except PermissionDenied as error:
            raise PermissionDenied(
                f"{error}. Grant compute.reservations.get, or give the reservation an alias with "
                "a budget in `chips`."
            ) from None

    async def describe_reservation(self, ref: ReservationRef, zone: str) -> Json:
        project = ref.project or self.cluster.project
        path = f"projects/{project}/zones/{zone}/reservations/{ref.name}"
        return await self.read(path, f"read reservation {ref.name}", "compute/v1")

    async def resource_policy(self, name: str) -> Json:
        path = f"projects/{self.cluster.project}/regions/{self.cluster.region}/resourcePolicies"
        return await self.read(f"{path}/{name}", f"read workload policy {name}", "compute/v1")

    async def send(self, pool: str, call: Call, deadline: float) -> None:
        """Start an operation. There is no retry: the next round reads the pool first."""
        doing = f"{type(call).__name__.lower()} {pool}"
        reply = await self.wire.write(calls.on_pool(self.cluster, pool, call), deadline)
        try:
            reply.checked(doing)
        except NotFound as error:
            if isinstance(call, Create):  # Its body names something that does not exist.
                raise error_for(400, reply.message, doing) from None
            if not isinstance(call, Delete):
                raise Unavailable(str(error)) from None

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(Unavailable),
        wait=tenacity.wait_random_exponential(multiplier=0.2, max=2),
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    async def read(self, path: str, doing: str, api: Api = "v1", method: str = "GET") -> Json:
        return (await self.wire.read(Request(method, path, None, api))).checked(doing)
