"""No one object can stop a watch or a list, whatever it holds."""

import asyncio
import base64
import gzip

import msgspec
import pytest

from tests.support.autoscaling import Autoscaling
from tests.support.fleet import LEASES
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged
from tests.support.waiting import eventually

POOL = name("a", 0)
PODS = "/api/v1/namespaces/default/pods"
CONFIG_MAPS = "/api/v1/namespaces/tpu-pools-test/configmaps"
YEAR_0, YEAR_9999 = "0000-06-01T00:00:00Z", "9999-12-31T23:59:59Z"
SEPARATORS = "\x85\u2028\u2029\x0b\x0c\x1c\r\n"


def pod(kube, name, metadata=(), **container):
    spec = {"containers": [{"name": "main", "image": "web", **container}], "schedulerName": "none"}
    kube.create(PODS, {"metadata": {"name": name, **dict(metadata)}, "spec": spec})


def separators(kube):
    notes = {"annotations": {"note": SEPARATORS}}
    pod(kube, "separators", notes)
    node = kube.nodes()[0]["metadata"]["name"]
    for path in (f"/api/v1/nodes/{node}", f"{LEASES}/pool-{POOL}", f"{CONFIG_MAPS}/record"):
        kube.patch(path, {"metadata": notes})


def huge_pod(kube):
    pod(kube, "huge", args=["<" * 1_200_000])  # The server writes each as six characters.


def pod_of_year_0(kube):
    pod(kube, "odd")
    condition = {"type": "Odd", "status": "True", "lastTransitionTime": YEAR_0}
    kube.patch(f"{PODS}/odd/status", {"status": {"conditions": [condition]}})


def node_of_year_0(kube):
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": YEAR_0}
    node = kube.nodes()[0]["metadata"]["name"]
    kube.patch(f"/api/v1/nodes/{node}/status", {"status": {"conditions": [ready]}})


def request_of_year_0(kube):
    metadata = {
        "name": "request-odd",
        "labels": {"tpu-pools/kind": "request", "tpu-pools/set": "a"},
        "annotations": {"tpu-pools/state": '{"format": 1, "set": "a", "min": 1, "max": 1}'},
    }
    spec = {"holderIdentity": "odd", "renewTime": YEAR_0.replace("Z", ".000000Z")}
    kube.create(LEASES, {"metadata": metadata, "spec": spec})


def deep_ledger(kube):
    text = b'{"odd": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    packed = base64.b64encode(gzip.compress(text)).decode()
    kube.patch(f"{CONFIG_MAPS}/ledger", {"binaryData": {"state.json.gz": packed}})


def test_the_fleet_goes_on_past_what_the_real_server_accepts(fleet, sandbox, tap):
    fleet.up({"a": demand(1, 2)})
    of_year_0 = pod_of_year_0, node_of_year_0, request_of_year_0
    with Autoscaling(sandbox) as autoscaling:
        eventually(lambda: len(tap.watches) >= 5)
        for make in (separators, huge_pod, *of_year_0, deep_ledger):
            make(sandbox.kube)
        sandbox.kube.run_pod("train", POOL)
        eventually(lambda: autoscaling.errors or fleet.leases()[POOL].get("pod"))
        assert autoscaling.errors == []
    status = fleet.client().status().sets["a"]
    assert (status.ready, status.held) == (1, 1)


def rewrite(stage, kind, key, **parts):
    item = stage.kube.objects[kind][key]
    stage.kube.put(kind, item | {part: item[part] | fields for part, fields in parts.items()})


@staged
async def test_a_pod_that_is_nested_deeper_than_python_decodes_is_read(stage):
    """The real server keeps such `managedFields`, but the sandbox's kubelet cannot read them."""
    await stage.up({"a": demand(0, 2)})
    stage.autoscale()
    await asyncio.sleep(5)
    fields = msgspec.Raw(b'{"f:\\"]":' * 9000 + b"{}" + b"}" * 9000)
    stage.submit("deep")
    rewrite(stage, "pods", "deep", metadata={"managedFields": [{"fieldsV1": fields}]})
    await asyncio.sleep(10)
    assert (await stage.client().status()).sets["a"].running == 1
    stage.kube.drop("pods", "deep")
    await asyncio.sleep(600)
    assert stage.pools() == set()


@pytest.mark.parametrize("namespace", ["default", "kube-system"])
@pytest.mark.parametrize("part", [{"spec": {"containers": 7}}, {"status": {"conditions": "?"}}])
@staged
async def test_a_pod_that_cannot_be_read_in_full_holds_its_pool_until_it_ends(
    stage, namespace, part
):
    await stage.up({"a": fixed(2)})
    stage.run_pod("train", POOL, namespace)
    rewrite(stage, "pods", "train", **part)
    assert (await stage.client().acquire("a", holder="job")).pools == [name("a", 1)]
    await stage.up({"a": fixed(0, ttlAfterFinished=0)}, wait=False)
    autoscaler = stage.autoscale()
    await asyncio.sleep(600)
    assert POOL in stage.pools()
    autoscaler.stop()
    await asyncio.sleep(1)
    rewrite(stage, "pods", "train", status={"phase": "Succeeded"})
    pools = (await stage.client().status()).sets["a"].pools
    assert [pool.lease != "held" for pool in pools if pool.name == POOL] == [True]


@pytest.mark.parametrize("spec", [{"affinity": {"nodeAffinity": 7}}, {"chips": "1e400"}])
@staged
async def test_a_pending_pod_that_cannot_be_read_is_no_demand_and_why_says_so(stage, spec):
    await stage.up({"a": demand(0, 2)})
    stage.submit("odd", **spec)
    stage.submit("plain")
    stage.autoscale()
    await asyncio.sleep(60)
    assert stage.pools() == names("a", 0)
    [reason] = (await stage.client().why("default/odd")).reasons
    assert "cannot be read" in reason.message


@pytest.mark.parametrize(
    ("written", "chips"), [("+8", 8), ("2k", 2000), ("1Ki", 1024), ("1e3", 1000)]
)
@staged
async def test_chips_are_read_as_a_quantity(stage, written, chips):
    await stage.up({"a": demand(0, 2)})
    stage.submit("odd", chips=written)
    reasons = (await stage.client().why("default/odd")).reasons
    assert f"asks for {chips} chips" in " ".join(it.message.replace(",", "") for it in reasons)


@staged
async def test_a_node_whose_status_cannot_be_read_is_unready_and_keeps_its_pods(stage):
    await stage.up({"a": fixed(2)})
    stage.run_pod("train", POOL)
    stage.world.sync = lambda: None  # It would put the node right.
    rewrite(stage, "nodes", stage.world.nodes_of(POOL)[0], status={"allocatable": []})
    status = (await stage.client().status()).sets["a"]
    assert (status.ready, status.held) == (1, 1)


@pytest.mark.parametrize("time", [YEAR_0, YEAR_9999])
@staged
async def test_a_dead_jobs_ask_with_an_odd_time_keeps_no_pool(stage, time):
    await stage.up({"a": fixed(2)})
    await (await stage.client().acquire("a", holder="job")).detach()
    rewrite(stage, "asks", stage.ask_of("job"), spec={"renewTime": time})
    errors = []
    stage.autoscale(on_error=errors.append)
    await asyncio.sleep(300)
    assert (errors, (await stage.client().status()).sets["a"].held) == ([], 0)


@staged
async def test_a_pod_that_finished_in_the_year_9999_stops_no_round(stage):
    await stage.up({"a": demand(1, 2)})
    errors = []
    stage.autoscale(on_error=errors.append)
    stage.run_pod("train", POOL)
    await asyncio.sleep(5)
    ended = [{"state": {"terminated": {"finishedAt": YEAR_9999}}}]
    rewrite(stage, "pods", "train", status={"phase": "Succeeded", "containerStatuses": ended})
    await asyncio.sleep(300)
    client = stage.client()
    assert (await client.why(POOL)).reasons
    assert await client.history()
    assert (errors, (await client.status()).sets["a"].running) == ([], 1)


@staged
async def test_a_holder_whose_ask_gets_the_year_0_mends_it(stage):
    await stage.up({"a": fixed(1)})
    lease = await stage.client().acquire("a", holder="job")
    stage.autoscale()
    rewrite(stage, "asks", stage.ask_of("job"), spec={"renewTime": YEAR_0})
    assert await lease.wait_for_trouble(300) == {}
    assert (stage.holders(), lease.unconfirmed, await stage.warnings()) == (
        {POOL: "job"},
        False,
        "",
    )
