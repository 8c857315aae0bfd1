"""Ways to break one safeguard each, which the simulation has to notice.

Each also narrows the history to a busy little fleet, so that the fault shows within a few seeds.
"""

from dataclasses import replace

from tests.simulation.scenario import LIMITS, Declarations, Weather
from tests.support import specs
from tpu_pools.decide import leases
from tpu_pools.decide.planner import plan
from tpu_pools.provisioner import rounds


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

    def blind_plan(snapshot, options):
        closed = {pool for pool, lease in snapshot.leases.items() if not lease.is_open}
        hidden = {node.name for node in snapshot.nodes if node.pool in closed}
        pods = [pod for pod in snapshot.pods if pod.node not in hidden]
        return plan(replace(snapshot, pods=pods), options)

    patch.setattr(rounds, "plan", blind_plan)
    return churn


def no_deleting_state(patch):
    """A pool whose delete has been sent stays `returning`, which can be undone."""

    def still_returning(lease, reason, forced=False):
        return replace(lease, state=leases.State.RETURNING, reason=reason, tainted_at=1.0)

    def prepare(actors):
        churn(actors)
        actors.weather.late = 0.9
        actors.declarations.limits |= {"requestTimeout": 20, "poll": 0.5}

    patch.setattr(leases, "start_delete", still_returning)
    return prepare
