"""The client's views of a fleet as it is now: `status`, `leases` and `why`. None of them writes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tpu_pools.client import arguments
from tpu_pools.errors import PermissionDenied, SpecError
from tpu_pools.kube.api import KubeApi, NotFound
from tpu_pools.kube.pods import why_ignored
from tpu_pools.kube.provisioning import REQUESTS, WORKLOADS, read_all
from tpu_pools.kube.source import Item, Source
from tpu_pools.kube.store import no_fleet
from tpu_pools.leasing.holds import as_a_round_would_see
from tpu_pools.model import reasons
from tpu_pools.model.plan import Plan
from tpu_pools.model.provisioning import FAILED, PROVISIONED, ProvisioningRequest, Workload
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.report.explanation import Explained, Explanation
from tpu_pools.report.leases import LeaseStatus, lease_statuses
from tpu_pools.report.reasons import words
from tpu_pools.report.status import FleetStatus, status_of
from tpu_pools.report.why import Explainer
from tpu_pools.spec.names import provisioning_class, split_name
from tpu_pools.spec.values import show


async def status(provisioner: Provisioner) -> FleetStatus:
    snapshot, planned = await _dry_run(provisioner)
    pools = (pool.view.pool for pool in planned.pools() if pool.view.pool)
    extended = snapshot.traits.extended_support
    dates = await provisioner.cloud.gke.end_of_support(pools, extended=extended)
    return status_of(replace(snapshot, end_of_support=dates), planned)


async def leases(provisioner: Provisioner, set_name: str | None) -> list[LeaseStatus]:
    seen = await provisioner.observer.of_kubernetes(with_pods=False)
    if seen.record is None:
        raise no_fleet(provisioner.cloud.fleet)
    arguments.known_set(set_name, seen.record, optional=True)
    return [it for it in lease_statuses(as_a_round_would_see(seen)) if set_name in (None, it.set)]


async def why(provisioner: Provisioner, name: str) -> Explanation:
    """Explain from the plan, or else read what no snapshot has: ignored pods, and Kueue's side."""
    if not isinstance(name, str) or not name:
        raise SpecError.at("name", f"{show(name)} is not a name; give one as text")
    store, (snapshot, planned) = await provisioner.cloud.store(), await _dry_run(provisioner)
    explainer = Explainer(snapshot, planned)
    if found := explainer.explain(name):
        return found
    if parts := split_name(name):
        if snapshot.sees_pods and (ignored := await why_ignored(store.api, name)):
            return Explanation("pod", name, [Explained.of(ignored)])
        workloads = await _visible(store.api, WORKLOADS, parts[0])
        requests = await _visible(store.api, REQUESTS, parts[0])
        ours = [it for it in requests if it.class_name == provisioning_class(store.fleet)]
        own = [it for it in workloads if parts[1] in (it.name, it.job and it.job.name)]
        # Without ProvisioningRequests, a Workload's demand is its job's pods.
        jobs = (explainer.explain(f"{parts[0]}/{it.job.name}") for it in own if it.job)
        explained = [it for each in jobs for it in each or ()]
        if explained := [*explained, *map(Explained.of, _reasons_from_kueue(parts[1], own, ours))]:
            return Explanation("job", name, explained)
    if "/" in name and not snapshot.sees_pods:
        fix = "the pod's Events, which `kubectl describe pod` shows, have the reasons"
        raise PermissionDenied(f"this caller may not list pods; {fix}")
    fix = "write a pod or a job as NAMESPACE/NAME, and ask `history` about what has gone"
    what = f"{show(name)} is no pod, job, holder, pool or set of fleet {store.fleet}"
    raise SpecError.at("name", f"{what}; {fix}")


async def _dry_run(provisioner: Provisioner) -> tuple[Snapshot, Plan]:
    """A snapshot, and the plan that a round would make of it."""
    snapshot = as_a_round_would_see(await provisioner.observer.snapshot(only_reads=True))
    if snapshot.record is None:
        raise no_fleet(provisioner.cloud.fleet)
    return snapshot, plan(snapshot, words)


def _reasons_from_kueue(
    name: str, workloads: Sequence[Workload], requests: Sequence[ProvisioningRequest]
) -> Iterator[Reason]:
    """What a job's ProvisioningRequests and Workloads say, which may be before it has an ask."""
    holders = {it.holder for it in workloads}
    for request in (it for it in requests if it.name == name or it.holder in holders):
        if request.has(FAILED):
            yield reasons.RequestFailed(request.conditions[FAILED].message)
        elif said := request.conditions.get(PROVISIONED):
            yield reasons.RequestSays(said.message)
        else:
            yield reasons.NotAnswered()
    yield from (reasons.KueueSays(it.name, it.state) for it in workloads)


async def _visible(api: KubeApi, source: Source[Item], namespace: str) -> list[Item]:
    """A namespace's objects, or none if their API is missing or may not be read."""
    with suppress(NotFound, PermissionDenied):
        return await read_all(api, source, namespace)
    return []
