"""Node selectors for a holder's pods. GKE admits only pods that name accelerator and topology."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpu_pools.model.stored.answer import HeldSlice
from tpu_pools.spec.names import ACCELERATOR_LABEL, HOLDER_LABEL, POOL_LABEL, TOPOLOGY_LABEL


@dataclass(frozen=True)
class Selectors:
    declared: Mapping[str, str]
    """The set's node selector."""
    fence: str
    slices: Mapping[str, HeldSlice]

    def selector(self) -> dict[str, str]:
        (accelerator, topology), pools = next(iter(self._by_shape().items()))
        key, values = self._own(pools)
        only = {key: values[0]} if len(values) == 1 else {}
        return {**self.declared, ACCELERATOR_LABEL: accelerator, TOPOLOGY_LABEL: topology, **only}

    def affinity(self) -> dict[str, Any]:
        terms = []
        for (accelerator, topology), pools in self._by_shape().items():
            shape = {ACCELERATOR_LABEL: accelerator, TOPOLOGY_LABEL: topology}
            wanted = {key: [it] for key, it in {**self.declared, **shape}.items()}
            expressions = (self._own(pools), *wanted.items())
            terms.append([{"key": k, "operator": "In", "values": v} for k, v in expressions])
        required = {"nodeSelectorTerms": [{"matchExpressions": term} for term in terms]}
        return {"requiredDuringSchedulingIgnoredDuringExecution": required}

    def _own(self, pools: list[str]) -> tuple[str, list[str]]:
        """The label and values that pick the holder's nodes: its fence, or on flex-start, pools.

        GKE creates a flex-start pool's nodes only for pods that fit them without the fence.
        """
        by_name = any(held.dormant for held in self.slices.values())
        return (POOL_LABEL, pools) if by_name else (HOLDER_LABEL, [self.fence])

    def _by_shape(self) -> dict[tuple[str, str], list[str]]:
        """The pools by accelerator and topology, which can differ from the set's during a roll."""
        declared = (self.declared[ACCELERATOR_LABEL], self.declared[TOPOLOGY_LABEL])
        found = defaultdict(list)
        for pool, held in self.slices.items():
            found[(held.accelerator, held.topology) if held.topology else declared].append(pool)
        return found or {declared: []}
