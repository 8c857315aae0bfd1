"""The cloud in a simulation: GKE, Kubernetes, and the Nodes that tie the two together."""

import asyncio
import json
import math
from collections import Counter, deque
from datetime import UTC, datetime
from functools import partial

from tests.simulation.api_server import ApiServer
from tests.simulation.referee import EPOCH, FENCE, Referee, set_of
from tests.simulation.sharing import Sharing, Umpire
from tests.simulation.virtual_time import now
from tests.support.specs import ZONE
from tpu_sandbox import GkeModel, Timings

_POOL = "cloud.google.com/gke-nodepool"
_MARKS = {FENCE, *(f"tpu-pools/{it}" for it in ("returning", "draining", "drained", "closed"))}


class World:
    def __init__(self, seed):
        self.gke = GkeModel(
            now, Timings(create=6, delete=3, update=1, schedule=0.5), seed, epoch=EPOCH
        )
        self.kube = ApiServer(self.timestamp)
        self.kube_down_until = 0.0
        self.etcd_down_until = 0.0
        """Requests fail, and watches go on."""
        self.patches_refused_until = 0.0
        self.protected = set()
        """The pods that a PodDisruptionBudget keeps."""
        self.unlisted = set()
        """The pools that every list leaves out."""
        self.lists = deque(maxlen=12)
        """GKE's last answers to a list of pools, for a stale one to be drawn from."""
        self.referee, self.sharing = Referee(self), Sharing(seed)
        self.umpire = Umpire(self, self.sharing, EPOCH)
        self.never = asyncio.Event()
        """What the tasks of a crashed process wait for."""
        self.node_pools = {}
        """GKE's pools as of the last `sync`. The emulator replaces their JSON, never changes it."""
        self.pools = {}
        """The same, with the VMs of each many-node pool in its place."""
        self.hosts, self._due = {}, None
        self.ordered = {}
        """By call and VM, who has asked its instance group for that."""
        self.joined = {}
        """When each node did."""
        self.violations = []
        self.error = None
        self.trace = []
        self.tally = Counter()

    def log(self, text):
        self.trace.append(f"{now():8.3f} {text}")

    def violated(self, text):
        self.log(f"VIOLATION {text}")
        self.violations.append(text)

    def callback_failed(self, _, context):
        """Otherwise a request that it was to answer would hang."""
        if "handle" in context:
            self.error = context["exception"]
            self.violated(f"the cloud raised {self.error!r}")

    def ours(self):
        self.sync()
        return {name: pool for name, pool in self.pools.items() if set_of(pool)}

    def our_node_pools(self):
        self.sync()
        return {name: pool for name, pool in self.node_pools.items() if set_of(pool)}

    def reserve(self, chips, used_by_others):
        self.log(f"the reservation has {chips} chips, and others use {used_by_others}")
        self.gke.add_reservation(
            "res", ZONE, "ct6e-standard-4t", chips=chips, used_by_others=used_by_others
        )
        self.referee.reserved(chips - used_by_others)

    def sync(self, touched=None):
        """Make the Nodes follow GKE. Only for the pool `touched` does it look at their health."""
        hosts, pools = self.gke.hosts(), self.gke.pools(shared=True)
        changed = [
            name
            for name in pools | self.node_pools
            if pools.get(name) is not self.node_pools.get(name) or hosts[name] != self.hosts[name]
        ]
        if changed:
            before = self.pools | self.node_pools
            self.node_pools, self.pools = pools, self.gke.slices()
            for name in sorted(changed):
                self._sync_nodes(name)
            self.hosts = {it: len(self.nodes_of(it)) for it in self.pools.keys() - pools} | hosts
            after = self.pools | pools
            vms = (before.keys() | after.keys()) - pools.keys() - {*changed}
            vms = [name for name in vms if before.get(name) is not after.get(name)]
            changes = [(it, before.get(it), after.get(it)) for it in sorted([*changed, *vms])]
            for change in changes:
                self.referee.pool_changed(*change)
            for change in changes:
                self._credit(*change)
        if touched in self.pools:
            self._sync_nodes(touched)
        if (due := self.gke.advance()) not in (None, self._due):
            self._due = due
            asyncio.get_running_loop().call_at(due + 1e-6, self.sync)

    def _credit(self, name, before, after):
        """An instance group carries out a call a while after it has come."""
        is_deleting = before and after and before["status"] != after["status"] == "STOPPING"
        method = "DELETE" if is_deleting else None if before else "POST"
        if sender := self.ordered.get((method, name)):
            self.referee.took_effect(sender, method, name, None, before, after)

    def _sync_nodes(self, pool):
        """A node's pods go with it, and rounds' taints and fences survive an update."""
        wanted = self.gke.nodes(pool) if pool in self.pools or pool in self.node_pools else ()
        wanted = {node["metadata"]["name"]: node for node in wanted}
        for name in self.nodes_of(pool):
            if name not in wanted:
                self.kube.drop("nodes", name)
                for pod in self.pods_on([name], even_finished=True):
                    self.kube.drop("pods", pod)
        for name, node in wanted.items():
            old = self.kube.objects["nodes"].get(name)
            self.joined.setdefault(name, now())
            node["spec"] = {"taints": [*node["spec"]["taints"], *self.marks_on(name)]}
            if old and self.fence_on(name):
                label = {key: it for key, it in old["metadata"]["labels"].items() if key == FENCE}
                labels, notes = node["metadata"]["labels"] | label, old["metadata"]["annotations"]
                node["metadata"] = node["metadata"] | {"labels": labels, "annotations": notes}
            if not old or _declared(old) != _declared(node):
                self.kube.put("nodes", node)

    def remake_node(self, name):
        """As after a repair: it registers anew, with only what its pool declares."""
        pool = self.kube.objects["nodes"][name]["metadata"]["labels"][_POOL]
        self.kube.drop("nodes", name)
        for pod in self.pods_on([name], even_finished=True):
            self.kube.drop("pods", pod)
        self.joined[name] = now()
        self._sync_nodes(pool)

    def fence_on(self, node):
        """The holder that it is fenced for."""
        metadata = self.kube.objects["nodes"][node]["metadata"]
        is_fenced = (
            any(it["key"] == FENCE for it in self.marks_on(node)) or FENCE in metadata["labels"]
        )
        return (
            json.loads(metadata["annotations"]["tpu-pools/hold"])["holder"] if is_fenced else None
        )

    def take_kubernetes_down(self, seconds):
        """Requests fail, and every watch breaks, even a quiet one."""
        self.kube_down_until = max(self.kube_down_until, now() + seconds)
        self.kube.break_watches()
        self.referee.went_down(self.kube_down_until)

    def set_unready(self, pools, unready=True):
        for pool in pools:
            self.gke.fail_nodes(pool, None if unready else 0)
            self._sync_nodes(pool)
        self.sync()

    def fail_host(self, pool):
        self.gke.fail_nodes(pool, 1)
        self._sync_nodes(pool)

    def backup(self, kinds=("leases", "asks", "configmaps")):
        return {kind: dict(self.kube.objects[kind]) for kind in kinds}

    def restore(self, backup):
        """Empty each kind in the backup, and make its objects anew."""
        self.log(f"the namespace is put back to {[sorted(each) for each in backup.values()]}")
        if "leases" in backup:
            self.referee.leases_replaced(self.kube.objects["leases"], backup["leases"])
        for kind, objects in backup.items():
            for name in list(self.kube.objects[kind]):
                self.kube.drop(kind, name)
            for item in objects.values():
                self.kube.put(kind, item)
        if "leases" in backup:
            self.referee.forgot(backup.get("configmaps", {}).get("record"))

    def unlease(self, pool):
        lost = {
            name: it for name, it in self.kube.objects["leases"].items() if name == f"pool-{pool}"
        }
        self.referee.leases_replaced(lost, {})
        self.kube.drop("leases", f"pool-{pool}")
        self.referee.lease_gone(pool)

    def nodes_of(self, pool):
        nodes = self.kube.objects["nodes"]
        return [it for it, node in nodes.items() if pool in (it, node["metadata"]["labels"][_POOL])]

    def slice_of(self, node):
        labels = self.kube.objects["nodes"][node]["metadata"]["labels"]
        return node if node in self.pools else labels[_POOL]

    def has_unready_nodes(self, pool):
        nodes = self.kube.objects["nodes"]
        return any(
            condition["type"] == "Ready" and condition["status"] != "True"
            for name in self.nodes_of(pool)
            for condition in nodes[name]["status"]["conditions"]
        )

    def marks_on(self, node):
        found = self.kube.objects["nodes"].get(node)
        return [t for t in found["spec"]["taints"] if t["key"] in _MARKS] if found else []

    def pods_on(self, nodes, *, even_finished=False):
        return [
            name
            for name, pod in self.kube.objects["pods"].items()
            if pod["spec"].get("nodeName") in nodes
            if even_finished or pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        ]

    def timestamp(self):
        return datetime.fromtimestamp(math.floor(EPOCH + now()), UTC).isoformat()

    def call_kubernetes(self, sender, method, path, params, body):
        self.sync()
        if method == "PATCH" and now() < self.patches_refused_until:
            return 403, {"message": "a webhook denied the request"}
        if path.endswith("/eviction"):
            return self._evict(path.split("/")[-2])
        kind, name = self.kube.locate(path)
        before = self.kube.objects.get(kind, {}).get(name)
        status, reply = self.kube.handle(method, path, params, body, sender.is_job)
        if method != "GET" and not path.endswith(("/writer", "reviews", "/events")):
            metadata = reply.get("metadata", {})
            state = metadata.get("annotations", {}).get("tpu-pools/state", "")
            name = metadata.get("name") or path.rpartition("/")[2]
            self.log(f"{sender.name} {method} {name} {status} {reply.get('spec', '')} {state}")
            if name == "record" and "data" in reply:
                self.referee.recorded(reply["data"]["state.json"])
            elif state and kind == "asks":
                self.referee.ask_written(sender, before, reply)
                self.umpire.ask_written(reply)
            elif state and name.startswith("pool-"):
                pool, specs = name.removeprefix("pool-"), partial(self.referee.specs, sender)
                self.referee.lease_written(sender, pool, before, reply)
                if self.sharing.is_on:
                    self.umpire.lease_written(sender, pool, before, reply, specs)
            elif kind == "nodes" and status == 200:
                self.referee.node_written(sender, metadata["labels"][_POOL], self.marks_on(name))
        return status, reply

    def _evict(self, name):
        if (pod := self.kube.objects["pods"].get(name)) is None:
            return 404, {"message": "not found"}
        if name in self.protected:
            return 429, {
                "message": "Cannot evict pod as it would violate the pod's disruption budget."
            }
        if self.sharing.is_on:
            self.umpire.pod_evicted(name, self.slice_of(pod["spec"]["nodeName"]))
        self.kube.drop("pods", name)
        return 201, {}

    def call_gke(self, sender, method, path, body):
        """A write."""
        self.sync()
        if path.startswith("/compute/"):
            return self._call_a_group(sender, path, body)
        pool = path.partition("/nodePools/")[2].partition(":")[0] or body["nodePool"]["name"]
        before = self.node_pools.get(pool)
        reply = self.gke.handle(method, path, body)
        self.log(f"{sender.name} GKE {method} {pool} {reply.status}")
        self.sync()
        method = "PUT" if ":set" in path else method
        self.referee.called(sender, method, pool, body, before, self.node_pools.get(pool))
        return reply

    def _call_a_group(self, sender, path, body):
        *_, group, call = path.split("/")
        method = "POST" if call == "createInstances" else "DELETE"
        names = [it["name"] if method == "POST" else it.split("/")[-1] for it in body["instances"]]
        reply = self.gke.handle("POST", path, body)
        self.log(f"{sender.name} GKE {call} {' '.join(names)} {reply.status}")
        self.ordered |= {(method, name): sender for name in names}
        for pool in self.node_pools.values():
            if any(url.endswith(group) for url in pool["instanceGroupUrls"]):
                self.referee.group_called(sender, method, names[0], pool)
        self.sync()
        return reply


def _declared(node):
    return node["metadata"]["labels"], node["spec"], node["status"]
