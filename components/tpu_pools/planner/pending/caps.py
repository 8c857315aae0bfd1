"""Keeping pending pods from buying more than their teams may have."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tpu_pools.model.views import FleetView
from tpu_pools.planner.pending.needs import Need
from tpu_pools.spec.names import HOLDER_LABEL, POOL_LABEL

_AIMS = (POOL_LABEL, HOLDER_LABEL)


class Caps:
    """What the teams' caps leave once leases, running pods and requests are counted."""

    def __init__(self, fleet: FleetView) -> None:
        self._fleet, self._claimed = fleet.spec, fleet.quotas.line.claimed.copy()

    def take(self, need: Need, sets: Sequence[str]) -> tuple[Need, Sequence[str]]:
        """The part of a need that counts, and the sets that may serve it.

        It is charged in each generation that could serve it, since the scheduler may choose any.
        """
        team = self._fleet.team_of(need.pod.namespace)
        # Pods that name their pools or their lease buy nothing.
        if team not in self._fleet.teams or any(map(need.pod.selected, _AIMS)):
            return need, sets
        fitting = {name: pods for name in sets if (pods := self._fitting(team, need, name))}
        need = replace(need, pods=need.pods[: min(fitting.values(), default=None)])
        chips = {self._fleet.sets[it].shape.generation: self._chips(need, it) for it in fitting}
        self._claimed.update({(team, generation): it for generation, it in chips.items()})
        return need, list(fitting)

    def _chips(self, need: Need, set_name: str) -> int:
        shape = self._fleet.sets[set_name].shape
        slices = need.slices(shape.hosts) if need.is_group else math.ceil(need.hosts / shape.hosts)
        return slices * shape.chips

    def _fitting(self, team: str, need: Need, set_name: str) -> int:
        """How many of its pods: of a group, all or none."""
        shape = self._fleet.sets[set_name].shape
        if (cap := self._fleet.cap(team, shape.generation)) is None:
            return len(need.pods)
        room = max(0, cap - self._claimed[team, shape.generation])
        if self._chips(need, set_name) <= room:
            return len(need.pods)
        return 0 if need.is_group else room // shape.chips * shape.hosts
