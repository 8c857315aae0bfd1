"""Who holds which pools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tpu_pools.leasing.holds import by_holder, expires
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.spec.names import DEFAULT_TEAM, by_number


@dataclass(frozen=True, kw_only=True)
class LeaseStatus:
    """One holder's pools in one set."""

    set: str
    holder: str
    pools: Sequence[str]
    priority: int
    age: float
    """Seconds since it got the first of them."""
    expires_in: float | None
    """None if it lasts for as long as a Workload or a ProvisioningRequest does."""
    draining: bool
    team: str = DEFAULT_TEAM
    slices: Sequence[str] = ()
    """The same as `pools`, except that in a shared pool each is a node."""


def lease_statuses(snapshot: Snapshot) -> list[LeaseStatus]:
    """By set, then by priority and age."""
    found, now = [], snapshot.now
    for (set_name, holder), own in by_holder(snapshot.leases.values()).items():
        holds = [lease.use.hold for lease in own if lease.use.hold]
        ends = (
            max(expires(snapshot, it), hold.reprieve) for it, hold in zip(own, holds, strict=True)
        )
        found.append(
            LeaseStatus(
                set=set_name,
                holder=holder,
                pools=sorted({lease.node_pool for lease in own}, key=by_number),
                slices=sorted((lease.pool for lease in own), key=by_number),
                priority=max(hold.priority for hold in holds),
                age=max(0.0, now - min(hold.since for hold in holds)),
                expires_in=left if math.isfinite(left := min(ends) - now) else None,
                team=holds[0].team,
                draining=not all(lease.accepts_work for lease in own),
            )
        )
    return sorted(found, key=lambda it: (it.set, -it.priority, -it.age, it.holder))
