"""Ways to break one safeguard each, which the simulation has to notice.

Where the fault is rare, each returns a way to narrow the history, so that a few seeds show it.
"""

from dataclasses import replace
from functools import partial

from tests.simulation.scenario import LIMITS, Declarations, Weather
from tests.simulation.sharing import Sharing
from tests.support import specs
from tpu_pools.allocator import line, victims
from tpu_pools.allocator.teams import Teams
from tpu_pools.client.ask_handle import AskHandle
from tpu_pools.client.lease import AsyncLease
from tpu_pools.granting import grants as granting
from tpu_pools.kube import formats
from tpu_pools.kube.api import Conflict
from tpu_pools.kube.store import FleetStore
from tpu_pools.leasing import fences, holds, recovery, selectors, transitions
from tpu_pools.model.snapshot import Pool
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.pool_lease import PoolLease, State, Use
from tpu_pools.model.stored.record import Record
from tpu_pools.model.views import RemovedSet
from tpu_pools.planner import bounds, joining, observe, readiness
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.declaring import thawed
from tpu_pools.planner.disruption import guard, rolls
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner import lifecycle, rounds
from tpu_pools.provisioner.grant_controller import GrantController
from tpu_pools.provisioner.observer import Observer
from tpu_pools.provisioner.revalidation import Revalidation
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import pool_index


def churn(actors):
    """One set whose pools come and go with each job, with no crash to hold things up."""
    actors.set_weather(Weather())
    actors.declarations = Steady(specs.demand(0, 3))
    actors.autoscalers = 1


class Steady(Declarations):
    def __init__(self, pool_set):
        self._sharing = Sharing(0)
        self._sharing.is_on = False
        self.limits, self._sets, self.budget = dict(LIMITS), {"a": pool_set}, None
        self._set_everywhere(diskSizeGb=100)

    def change(self):
        pass


def no_compare_and_swap(patch):
    """The API server takes any write of a pool's Lease, whatever version it was based on."""

    def prepare(actors):
        churn(actors)
        actors.world.kube.checks_versions = False
        actors.weather.latency = 0.2

    return prepare


def no_second_look(patch):
    """Once a pool is being returned, rounds no longer see its pods."""

    def blind_plan(snapshot, *rest):
        closed = {pool for pool, lease in snapshot.leases.items() if not lease.is_open}
        hidden = {node.name for node in snapshot.nodes if node.pool in closed}
        pods = [pod for pod in snapshot.pods if pod.node not in hidden]
        return plan(replace(snapshot, pods=pods), *rest)

    patch.setattr(rounds, "plan", blind_plan)
    return crowded


def crowded(actors):
    """Pods land often, and as late after a taint as the scheduler may."""
    churn(actors)
    actors.events, actors.acts, actors.schedulers = ["busy"], ["shrink", "unpin", "replace"], 4


def trusting_caches(patch):
    """A delete is sent on the word of the caches."""

    async def no_look(*_):
        pass

    def prepare(actors):
        crowded(actors)
        actors.weather.lag = 6

    patch.setattr(Revalidation, "confirm", no_look)
    return prepare


def no_deleting_state(patch):
    """A pool whose delete has been sent stays `returning`, which can be undone."""

    def still_returning(lease, verdict, why, *_):
        return lease.having(state=State.RETURNING, reason=why, tainted_at=1.0)

    def prepare(actors):
        churn(actors)
        actors.weather.late = 0.9
        actors.declarations.limits |= {"requestTimeout": 20, "poll": 0.5}

    patch.setattr(guard, "start_delete", still_returning)
    return prepare


def ownership_by_name(patch):
    """A pool is the fleet's if its name says so, whatever its labels say."""

    def set_in(pool, fleet):
        return next((name for name in "ab" if pool_index(fleet, name, pool.name) is not None), None)

    patch.setattr(Pool, "set_in", set_in)


def no_maximum(patch):
    """A create is sent even if its set or its entry is full, as with pools on their way out."""
    patch.setattr(bounds, "at_maximum", lambda *_: None)


def no_budget(patch):
    """Only running pools count as using a reservation."""

    def of_running(fleet, snapshot, pools):
        return budgets(fleet, snapshot, [view for view in pools if view.running])

    def prepare(actors):
        actors.declarations = Steady(specs.demand(0, 4, capacity={"reservation": "res"}))
        actors.declarations.budget = 16

    patch.setattr(observe, "budgets", of_running)
    return prepare


def no_max_unavailable(patch):
    """A roll does not count the pools that are down already."""
    patch.setattr(rolls, "_is_down", lambda *_: False)


def no_failed_pools(patch):
    """`destroy` overlooks pools that are in error."""

    def blind_plan(snapshot, *rest):
        if snapshot.record and snapshot.record.closing:
            sound = {name: pool for name, pool in snapshot.pools.items() if not pool.failure}
            snapshot = replace(snapshot, pools=sound)
        return plan(snapshot, *rest)

    patch.setattr(rounds, "plan", blind_plan)
    patch.setattr(lifecycle, "plan", blind_plan)
    return lambda actors: actors.world.gke.fail_next_creates(4, "internal")


def always_forcing(patch):
    """Every round forces every set."""
    patch.setattr(guard, "_is_forced", lambda *_: True)


def always_abandoning(patch):
    """A removed set's pools are let go, whatever its `deletionPolicy`."""
    patch.setattr(RemovedSet, "is_abandoned", True)


def only(*events, acts=("unpin",), pool_set=None):
    """Calm weather, one steady set, and just these acts of the cloud and of scripts."""

    def prepare(actors):
        churn(actors)
        actors.events, actors.acts = list(events), list(acts)
        if pool_set:
            actors.declarations = Steady(pool_set)

    return prepare


def trusting_lists(patch):
    """A pool that a list leaves out is gone, whatever its nodes say."""

    async def unread(*_):
        return False

    def prepare(actors):
        only("busy")(actors)
        actors.weather.short = 0.3

    patch.setattr(Observer, "_confirm", unread)
    patch.setattr(observe, "_current", lambda lease, *_: replace(lease, use=Use()))
    patch.setattr(recovery, "with_fenced_hold", lambda lease, *_: lease)
    return prepare


def trusting_old_orders(patch):
    """A Lease from a backup keeps its order, for whichever pool has its name."""
    patch.setattr(joining, "is_for", lambda *_: True)
    patch.setattr(formats, "decode_pool_lease", partial(formats.decode, PoolLease))
    return only("rollback", acts=["force"], pool_set=specs.fixed(2))


def no_hold_from_a_fence(patch):
    """A fence that no Lease knows of means nothing."""
    patch.setattr(recovery, "with_fenced_hold", lambda lease, *_: lease)
    return only("wipe", "rollback")


def no_recovering_period(patch):
    """After a restore, rounds go on at once, and take an old copy of an ask for an overdue one."""
    patch.setattr(recovery, "recovering_until", lambda *_: None)
    return _under_long_jobs("rollback", *["busy"] * 3, lag=4)


def no_putting_back(patch):
    """A holder does not make its ask again once that has gone."""
    see = AskHandle._merge
    patch.setattr(AskHandle, "_merge", lambda asking, found: found and see(asking, found))
    patch.setattr(FleetStore, "save_with_namespace", _unless_gone(FleetStore.save_with_namespace))
    return _under_long_jobs("wipe")


def _under_long_jobs(*events, lag=0):
    def prepare(actors):
        only(*events, pool_set=specs.fixed(3))(actors)
        actors.weather.lag, actors.long_job = lag, 25
        actors.jobs_have_pods = actors.is_scrambling = True

    return prepare


def _unless_gone(save):
    async def pretending(store, value):
        try:
            return await save(store, value)
        except Conflict:
            if not (isinstance(value, AskLease) and value.origin) or await store.reread(value):
                raise
            return value

    return pretending


def trusting_answers(patch):
    """What an ask says it was granted becomes a hold."""
    recovered = holds._Review._recovered

    def as_told(review):
        leases = dict(recovered(review))
        for ask in review._snapshot.asks_by_key.values():
            for pool in leases.keys() & (ask.reply.slices if ask.reply and not ask.done else ()):
                if leases[pool].holder != ask.holder and leases[pool].set == ask.set:
                    leases[pool] = transitions.grant(leases[pool], ask, review._now, taints=True)
        return leases

    def prepare(actors):
        only("busy", pool_set=specs.fixed(2))(actors)
        actors.forgers = 2

    patch.setattr(holds._Review, "_recovered", as_told)
    return prepare


def no_swap_of_the_ask(patch):
    """A hold expires on the word of a cache, though its ask may have been renewed."""

    async def at_once(granting, store, seen, endings):
        return holds.revised(seen, endings)

    def prepare(actors):
        only("busy")(actors)
        actors.weather.stall, actors.jobs_have_pods, actors.is_scrambling = 0.03, True, True

    patch.setattr(GrantController, "_end_holds", at_once)
    return prepare


def no_fence(patch):
    """A job is told of its pools, and nobody fences them."""
    patch.setattr(fences, "wanted", lambda *_: None)
    return only("busy")


def no_new_fence(patch):
    """Nodes that come back without the fence stay so."""
    put_up = granting._Pass._fences

    def only_at_first(self, entering):
        due, cached = put_up(self, entering)
        return {pool: it for pool, it in due.items() if pool in entering or not it[1]}, cached

    patch.setattr(granting._Pass, "_fences", only_at_first)

    def prepare(actors):
        only("remake")(actors)
        actors.jobs_have_pods = actors.is_scrambling = True

    return prepare


def one_fence_for_all(patch):
    """A holder's pods select the set, and tolerate any holder's fence."""

    def tolerations(lease):
        return [{"key": "google.com/tpu"}, {"key": "tpu-pools/holder"}]

    def prepare(actors):
        only("busy")(actors)
        actors.jobs_have_pods = True

    patch.setattr(selectors.Selectors, "_own", lambda *_: ("any", []))
    patch.setattr(AsyncLease, "tolerations", property(tolerations))
    return prepare


def no_granter(patch):
    """Any number of processes grant at once, each by its own view."""

    async def no_lease(*_):
        pass

    def prepare(actors):
        actors.world.sharing.teams = {"x": {"max": {"v6e": 8}}}
        actors.set_weather(Weather(latency=0.2, lag=4))
        actors.events, actors.autoscalers = ["busy"], 3

    patch.setattr(GrantController, "_keep_term", no_lease)
    return prepare


def no_unknown_sets(patch):
    """A set that the record does not know counts as removed."""

    def prepare(actors):
        actors.set_weather(Weather())
        actors.events, actors.autoscalers = ["rollback"], 1

    patch.setattr(Record, "knows", lambda *_: True)
    return prepare


def no_repair_guard(patch):
    patch.setattr(readiness, "outage", lambda *_: None)
    return only("partition", pool_set=specs.fixed(4, replaceUnreadyAfter=8))


def no_reprieve(patch):
    """A lease expires on time, though an outage kept its holder from renewing."""
    patch.setattr(holds._Review, "_extension", lambda *_: 0)
    return only("outage")


def no_freeze(patch):
    """Rounds read the freezes, and pay no heed."""
    patch.setattr(rounds, "plan", lambda snapshot, *rest: plan(thawed(snapshot), *rest))
    return only("busy", acts=["freeze"])


def hasty_resize(patch):
    """`resize` takes the first answer for a grant."""
    whole = AsyncLease._grow

    async def grow(lease, patience, **terms):
        if not lease.slices:
            return await whole(lease, patience, **terms)
        await lease._handle.put(max=patience.slices)
        return await lease._handle.answered(5)

    def prepare(actors):
        only("busy", pool_set=specs.demand(0, 6))(actors)
        actors.resizing = 1

    patch.setattr(AsyncLease, "_grow", grow)
    return prepare


def no_notice(monkeypatch):
    monkeypatch.setattr(guard, "_has_had_notice", lambda fleet, view: True)


def no_guarantees(monkeypatch):
    def prepare(actors):
        chips = {"x": 64, "y": 64}
        actors.world.sharing.teams = {it: {"guaranteed": {"v6e": n}} for it, n in chips.items()}
        actors.events = ["busy"]

    def of_another_team(_, winner, set_name, occupant):
        return occupant.preemptible and occupant.team != winner.ask.team

    monkeypatch.setattr(Teams, "guarantee", lambda *_: 0)
    monkeypatch.setattr(victims.Victims, "outranks", of_another_team)
    return prepare


def no_caps(monkeypatch):
    monkeypatch.setattr(FleetSpec, "cap", lambda *_: None)
    monkeypatch.setattr(Teams, "room", lambda *_: 999)


def preempting_before_growing(monkeypatch):
    complete = line._Line._complete

    def preempt_first(self, outcome):
        needs = [it._replace(slices=it.slices + 1) for it in self._needs(outcome.ask, 1)]
        if found := self.victims.take(outcome, needs, self.inventory, set()):
            self.inventory.add(found[1])
        return complete(self, outcome)

    monkeypatch.setattr(line._Line, "_complete", preempt_first)
