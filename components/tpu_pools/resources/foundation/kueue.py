"""Kueue's view of a fleet: a flavor for each set, and quota for what the fleet can build."""

from collections import Counter
from collections.abc import Iterable
from itertools import product

from tpu_pools.errors import SpecError
from tpu_pools.resources.foundation.plain import Manifest, manifest
from tpu_pools.spec.body import node_selector, pool_taints
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import TPU_RESOURCE, namespace

GROUP = "kueue.x-k8s.io"
API_VERSION = f"{GROUP}/v1beta2"

_MOST_FLAVORS = 64
_MOST_TAINTS = 8
# Kueue turns away a pod that asks for a resource which the queue does not cover.
_UNLIMITED = {"cpu": "1G", "memory": "1Ei", "ephemeral-storage": "1Ei"}


def flavor_name(fleet: str, set: str) -> str:
    return f"{namespace(fleet)}.{set}"


def kueue_objects(fleet: FleetSpec, cluster_queue: str | None) -> list[Manifest]:
    flavors = [_flavor(fleet, name) for name in fleet.sets]
    if cluster_queue is None:
        return flavors
    if len(flavors) > _MOST_FLAVORS:
        raise SpecError.at(
            "foundation.kueue.clusterQueue",
            f"a ClusterQueue holds {_MOST_FLAVORS} flavors of one resource, and there are"
            f" {len(flavors)} sets; leave the key out, and spread them over queues of your own",
        )
    # The other resources get a flavor with no labels, or a pod without chips would go to a slice.
    anywhere = namespace(fleet.fleet)
    groups = [_group({anywhere: _UNLIMITED})]
    if chips := {flavor_name(fleet.fleet, name): n for name, n in quotas(fleet).items()}:
        groups.insert(0, _group({name: {TPU_RESOURCE: str(n)} for name, n in chips.items()}))
    queue = {"namespaceSelector": {}, "resourceGroups": groups}
    return [
        *flavors,
        manifest(fleet.fleet, API_VERSION, "ResourceFlavor", anywhere),
        manifest(fleet.fleet, API_VERSION, "ClusterQueue", cluster_queue, spec=queue),
    ]


def quotas(fleet: FleetSpec) -> dict[str, int]:
    """Each set's chips when every set wants its maximum, so that all of it can exist at once."""
    offers = {name: fleet.offers(name) for name in sorted(fleet.sets)}
    budgets = {o.budget: o.chips for each in offers.values() for o in each if o.chips is not None}
    reserved, on = Counter[str](), Counter[tuple[str, str | None]]()
    for budget, chips in budgets.items():
        # Minimums first, and then the rest by priority.
        for bound, name in product((0, 1), sorted(offers, key=lambda it: -fleet.sets[it].priority)):
            spec, entries = fleet.sets[name], [it for it in offers[name] if it.budget == budget]
            room = _room(entries, spec.scaling.largest[1]) - on[name, budget]
            more = max(
                0,
                min(spec.scaling.largest[bound] - reserved[name], room, chips // spec.shape.chips),
            )
            reserved[name], on[name, budget] = reserved[name] + more, on[name, budget] + more
            chips -= more * spec.shape.chips

    def chips_of(name: str) -> int:
        spec = fleet.sets[name]
        elsewhere = (offer for offer in offers[name] if offer.chips is None)
        pools = reserved[name] + _room(elsewhere, spec.scaling.largest[1] - reserved[name])
        return pools * spec.shape.chips

    return {name: chips_of(name) for name in offers}


def _room(offers: Iterable[Offer], wanted: int) -> int:
    return min(wanted, sum(wanted if offer.max is None else offer.max for offer in offers))


def _flavor(fleet: FleetSpec, name: str) -> Manifest:
    spec: Manifest = {
        "nodeLabels": node_selector(fleet.fleet, name, fleet.sets[name].shape),
        "tolerations": [{"key": TPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}],
    }
    # Kueue admits only what tolerates these. The scheduler still enforces any beyond its limit.
    if taints := [t for t in pool_taints(fleet, name) if t.effect != "PreferNoSchedule"]:
        spec["nodeTaints"] = [
            {"key": t.key, "value": t.value, "effect": t.effect} for t in taints[:_MOST_TAINTS]
        ]
    flavor = flavor_name(fleet.fleet, name)
    return manifest(fleet.fleet, API_VERSION, "ResourceFlavor", flavor, spec=spec)


def _group(flavors: dict[str, dict[str, str]]) -> Manifest:
    return {
        "coveredResources": list(next(iter(flavors.values()))),
        "flavors": [
            {"name": name, "resources": [{"name": r, "nominalQuota": q} for r, q in quota.items()]}
            for name, quota in flavors.items()
        ],
    }
