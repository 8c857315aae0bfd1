"""A fleet at a glance. `FleetStatus.to_json` is a stable format: fields are only ever added."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tpu_pools.model.asks import Kind, Status
from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan
from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import Drained, Outdated, OverCap, Reclaimed
from tpu_pools.model.snapshot import Snapshot, short_of_hosts
from tpu_pools.model.stored.freeze import Freeze
from tpu_pools.model.stored.heartbeat import Heartbeat, is_autoscaled
from tpu_pools.model.views import Budget, PoolView
from tpu_pools.report.outcome import unattended
from tpu_pools.report.phrases import holding, shortfall, wanted_back
from tpu_pools.report.reasons import words
from tpu_pools.report.support import support_ends
from tpu_pools.report.teams import TeamStatus, team_statuses
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import is_exposed_to_upgrades
from tpu_pools.spec.names import DEFAULT_TEAM, by_number, is_relayed
from tpu_pools.spec.prices import PRICES_AS_OF

_RUNNING = ("ready", "degraded")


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
    wanted_back: str | None = None
    """The kind of the reason for which it is wanted back, such as `surplus` or `outdated`."""
    version: str | None = None
    """Of GKE, on its nodes."""
    auto_upgrade: bool | None = None
    """Whether GKE may upgrade it, and so restart it, at a time of its own choosing."""
    end_of_support: str | None = None
    """The date after which GKE upgrades it in any case."""
    node_pool: str = ""
    """The GKE pool that it is, or is one node of."""
    billed: bool = False
    """Whether its chips count in its set's."""

    @property
    def idle(self) -> bool:
        return self.phase in _RUNNING and self.lease != "held"


@dataclass(frozen=True, kw_only=True)
class RequestStatus:
    holder: str
    waiting: bool
    """Whether it is a waiting `acquire`."""
    min: int
    max: int
    priority: int
    age: float
    team: str = DEFAULT_TEAM
    over_cap: bool = False


@dataclass(frozen=True, kw_only=True)
class PendingJob:
    """A job's pods that wait for a set."""

    name: str
    pods: int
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
    pending: Sequence[PendingJob] = ()
    """The oldest first."""


@dataclass(frozen=True, kw_only=True)
class ReservationStatus:
    budget: int
    used: int
    others: int | None
    unused: int = 0
    """Chips that run nothing, and bill all the same."""
    idle_price_per_hour: float = 0.0
    """Of those."""
    size: int | None = None
    """Its chips in all, if Compute could be asked."""
    running: int = 0
    """The part of `used` that runs."""


@dataclass(frozen=True, kw_only=True)
class UnplacedPods:
    """Pending pods that count towards no set, for one reason."""

    pods: Sequence[str]
    kind: str
    reason: str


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
    freezes: Sequence[Freeze] = ()
    outage: bool = False
    """Whether so many pools are unready together that none is replaced."""
    version: str | None = None
    """Of the control plane, which is that of new pools unless their set names another."""

    unplaced: Sequence[UnplacedPods] = ()
    lacks_autoscaler: bool = False
    """Whether no autoscaler is alive, though a set follows demand or work is outstanding."""
    teams: Sequence[TeamStatus] = ()

    @property
    def price_per_hour(self) -> float:
        return self._with_unused(sum(each.price_per_hour for each in self.sets.values()))

    @property
    def idle_price_per_hour(self) -> float:
        return self._with_unused(sum(each.idle_price_per_hour for each in self.sets.values()))

    def _with_unused(self, price: float) -> float:
        return round(price + sum(it.idle_price_per_hour for it in self.reservations.values()), 2)

    def to_json(self) -> dict[str, Any]:
        prices = ("price_per_hour", "idle_price_per_hour")
        return asdict(self) | {name: getattr(self, name) for name in prices}


def status_of(snapshot: Snapshot, plan: Plan) -> FleetStatus:
    assert snapshot.record
    fleet, billed = snapshot.record.spec, Counter[str | None]()
    for view in (pool.view for pool in plan.pools() if is_billed(pool.view)):
        billed[view.budget] += view.chips
    unplaced = defaultdict(list)
    for pod, why in plan.unplaced.items():
        unplaced[why].append(pod)
    ours = (pool.view.pool for pool in plan.pools() if pool.view.pool)
    ends = support_ends(ours, snapshot.end_of_support, plan.now)
    return FleetStatus(
        fleet=fleet.fleet,
        cluster=fleet.cluster.path,
        time=plan.now,
        closing=snapshot.record.closing,
        prices_as_of=str(PRICES_AS_OF),
        sets={name: _set(fleet, plan.sets[name], snapshot, plan) for name in sorted(plan.sets)},
        reservations={
            key: _reservation(budget, billed[key]) for key, budget in plan.budgets.items()
        },
        warnings=[*map(words, plan.warnings), *(text for text, near in ends if near)],
        freezes=list(snapshot.writer.frozen(plan.now)),
        outage=plan.outage is not None,
        version=snapshot.traits.version or None,
        unplaced=[
            UnplacedPods(pods=pods, kind=why.kind, reason=words(why))
            for why, pods in unplaced.items()
        ],
        teams=team_statuses(plan.fleet.quotas) if plan.fleet and fleet.teams else (),
        lacks_autoscaler=lacks_autoscaler(fleet, snapshot.heartbeats, plan.now)
        or bool(unattended(snapshot, plan)),
    )


def lacks_autoscaler(fleet: FleetSpec, heartbeats: Sequence[Heartbeat], now: float) -> bool:
    needs_one = fleet.provisioning_requests or any(
        it.scaling.follows_demand or it.scaling.windows or it.preemption or it.drain_after
        for it in fleet.sets.values()
    )
    return needs_one and not is_autoscaled(heartbeats, now)


def _reservation(budget: Budget, billed: int) -> ReservationStatus:
    unused = max(0, budget.paid - billed)
    return ReservationStatus(
        budget=budget.chips,
        used=budget.used,
        others=budget.account.others if budget.account else budget.others,
        size=budget.account.size if budget.account else None,
        running=billed,
        unused=unused,
        idle_price_per_hour=round(unused * budget.price, 2),
    )


def is_billed(view: PoolView) -> bool:
    """An empty flex-start pool has no chips to pay for."""
    return _phase(view) in _RUNNING and any(node.ready for node in view.nodes)


def _set(fleet: FleetSpec, each: SetPlan, snapshot: Snapshot, plan: Plan) -> SetStatus:
    now = plan.now
    pin = snapshot.pins.of(each.name, now)
    plans = sorted(each.pools, key=lambda it: by_number(it.name))
    pools = [_pool(fleet, it, snapshot.end_of_support, now) for it in plans]
    billed = [pool for pool in pools if pool.billed]
    idle = [pool for pool in billed if pool.idle]
    low, high = each.spec.scaling.bounds if each.spec else (0, 0)
    retries = [it.retry_at - now for it in each.backoffs if it.retry_at > now]
    short = each.running < each.target.pools or each.left_alone
    return SetStatus(
        name=each.name,
        shape=each.spec.shape.name if each.spec else None,
        removed=each.spec is None,
        min=low,
        max=high,
        target=each.target.pools,
        why=words(each.target.basis),
        pin_floor=pin.floor,
        pin_ceiling=pin.ceiling,
        running=sum(pool.phase in _RUNNING for pool in pools),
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
        requests=list(_requests(fleet, each, plan)),
        pools=pools,
        pending=_pending([snapshot.pending[pod] for pod in each.pods], now),
    )


def _pending(pods: Sequence[Pod], now: float) -> list[PendingJob]:
    jobs = defaultdict(list)
    for pod in sorted(pods, key=lambda it: (it.started, it.name)):
        jobs[pod.job].append(max(0.0, now - pod.started))
    return [PendingJob(name=name, pods=len(ages), age=ages[0]) for name, ages in jobs.items()]


def _requests(fleet: FleetSpec, each: SetPlan, plan: Plan) -> Iterator[RequestStatus]:
    """In the order of the line."""
    own = defaultdict(list)
    for request in each.requests:
        own[request.holder].append(request)
    jobs = (
        it for it in plan.assignment.outcomes.values() if it.ask.key[:2] == (Kind.JOB, each.name)
    )
    for outcome in sorted(jobs, key=lambda it: it.status >= Status.CAPPED):
        for request in own[outcome.ask.owner]:
            yield RequestStatus(
                holder=request.holder,
                waiting=request.waiter,
                min=request.min,
                max=request.max,
                priority=request.priority,
                age=max(0.0, plan.now - request.since),
                team=fleet.team_named(request.team) if fleet.teams else request.team,
                over_cap=isinstance(outcome.why, OverCap),
            )


def _pool(fleet: FleetSpec, pool: PoolPlan, ends: Mapping[str, str], now: float) -> PoolStatus:
    view, lease = pool.view, pool.view.lease
    waiter = pool.waiter.holder if pool.waiter else None
    reason, next_step = _explain(pool, now)
    if lease.facts.preempted and not view.deleting:
        lost = words(short_of_hosts(lease, view.nodes))
        reason = f"{lost}; {reason}" if pool.reason else lost
    return PoolStatus(
        name=view.name,
        phase=_phase(view),
        lease=str(pool.state),
        holder=words(lease.user) if lease.is_held else waiter,
        zone=lease.facts.zone,
        capacity=view.pool.live.capacity if view.pool else None,
        hosts=lease.facts.hosts,
        hosts_ready=sum(node.ready for node in view.nodes),
        chips=view.chips,
        price_per_hour=view.price(fleet),
        retained=pool.disposition is Disposition.RETAIN,
        drained=lease.orders.drained,
        reason=reason,
        next_step=next_step,
        wanted_back=pool.reason.kind if pool.reason else None,
        version=view.pool.body.get("version") if view.pool else None,
        auto_upgrade=is_exposed_to_upgrades(view.pool.body) if view.pool else None,
        end_of_support=ends.get(view.pool.minor_version) if view.pool else None,
        node_pool=lease.node_pool,
        billed=is_billed(view),
    )


def _phase(view: PoolView) -> str:
    if view.deleting:
        return "deleting"
    if view.failure or view.overdue:
        return "failed"
    if view.creating:
        return "creating"
    return "ready" if view.ready else "degraded"


def _explain(pool: PoolPlan, now: float) -> tuple[str | None, str | None]:
    view, lease, why = pool.view, pool.view.lease, wanted_back(pool)
    if pool.disposition is Disposition.RETAIN:
        reason = f"{holding(pool, now)}, and wanted back: {why}"
        if isinstance(pool.reason, Reclaimed):
            return reason, "a round ends its lease then, and evicts its pods"
        if pool.verdict.evicts:
            return reason, "drainAfter has passed, so rounds evict its pods"
        if lease.holder and is_relayed(lease.holder):
            return reason, "wait for its job, or end that in Kubernetes"
        if lease.holder:
            return reason, "wait for its holder, or end the lease with `tpu-pools lease release`"
        if lease.is_held:
            return reason, f"wait for its job, or evict it: `tpu-pools replace {view.name} --force`"
        if pool.reason and pool.reason.follows_demand:
            return f"{holding(pool, now)}; the next job may take it", None
        return reason, "it goes in the first round after that"
    if pool.verdict.obstacle:
        return words(pool.verdict.obstacle), "clear that, then run `tpu-pools reconcile`"
    if pool.disposition is not Disposition.KEEP:
        return why, None if view.stopping else "the next rounds see to it: `tpu-pools reconcile`"
    if view.adopting:
        return "it is named in `adopt`", "run `pulumi up`"
    if lease.orders.drained:
        why = words(lease.why_no_work or Drained())
        return why, f"`tpu-pools replace {view.name}`, or `drain --undo`"
    if pool.reason and not isinstance(pool.reason, Outdated):
        return f"it stays for now: {why}", None
    if view.running and not view.ready:
        return _why_unready(view)
    if view.pool and (said := view.pool.body.get("status")) != view.pool.status:
        return f"GKE says {said}, but all its hosts are there", "if jobs fail, `tpu-pools replace`"
    return (f"outdated: {why}", None) if pool.reason else (None, None)


def _why_unready(view: PoolView) -> tuple[str, str]:
    if view.pool and view.pool.busy:
        return "GKE is at work on it, as in a repair", "wait for GKE"
    maintenance = any(node.maintenance for node in view.nodes)
    why = "it is under GKE's maintenance" if maintenance else "some hosts are not Ready"
    return why, "wait for replaceUnreadyAfter, or `tpu-pools replace`"
