"""Joining a snapshot's pools, leases, nodes and pods into one view of each pool of ours."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpu_pools.leasing import transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.pods import Pod
from tpu_pools.model.snapshot import (
    Node,
    Pool,
    Snapshot,
    hosts_ready,
    is_ready,
    nodes_by_pool,
    pods_by_pool,
)
from tpu_pools.model.stored.backoff import Cause, Failure
from tpu_pools.model.stored.pool_lease import Cooling, PoolLease, State
from tpu_pools.model.stored.record import Record
from tpu_pools.spec.capacity import Offer
from tpu_pools.spec.drift import recreate_reasons, settings_fingerprint
from tpu_pools.spec.durations import format_duration
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import budget_of
from tpu_pools.spec.names import FLEET_LABEL, JOB_KEY_LABEL, job_key, pool_index


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Member:
    """One pool of a set."""

    name: str
    pool: Pool | None
    """None while a create that went unanswered may still land."""
    stored: PoolLease | None
    lease: PoolLease
    """The lease brought up to date. One that is being returned is shown as if that were undone."""
    offer: Offer | None
    """The capacity entry that it is on. None if the set has no such entry any more."""
    index: int | None
    chips: int
    budget: str | None
    nodes: Sequence[Node] = ()
    pods: Sequence[Pod] = ()
    ready: bool = False
    failure: Failure | None = None
    outdated: tuple[str, ...] = ()
    adopting: bool = False
    """It is named in `adopt` and counts towards the set, but does not have our labels yet."""

    @property
    def running(self) -> bool:
        return self.pool is not None and self.pool.running

    @property
    def creating(self) -> bool:
        return not self.failure and (self.pool is None or self.pool.status == "PROVISIONING")

    @property
    def returning(self) -> bool:
        return self.stored is not None and self.stored.state == State.RETURNING

    @property
    def doomed(self) -> bool:
        """Whether its delete may have been sent, by us or by hand."""
        stopping = self.pool is not None and self.pool.status == "STOPPING"
        return stopping or self.lease.state == State.DELETING

    @property
    def failed_call(self) -> Failure | None:
        """What our last update or delete ended in. If GKE turned that away, an earlier one."""
        ended = self.stored is not None and self.stored.awaited and not self.lease.awaited
        if self.pool is None or not ended or self.returning:
            return None
        return self.pool.failed_delete if self.doomed else self.pool.failed_update

    @property
    def closed(self) -> bool:
        """Whether an operator, or an upgrade, has closed it to new work."""
        return self.lease.drained or any(node.cordoned for node in self.nodes)

    @property
    def in_use(self) -> bool:
        """Whether nothing but force may delete it."""
        kept = self.lease.is_held or self.lease.cooling == Cooling.JOB or self.adopting
        return kept and not self.doomed


def members_by_set(snapshot: Snapshot, record: Record) -> dict[str, list[Member]]:
    """Our pools, by set. A set that the record does not know can appear: its pools are ours."""
    fleet = record.spec
    nodes, pods = nodes_by_pool(snapshot.nodes), pods_by_pool(snapshot.pods, snapshot.nodes)
    wanted = {pool: name for name, spec in fleet.sets.items() for pool in spec.adopt}
    settings = {name: settings_fingerprint(fleet, name) for name in fleet.sets}
    members: dict[str, list[Member]] = defaultdict(list)

    for name, pool in sorted(snapshot.pools.items()):
        set_name = pool.set_in(fleet.fleet)
        if set_name is None and name in wanted and not adoption_refusal(fleet, wanted[name], pool):
            set_name = wanted[name]
        if set_name is not None:
            seen = _Sighting(pool, snapshot.leases.get(name), nodes[name], pods[name])
            members[set_name].append(seen.member(record, set_name, settings, snapshot.now))

    unanswered = {call.pool for call in snapshot.writer.in_the_air(snapshot.now) if call.creates}
    for name in sorted((unanswered & snapshot.leases.keys()) - snapshot.pools.keys()):
        lease = snapshot.leases[name]
        members[lease.set].append(_unseen(fleet, lease))
    return dict(members)


def adoption_refusal(fleet: FleetSpec, set_name: str, pool: Pool) -> str | None:
    """Why a pool cannot join a set. One that could get round a policy cannot."""
    spec, live = fleet.sets[set_name], pool.live
    if owner := live.labels.get(FLEET_LABEL):
        other = pool.set_in(fleet.fleet)
        return f"it belongs to set {other}" if other else f"it belongs to fleet {owner}"
    if live.shape is None:
        return "it is not one TPU slice of a known shape"
    if live.shape != spec.shape:
        found, declared = (f"{s.machine_type} {s.topology}" for s in (live.shape, spec.shape))
        return f"it is {found}, and the set is {declared}"
    if not any(live.fits(offer) for offer in fleet.offers(set_name)):
        entries = ", ".join(offer.key for offer in fleet.offers(set_name))
        own = f"{live.reservation or live.capacity}/{','.join(live.zones)}"
        return f"it is on {own}, and the set's capacity entries are {entries}"
    if pool.body.get("autoscaling", {}).get("enabled") and live.capacity != "flex-start":
        return "it is autoscaled, so GKE could empty it; turn its autoscaling off first"
    if spec.job and _index(fleet, set_name, pool) is None:
        return f"its {JOB_KEY_LABEL} label names no replica of the set's job"
    return None


@dataclass(frozen=True)
class _Sighting:
    pool: Pool
    stored: PoolLease | None
    nodes: Sequence[Node]
    pods: Sequence[Pod]

    def member(self, record: Record, set_name: str, settings: dict[str, str], now: float) -> Member:
        fleet, pool = record.spec, self.pool
        spec = fleet.sets.get(set_name)
        offers = fleet.offers(set_name) if spec else ()
        offer = next(filter(pool.live.fits, offers), None)

        adopting = pool.set_in(fleet.fleet) is None
        # A pool without our labels is not the one whose delete an old lease of its name records.
        known = self.stored if self.stored and (self.stored.is_open or not adopting) else None
        # Adoption re-creates no node, so a pool of the right shape is taken as it is.
        as_it_is = spec and pool.name in spec.adopt and pool.live.shape == spec.shape
        lease = known or PoolLease(
            origin=self.stored.origin if self.stored else None,
            pool=pool.name,
            set=set_name,
            grace_until=now + fleet.limits.lease_duration,
            settings=settings[set_name] if as_it_is else None,
        )
        lease = self._observed(lease, set_name, offer, Ttl.of(record.last_spec(set_name)), now)
        ready = is_ready(lease, self.nodes)
        failure = pool.failure
        if spec and not failure and lease.unready_since is not None:
            failure = self._unready(lease, now - lease.unready_since, spec.replace_unready_after)
        if lease.is_open:
            # What the operation said is fuller than what the pool says later.
            message = lease.failure or str(failure)
            lease = replace(lease, failure=message if failure else None)

        outdated: tuple[str, ...] = ()
        if spec and offer is None:
            outdated = (f"capacity {lease.entry or 'or zone'} → {offers[0].key}",)
        elif spec and lease.settings != settings[set_name]:
            outdated = recreate_reasons(fleet, set_name, pool.body)
        return Member(
            name=pool.name,
            pool=pool,
            stored=self.stored,
            lease=lease,
            offer=offer,
            index=_index(fleet, set_name, pool),
            chips=pool.live.shape.chips if pool.live.shape else 0,
            budget=offer.budget if offer else budget_of(fleet, pool.live),
            nodes=self.nodes,
            pods=self.pods,
            ready=ready and pool.running,
            failure=failure,
            outdated=outdated,
            adopting=adopting,
        )

    def _observed(
        self, lease: PoolLease, set_name: str, offer: Offer | None, ttl: Ttl, now: float
    ) -> PoolLease:
        if lease.state == State.RETURNING:
            lease = transitions.undo_return(lease)
        if lease.awaited and not (self.pool.busy or lease.is_opaque):
            lease = replace(lease, awaited=False)
        if not lease.is_open:
            return lease
        pool, live = self.pool, self.pool.live
        starts_cooling = pool.running and lease.cooling == Cooling.NEW and not lease.cooling_until
        lease = replace(
            lease,
            set=set_name,
            zone=live.zones[0] if live.zones else lease.zone,
            hosts=live.shape.hosts if live.shape else lease.hosts,
            entry=offer.key if offer else lease.entry,
            dormant=pool.running and live.capacity == "flex-start",
            cooling_until=now + ttl.default if starts_cooling else lease.cooling_until,
        )
        short = pool.running and not is_ready(lease, self.nodes)
        if short != (lease.unready_since is not None):
            lease = replace(lease, unready_since=now if short else None)
        elif lease.unready_since is not None:
            # Rounds can be days apart. If a host has changed since, this is a new spell.
            changes = (min(node.since, now) for node in self.nodes)
            lease = replace(lease, unready_since=max([lease.unready_since, *changes]))
        return transitions.observe(lease, self.pods, now, ttl)

    def _unready(self, lease: PoolLease, waited: float, patience: float) -> Failure | None:
        if waited < patience:
            return None
        hosts = hosts_ready(lease, self.nodes)
        return Failure(Cause.UNREADY, f"{hosts} for over {format_duration(patience)}")


def _unseen(fleet: FleetSpec, lease: PoolLease) -> Member:
    spec = fleet.sets.get(lease.set)
    offers = fleet.offers(lease.set) if spec else ()
    offer = next((offer for offer in offers if offer.key == lease.entry), None)
    # Sending it again with other settings could leave us unsure which of the two had landed.
    current = spec is not None and lease.settings == settings_fingerprint(fleet, lease.set)
    return Member(
        name=lease.pool,
        pool=None,
        stored=lease,
        lease=lease,
        offer=offer,
        index=pool_index(fleet.fleet, lease.set, lease.pool),
        chips=lease.chips,
        budget=offer.budget if offer else lease.budget,
        outdated=() if current and offer else ("its settings have changed",),
    )


def _index(fleet: FleetSpec, set_name: str, pool: Pool) -> int | None:
    index = pool_index(fleet.fleet, set_name, pool.name)
    spec = fleet.sets.get(set_name)
    if index is None and spec and spec.job:
        keys = (job_key(spec.job, i) for i in range(spec.scaling.bounds[1]))
        wanted = pool.live.labels.get(JOB_KEY_LABEL)
        return next((i for i, key in enumerate(keys) if key == wanted), None)
    return index
