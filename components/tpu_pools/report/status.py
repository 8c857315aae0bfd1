"""A fleet at a glance. `FleetStatus.to_json` is a stable format: fields are only ever added."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tpu_pools.model.asks import Kind, Status
from tpu_pools.model.plan import Disposition, Plan, PoolPlan, SetPlan
from tpu_pools.model.pods import Pod
from tpu_pools.model.quotas import Quotas
from tpu_pools.model.reasons import OverCap
from tpu_pools.model.snapshot import Snapshot, short_of_hosts
from tpu_pools.model.stored.freeze import Freeze
from tpu_pools.model.stored.heartbeat import Heartbeat, is_autoscaled
from tpu_pools.model.views import Budget
from tpu_pools.report.outcome import unattended
from tpu_pools.report.phrases import shortfall
from tpu_pools.report.pool_phase import RUNNING, is_billed, phase_of, reason_and_next_step
from tpu_pools.report.reasons import words
from tpu_pools.report.support import support_ends
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import is_exposed_to_upgrades
from tpu_pools.spec.names import DEFAULT_TEAM, by_number
from tpu_pools.spec.prices import PRICES_AS_OF


@dataclass(frozen=True, kw_only=True)
class PoolStatus:
    """One slice: a GKE pool, or one node of the shared pool `node_pool`.

    phase: `creating`, `ready`, `degraded`, `failed` or `deleting`.
    lease: `free`, `assigned`, `held`, `cooling`, `returning` or `deleting`.
    holder: The job or pod that holds it, or else the waiter that it is promised to.
    capacity: Its kind of capacity, such as `spot`. None until GKE shows the pool.
    price_per_hour: In USD, if known. It counts in its set's price only while `billed`.
    retained: Whether it is to be deleted, but is held or cooling.
    drained: Whether an operator has closed it to new work.
    reason, next_step: Why it is not simply ready and wanted, and what to do about that.
    wanted_back: The kind of the reason to delete it, such as `surplus` or `outdated`.
    version: Its nodes' GKE version. After the date `end_of_support`, GKE upgrades it in any case.
    auto_upgrade: Whether GKE may upgrade it, and so restart it, at a time of its own choosing.
    """

    name: str
    phase: str
    lease: str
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
    next_step: str | None
    wanted_back: str | None = None
    version: str | None = None
    auto_upgrade: bool | None = None
    end_of_support: str | None = None
    node_pool: str = ""
    billed: bool = False

    @property
    def idle(self) -> bool:
        return self.phase in RUNNING and self.lease != "held"


@dataclass(frozen=True, kw_only=True)
class RequestStatus:
    """An ask in the line, `age` seconds old, for `min` to `max` slices.

    waiting: Whether it is a waiting `acquire`, and not a `request`.
    over_cap: Whether it waits because its team would pass its cap.
    """

    holder: str
    waiting: bool
    min: int
    max: int
    priority: int
    age: float
    team: str = DEFAULT_TEAM
    over_cap: bool = False


@dataclass(frozen=True, kw_only=True)
class PendingJob:
    """A job's pending pods that count as a set's demand. `age` is the oldest's, in seconds."""

    name: str
    pods: int
    age: float


@dataclass(frozen=True, kw_only=True)
class SetStatus:
    """One set of pools. Prices are in USD an hour.

    shape: Such as `v6e-16`. None if the set is `removed` from the config, and still has pools.
    min, max: Its bounds. `pin_floor` and `pin_ceiling` narrow them, where they are set.
    target, why: How many pools it should have now, and the reason.
    ready, creating, failed: Its pools in each phase. `running` counts ready and degraded ones.
    held, idle: Its pools with a lease or a workload's pod, and its running pools with neither.
    chips, price_per_hour: Those of its billed pools. The `idle_` fields are the idle pools' part.
    problems: What keeps it below its target.
    retry_in: Seconds until its next back-off ends, if it has one.
    requests, pending: The asks that wait for it, in line order, and the pods, oldest job first.
    """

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
    retry_in: float | None
    requests: Sequence[RequestStatus]
    pools: Sequence[PoolStatus]
    pending: Sequence[PendingJob] = ()


@dataclass(frozen=True, kw_only=True)
class ReservationStatus:
    """The fleet's share of one reservation, in chips.

    budget, used: What the fleet may use, and what its pools take, failed and departing ones too.
    size, others: The whole reservation, and others' use of it. None where Compute was not asked.
    running, unused: The fleet's chips that run, and those that run nothing but still bill.
    idle_price_per_hour: The price of the unused chips, in USD.
    """

    budget: int
    used: int
    others: int | None
    unused: int = 0
    idle_price_per_hour: float = 0.0
    size: int | None = None
    running: int = 0


@dataclass(frozen=True, kw_only=True)
class UnplacedPods:
    """Pending pods that count towards no set, all for one `reason` of this `kind`."""

    pods: Sequence[str]
    kind: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class TeamStatus:
    """A team's quota and use, in chips of one generation. It has `borrowed` beyond `guaranteed`."""

    team: str
    generation: str
    used: int
    borrowed: int
    guaranteed: int
    max: int | None


@dataclass(frozen=True, kw_only=True)
class FleetStatus:
    """A fleet at one `time`, in seconds since 1970.

    closing: Whether the fleet is being destroyed.
    prices_as_of: The date of the list prices.
    sets, reservations: A `SetStatus` and a `ReservationStatus` for each, by name.
    freezes: The freezes in force.
    outage: Whether so many pools are unready together that none is replaced.
    version: The control plane's GKE version. New pools get it unless their set names another.
    unplaced: The pending pods that count towards no set.
    lacks_autoscaler: Whether none is alive, though the config needs one or work is outstanding.
    teams: Each team's use and quota. Empty in a fleet without teams.
    price_per_hour, idle_price_per_hour: In USD. Both include unused reserved chips.
    """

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
    version: str | None = None
    unplaced: Sequence[UnplacedPods] = ()
    lacks_autoscaler: bool = False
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
        teams=_teams(plan.fleet.quotas) if plan.fleet and fleet.teams else (),
        lacks_autoscaler=lacks_autoscaler(fleet, snapshot.heartbeats, plan.now)
        or bool(unattended(snapshot, plan)),
    )


def lacks_autoscaler(fleet: FleetSpec, heartbeats: Sequence[Heartbeat], now: float) -> bool:
    """Whether the fleet's config needs an autoscaler, and none is alive."""
    needs_one = fleet.provisioning_requests or any(
        it.scaling.follows_demand or it.scaling.windows or it.preemption or it.drain_after
        for it in fleet.sets.values()
    )
    return needs_one and not is_autoscaled(heartbeats, now)


def _teams(quotas: Quotas) -> list[TeamStatus]:
    fleet = quotas.record.spec
    declared = {
        (name, it) for name, team in fleet.teams.items() for it in team.guaranteed | team.max
    }
    return [
        TeamStatus(
            team=team,
            generation=generation,
            used=quotas.used[team, generation],
            borrowed=max(0, quotas.used[team, generation] - fleet.guarantee(team, generation)),
            guaranteed=fleet.guarantee(team, generation),
            max=fleet.cap(team, generation),
        )
        for team, generation in sorted(declared | quotas.used.keys())
    ]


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


def _set(fleet: FleetSpec, set_plan: SetPlan, snapshot: Snapshot, plan: Plan) -> SetStatus:
    now = plan.now
    pin = snapshot.pins.of(set_plan.name, now)
    plans = sorted(set_plan.pools, key=lambda it: by_number(it.name))
    pools = [_pool(fleet, it, snapshot.end_of_support, now) for it in plans]
    billed = [pool for pool in pools if pool.billed]
    idle = [pool for pool in billed if pool.idle]
    low, high = set_plan.spec.scaling.bounds if set_plan.spec else (0, 0)
    retries = [it.retry_at - now for it in set_plan.backoffs if it.retry_at > now]
    short = set_plan.running < set_plan.target.pools or set_plan.skipped
    return SetStatus(
        name=set_plan.name,
        shape=set_plan.spec.shape.name if set_plan.spec else None,
        removed=set_plan.spec is None,
        min=low,
        max=high,
        target=set_plan.target.pools,
        why=words(set_plan.target.basis),
        pin_floor=pin.floor,
        pin_ceiling=pin.ceiling,
        running=sum(pool.phase in RUNNING for pool in pools),
        ready=sum(pool.phase == "ready" for pool in pools),
        creating=sum(pool.phase == "creating" for pool in pools),
        failed=sum(pool.phase == "failed" for pool in pools),
        held=sum(pool.lease == "held" for pool in pools),
        idle=sum(pool.idle for pool in pools),
        chips=sum(pool.chips for pool in billed),
        idle_chips=sum(pool.chips for pool in idle),
        price_per_hour=round(sum(pool.price_per_hour or 0 for pool in billed), 2),
        idle_price_per_hour=round(sum(pool.price_per_hour or 0 for pool in idle), 2),
        problems=list(dict.fromkeys(shortfall(set_plan).values())) if short else [],
        retry_in=min(retries, default=None),
        requests=list(_requests(fleet, set_plan, plan)),
        pools=pools,
        pending=_pending([snapshot.pending[pod] for pod in set_plan.pods], now),
    )


def _pending(pods: Sequence[Pod], now: float) -> list[PendingJob]:
    jobs = defaultdict(list)
    for pod in sorted(pods, key=lambda it: (it.started, it.name)):
        jobs[pod.job].append(max(0.0, now - pod.started))
    return [PendingJob(name=name, pods=len(ages), age=ages[0]) for name, ages in jobs.items()]


def _requests(fleet: FleetSpec, set_plan: SetPlan, plan: Plan) -> Iterator[RequestStatus]:
    """The set's asks, in the order of the line."""
    own = defaultdict(list)
    for request in set_plan.asks:
        own[request.holder].append(request)
    jobs = (
        it
        for it in plan.assignment.outcomes.values()
        if it.ask.key[:2] == (Kind.JOB, set_plan.name)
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
    reason, next_step = reason_and_next_step(pool, now)
    if lease.facts.preempted and not view.deleting:
        lost = words(short_of_hosts(lease, view.nodes))
        reason = f"{lost}; {reason}" if pool.reason else lost
    return PoolStatus(
        name=view.name,
        phase=phase_of(view),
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
