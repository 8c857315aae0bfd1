"""The declared roles, on a real API server with RBAC on."""

import asyncio
import copy
import re
from collections import defaultdict
from contextlib import suppress

import pytest
from google.oauth2.credentials import Credentials

from tests.foundation import mocks
from tests.support import specs
from tests.support.acting import holders
from tests.support.autoscaling import Autoscaling
from tests.support.fleet import ASKS, LEASES, TOKEN
from tests.support.waiting import eventually
from tests.support.workloads import PODS
from tpu_pools import AsyncFleetClient, Cluster, Elastic, PermissionDenied
from tpu_pools.client.autoscale import Autoscaler
from tpu_pools.kube.formats import OWNER
from tpu_pools.kube.transport import HttpTransport
from tpu_pools.provisioner import lifecycle
from tpu_pools.resources.foundation import identities, rbac, workload
from tpu_pools.spec import foundation

FOUNDATION = {
    "roles": {
        "provisioners": ["user:deploy@example.com"],
        "jobs": ["serviceAccount:training/scheduler", "group:jobs@example.com"],
        "viewers": ["group:engineers@example.com"],
    },
    "autoscaler": {"image": "example.com/tpu-pools:1"},
}
SETS = {"a": specs.demand(1, 3)}
TEAMS = {"lab": {"members": ["serviceAccount:training/scheduler", "group:o'lab\"@example.com"]}}
POOL = specs.name("a", 0)
RECORD = "/api/v1/namespaces/tpu-pools-test/configmaps/record"


@pytest.fixture
def as_role(sandbox):
    mocks.declare(specs.config(sandbox.cluster, SETS, foundation=FOUNDATION, teams=TEAMS)).apply(
        sandbox
    )
    job = "serviceAccount:acme-ml.svc.id.goog[training/scheduler]"
    tokens = {
        "provisioner": sandbox.issue_token("deploy@example.com"),
        "autoscaler": sandbox.issue_token(identities.account_email("scaler", "test", "acme-ml")),
        "job": sandbox.issue_token(job, gke="viewer"),
        "other job": sandbox.issue_token("bob@example.com", ["jobs@example.com"], gke="viewer"),
        "viewer": sandbox.issue_token("ada@example.com", ["engineers@example.com"], gke="viewer"),
    }
    for token in tokens.values():
        for path in (LEASES, ASKS, "/api/v1/nodes"):
            eventually(lambda path=path, token=token: sandbox.kube.status(path, token) == 200)
    return {role: Credentials(token) for role, token in tokens.items()}


@pytest.fixture
def used(monkeypatch, as_role):
    """Each role's calls, as (resource, verb). A refused one has `refused` for its verb."""
    roles = {credentials.token: role for role, credentials in as_role.items()}
    calls, connect = defaultdict(set), HttpTransport.__init__
    verbs = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}

    async def note(response):
        request = response.request
        resource, _, name = re.sub(r".*/v1/(namespaces/[^/]+/)?", "", request.url.path).partition(
            "/"
        )
        read = "watch" if "watch" in request.url.params else "get" if name else "list"
        verb = "refused" if response.status_code == 403 else verbs.get(request.method, read)
        resource = "asks" if "/tpu-asks-" in request.url.path else resource
        if not resource.startswith("selfsubject"):  # Any user may ask who it is, and what it may.
            calls[roles.get(request.headers["authorization"].split()[1])].add((resource, verb))

    def noting(self, *args, **settings):
        connect(self, *args, event_hooks={"response": [note]}, **settings)

    monkeypatch.setattr(HttpTransport, "__init__", noting)
    return calls


def declared(role):
    return {("asks" if it == rbac.ASKS else it.name, verb) for it, verb in rbac.RIGHTS[role]}


def test_the_whole_flow_uses_every_declared_right_and_no_other(sandbox, fleet, as_role, used):
    def client(role):
        return AsyncFleetClient("test", cluster=sandbox.cluster, credentials=as_role[role])

    async def until(check):
        await asyncio.to_thread(eventually, check)

    async def lease_and_scale():
        async with client("autoscaler") as scaler, client("job") as job, client("viewer") as viewer:
            autoscaler = Autoscaler(scaler.provisioner)
            running = asyncio.create_task(autoscaler.run())
            # A stockout makes it write its notes, and then write them again.
            sandbox.gke.fail_next_creates(1, "stockout")
            async with job.acquire("a", holder="train", slices=3, timeout=90) as lease:
                assert len(fleet.pools("RUNNING")) == 3
                assert (await viewer.status()).sets["a"].running == 3
                assert (await job.status()).sets["a"].held == 3
                await lease.resize(2)
                await until(lambda: len(fleet.pools()) == 2)
            async with job.request("a", holder="sweep", scaling=Elastic(min=1, max=3)) as request:
                await until(lambda: len(fleet.pools("RUNNING")) == 3)
                await request.decide(running=0)
                await asyncio.sleep(0.5)
            await until(lambda: len(fleet.pools()) == 1)
            autoscaler.stop()
            await running

    fleet.up(SETS, credentials=as_role["provisioner"], limits={"retryAfter": 0.2})
    asyncio.run(lease_and_scale())
    script = fleet.client(credentials=as_role["provisioner"])
    assert script.create_pools_to("a", 2) == 2
    assert fleet.run(lambda run: lifecycle.destroy(run, TOKEN), credentials=as_role["provisioner"])
    assert fleet.pools() == set()

    # A single Lease is read only after a lost swap, and a claim only for a pod that names one.
    rare = {
        (kind, "get") for kind in ("leases", "asks", "resourceclaims", "resourceclaimtemplates")
    }
    # These are for `watch`. A job's `status` finds out that it may not list pods.
    following = {("configmaps", "watch"), ("leases", "watch")}
    assert used["job"] - {("pods", "refused")} | (rare & declared("job")) | following == declared(
        "job"
    )
    assert used["viewer"] | (rare & declared("viewer")) | following == declared("viewer")
    assert used["autoscaler"] | rare | {("asks", "create")} == declared("autoscaler")
    assert used["provisioner"] | declared("autoscaler") == declared("provisioner")
    assert None not in used


def await_the_policy(fleet, credentials):
    """The API server reads it from a cache."""

    async def is_refused(run):
        api, body = (await run.provisioner.cloud.store()).api, {"metadata": {"name": "probe"}}
        with suppress(PermissionDenied):
            await api.write("POST", ASKS, body)
            return not fleet.sandbox.kube.delete(f"{ASKS}/probe")
        return True

    eventually(lambda: fleet.run(is_refused, credentials=credentials))


def test_kubernetes_refuses_a_job_every_write_but_to_its_own_asks_and_every_read_of_pods(
    sandbox, fleet, as_role
):
    kube = sandbox.kube
    fleet.up(SETS)
    await_the_policy(fleet, as_role["job"])
    with Autoscaling(sandbox):
        theirs = fleet.client(credentials=as_role["other job"]).acquire("a", holder="theirs")
    fleet.client().freeze(reason="an audit")
    kube.run_pod("train", POOL, tolerations=theirs.tolerations)
    other = specs.config(sandbox.cluster, {}, foundation={"roles": True}, fleet="other")
    mocks.declare(other).apply(sandbox)
    far = [path.replace("-test/", "-other/") for path in (LEASES, ASKS)]
    for path in far:
        kube.create(path, {"metadata": {"name": "theirs"}})
    collections = ["/api/v1/nodes", RECORD.rpartition("/")[0], PODS, LEASES, ASKS, *far]
    targets = [(path, body) for path in collections for body in kube.list(path)]
    kube.clear_log()

    async def attempt(run):
        store = await run.provisioner.cloud.store()
        for collection, body in targets:
            path = f"{collection}/{body['metadata']['name']}"
            new = {"metadata": {"name": "new", "annotations": body["metadata"].get("annotations")}}
            taken = copy.deepcopy(body)
            taken["metadata"].setdefault("annotations", {})[OWNER] = await store.caller.user()
            writes = [("POST", collection, new), ("PUT", path, body), ("PUT", path, taken)]
            for write in (*writes, ("PATCH", path, {}), ("DELETE", path, {})):
                with pytest.raises(PermissionDenied, match="403"):
                    await store.api.write(*write)
        for path in (PODS, f"{PODS}/train", "/api/v1/pods", "/api/v1/namespaces/kube-system/pods"):
            with pytest.raises(PermissionDenied, match="403"):
                await store.api.get(path)

    fleet.run(attempt, credentials=as_role["job"])
    job = fleet.client(credentials=as_role["job"])
    for order in (
        job.thaw,
        lambda: job.drain(POOL),
        lambda: job.replace(POOL, wait=False),
        lambda: job.release("a", holder="theirs"),
        lambda: job.acquire("a", holder="theirs"),
        lambda: job.delete_pools_above("a", 1),
    ):
        with pytest.raises(PermissionDenied):
            order()
    fleet.client().thaw()
    with pytest.raises(PermissionDenied):
        job.replace(POOL, force=True)
    assert (theirs.pools, theirs.trouble, holders(fleet)) == ([POOL], {}, {POOL: "theirs"})


def test_only_its_members_may_name_a_team_and_a_job_may_release_its_own_lease(
    sandbox, fleet, as_role
):
    fleet.up({"a": specs.fixed(2)}, teams=TEAMS)
    await_the_policy(fleet, as_role["job"])
    groups = ["jobs@example.com", TEAMS["lab"]["members"][1].removeprefix("group:")]
    by_group = Credentials(sandbox.issue_token("eve@example.com", groups, gke="viewer"))
    member, outsider = (fleet.client(credentials=as_role[it]) for it in ("job", "other job"))
    with Autoscaling(sandbox):
        with pytest.raises(PermissionDenied, match="only the members of team lab"):
            outsider.acquire("a", holder="outsider", team="lab")
        fleet.client(credentials=by_group).acquire("a", holder="colleague", team="lab").release()
        member.acquire("a", holder="member", team="lab").detach()
        assert member.release("a", holder="member") == [POOL]
        eventually(lambda: holders(fleet) == {})


def test_a_preview_needs_only_the_viewers_role(sandbox, fleet, project, as_role):
    fleet.up(SETS)
    fleet.client().acquire("a", holder="train", duration="1h").detach()
    sandbox.kube.clear_log()
    sandbox.gke.clear_log()
    project.declare({"a": specs.fixed(0), "b": specs.fixed(2)})
    output = project.preview(env={"GOOGLE_OAUTH_ACCESS_TOKEN": as_role["viewer"].token})
    assert "train" in output
    assert "unknown" not in output
    assert sandbox.kube.writes() == sandbox.gke.writes() == []
    with pytest.raises(PermissionDenied):
        fleet.client(credentials=as_role["viewer"]).acquire("a", holder="ada", timeout=30)


def test_the_namespace_can_be_declared_after_the_provisioner_made_it(sandbox, fleet):
    fleet.up(SETS)
    before = sandbox.kube.get(RECORD)
    mocks.declare(specs.config(sandbox.cluster, SETS, foundation={"namespace": True})).apply(
        sandbox
    )
    assert sandbox.kube.get(RECORD) == before
    labels = sandbox.kube.get("/api/v1/namespaces/tpu-pools-test")["metadata"]["labels"]
    assert labels["tpu-pools/fleet"] == "test"


def test_a_replica_is_ready_by_readyz_and_is_restarted_by_healthz():
    cluster, settings = Cluster.parse("acme-ml/us-east5/training"), foundation.Autoscaler(image="i")
    *_, deployment = workload.autoscaler_objects("test", cluster, settings, rbac.Features())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    paths = [container[f"{it}Probe"]["httpGet"]["path"] for it in ("readiness", "liveness")]
    assert paths == ["/readyz", "/healthz"]
