"""Checks of what the sets name in Compute: reservations and workload policies."""

from collections.abc import Iterator, Mapping
from math import prod

from tpu_pools.doctor.findings import Check, Finding
from tpu_pools.errors import CloudError
from tpu_pools.gke import reading
from tpu_pools.gke.api import Gke
from tpu_pools.gke.errors import NotFound
from tpu_pools.model.snapshot import Pool, ReservationUse
from tpu_pools.provisioner.placement import dynamic_slicing
from tpu_pools.spec.body import workload_policy_name
from tpu_pools.spec.capacity import Offer, left_over
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import FoundationSpec
from tpu_pools.spec.live import budget_of
from tpu_pools.spec.settings import explicit_fields

RESERVATION, SHARING, POLICY = Check("reservation"), Check("sharing"), Check("workload policy")

_MOST_LABELS_IF_RESERVED = 58  # Of Compute's 64, GKE takes four and the fleet two.


async def check_reservations(gke: Gke, spec: FleetSpec, pools: Mapping[str, Pool]) -> list[Finding]:
    offers = {offer.budget: offer for name in spec.sets for offer in spec.offers(name)}
    findings = []
    for offer in offers.values():
        if (ref := offer.reservation) is None:
            continue
        try:
            body = await gke.describe_reservation(ref, offer.zone)
        except NotFound:
            fix = f"Compare it with `gcloud compute reservations list --project {ref.project}`."
            findings.append(RESERVATION.failed(f"there is no {offer.budget}", fix))
        except CloudError as error:
            # With a budget in the config, `up` does not read the reservation.
            report = RESERVATION.failed if offer.chips is None else RESERVATION.warning
            findings.append(report(str(error), f"Grant compute.reservations.get in {ref.project}."))
        else:
            findings += _reservation(spec, offer, body, pools)
        if ref.project != spec.cluster.project:
            findings.append(_service_agent(spec, offer.budget, ref.project, pools))
    return findings + list(_resource_labels(spec))


def _service_agent(
    spec: FleetSpec, budget: str | None, owner: str, pools: Mapping[str, Pool]
) -> Finding:
    """Whether GKE may use another project's reservation.

    No API tells a caller what another account may do, so the only proof is a pool that runs there.
    """
    if any(pool.running and budget_of(spec, pool.live) == budget for pool in pools.values()):
        return SHARING.ok(f"GKE's service agent has made pools on {budget}")
    number = f"$(gcloud projects describe {spec.cluster.project} --format 'value(projectNumber)')"
    return SHARING.warning(
        f"GKE's service agent needs compute.reservations.list in {owner}, and no pool on {budget}"
        " shows yet that it has it",
        f"Grant it there to service-{number}@container-engine-robot.iam.gserviceaccount.com.",
    )


def _resource_labels(spec: FleetSpec) -> Iterator[Finding]:
    for name, pool_set in spec.sets.items():
        count = len(explicit_fields(pool_set)["config"].get("resourceLabels", ()))
        if count > _MOST_LABELS_IF_RESERVED and any(o.reservation for o in spec.offers(name)):
            yield RESERVATION.warning(
                f"set {name} has {count} resource labels, which leaves no room for the one that"
                " GKE can add to a reserved pool",
                f"Use at most {_MOST_LABELS_IF_RESERVED}.",
            )


def _reservation(
    spec: FleetSpec, offer: Offer, body: reading.Json, pools: Mapping[str, Pool]
) -> Iterator[Finding]:
    key, found = offer.budget, reading.reservation(body)
    if found.problem:
        report = RESERVATION.failed if offer.chips is None else RESERVATION.warning
        yield report(found.problem, "Name a TPU reservation that is READY.")
        return
    owner = offer.reservation and offer.reservation.project
    unshared = body.get("shareSettings", {}).get("shareType", "LOCAL") == "LOCAL"
    if unshared and owner != spec.cluster.project:
        fix = f"Have {owner} share it with {spec.cluster.project}."
        yield SHARING.failed(f"{key} is shared with no other project", fix)
    users = [name for name in spec.sets if any(o.budget == key for o in spec.offers(name))]
    # A reservation of VMs fits one machine type, and one of chips any of a generation's.
    machine = body.get("specificReservation", {}).get("instanceProperties", {}).get("machineType")
    workload = body.get("aggregateReservation", {}).get("workloadType")
    for name in users:
        shape = spec.sets[name].shape
        fix = f"Change sets.{name}.capacity, or the set's shape."
        if machine not in (None, shape.machine_type) or found.family not in (None, shape.family):
            yield RESERVATION.failed(
                f"{key} is for {machine or found.family}, and set {name} ({shape.name}) needs"
                f" {shape.machine_type}",
                fix,
            )
        elif workload == ("SERVING" if shape.multi_host else "BATCH"):
            yield RESERVATION.failed(
                f"{key} has the workloadType {workload}, and set {name} ({shape.name}) is"
                f" {'multi' if shape.multi_host else 'single'}-host",
                fix,
            )
    yield _headroom(
        spec, offer, found, sum(_chips_needed(spec, name, key) for name in users), pools
    )


def _headroom(
    spec: FleetSpec, offer: Offer, found: ReservationUse, need: int, pools: Mapping[str, Pool]
) -> Finding:
    """Whether what others leave of a reservation covers the fleet's budget, and `need` chips."""
    ours = [
        (pool.running, pool.live.shape.chips)
        for pool in pools.values()
        if pool.live.shape and not pool.is_shared
        if budget_of(spec, pool.live) == offer.budget and is_ours(spec, pool)
    ]
    # Compute may or may not count a pool that is coming or going.
    others = max(0, found.in_use - sum(chips for is_running, chips in ours if is_running))
    in_flux = min(others, sum(chips for is_running, chips in ours if not is_running))
    room = found.total - others
    detail = f"{offer.budget} has {room:,} of its {found.total:,} chips for this fleet"
    if offer.chips is not None:
        detail += f", whose budget is {offer.chips:,}"
    detail += f"; the minimums need {need:,}"
    if others:
        detail += f". Others use {others:,}"
    if in_flux:
        detail += (
            f", unless {in_flux:,} of those are in pools that the fleet is creating or deleting"
        )
    if need > room + in_flux or (offer.chips is not None and need > offer.chips):
        return RESERVATION.failed(
            detail, "Lower the minimums, add a fall-back, or find more chips."
        )
    if in_flux and max(need, offer.chips or 0) > room:
        return RESERVATION.warning(detail, "Run this again once those calls have ended.")
    if offer.chips is not None and offer.chips > room:
        return RESERVATION.warning(detail, f"Lower `chips` to {room}, or have others give some up.")
    return RESERVATION.ok(detail)


def is_ours(spec: FleetSpec, pool: Pool) -> bool:
    """Whether the pool is in the fleet, or is to be adopted by it."""
    adopted = any(pool.node_pool in each.adopt for each in spec.sets.values())
    return adopted or bool(pool.set_in(spec.fleet))


def _chips_needed(spec: FleetSpec, name: str, budget: str | None) -> int:
    """The chips of the set's minimum that fit on no capacity but this budget."""
    least = spec.sets[name].scaling.bounds[0]
    others = (offer for offer in spec.offers(name) if offer.budget != budget)
    return left_over(least, others) * spec.sets[name].shape.chips


async def check_workload_policies(
    gke: Gke, spec: FleetSpec, foundation: FoundationSpec
) -> list[Finding]:
    policies = {name: workload_policy_name(spec, name) for name in spec.sets}
    return [
        await _policy(gke, spec, foundation, name, each) for name, each in policies.items() if each
    ]


async def _policy(
    gke: Gke, spec: FleetSpec, foundation: FoundationSpec, name: str, policy: str
) -> Finding:
    project, region, pool_set = spec.cluster.project, spec.cluster.region, spec.sets[name]
    wanted = pool_set.shape.topology
    try:
        body = await gke.resource_policy(policy)
    except NotFound:
        if foundation.workload_policies and pool_set.workload_policy is None:
            return POLICY.ok(f"the foundation will create {policy} for set {name}")
        if not pool_set.shape.needs_workload_policy:
            fix = f"Compare it with `gcloud compute resource-policies list --project {project}`."
            return POLICY.failed(f"set {name} names {policy}, which is not in {region}", fix)
        other = "" if pool_set.workload_policy else ", or turn on foundation.workloadPolicies"
        return POLICY.failed(
            f"set {name} needs {policy}, which is not in {region}",
            f"Run `gcloud compute resource-policies create workload-policy {policy} --type"
            f" HIGH_THROUGHPUT --accelerator-topology {wanted} --project {project} --region"
            f" {region}`{other}.",
        )
    except CloudError as error:
        return POLICY.warning(str(error), f"Grant compute.resourcePolicies.get in {project}.")
    if why := dynamic_slicing(body):
        return POLICY.failed(why, f"Name another policy in sets.{name}.workloadPolicy.")
    topology = body.get("workloadPolicy", {}).get("acceleratorTopology")
    if not (topology or pool_set.shape.needs_workload_policy):
        return POLICY.ok(f"{policy} places the hosts of set {name}")
    if topology == wanted:
        return POLICY.ok(f"{policy} is for {wanted}, as set {name} is")
    return POLICY.failed(
        f"{policy} is for {_size(topology) if topology else 'no topology'}, and set {name} is"
        f" {_size(wanted)}",
        f"Name a policy for {wanted} in sets.{name}.workloadPolicy.",
    )


def _size(topology: str) -> str:
    return f"{topology} ({prod(map(int, topology.split('x')))} chips)"
