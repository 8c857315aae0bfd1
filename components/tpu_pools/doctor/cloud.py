"""Checks of the GKE cluster, and `check_cloud`, which runs every check that needs the cloud."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tpu_pools.doctor.capacity import check_reservations, check_workload_policies, is_ours
from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.doctor.kubernetes import KUBERNETES, check_kubernetes
from tpu_pools.doctor.upgrades import check_repairs, check_support, check_upgrades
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
"""Older versions create such a pool and then refuse its pods."""


async def check_cloud(
    spec: FleetSpec, foundation: FoundationSpec, google: Mapping[str, str]
) -> list[Finding]:
    """Run the checks as `up` would sign in, which `google`, the stack's `gcp:` keys, decides."""
    findings = [*_zones(spec), *check_repairs(spec)]
    try:
        credentials = stack_credentials(google, spec.cluster)
    except CloudError as error:
        return [*findings, CREDENTIALS.failed(str(error), "Mend the stack's gcp: keys.")]
    async with Cloud(spec.fleet, spec.cluster, credentials) as cloud:
        return findings + await _with_credentials(cloud, spec, foundation)


async def _with_credentials(
    cloud: Cloud, spec: FleetSpec, foundation: FoundationSpec
) -> list[Finding]:
    where, pools, findings = spec.cluster, dict[str, Pool](), list[Finding]()
    try:
        cluster = await cloud.gke.describe()
    except ClusterNotFound:
        if foundation.cluster:
            findings.append(CLUSTER.ok(f"the foundation will create {where.path}"))
        else:
            listing = f"`gcloud container clusters list --project {where.project}`"
            fix = f"Compare `cluster` with {listing}, or turn on foundation.cluster."
            findings.append(CLUSTER.failed(f"there is no {where.path}", fix))
        findings.append(KUBERNETES.skipped("there is no cluster to ask"))
    except CloudError as error:
        rest = CLUSTER.skipped("the cluster, Kubernetes and capacity, until GKE answers")
        return [_no_answer(error, where.project), rest]
    else:
        try:
            pools = await cloud.gke.pools(lambda _: True)
            findings.append(CREDENTIALS.ok("GKE lets them read the cluster and its pools"))
            findings += await _upgrades(cloud.gke, spec, cluster, pools)
            if spec.shares_pools:
                findings.append(await _instance_groups(cloud.gke, pools))
            pools = await with_slices(cloud, pools, [spec], {}, only_reads=True)
        except CloudError as error:
            findings.append(_no_answer(error, where.project))
        findings += (*_cluster(cluster, spec, foundation), *_versions(cluster, spec))
        findings += await check_kubernetes(cloud, spec, foundation)
    findings += await check_reservations(cloud.gke, spec, pools)
    return findings + await check_workload_policies(cloud.gke, spec, foundation)


async def _upgrades(
    gke: Gke, spec: FleetSpec, cluster: reading.Json, pools: Mapping[str, Pool]
) -> list[Finding]:
    traits = replace(reading.traits(cluster), valid_versions=await gke.valid_versions(cluster))
    support = await check_support(gke, [it for it in pools.values() if is_ours(spec, it)], traits)
    return [*check_upgrades(spec, pools), *support, *_named_versions(spec, traits)]


async def _instance_groups(gke: Gke, pools: Mapping[str, Pool]) -> Finding:
    """Whether the caller can list some pool's VMs. The right to change them cannot be checked."""
    if (pool := next((it for it in pools.values() if it.groups), None)) is None:
        return GROUPS.skipped("the cluster has no pool yet")
    try:
        await groups.slices_of(gke, pool)
    except PermissionDenied as error:
        needed = ", ".join(SHARED_POOL_PERMISSIONS)
        return GROUPS.failed(str(error), f"Grant {needed}, which slicesPerPool needs.")
    return GROUPS.ok("Compute lets them list a pool's VMs, as slicesPerPool needs")


def _no_answer(error: CloudError, project: str) -> Finding:
    if not isinstance(error, PermissionDenied):
        return CLUSTER.failed(str(error), "Check the network, any proxy, and `cluster`.")
    return CREDENTIALS.failed(
        str(error),
        f"Run `gcloud auth application-default login`, or set {TOKEN_VARIABLE}, as someone with"
        f" container.clusters.get and container.operations.list in {project}.",
    )


def _cluster(
    cluster: reading.Json, spec: FleetSpec, foundation: FoundationSpec
) -> Iterator[Finding]:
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
    if foundation.autoscaler and not traits.workload_identity:
        yield CLUSTER.failed(
            "the autoscaler needs Workload Identity, which is off",
            f"Run `gcloud container clusters update {named}"
            f" --workload-pool {where.project}.svc.id.goog`.",
        )


def _versions(cluster: reading.Json, spec: FleetSpec) -> Iterator[Finding]:
    version = cluster.get("currentMasterVersion", "unknown")
    for what, least in sorted(
        {need for each in spec.sets.values() for need in _minimum_versions(each)}
    ):
        detail = f"{what} needs GKE {least}, and the cluster has {version}"
        if is_older(version, least):
            fix = f"Run `gcloud container clusters upgrade {spec.cluster.name} --master`."
            yield VERSION.failed(detail, fix)
        else:
            yield VERSION.ok(detail)
    for name, pool_set in spec.sets.items():
        own = pool_set.version
        for what, least in _minimum_versions(pool_set):
            # GKE completes a short version with its newest patch.
            if own[:1].isdigit() and is_older(own, least) and not least.startswith(own):
                detail = f"{what} needs GKE {least}, and set {name} asks for {own}"
                yield VERSION.failed(detail, f"Raise sets.{name}.nodePool.version.")


def _named_versions(spec: FleetSpec, traits: ClusterTraits) -> Iterator[Finding]:
    report = VERSION.failed if traits.valid_versions else VERSION.warning
    for name, pool_set in spec.sets.items():
        if problem := version_problem(pool_set.version, traits):
            detail, _, fix = problem.partition("; ")
            yield report(f"sets.{name}.nodePool.version: {detail}", f"{fix.capitalize()}.")


def _minimum_versions(spec: PoolSet) -> Iterator[tuple[str, str]]:
    """What the set uses, with the oldest GKE that has it."""
    shape = spec.shape
    yield shape.generation, GENERATIONS[shape.generation].min_gke_version
    if (shape.generation, shape.topology) == ("tpu7x", "2x2x1"):
        yield "tpu7x 2x2x1", _SINGLE_HOST_TPU7X_SINCE
    if any(entry.type == "flex-start" for entry in spec.capacity):
        yield "flex-start", _FLEX_START_SINCE


def _zones(spec: FleetSpec) -> Iterator[Finding]:
    """Warn of undocumented zones. A reservation is proof enough that its zone has the chips."""
    for name, pool_set in spec.sets.items():
        generation = GENERATIONS[pool_set.shape.generation]
        zones = {offer.zone for offer in spec.offers(name) if offer.reservation is None}
        for zone in sorted(zones.difference(generation.zones)):
            yield ZONES.warning(
                f"set {name}: {generation.name} is not documented in {zone}",
                f"Unless you know that it is there, use one of {', '.join(generation.zones)}.",
            )
