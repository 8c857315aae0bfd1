"""Ways to break one safeguard each, which the simulation has to notice.

Where the fault is rare, each returns a way to narrow the history, so that a few seeds show it.
"""

from dataclasses import replace

from tpu_pools.client.claiming import Claim

from tests.simulation.scenario import LIMITS, Declarations, Weather
from tests.simulation.sharing import Sharing
from tests.support import specs
from tpu_pools.client.lease import AsyncLease
from tpu_pools.kube import formats
from tpu_pools.leasing import comeback, transitions
from tpu_pools.model.snapshot import Pool
from tpu_pools.model.stored.pool_lease import State
from tpu_pools.model.stored.record import Record
from tpu_pools.planner import bounds, joining, observe, readiness
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.declaring import thawed
from tpu_pools.planner.disruption import guard, outdated, reclaimed, removed, victims
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner import lifecycle, rounds
from tpu_pools.provisioner.last_look import LastLook
from tpu_pools.provisioner.observer import Observer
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

    patch.setattr(LastLook, "confirm", no_look)
    return prepare


def no_deleting_state(patch):
    """A pool whose delete has been sent stays `returning`, which can be undone."""

    def still_returning(lease, verdict, why):
        return replace(lease, state=State.RETURNING, reason=why, tainted_at=1.0)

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
    patch.setattr(outdated, "_is_down", lambda *_: False)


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
    patch.setattr(removed, "_abandons", lambda _: True)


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
    patch.setattr(observe, "_current", lambda lease, *_: replace(lease, state="free", cooling=None))
    patch.setattr(comeback, "restored", lambda *_: None)
    return prepare


def leases_by_name(patch):
    """A Lease is for whichever pool has its name."""
    patch.setattr(joining, "is_for", lambda *_: True)
    return only("rollback", acts=["force"], pool_set=specs.fixed(2))


def no_comeback(patch):
    """A holder does not put back a Lease that was deleted or rolled back."""
    patch.setattr(comeback, "restored", lambda *_: None)
    return only("wipe", "rollback")


def trusting_copies(patch):
    """A Lease from a backup is believed at once."""

    def prepare(actors):
        only("rollback", pool_set=specs.fixed(1))(actors)
        actors.weather.stall = 0.03

    patch.setattr(formats, "_GRACE_OF_A_COPY", -1)
    return prepare


def no_unknown_sets(patch):
    """A set that the record does not know counts as removed."""

    def prepare(actors):
        actors.set_weather(Weather())
        actors.events, actors.autoscalers = ["rollback"], 1

    patch.setattr(Record, "knows", lambda *_: True)
    patch.setattr(formats, "_GRACE_OF_A_COPY", 9)
    return prepare


def no_repair_guard(patch):
    patch.setattr(readiness, "outage", lambda *_: None)
    return only("partition", pool_set=specs.fixed(4, replaceUnreadyAfter=8))


def no_reprieve(patch):
    """A lease expires on time, though an outage kept its holder from renewing."""
    patch.setattr(transitions, "reprieved", lambda lease, *_: lease)
    return only("outage")


def no_freeze(patch):
    """Rounds read the freezes, and pay no heed."""
    patch.setattr(rounds, "plan", lambda snapshot, *rest: plan(thawed(snapshot), *rest))
    return only("busy", acts=["freeze"])


def hasty_resize(patch):
    """`resize` returns after one claim, whatever was lost meanwhile."""

    async def grow(lease, patience, seen):
        seen = seen or await lease._reader.look(cached=False)
        claim = Claim(lease._reader, lease._terms, patience.slices, lease.pools)
        await lease._add(await claim.win(patience, seen), claim.nodes)
        lease._holding.lost = {}

    patch.setattr(AsyncLease, "_grow", grow)

    def prepare(actors):
        only("remove", acts=["force"], pool_set=specs.demand(0, 6))(actors)
        actors.resizing = 1

    return prepare


def no_notice(monkeypatch):
    monkeypatch.setattr(guard, "_has_had_notice", lambda fleet, view: True)


def no_guarantees(monkeypatch):
    monkeypatch.setattr(victims, "_leaves_guarantees", lambda *_: True)


def no_caps(monkeypatch):
    monkeypatch.setattr(FleetSpec, "cap", lambda *_: None)


def preempting_before_growing(monkeypatch):
    monkeypatch.setattr(reclaimed._Preemption, "_supply", lambda *_: iter(()))
