"""The cloud in a simulation, and the promises that are checked on every call that reaches it."""

import asyncio
import json
import math
from collections import Counter
from datetime import UTC, datetime

from tests.simulation.api_server import ApiServer
from tests.simulation.virtual_time import now
from tests.support.specs import FLEET, ZONE
from tpu_sandbox import GkeModel, Timings

EPOCH = 1_800_000_000.37
CHIPS = 8
_POOL = "cloud.google.com/gke-nodepool"


class World:
    def __init__(self, seed):
        self.gke = GkeModel(now, Timings(create=6, delete=3, update=1), seed, epoch=EPOCH)
        self.gke.add_reservation("res", ZONE, "ct6e-standard-4t", chips=100 * CHIPS)
        self.kube = ApiServer()
        self.kube_down_until = 0.0
        self.never = asyncio.Event()
        """What the tasks of a crashed process wait for."""
        self.foreign = {}
        self.tenures = []
        """(lease, when its acquire began) for every lease that a holder has been given."""
        self.deleted_by_hand = {}
        self.violations = []
        self.error = None
        self.trace = []
        self.tally = Counter()
        self._hosts = {}
        self._born = {}
        self._deleting = set()
        self._records = []

    def log(self, text):
        self.trace.append(f"{now():8.3f} {text}")

    def violated(self, text):
        self.log(f"VIOLATION {text}")
        self.violations.append(text)

    def ours(self):
        return {name: self._shown(name) for name in self.gke.hosts() if name not in self.foreign}

    def _shown(self, pool):
        """`gke.pools()` copies every pool, which would be a tenth of a history's time."""
        found = self.gke._pools.get(pool)
        return found.json if found else {}

    def add_foreign(self, body):
        self.gke.add_pool(body)
        self.foreign[body["name"]] = self.gke.pools()[body["name"]]

    def sync(self):
        """Make the Nodes follow GKE. A node's pods go with it."""
        hosts = self.gke.hosts()
        if hosts == self._hosts:
            return
        self._deleting &= hosts.keys()
        for pool in sorted({*hosts, *self._hosts}):
            if hosts.get(pool) == self._hosts.get(pool):
                continue
            wanted = (
                {n["metadata"]["name"]: n for n in self.gke.nodes(pool)} if pool in hosts else {}
            )
            for name in self.nodes_of(pool):
                if wanted.pop(name, None) is None:
                    self.kube.drop("nodes", name)
                    for pod in self.pods_on([name]):
                        self.kube.drop("pods", pod)
            for name, node in wanted.items():
                self._born[name] = now()
                self.kube.put("nodes", node)
        self._hosts = hosts

    def nodes_of(self, pool):
        nodes = self.kube.objects["nodes"]
        return [name for name, node in nodes.items() if node["metadata"]["labels"][_POOL] == pool]

    def pods_on(self, nodes):
        pods = self.kube.objects["pods"]
        return [name for name, pod in pods.items() if pod["spec"].get("nodeName") in nodes]

    def timestamp(self):
        return datetime.fromtimestamp(math.floor(EPOCH + now()), UTC).isoformat()

    def call_kubernetes(self, who, method, path, params, body):
        self.sync()
        status, reply = self.kube.handle(method, path, params, body)
        if method != "GET" and not path.endswith("/writer"):
            metadata = reply.get("metadata", {})
            state = metadata.get("annotations", {}).get("tpu-pools/state", "")
            name = metadata.get("name") or path.rpartition("/")[2]
            self.log(f"{who} {method} {name} {status} {reply.get('spec', '')} {state}")
            if name == "record" and "data" in reply:
                self._records.append((now(), json.loads(reply["data"]["state.json"])["spec"]))
        return status, reply

    def call_gke(self, who, method, path, body, pool, record_seen, nodes_seen):
        """A write. The last two are when its sender had last read those things."""
        self.sync()
        before = self.gke.hosts()
        was = self._shown(pool).get("status")
        reply = self.gke.handle(method, path, body)
        self.log(f"{who} GKE {method} {pool} {reply.status}")
        if method != "POST" and pool in self.foreign:
            self.violated(f"{method} of the foreign pool {pool}")
        if method == "POST" and pool not in before and pool in self.gke.hosts():
            self.tally["creates"] += 1
            self._check_bounds(body["nodePool"], record_seen)
        if method == "DELETE" and was and self._shown(pool)["status"] == "STOPPING" != was:
            self.tally["deletes"] += 1
            self._deleting.add(pool)
            self._check_unused(pool, nodes_seen)
        self.sync()
        return reply

    def handed(self, lease, began):
        """Called when `acquire` or `resize` has returned."""
        self.tally["leases"] += 1
        self.tenures = [*(t for t in self.tenures if t[0] is not lease), (lease, began)]
        for pool in lease.pools:
            believers = self._believers(pool)
            if len(believers) > 1:
                self.violated(f"{pool} is leased to {believers} at once")
            if believers and pool in self._deleting:
                self.violated(f"{lease.holder} was handed {pool}, which is being deleted")

    def _believers(self, pool):
        return [
            lease.holder
            for lease, began in self.tenures
            if pool in lease.pools and not lease.lost and self.deleted_by_hand.get(pool, -1) < began
        ]

    def _check_unused(self, pool, nodes_seen):
        if believers := self._believers(pool):
            self.violated(f"{pool} was deleted under its holder {believers[0]}")
        # The documented limit: a node that joins after the last look cannot have been tainted.
        known = [node for node in self.nodes_of(pool) if self._born[node] <= nodes_seen]
        for pod in self.pods_on(known):
            if self.kube.objects["pods"][pod]["status"]["phase"] == "Running":
                self.violated(f"{pool} was deleted under pod {pod}")

    def _check_bounds(self, body, record_seen):
        """A create is judged by the most generous record since its round's snapshot."""
        first = max(i for i, (at, _) in enumerate(self._records) if at <= record_seen)
        specs = [spec for _, spec in self._records[first:]]
        name = body["config"]["labels"]["tpu-pools/set"]
        configs = [pool["config"] for pool in self.ours().values()]
        scalings = [spec["sets"][name]["scaling"] for spec in specs if name in spec["sets"]]
        most = max((each.get("size", each.get("max")) for each in scalings), default=0)
        if (count := sum(c["labels"].get("tpu-pools/set") == name for c in configs)) > most:
            self.violated(f"set {name} has {count} pools, and its maximum is {most}")
        if _reserved(body["config"]):
            budget = max(spec["reservations"]["res"]["chips"] for spec in specs)
            if (chips := CHIPS * sum(map(_reserved, configs))) > budget:
                self.violated(f"fleet {FLEET} has {chips} reserved chips, and a budget of {budget}")


def _reserved(config):
    return bool(config.get("reservationAffinity", {}).get("values"))
