"""Whether a pod could run on a set's hosts, as far as labels, taints and chips tell."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tpu_pools.model import reasons
from tpu_pools.model.pods import STARTUP_TAINTS, TPU_TAINT, Pod, Requirement
from tpu_pools.model.reasons import Reason
from tpu_pools.model.views import FleetView, PoolView
from tpu_pools.planner.placing import open_pools, takes
from tpu_pools.spec.body import node_labels, node_selector, pool_taints
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import (
    ACCELERATOR_LABEL,
    JOB_KEY_LABEL,
    POOL_LABEL,
    TOPOLOGY_LABEL,
    job_key,
)
from tpu_pools.spec.pool_set import PoolSet

_UNNAMED = dict.fromkeys((POOL_LABEL, "kubernetes.io/hostname"), "(new)")
"""Labels that a new node has, with a value that no selector can name."""


@dataclass(frozen=True, eq=False)
class Host:
    """What a node of one capacity entry looks like to the scheduler."""

    chips: int
    labels: Mapping[str, str]
    taints: Sequence[tuple[str, str, str]]
    replicas: Mapping[str, int]
    """On a job-bound set, each pool's index by its job key."""

    def misfit(self, pod: Pod) -> Reason | None:
        """Why the pod cannot run here, if so. It must ask for all of a host's chips, or none."""
        if pod.chips not in (0, self.chips):
            return reasons.OtherChips(pod.chips, self.chips)
        if self.replicas_needed(pod) is None:
            unmet = (it for term in pod.terms for it in term if not it.holds(self.labels))
            first = next(unmet, Requirement("metadata.name", "In"))
            wanted = first.values if first.operator == "In" else ()
            return reasons.Unselected(first.key, self.labels.get(first.key), wanted[:5])
        taint = next((taint for taint in self.taints if not pod.tolerates(*taint)), None)
        return reasons.TaintNotTolerated(taint[0]) if taint else None

    def replicas_needed(self, pod: Pod) -> int | None:
        """One more than the index of the pool that it selects; 0 for any; None if none will do."""
        for term in pod.terms:
            for replicas, extra in self._variants(term):
                labels = {**self.labels, **extra} if extra else self.labels
                if all(requirement.holds(labels) for requirement in term):
                    return replicas
        return None

    def _variants(self, term: Iterable[Requirement]) -> Iterable[tuple[int, dict[str, str]]]:
        yield 0, {}
        for requirement in term:
            if requirement.key == JOB_KEY_LABEL:
                for key in filter(self.replicas.__contains__, requirement.values):
                    yield self.replicas[key] + 1, {JOB_KEY_LABEL: key}


def hosts(fleet: FleetSpec, set_name: str) -> Mapping[str, Host]:
    """The hosts of the set's next pools, by entry, in order of preference."""
    return fleet.remember(_hosts, set_name)


def _hosts(fleet: FleetSpec, set_name: str) -> dict[str, Host]:
    spec = fleet.sets[set_name]
    own = ((taint.key, taint.value, taint.effect) for taint in pool_taints(fleet, set_name))
    lasting = (taint for taint in own if not taint[0].startswith(STARTUP_TAINTS))
    taints = [taint for taint in (TPU_TAINT, *lasting) if taint[2] != "PreferNoSchedule"]
    job = spec.job
    replicas = {job_key(job, i): i for i in range(spec.scaling.largest[1])} if job else {}
    chips = spec.shape.chips_per_host
    return {
        offer.key: Host(chips, node_labels(fleet, set_name, offer) | _UNNAMED, taints, replicas)
        for offer in fleet.offers(set_name)
    }


def host_of(fleet: FleetSpec, view: PoolView) -> Host:
    """A pool's host. An up-to-date pool is taken as declared, so a new one always fits its pod."""
    declared = hosts(fleet, view.lease.set)
    host = declared.get(view.lease.facts.entry) or next(iter(declared.values()))
    if not view.outdated:
        return host
    if view.pool is None:  # A grant pass has only the nodes to go by.
        seen = (
            {ACCELERATOR_LABEL: it.accelerator, TOPOLOGY_LABEL: it.topology} for it in view.nodes
        )
        chips = view.chips // view.lease.facts.hosts if view.lease.facts.hosts else host.chips
        return replace(host, chips=chips, labels={**host.labels, **next(seen, {})})
    if (shape := view.pool.live.shape) is None:
        return host
    labels = {**host.labels, **node_selector(fleet.fleet, view.lease.set, shape)}
    return replace(host, chips=shape.chips_per_host, labels=labels)


def variants(fleet: FleetView, set_name: str) -> dict[str, Host]:
    """By variant, the hosts of the set's next pools, and of its pools that differ from those."""
    spec, set_view = fleet.spec, fleet.declared[set_name]
    found = dict(hosts(spec, set_name))
    # Pods that were written for an adopted pool may name it, and new nodes go there first.
    sizes = Counter(view.lease.parent for view in set_view.pools if set_view.shared)
    adopted = [it for it in open_pools(fleet, set_view, sizes, adopts=True) if it.is_adopted]
    for offer in set_view.offers if set_view.spec.slices_per_pool > 1 else ():
        if first := next((it for it in adopted if takes(it, offer)), None):
            found[offer.key] = _in_pool(found[offer.key], first.name)
    others = (it for it in set_view.pools if it.outdated or not it.offer or it.lease.parent)
    for variant, view in {variant_of(it): it for it in others}.items():
        found[variant] = _in_pool(host_of(spec, view), view.lease.parent)
    return found


def _in_pool(host: Host, pool: str | None) -> Host:
    return replace(host, labels={**host.labels, POOL_LABEL: pool}) if pool else host


def unfit_for_requests(spec: PoolSet, offer: Offer) -> Reason | None:
    """Why an entry serves no ProvisioningRequest. GKE makes no flex-start nodes for their pods."""
    if spec.job or offer.type == "flex-start":
        return reasons.NotForRequests("bound to a job" if spec.job else offer.type)
    return None


def variant_of(view: PoolView) -> str:
    """What pods are matched against: the pool's entry, unless new pools there would differ."""
    entry, parent = view.lease.facts.entry, view.lease.parent
    variant = f"{entry} (outdated)" if view.outdated else entry
    return f"{variant} in {parent}" if parent else variant


def in_any_pool(variant: str) -> str:
    """A variant without the name of its shared pool."""
    return variant.partition(" in ")[0]
