"""Who holds which pools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tpu_pools.leasing.holds import by_holder, expires
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.spec.names import DEFAULT_TEAM, by_number


@dataclass(frozen=True, kw_only=True)
class LeaseStatus:
    """One holder's lease in one set.

    pools, slices: What it holds. They differ only in a shared pool, where each slice is a node.
    age: Seconds since it got the first of them.
    expires_in: Seconds left without a renewal. None for a ProvisioningRequest's, which needs none.
    draining: Whether any of its slices is closed to new work, as one that is to be deleted is.
    """

    set: str
    holder: str
    pools: Sequence[str]
    priority: int
    age: float
    expires_in: float | None
    draining: bool
    team: str = DEFAULT_TEAM
    slices: Sequence[str] = ()


def lease_statuses(snapshot: Snapshot) -> list[LeaseStatus]:
    """Every lease, sorted by set, then highest priority, then oldest."""
    found, now = [], snapshot.now
    for (set_name, holder), own in by_holder(snapshot.leases.values()).items():
        holds = [lease.use.hold for lease in own if lease.use.hold]
        ends = (max(expires(snapshot, it), it.use.hold.reprieve) for it in own if it.use.hold)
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
