"""The doctor's checks of the cluster, and the order of all that needs the cloud."""

from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace

from tpu_pools.cli.doctor.capacity import check_reservations, check_workload_policies, is_ours
from tpu_pools.cli.doctor.findings import Check, Finding
from tpu_pools.cli.doctor.kubernetes import KUBERNETES, check_kubernetes
from tpu_pools.cli.doctor.upgrades import check_repairs, check_support, check_upgrades
from tpu_pools.errors import CloudError, ClusterNotFound, PermissionDenied
from tpu_pools.gke import groups, reading
from tpu_pools.gke.api import Gke
from tpu_pools.gke.auth import stack_credentials
from tpu_pools.gke.sign_in import TOKEN_VARIABLE
from tpu_pools.model.snapshot import Pool
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.shared_pools import with_slices
from tpu_pools.resources.foundation.identities import SHARED_POOL_PERMISSIONS
from tpu_pools.spec.body import ClusterTraits
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.cluster_checks import cluster_problems, version_problem
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.pool_set import PoolSet
from tpu_pools.spec.versions import is_older

CREDENTIALS, CLUSTER = Check("credentials"), Check("cluster")
VERSION, ZONES = Check("version"), Check("zones")
GROUPS = Check("instance groups")

_FLEX_START_SINCE = "1.33.0-gke.1712000"
_SINGLE_HOST_TPU7X_SINCE = "1.34.1-gke.1829001"
"""Before it, GKE makes such a pool and then refuses its pods."""


async def check_cloud(
    spec: FleetSpec, parts: FoundationSpec, google: Mapping[str, str]
) -> list[Finding]:
    """`google` has the stack's `gcp:` keys, so that it is the rights of `up` that are checked."""
    findings = [*_zones(spec), *check_repairs(spec)]
    try:
        credentials = stack_credentials(google, spec.cluster)
    except CloudError as error:
        return [*findings, CREDENTIALS.failed(str(error), "Mend the stack's gcp: keys.")]
    async with Cloud(spec.fleet, spec.cluster, credentials) as cloud:
        return findings + [finding async for finding in _in_order(cloud, spec, parts)]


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
            for finding in await _upkeep(cloud.gke, spec, cluster, pools):
                yield finding
            if spec.shares_pools:
                yield await _instance_groups(cloud.gke, pools)
            pools = await with_slices(cloud, pools, [spec], {}, only_reads=True)
        except CloudError as error:
            yield _no_answer(error, where.project)
        for finding in (*_cluster(cluster, spec, parts), *_versions(cluster, spec)):
            yield finding
        for finding in await check_kubernetes(cloud, spec, parts):
            yield finding
    for finding in await _capacity(cloud, spec, parts, pools):
        yield finding


async def _upkeep(
    gke: Gke, spec: FleetSpec, cluster: reading.Json, pools: Mapping[str, Pool]
) -> list[Finding]:
    traits = replace(reading.traits(cluster), valid_versions=await gke.valid_versions(cluster))
    support = await check_support(gke, [it for it in pools.values() if is_ours(spec, it)], traits)
    return [*check_upgrades(spec, pools), *support, *_named_versions(spec, traits)]


async def _instance_groups(gke: Gke, pools: Mapping[str, Pool]) -> Finding:
    """The group of any pool will do. Only a write would show the right to change one."""
    if (pool := next((it for it in pools.values() if it.groups), None)) is None:
        return GROUPS.skipped("the cluster has no pool yet")
    try:
        await groups.slices_of(gke, pool)
    except PermissionDenied as error:
        needed = ", ".join(SHARED_POOL_PERMISSIONS)
        return GROUPS.failed(str(error), f"Grant {needed}, which slicesPerPool needs.")
    return GROUPS.ok("Compute lets them list a pool's VMs, as slicesPerPool needs")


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
    traits = reading.traits(cluster)
    if traits.routes_based:
        yield CLUSTER.warning(
            "it is routes-based, so each node takes 256 pod addresses and one of the VPC's routes",
            "Check that both suffice for the sets' maximums, or use a VPC-native cluster.",
        )
    if cluster.get("autoscaling", {}).get("enableNodeAutoprovisioning"):
        yield CLUSTER.warning(
            "node auto-provisioning is on, so GKE may buy a second slice for the same pending pods",
            "Take the TPU limits out of its resource limits, or run `gcloud container clusters"
            f" update {named} --no-enable-autoprovisioning`.",
        )
    for problem in cluster_problems(spec, traits):
        yield CLUSTER.failed(str(problem), "Do that; `up` refuses it as it is.")
    if parts.autoscaler and not traits.workload_identity:
        yield CLUSTER.failed(
            "the autoscaler needs Workload Identity, which is off",
            f"Run `gcloud container clusters update {named}"
            f" --workload-pool {where.project}.svc.id.goog`.",
        )


def _versions(cluster: reading.Json, spec: FleetSpec) -> Iterator[Finding]:
    version = cluster.get("currentMasterVersion", "unknown")
    for what, least in sorted({need for each in spec.sets.values() for need in _needs(each)}):
        detail = f"{what} needs GKE {least}, and the cluster has {version}"
        if is_older(version, least):
            fix = f"Run `gcloud container clusters upgrade {spec.cluster.name} --master`."
            yield VERSION.failed(detail, fix)
        else:
            yield VERSION.ok(detail)
    for name, each in spec.sets.items():
        own = each.version
        for what, least in _needs(each):
            # GKE completes a short version with its newest patch.
            if own[:1].isdigit() and is_older(own, least) and not least.startswith(own):
                detail = f"{what} needs GKE {least}, and set {name} asks for {own}"
                yield VERSION.failed(detail, f"Raise sets.{name}.nodePool.version.")


def _named_versions(spec: FleetSpec, traits: ClusterTraits) -> Iterator[Finding]:
    report = VERSION.failed if traits.valid_versions else VERSION.warning
    for name, each in spec.sets.items():
        if problem := version_problem(each.version, traits):
            detail, _, fix = problem.partition("; ")
            yield report(f"sets.{name}.nodePool.version: {detail}", f"{fix.capitalize()}.")


def _needs(spec: PoolSet) -> Iterator[tuple[str, str]]:
    """What the set uses, with the oldest GKE that has it."""
    shape = spec.shape
    yield shape.generation, GENERATIONS[shape.generation].min_gke_version
    if (shape.generation, shape.topology) == ("tpu7x", "2x2x1"):
        yield "tpu7x 2x2x1", _SINGLE_HOST_TPU7X_SINCE
    if any(entry.type == "flex-start" for entry in spec.capacity):
        yield "flex-start", _FLEX_START_SINCE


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
