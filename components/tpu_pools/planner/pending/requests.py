"""Where the pods of ProvisioningRequests could run."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

from tpu_pools.model.asks import Fit
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.relayed import PodSet
from tpu_pools.model.views import FleetView
from tpu_pools.planner.pending.fit import unfit_for_requests, variant_of, variants


class RequestFits:
    def __init__(self, fleet: FleetView) -> None:
        self._fleet = fleet
        self._hosts, self._fits = cache(partial(variants, fleet)), cache(self._fits_of)
        self.from_elsewhere = Counter[str]()
        """By set, the slices that requests stored under other sets could take there."""
        for request in (it for each in fleet.declared.values() for it in each.asks):
            for fit in (it for it in self.of(request) if it.set != request.set):
                self.from_elsewhere[fit.set] += request.max

    def of(self, request: AskLease) -> tuple[Fit, ...]:
        """The sets that a request fits, wherever it is stored. So a move keeps its rank."""
        if request.relayed is None:
            return ()
        return self._fits(request.relayed.pod_sets, self._fleet.spec.sets[request.set].shape.hosts)

    def _fits_of(self, pod_sets: Sequence[PodSet], hosts: int) -> tuple[Fit, ...]:
        """The sets that the pods fit. A set counts only if a new slice of it would do."""
        pods, found = [it.pod for it in pod_sets], []
        for name, set_view in self._fleet.declared.items():
            offers = {it.key for it in set_view.offers if not unfit_for_requests(set_view.spec, it)}
            barred = {it.key for it in set_view.offers} - offers
            barred |= {variant_of(it) for it in set_view.pools if it.lease.facts.dormant}
            fitting = {
                key for key, it in self._hosts(name).items() if not any(map(it.misfit, pods))
            }
            if set_view.spec.shape.hosts == hosts and fitting & offers:
                found.append(Fit(name, frozenset(fitting - barred)))
        return tuple(found)
