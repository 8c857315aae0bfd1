"""The doctor's checks of the cluster, and the order of all that needs the cloud."""

from collections.abc import AsyncIterator, Iterator, Mapping

from tpu_pools.cli.doctor.capacity import check_reservations, check_workload_policies
from tpu_pools.cli.doctor.findings import Check, Finding
from tpu_pools.cli.doctor.kubernetes import KUBERNETES, check_kubernetes
from tpu_pools.cli.doctor.local import is_older
from tpu_pools.errors import CloudError, ClusterNotFound, PermissionDenied
from tpu_pools.gke import reading
from tpu_pools.gke.sign_in import TOKEN_VARIABLE
from tpu_pools.model.snapshot import Pool
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec

CREDENTIALS, CLUSTER = Check("credentials"), Check("cluster")
VERSION, ZONES = Check("version"), Check("zones")


async def check_cloud(spec: FleetSpec, parts: FoundationSpec) -> list[Finding]:
    async with Cloud(spec.fleet, spec.cluster) as cloud:
        return [*_zones(spec), *[finding async for finding in _in_order(cloud, spec, parts)]]


async def _in_order(cloud: Cloud, spec: FleetSpec, parts: FoundationSpec) -> AsyncIterator[Finding]:
    where, pools = spec.cluster, dict[str, Pool]()
    try:
        cluster = await cloud.gke.describe()
    except ClusterNotFound:
        if parts.cluster:
            yield CLUSTER.ok(f"the foundation will create {where.path}")
        else:
            listing = f"`gcloud container clusters list --project {where.project}`"
            fix = f"Compare `cluster` with {listing}, or turn on foundation.cluster."
            yield CLUSTER.failed(f"there is no {where.path}", fix)
        yield KUBERNETES.skipped("there is no cluster to ask")
    except CloudError as error:
        yield _no_answer(error, where.project)
        yield CLUSTER.skipped("the cluster, Kubernetes and capacity, until GKE answers")
        return
    else:
        try:
            pools = await cloud.gke.pools(lambda _: True)
            yield CREDENTIALS.ok("GKE lets them read the cluster and its pools")
        except CloudError as error:
            yield _no_answer(error, where.project)
        for finding in (*_cluster(cluster, spec, parts), *_versions(cluster, spec)):
            yield finding
        for finding in await check_kubernetes(cloud, parts):
            yield finding
    for finding in await _capacity(cloud, spec, parts, pools):
        yield finding


async def _capacity(
    cloud: Cloud, spec: FleetSpec, parts: FoundationSpec, pools: Mapping[str, Pool]
) -> list[Finding]:
    reservations = await check_reservations(cloud.gke, spec, pools)
    return reservations + await check_workload_policies(cloud.gke, spec, parts)


def _no_answer(error: CloudError, project: str) -> Finding:
    if not isinstance(error, PermissionDenied):
        return CLUSTER.failed(str(error), "Check the network, any proxy, and `cluster`.")
    return CREDENTIALS.failed(
        str(error),
        f"Run `gcloud auth application-default login`, or set {TOKEN_VARIABLE}, as someone with"
        f" container.clusters.get and container.operations.list in {project}.",
    )


def _cluster(cluster: reading.Json, spec: FleetSpec, parts: FoundationSpec) -> Iterator[Finding]:
    where, status = spec.cluster, cluster.get("status")
    named = f"{where.name} --project {where.project} --location {where.location}"
    if cluster.get("autopilot", {}).get("enabled"):
        yield CLUSTER.failed(
            f"{where.path} is an Autopilot cluster, whose pools only GKE makes",
            "Use a Standard cluster.",
        )
    elif status in ("RUNNING", "RECONCILING"):
        yield CLUSTER.ok(f"{where.path} is {status}")
    else:
        fix = f"Wait, or see why with `gcloud container clusters describe {named}`."
        yield CLUSTER.failed(f"{where.path} is {status}", fix)
    if parts.autoscaler and not reading.traits(cluster).workload_identity:
        yield CLUSTER.failed(
            "the autoscaler needs Workload Identity, which is off",
            f"Run `gcloud container clusters update {named}"
            f" --workload-pool {where.project}.svc.id.goog`.",
        )


def _versions(cluster: reading.Json, spec: FleetSpec) -> Iterator[Finding]:
    version = cluster.get("currentMasterVersion", "unknown")
    for generation in sorted({each.shape.generation for each in spec.sets.values()}):
        least = GENERATIONS[generation].min_gke_version
        detail = f"{generation} needs GKE {least}, and the cluster has {version}"
        if is_older(version, least):
            fix = f"Run `gcloud container clusters upgrade {spec.cluster.name} --master`."
            yield VERSION.failed(detail, fix)
        else:
            yield VERSION.ok(detail)


def _zones(spec: FleetSpec) -> Iterator[Finding]:
    """A reservation shows by existing that its zone has the chips."""
    for name, each in spec.sets.items():
        generation = GENERATIONS[each.shape.generation]
        zones = {offer.zone for offer in spec.offers(name) if offer.reservation is None}
        for zone in sorted(zones.difference(generation.zones)):
            yield ZONES.warning(
                f"set {name}: {generation.name} is not documented in {zone}",
                f"Unless you know that it is there, use one of {', '.join(generation.zones)}.",
            )
