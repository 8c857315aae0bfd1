"""The provider's own code, run in this process against the sandbox, with no engine to start."""

import asyncio

from tests.simulation.referee import FENCE, holder_of, state_of
from tests.support import specs
from tpu_pools import FleetClient
from tpu_pools.model.plan import Options
from tpu_pools.provisioner import lifecycle
from tpu_pools.provisioner.cloud import Cloud
from tpu_pools.provisioner.converge import Run
from tpu_pools.provisioner.preview import preview
from tpu_pools.provisioner.rounds import Provisioner
from tpu_pools.spec.fleet import FleetSpec

TOKEN = "the-stack"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/tpu-pools-{specs.FLEET}/leases"
ASKS = LEASES.replace("tpu-pools-", "tpu-asks-")


def flattened(raw):
    lease = state_of(raw) | {"holder": holder_of(raw)}
    idle = "cooling" if lease.get("cooling") else "free"
    return {"state": "held" if lease.get("hold") or lease.get("pod") else idle} | lease


class Fleet:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.spec = self.parse({})
        self.warnings = []
        self._clients = []

    def parse(self, sets, **keys):
        return FleetSpec.parse(
            specs.config(keys.pop("cluster", self.sandbox.cluster), sets, **keys)
        )

    def run(self, work, force=(), credentials=None):
        """Call `work(run)` as a new process would."""

        async def main():
            spec, provisioner = self.spec, self.provisioner(force, credentials)
            async with provisioner.cloud:
                options = Options(force=frozenset(force), adopt=True)
                return await work(Run(provisioner, spec.limits, spec.timeout, options))

        return asyncio.run(main())

    def provisioner(self, force, credentials):
        return Provisioner(Cloud(self.spec.fleet, self.spec.cluster, credentials))

    def up(self, sets=None, force=(), credentials=None, **keys):
        """Without `sets`, the last spec again. Returns the last plan."""
        if sets is not None:
            self.spec = self.parse(sets, **keys)
        plan, self.warnings = self.run(
            lambda run: lifecycle.up(run, self.spec, TOKEN), force, credentials
        )
        return plan

    def preview(self, sets=None, **keys):
        spec = self.spec if sets is None else self.parse(sets, **keys)
        options = Options(adopt=True)
        return self.run(
            lambda run: preview(run.provisioner.cloud, spec, TOKEN, options, take_over=False)
        )

    def destroy(self, force=()):
        return self.run(lambda run: lifecycle.destroy(run, TOKEN), force)

    def round(self):
        return self.run(lambda run: run.provisioner.round())

    def client(self, **how):
        self._clients.append(FleetClient(specs.FLEET, cluster=self.sandbox.cluster, **how))
        return self._clients[-1]

    def pools(self, status=None):
        pools = self.sandbox.gke.pools()
        return {name for name, body in pools.items() if status in (None, body["status"])}

    def sent(self, method):
        """The pools named by accepted GKE calls with this HTTP method, in order."""
        return [r.pool for r in self.sandbox.gke.writes() if r.method == method and r.status == 200]

    def config_maps(self):
        """Their names, less the ledger's archives: a test that runs past midnight gets one."""
        path = f"/api/v1/namespaces/tpu-pools-{specs.FLEET}/configmaps"
        found = (item["metadata"]["name"] for item in self.sandbox.kube.list(path))
        return {name for name in found if not name.startswith(("history-", "usage-"))}

    def leases(self):
        """Each pool's Lease: its stored fields, `holder`, and `state` as the manual has it."""
        found = self.sandbox.kube.list(LEASES, labelSelector="tpu-pools/kind=pool")
        return {raw["metadata"]["name"].removeprefix("pool-"): flattened(raw) for raw in found}

    def marks(self, pool=None):
        """The keys of our taints on a pool's nodes, or on any, less the fence."""
        taints = (
            t for node in self.sandbox.kube.nodes(pool) for t in node["spec"].get("taints", ())
        )
        return {it["key"] for it in taints if it["key"].startswith("tpu-pools/")} - {FENCE}

    def fences(self, pool=None):
        """The fence's label and taint on each of a pool's nodes, or of any."""
        return {
            (
                node["metadata"]["labels"].get(FENCE),
                next((t["value"] for t in node["spec"]["taints"] if t["key"] == FENCE), None),
            )
            for node in self.sandbox.kube.nodes(pool)
        }

    def close(self):
        for client in self._clients:
            client.close()
