"""Kueue's view of a fleet: flavors, the admission check, and quota for what it can build."""

from collections import Counter
from collections.abc import Iterable, Iterator

from tpu_pools.errors import SpecError
from tpu_pools.kube.provisioning import KUEUE_API, KUEUE_GROUP
from tpu_pools.model.provisioning import HOLDER_DETAIL
from tpu_pools.planner.pending.fit import unfit_for_requests
from tpu_pools.resources.foundation.plain import Manifest, manifest
from tpu_pools.spec import names
from tpu_pools.spec.body import node_selector, pool_taints
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.catalogue import GENERATIONS
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.foundation import Kueue
from tpu_pools.spec.names import TPU_RESOURCE, namespace
from tpu_pools.spec.shapes import Shape

PROVISIONING = f"{KUEUE_GROUP}/provisioning-request"
"""The controller of an admission check that makes ProvisioningRequests."""

_MOST_TAINTS = 8
# Kueue turns away a pod that asks for a resource which the queue does not cover.
_UNLIMITED = {"cpu": "1G", "memory": "1Ei", "ephemeral-storage": "1Ei"}


def plural(kind: str) -> str:
    return "topologies" if kind == "Topology" else f"{kind.lower()}s"


def check(fleet: FleetSpec, settings: Kueue) -> None:
    if settings.topology and not fleet.provisioning_requests:
        why = "Kueue would admit a job only onto nodes that exist, and no set would grow for it"
        raise SpecError.at("foundation.kueue.topology", f"{why}; set provisioningRequests: true")


def kueue_objects(fleet: FleetSpec, settings: Kueue) -> list[Manifest]:
    """Kueue's manifests, each after those that it refers to."""
    check(fleet, settings)
    own = namespace(fleet.fleet)
    found = [("ResourceFlavor", f"{own}.{name}", _set_flavor(fleet, name)) for name in fleet.sets]
    if settings.topology:
        levels = [{"nodeLabel": key} for key in (names.POOL_LABEL, "kubernetes.io/hostname")]
        found.append(("Topology", own, {"levels": levels}))
    if fleet.provisioning_requests:
        found += _admission_check(fleet.fleet)
    if fleet.provisioning_requests or settings.cluster_queue:
        # The first has no labels, or a pod without chips would be sent to a slice.
        found.append(("ResourceFlavor", own, {}))
        chips = {own: 0}
        for generation, quota in quotas(fleet).items():
            # Kueue lets no flavor lose its topology, so one with a topology is another.
            name = f"{own}.{'topology' if settings.topology else 'generation'}.{generation}"
            found.append(("ResourceFlavor", name, _generation_flavor(fleet, generation, settings)))
            chips[name] = quota
        if settings.cluster_queue:
            found.append(("ClusterQueue", settings.cluster_queue, _queue(fleet, chips)))
    return [
        manifest(fleet.fleet, KUEUE_API, kind, name) | ({"spec": spec} if spec else {})
        for kind, name, spec in found
    ]


def quotas(fleet: FleetSpec) -> dict[str, int]:
    """The chips that each generation can have at once. Its sets share their reservations."""
    unbudgeted, wanted = Counter[str](), Counter[str]()
    wanted_of_budget, budgets = Counter[tuple[str, str | None]](), {}
    for name, spec in fleet.sets.items():
        generation, chips, most = _generation(spec.shape), spec.shape.chips, spec.scaling.largest[1]
        offers = fleet.offers(name)
        if fleet.provisioning_requests:
            offers = tuple(offer for offer in offers if not unfit_for_requests(spec, offer))
        outside = _most_pools((offer for offer in offers if offer.chips is None), most)
        unbudgeted[generation] += outside * chips
        wanted[generation] += (_most_pools(offers, most) - outside) * chips
        for offer in (it for it in offers if it.chips is not None):
            wanted_of_budget[generation, offer.budget] += (
                _most_pools([offer], most - outside) * chips
            )
            budgets[offer.budget] = offer.chips or 0
    reserved = Counter[str]()
    for (generation, budget), chips in wanted_of_budget.items():
        reserved[generation] += min(chips, budgets[budget])
    return {it: unbudgeted[it] + min(reserved[it], wanted[it]) for it in sorted(unbudgeted)}


def _generation(shape: Shape) -> str:
    """The name of a shape's flavor. v5e's single-host devices need one of their own."""
    is_usual = shape.gke_accelerator == GENERATIONS[shape.generation].gke_accelerator
    return shape.generation if is_usual else shape.family


def _most_pools(offers: Iterable[Offer], wanted: int) -> int:
    return min(wanted, sum(wanted if offer.max is None else offer.max for offer in offers))


def _set_flavor(fleet: FleetSpec, name: str) -> Manifest:
    spec: Manifest = {
        "nodeLabels": node_selector(fleet.fleet, name, fleet.sets[name].shape),
        "tolerations": [_tolerating(TPU_RESOURCE)],
    }
    # Kueue admits only what tolerates these. The scheduler still enforces any beyond its limit.
    if taints := [t for t in pool_taints(fleet, name) if t.effect != "PreferNoSchedule"]:
        spec["nodeTaints"] = [
            {"key": t.key, "value": t.value, "effect": t.effect} for t in taints[:_MOST_TAINTS]
        ]
    return spec


def _generation_flavor(fleet: FleetSpec, generation: str, settings: Kueue) -> Manifest:
    """A generation's flavor. It tolerates fences only if the check steers jobs to their slices."""
    name = next(name for name, it in fleet.sets.items() if _generation(it.shape) == generation)
    selector = node_selector(fleet.fleet, name, fleet.sets[name].shape)
    fences = (names.HOLDER_LABEL, names.LEASE_ONLY_TAINT) if fleet.provisioning_requests else ()
    spec: Manifest = {
        "nodeLabels": {key: selector[key] for key in (names.FLEET_LABEL, names.ACCELERATOR_LABEL)},
        "tolerations": [*map(_tolerating, (TPU_RESOURCE, *fences))],
    }
    return spec | ({"topologyName": namespace(fleet.fleet)} if settings.topology else {})


def _tolerating(key: str) -> Manifest:
    return {"key": key, "operator": "Exists", "effect": "NoSchedule"}


def _admission_check(fleet: str) -> Iterator[tuple[str, str, Manifest]]:
    kind, name = "ProvisioningRequestConfig", namespace(fleet)
    selector = {"key": names.HOLDER_LABEL, "valueFromProvisioningClassDetail": HOLDER_DETAIL}
    config = {
        "provisioningClassName": names.provisioning_class(fleet),
        "managedResources": [TPU_RESOURCE],
        "podSetUpdates": {"nodeSelector": [selector]},
    }
    yield kind, name, config
    parameters = {"apiGroup": KUEUE_GROUP, "kind": kind, "name": name}
    yield "AdmissionCheck", name, {"controllerName": PROVISIONING, "parameters": parameters}


def _queue(fleet: FleetSpec, chips: dict[str, int]) -> Manifest:
    """The ClusterQueue's spec: one resource group, as topology-aware scheduling needs."""

    def resources(quota: int) -> list[Manifest]:
        amounts = {TPU_RESOURCE: str(quota), **_UNLIMITED}
        return [{"name": name, "nominalQuota": amount} for name, amount in amounts.items()]

    flavors = [{"name": name, "resources": resources(quota)} for name, quota in chips.items()]
    queue: Manifest = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": [TPU_RESOURCE, *_UNLIMITED], "flavors": flavors}],
    }
    checks = {"admissionChecks": [{"name": namespace(fleet.fleet)}]}
    return queue | ({"admissionChecksStrategy": checks} if fleet.provisioning_requests else {})
