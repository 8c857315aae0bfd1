"""Each holder's ProvisioningRequest, Workload and ask, side by side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tpu_pools.model.provisioning import ProvisioningRequest, Workload
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.relayed import PodSet
from tpu_pools.spec.names import is_relayed


@dataclass(frozen=True, kw_only=True)
class RelayState:
    holder: str
    ask: AskLease | None = None
    request: ProvisioningRequest | None = None
    """The holder's newest ProvisioningRequest that is still open."""
    workload: Workload | None = None
    pod_sets: tuple[PodSet, ...] | Reason | None = None
    """What the request's templates ask for, or why they cannot be used. None until read."""

    @property
    def reserved_at(self) -> str | None:
        return self.workload.reserved_at if self.workload else None

    @property
    def is_new(self) -> bool:
        """Whether the request is one that the ask does not know yet."""
        known = self.ask and self.ask.relayed and self.ask.relayed.request_uid
        return self.request is not None and self.request.uid != known

    def is_running(self, uid: str | None) -> bool:
        """Whether the Workload with this uid still wants slices. True if there never was one."""
        workload = self.workload
        return uid is None or bool(workload and workload.uid == uid and not workload.has_ended)


def relay_states(
    snapshot: Snapshot, requests: Iterable[ProvisioningRequest], workloads: Iterable[Workload]
) -> Iterator[RelayState]:
    asks = {it.holder: it for it in snapshot.asks if it.relayed}
    newest = {it.holder: it for it in sorted(requests, key=_age) if it.is_open}
    owners = {it.holder: it for it in workloads}
    for holder in dict.fromkeys([*relayed_holders(snapshot), *newest]):
        yield RelayState(
            holder=holder,
            ask=asks.get(holder),
            request=newest.get(holder),
            workload=owners.get(holder),
        )


def relayed_holders(snapshot: Snapshot) -> list[str]:
    """The holders with a relayed ask or, after a restore, with only a hold."""
    holding = (it.holder for it in snapshot.leases.values() if it.holder)
    return [*(it.holder for it in snapshot.asks if it.relayed), *filter(is_relayed, holding)]


def _age(request: ProvisioningRequest) -> tuple[float, str]:
    return request.made, request.name
