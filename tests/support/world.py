"""Snapshots for the planner's tables, built with no I/O."""

from dataclasses import replace

from tests.support import specs
from tpu_pools.gke import reading
from tpu_pools.granting.grants import grants
from tpu_pools.model.plan import Disposition, Options
from tpu_pools.model.pods import Pod, Requirement, Toleration
from tpu_pools.model.snapshot import FleetTaint, Node, Snapshot
from tpu_pools.model.steps import Delete
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pins import Bound, Pin
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.model.stored.record import Record
from tpu_pools.planner.pipeline import plan
from tpu_pools.report.reasons import words
from tpu_pools.report.why import Explainer
from tpu_pools.spec.body import ClusterTraits, node_pool_body
from tpu_pools.spec.drift import settings_fingerprint
from tpu_pools.spec.fleet import FleetSpec

NOW = 10_000.0
CLUSTER = "acme-ml/us-east5/training"
TRAITS = ClusterTraits(workload_identity=True)
TPU = Toleration("google.com/tpu", "Exists")


def held(holder="job", **terms):
    return {"hold": Hold(holder=holder, **{"renewed": NOW, "duration": 60} | terms)}


def cooling(why, left=100):
    return {"cooling": why, "cooling_until": NOW + left}


def returning(tainted_ago):
    return {"state": "returning", "tainted_at": NOW - tainted_ago, "marks": {FleetTaint.RETURNING}}


def request(holder, low, high, set_name="a", **fields):
    fields = {"renewed": NOW, "serial": 1.0} | fields
    return AskLease(set=set_name, holder=holder, min=low, max=high, **fields)


class World:
    """Pools are made from the sets as they are declared at that moment."""

    def __init__(self, sets, **keys):
        self.snapshot = Snapshot(now=NOW, record=None, traits=TRAITS)
        self.declare(sets, **keys)

    def declare(self, sets, **keys):
        self.spec = FleetSpec.parse(specs.config(CLUSTER, sets, **keys))
        return self.having(record=Record(token="t", spec=self.spec))

    def having(self, **fields):
        self.snapshot = replace(self.snapshot, **fields)
        return self

    def pool(self, set_name, index, status="RUNNING", entry=0, ready=None, marks=(), **lease):
        shape, offer = self.spec.sets[set_name].shape, self.spec.offers(set_name)[entry]
        body = node_pool_body(self.spec, set_name, index, offer, TRAITS) | {"status": status}
        name, hosts = body["name"], 0 if status in ("PROVISIONING", "ERROR") else shape.hosts
        nodes = [
            Node(
                f"{name}/{i}", name, ready is None or i < ready, frozenset(marks), fleet=specs.FLEET
            )
            for i in range(hosts)
        ]
        stored = PoolLease(pool=name, set=set_name).having(
            zone=offer.zone,
            hosts=shape.hosts,
            entry=offer.key,
            chips=shape.chips,
            budget=offer.budget,
            settings=settings_fingerprint(self.spec, set_name),
            labels=tuple(sorted(body["config"]["labels"])),
            **({"ready_at": 1.0, "open_at": 1.0} if hosts and ready is None else {}) | lease,
        )
        return self.having(
            pools={**self.snapshot.pools, name: reading.pool(body, "acme-ml", None)},
            leases={**self.snapshot.leases, name: stored},
            nodes=[*self.snapshot.nodes, *nodes],
        )

    def pools(self, set_name, count, **how):
        for index in range(count):
            self.pool(set_name, index, **how)
        return self

    def running_pod(self, set_name, index, host=0, **fields):
        return self._pod(node=f"{specs.name(set_name, index)}/{host}", **fields)

    def pending_pods(self, count, selector=None, tolerations=(TPU,), **fields):
        term = tuple(Requirement(key, "In", (value,)) for key, value in (selector or {}).items())
        for _ in range(count):
            self._pod(**{"terms": (term,), "tolerations": tolerations} | fields)
        return self

    def requests(self, *requests):
        return self.having(asks=requests)

    def pin(self, set_name, floor=None, ceiling=None, until=None):
        bound = Bound(ceiling if floor is None else floor, until, is_ceiling=floor is None)
        return self.having(pins=self.snapshot.pins.with_pin(set_name, Pin((bound,))))

    def plan(self, **options):
        return plan(self.snapshot, words, Options(**options))

    def grants(self):
        return grants(self.snapshot, self.snapshot, words)

    def granted(self):
        """What each request is told that it could have."""
        return {it.ask.holder: it.ask.answer.granted for it in self.grants().replies}

    def why(self, name):
        return Explainer(self.snapshot, self.plan()).explain(name)

    def target(self, set_name="a"):
        return self.plan().sets[set_name].target.pools

    def indices(self, disposition=Disposition.DELETE, set_name="a", **options):
        return {v.view.index for v in self.plan(**options).sets[set_name].having(disposition)}

    def created(self, set_name="a"):
        """Each new pool's index, with its kind of capacity."""
        return {new.index: new.offer.type for new in self.plan().sets[set_name].creates}

    def deletes_sent(self, **options):
        return {step.pool for step in self.plan(**options).steps if isinstance(step.call, Delete)}

    def _pod(self, **fields):
        pod = Pod(f"default/pod-{len(self.snapshot.pods)}", **{"chips": 4} | fields)
        return self.having(pods=[*self.snapshot.pods, pod])
