"""How a holder's pods find its pools. GKE admits only those that name accelerator and topology."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tpu_pools.model.snapshot import Node
from tpu_pools.spec.names import ACCELERATOR_LABEL, POOL_LABEL, TOPOLOGY_LABEL


@dataclass(frozen=True)
class Selectors:
    declared: Mapping[str, str]
    """The set's node selector."""
    shapes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Accelerator and topology by pool. While a set is rolled, they may not be those declared."""

    def knowing(self, nodes: Mapping[str, Sequence[Node]], pools: Iterable[str]) -> Self:
        """A flex-start pool has no nodes yet, and is taken to be as declared."""
        known = dict(self.shapes)
        for pool in pools:
            known.pop(pool, None)
            if node := next((each for each in nodes.get(pool, ()) if each.topology), None):
                known[pool] = (node.accelerator, node.topology)
        return replace(self, shapes=known)

    def selector(self, pools: Sequence[str]) -> dict[str, str]:
        accelerator, topology = next(iter(self._by_shape(pools)))
        only = {POOL_LABEL: pools[0]} if len(pools) == 1 else {}
        return {**self.declared, ACCELERATOR_LABEL: accelerator, TOPOLOGY_LABEL: topology, **only}

    def affinity(self, pools: Sequence[str]) -> dict[str, Any]:
        terms = [
            {
                "matchExpressions": [
                    {"key": POOL_LABEL, "operator": "In", "values": alike},
                    {"key": ACCELERATOR_LABEL, "operator": "In", "values": [accelerator]},
                    {"key": TOPOLOGY_LABEL, "operator": "In", "values": [topology]},
                ]
            }
            for (accelerator, topology), alike in self._by_shape(pools).items()
        ]
        return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}

    def _by_shape(self, pools: Sequence[str]) -> dict[tuple[str, str], list[str]]:
        declared = (self.declared[ACCELERATOR_LABEL], self.declared[TOPOLOGY_LABEL])
        found = defaultdict(list)
        for pool in pools:
            found[self.shapes.get(pool, declared)].append(pool)
        return found or {declared: []}
