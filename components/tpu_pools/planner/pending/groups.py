"""Sorts pending pods into those that have to be placed together, or are alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tpu_pools.model.grouping import group_by
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import Snapshot


@dataclass(frozen=True)
class PodGroup:
    """A group, which has its slices to itself, or ungrouped pods that ask the same of a host."""

    pods: Sequence[Pod]
    """The pending pods, oldest first."""
    is_group: bool = False
    placed: int = 0
    """The hosts that the group's running pods take."""
    pools: frozenset[str] = frozenset()
    """The slices that the group's running pods are on."""

    @property
    def pod(self) -> Pod:
        """One pod that stands for them all."""
        return next((pod for pod in self.pods if pod.takes_a_host), self.pods[0])

    @property
    def hosts(self) -> int:
        return sum(pod.takes_a_host for pod in self.pods)

    @property
    def key(self) -> str:
        """What a refusal applies to. A group that has a slice may be tied to that one."""
        return f"{self.pod.template}/{self.pod.group}" if self.pools else self.pod.template

    def slices(self, hosts_per_slice: int) -> int:
        """How many more slices a group needs. It takes at least one in all."""
        in_all = max(1, math.ceil((self.hosts + self.placed) / hosts_per_slice))
        return max(0, in_all - len(self.pools))


def pod_groups(snapshot: Snapshot) -> list[PodGroup]:
    """The groups, oldest first. Those that take no host go last: any slice will do for them."""
    pending = sorted(snapshot.pending.values(), key=lambda pod: (pod.started, pod.name))
    if not pending:
        return []
    tpus = {name for name, pool in snapshot.pools.items() if pool.live.shape}
    slices = {node.name: node.pool for node in snapshot.nodes if node.pool in tpus}
    running = [pod for pod in snapshot.pods if pod.group and pod.is_running and pod.node in slices]
    found = [*_groups(pending, running, slices), *_ungrouped(pending)]
    return sorted(found, key=lambda group: (not group.hosts, group.pods[0].started))


def _groups(
    pending: Sequence[Pod], running: Sequence[Pod], slices: Mapping[str, str]
) -> Iterator[PodGroup]:
    # A JobSet's pod that takes no host, such as Pathways' head, shares a slice with its workers.
    workers = {pod.job_set: pod.group for pod in (*running, *pending) if pod.takes_a_host}

    def group_of(pod: Pod) -> str | None:
        if pod.job_set and not pod.takes_a_host:
            return workers.get(pod.job_set, pod.job_set) if pod.node is None else pod.job_set
        return pod.group

    placed = group_by(running, group_of)
    for group, pods in group_by(pending, group_of).items():
        if group is not None:
            pools = frozenset(slices[pod.node or ""] for pod in placed[group])
            yield PodGroup(pods, True, sum(pod.takes_a_host for pod in placed[group]), pools)


def _ungrouped(pending: Sequence[Pod]) -> Iterator[PodGroup]:
    ungrouped = (pod for pod in pending if pod.group is None)
    alike = group_by(ungrouped, lambda pod: (pod.template, pod.chips, pod.terms, pod.tolerations))
    return map(PodGroup, alike.values())
