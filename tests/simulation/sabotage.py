"""Ways to break one safeguard each, which the simulation has to notice.

Where the fault is rare, each returns a way to narrow the history, so that a few seeds show it.
"""

from dataclasses import replace

from tests.simulation.scenario import LIMITS, Declarations, Weather
from tests.support import specs
from tpu_pools.model.snapshot import Pool
from tpu_pools.model.stored.pool_lease import State
from tpu_pools.planner import bounds, observe
from tpu_pools.planner.budgets import budgets
from tpu_pools.planner.disruption import guard, outdated, removed
from tpu_pools.planner.pipeline import plan
from tpu_pools.provisioner import lifecycle, rounds
from tpu_pools.spec.names import pool_index


def churn(actors):
    """One set whose pools come and go with each job, with no crash to hold things up."""
    actors.set_weather(Weather())
    actors.declarations = Steady(specs.demand(0, 3))
    actors.autoscalers = 1


class Steady(Declarations):
    def __init__(self, pool_set):
        self.limits, self._sets, self.budget = dict(LIMITS), {"a": pool_set}, None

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
    return churn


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
