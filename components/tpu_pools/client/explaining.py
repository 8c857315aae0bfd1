"""`why`, with the reads for what no snapshot has: pods that are no demand, and Kueue's side."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from tpu_pools.errors import PermissionDenied, SpecError
from tpu_pools.kube.api import KubeApi, NotFound
from tpu_pools.kube.pods import why_ignored
from tpu_pools.kube.provisioning import REQUESTS, WORKLOADS, read_all
from tpu_pools.kube.source import Item, Source
from tpu_pools.kube.store import FleetStore
from tpu_pools.model import reasons
from tpu_pools.model.plan import Plan
from tpu_pools.model.provisioning import FAILED, PROVISIONED, ProvisioningRequest, Workload
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.report.explanation import Explained, Explanation
from tpu_pools.report.why import Explainer
from tpu_pools.spec.names import provisioning_class, split_name
from tpu_pools.spec.values import show


async def explain(store: FleetStore, snapshot: Snapshot, plan: Plan, name: str) -> Explanation:
    explainer = Explainer(snapshot, plan)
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
        told = [it for each in jobs for it in each or ()]
        if told := [*told, *map(Explained.of, _before_any_ask(parts[1], own, ours))]:
            return Explanation("job", name, told)
    if "/" in name and not snapshot.sees_pods:
        fix = "the pod's Events, which `kubectl describe pod` shows, have the reasons"
        raise PermissionDenied(f"this caller may not list pods; {fix}")
    fix = "write a pod or a job as NAMESPACE/NAME, and ask `history` about what has gone"
    what = f"{show(name)} is no pod, job, holder, pool or set of fleet {store.fleet}"
    raise SpecError.at("name", f"{what}; {fix}")


def _before_any_ask(
    name: str, workloads: Sequence[Workload], requests: Sequence[ProvisioningRequest]
) -> Iterator[Reason]:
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
    with suppress(NotFound, PermissionDenied):
        return await read_all(api, source, namespace)
    return []
