"""A fleet at a glance. `FleetStatus.to_json` is a stable format: fields are only ever added."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tpu_pools.leasing.queue import by_number, in_line
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.model.stored.pins import Pin
from tpu_pools.planner.members import Member
from tpu_pools.planner.plan import Fate, Plan, SetPlan, Verdict, Why
from tpu_pools.report.outcome import holding, shortfall
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.prices import PRICES_AS_OF, price_per_hour


@dataclass(frozen=True, kw_only=True)
class PoolStatus:
    name: str
    phase: str
    """`creating`, `ready`, `degraded`, `failed` or `deleting`."""
    lease: str
    """`free`, `assigned`, `held`, `cooling`, `returning` or `deleting`."""
    holder: str | None
    zone: str
    capacity: str | None
    hosts: int
    hosts_ready: int
    chips: int
    price_per_hour: float | None
    retained: bool
    drained: bool
    reason: str | None
    """Why it is not simply ready and wanted."""
    next_step: str | None

    @property
    def idle(self) -> bool:
        return self.phase in ("ready", "degraded") and self.lease != "held"


@dataclass(frozen=True, kw_only=True)
class RequestStatus:
    holder: str
    waiting: bool
    """Whether it is a waiting `acquire`."""
    min: int
    max: int
    priority: int
    age: float


@dataclass(frozen=True, kw_only=True)
class SetStatus:
    name: str
    shape: str | None
    removed: bool
    min: int
    max: int
    target: int
    why: str
    pin_floor: int | None
    pin_ceiling: int | None
    running: int
    ready: int
    creating: int
    failed: int
    held: int
    idle: int
    chips: int
    idle_chips: int
    price_per_hour: float
    idle_price_per_hour: float
    problems: Sequence[str]
    """What keeps it below its target."""
    retry_in: float | None
    """Seconds until its next back-off ends."""
    requests: Sequence[RequestStatus]
    pools: Sequence[PoolStatus]


@dataclass(frozen=True, kw_only=True)
class ReservationStatus:
    budget: int
    used: int
    others: int | None


@dataclass(frozen=True, kw_only=True)
class FleetStatus:
    fleet: str
    cluster: str
    time: float
    closing: bool
    prices_as_of: str
    sets: Mapping[str, SetStatus]
    reservations: Mapping[str, ReservationStatus]
    warnings: Sequence[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def status_of(snapshot: Snapshot, plan: Plan) -> FleetStatus:
    assert snapshot.record
    fleet = snapshot.record.spec
    return FleetStatus(
        fleet=fleet.fleet,
        cluster=fleet.cluster.path,
        time=plan.now,
        closing=snapshot.record.closing,
        prices_as_of=str(PRICES_AS_OF),
        sets={
            name: _set(fleet, plan.sets[name], snapshot.pins.of(name, plan.now), plan.now)
            for name in sorted(plan.sets)
        },
        reservations={
            key: ReservationStatus(budget=budget.chips, used=budget.used, others=budget.others)
            for key, budget in plan.budgets.items()
        },
        warnings=list(plan.warnings),
    )


def price_of(fleet: FleetSpec, member: Member) -> float | None:
    live = member.pool and member.pool.live
    if not live or not live.shape:
        return None
    return price_per_hour(live.shape, live.capacity, member.lease.zone, fleet.prices)


def _set(fleet: FleetSpec, each: SetPlan, pin: Pin, now: float) -> SetStatus:
    verdicts = sorted(each.pools, key=lambda verdict: by_number(verdict.member.name))
    pools = [_pool(fleet, each, verdict, now) for verdict in verdicts]
    # An empty flex-start pool has no chips to pay for.
    billed = [p for p in pools if p.phase in ("ready", "degraded") and p.hosts_ready]
    idle = [pool for pool in billed if pool.idle]
    low, high = each.spec.scaling.bounds if each.spec else (0, 0)
    retries = [note.retry_at - now for note in each.notes if note.retry_at > now]
    short = each.running < each.target.pools or each.frozen
    return SetStatus(
        name=each.name,
        shape=each.spec.shape.name if each.spec else None,
        removed=each.spec is None,
        min=low,
        max=high,
        target=each.target.pools,
        why=each.target.why,
        pin_floor=pin.floor,
        pin_ceiling=pin.ceiling,
        running=sum(pool.phase in ("ready", "degraded") for pool in pools),
        ready=sum(pool.phase == "ready" for pool in pools),
        creating=sum(pool.phase == "creating" for pool in pools),
        failed=sum(pool.phase == "failed" for pool in pools),
        held=sum(pool.lease == "held" for pool in pools),
        idle=sum(pool.idle for pool in pools),
        chips=sum(pool.chips for pool in billed),
        idle_chips=sum(pool.chips for pool in idle),
        price_per_hour=round(sum(pool.price_per_hour or 0 for pool in billed), 2),
        idle_price_per_hour=round(sum(pool.price_per_hour or 0 for pool in idle), 2),
        problems=list(dict.fromkeys(shortfall(each).values())) if short else [],
        retry_in=min(retries, default=None),
        requests=[
            RequestStatus(
                holder=request.holder,
                waiting=request.waiter,
                min=request.min,
                max=request.max,
                priority=request.priority,
                age=max(0.0, now - request.since),
            )
            for request in in_line(each.requests)
        ],
        pools=pools,
    )


def _pool(fleet: FleetSpec, each: SetPlan, verdict: Verdict, now: float) -> PoolStatus:
    member, lease = verdict.member, verdict.member.lease
    waiter = verdict.waiter.holder if verdict.waiter else None
    reason, next_step = _explain(each, verdict, now)
    return PoolStatus(
        name=member.name,
        phase=_phase(member),
        lease=str(verdict.state),
        holder=lease.user if lease.is_held else waiter,
        zone=lease.zone,
        capacity=member.pool.live.capacity if member.pool else None,
        hosts=lease.hosts,
        hosts_ready=sum(node.ready for node in member.nodes),
        chips=member.chips,
        price_per_hour=price_of(fleet, member),
        retained=verdict.fate is Fate.RETAIN,
        drained=lease.drained,
        reason=reason,
        next_step=next_step,
    )


def _phase(member: Member) -> str:
    if member.doomed:
        return "deleting"
    if member.failure:
        return "failed"
    if member.creating:
        return "creating"
    return "ready" if member.ready else "degraded"


def _explain(each: SetPlan, verdict: Verdict, now: float) -> tuple[str | None, str | None]:
    member, lease = verdict.member, verdict.member.lease
    if verdict.fate is Fate.RETAIN:
        reason = f"{holding(verdict, now)}, and wanted back: {verdict.reason}"
        if lease.holder:
            return reason, "wait for its holder, or end the lease with `tpu-pools lease release`"
        if lease.is_held:
            return (
                reason,
                f"wait for its job, or evict it: `tpu-pools replace {member.name} --force`",
            )
        if verdict.why is Why.SLACK:
            return f"{holding(verdict, now)}; the next job may take it", None
        return reason, "it goes in the first round after that"
    if verdict.fate is Fate.DELETE and verdict.stuck:
        return verdict.stuck, "clear that, then run `tpu-pools reconcile`"
    if verdict.fate is not Fate.KEEP:
        deleting = member.pool is not None and member.pool.status == "STOPPING"
        return (
            verdict.reason,
            None if deleting else "the next rounds see to it: `tpu-pools reconcile`",
        )
    if member.adopting:
        return "it is named in `adopt`", "run `pulumi up`"
    if lease.drained:
        return lease.shunned, f"`tpu-pools replace {member.name}`, or `drain --undo`"
    if member.running and not member.ready:
        return "some hosts are not Ready", "wait for replaceUnreadyAfter, or `tpu-pools replace`"
    return (f"outdated: {verdict.reason}", None) if verdict.why else (None, None)
