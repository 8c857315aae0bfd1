"""`@virtual`: a test's `fleet` and `sandbox` are on a `Stage`, and the test reads as before.

Every `Cloud` that the test opens is a simulated process, and the referee must find no violation.
There is no scheduler, admission, RBAC or HTTP: a test of those needs the real sandbox. To use this,
a directory's conftest.py imports the three fixtures.
"""

import asyncio
import random
from functools import partial

import msgspec
import pytest

from tests.simulation.history import abandon
from tests.simulation.process import CLUSTER
from tests.simulation.referee import Referee
from tests.simulation.virtual_time import now
from tests.support import waiting
from tests.support.blocking import BlockingLoop, GuestLoop
from tests.support.fleet import Fleet
from tests.support.stage import Stage
from tpu_pools.client import sync_client
from tpu_pools.gke.errors import NoAnswer
from tpu_pools.provisioner.cloud import Cloud
from tpu_sandbox import Timings
from tpu_sandbox.gke.gate import describe_request
from tpu_sandbox.kube.cluster import Kube

virtual = pytest.mark.usefixtures("virtual_sandbox")


@pytest.fixture
def virtual_sandbox(monkeypatch):
    random.seed(0)
    loop, open_cloud = BlockingLoop(), Cloud.__init__
    box = VirtualSandbox(loop)

    def connect(cloud, fleet, cluster, credentials=None, **ends):
        assert credentials is None, "only the real sandbox knows users"
        if "wire" not in ends:
            ends["wire"] = ends["transport"] = box.process("script")
        open_cloud(cloud, fleet, cluster, **ends)

    monkeypatch.setattr(Cloud, "__init__", connect)
    monkeypatch.setattr(asyncio, "run", loop.run)
    monkeypatch.setattr(sync_client, "_Loop", partial(GuestLoop, loop))
    monkeypatch.setattr(waiting, "clock", loop)
    # That check knows only the one reservation of a random history, and these tests have others.
    monkeypatch.setattr(Referee, "_check_budget", lambda *_: None)
    yield box
    violations = list(box.world.violations)
    abandon(loop)
    assert not violations, violations


@pytest.fixture
def sandbox(request):
    is_virtual = "virtual_sandbox" in request.fixturenames
    return request.getfixturevalue("virtual_sandbox" if is_virtual else "sandbox")


@pytest.fixture
def fleet(sandbox):
    fleet = VirtualFleet(sandbox) if isinstance(sandbox, VirtualSandbox) else Fleet(sandbox)
    yield fleet
    fleet.close()


class VirtualFleet(Fleet):
    def provisioner(self, force, credentials):
        assert credentials is None, "only the real sandbox knows users"
        process = self.sandbox.process("pulumi")
        process.may_force(force)
        return process.provisioner

    def client(self, forcing=()):
        """`forcing` tells the referee which pools the test will have this client force."""
        client = super().client()
        self.sandbox.processes[-1].may_force(forcing)
        return client


class VirtualSandbox:
    def __init__(self, loop):
        self._loop, self._stage, self.processes = loop, loop.call(Stage), []
        self.world = self._stage.world
        loop.set_exception_handler(self.world.callback_failed)
        self.gke, self.kube = _Gke(loop, self.world), _Kube(loop, self.world)
        self.gke.timings, self.gke.before_request = Timings(), None
        self.cluster = {key: getattr(CLUSTER, key) for key in ("project", "location", "name")}

    def process(self, role):
        process = self._loop.call(self._stage.process, role)
        process.read, process.write = map(self._announced, (process.read, process.write))
        self.processes.append(process)
        return process

    def _announced(self, send):
        """As in the real sandbox, `gke.before_request` may block a request, or hang up on it."""

        async def announcing(request, *deadline):
            if hook := self.gke.before_request:
                described = describe_request(now(), request.method, request.target, request.body)
                try:
                    await asyncio.to_thread(hook, described)
                except ConnectionError:
                    raise NoAnswer("the connection broke") from None
            return await send(request, *deadline)

        return announcing


class _Gke:
    """The emulator's model. As in the real sandbox, the Nodes have followed when a call returns."""

    def __init__(self, loop, world):
        vars(self).update(_loop=loop, _world=world)

    def __setattr__(self, name, value):
        setattr(self._world.gke, name, value)

    def __getattr__(self, name):
        found = getattr(self._world.gke, name)
        is_method = callable(getattr(type(self._world.gke), name, None))
        return partial(self._loop.call, self._follow, found) if is_method else found

    def _follow(self, method, *args, **kwargs):
        result = method(*args, **kwargs)
        self._world.sync(*(it for it in args[:1] if isinstance(it, str)))
        return result


class _Kube(Kube):
    """The sandbox's `kube` on the in-memory server. A pod that names a pool runs there at once."""

    def __init__(self, loop, world):
        self._loop, self._world, self._writes = loop, world, []
        world.call_kubernetes = self._audited(world.call_kubernetes)

    def get(self, path, **params):
        return self._ask("GET", path, params={key: str(it) for key, it in params.items()})

    def create(self, path, obj):
        if path.endswith("/namespaces"):
            return obj
        return self._ask("POST", path, self._pod(path, obj) if path.endswith("/pods") else obj)

    def patch(self, path, patch):
        return self._ask("PATCH", path, {"metadata": {}} | patch)

    def delete(self, path, **_):
        return self._ask("DELETE", path, {"metadata": {}})

    def finish_pod(self, name, namespace="default", phase="Succeeded"):
        ended = {"state": {"terminated": {"finishedAt": self._loop.call(self._world.timestamp)}}}
        status = {"phase": phase, "containerStatuses": [ended]}
        return self.patch(f"/api/v1/namespaces/{namespace}/pods/{name}", {"status": status})

    def writes(self):
        """The method and path of each of the product's writes, refused ones included."""
        return list(self._writes)

    def clear_log(self):
        self._writes.clear()

    def _audited(self, call):
        def auditing(sender, method, path, *rest):
            if method != "GET" and not path.endswith("reviews"):
                self._writes.append((method, path))
            return call(sender, method, path, *rest)

        return auditing

    def _ask(self, method, path, body=None, params=None):
        request = method, path, params or {}, msgspec.json.encode(body)
        status, reply = self._loop.call(self._world.kube.handle, *request)
        assert status < 300, (method, path, reply)
        return msgspec.json.decode(msgspec.json.encode(reply))

    def _pod(self, path, pod):
        made = self._loop.call(self._world.timestamp)
        metadata = pod["metadata"] | {"namespace": path.split("/")[-2], "creationTimestamp": made}
        metadata, spec = (
            {key: value for key, value in part.items() if value is not None}
            for part in (metadata, pod["spec"])
        )
        if pool := spec.get("nodeSelector", {}).get("cloud.google.com/gke-nodepool"):
            spec["nodeName"] = self._host_for(spec, pool)
        phase = "Running" if "nodeName" in spec else "Pending"
        return {"metadata": metadata, "spec": spec, "status": {"phase": phase}}

    def _host_for(self, spec, pool):
        """Fails where the scheduler would leave the pod pending, for a taint or a lack of room."""
        pods = self.list("/api/v1/pods")
        taken = {it["spec"].get("nodeName") for it in pods if it["status"]["phase"] == "Running"}
        for node in self.nodes(pool):
            barring = (it for it in node["spec"]["taints"] if it["effect"] != "PreferNoSchedule")
            if node["metadata"]["name"] not in taken and all(
                _tolerates(spec, it) for it in barring
            ):
                return node["metadata"]["name"]
        raise AssertionError(f"no node of {pool} would take this pod")


def _tolerates(spec, taint):
    return any(
        it["key"] == taint["key"]
        and (it.get("operator") == "Exists" or it.get("value") == taint.get("value"))
        for it in spec["tolerations"]
    )
