"""The traps in Kubernetes' API, tried on the real server."""

import json
from dataclasses import replace

import pytest

from tests.support.acting import holders, states
from tests.support.fleet import LEASES
from tests.support.specs import fixed, name, names
from tests.support.tap import refusal
from tests.support.world import held
from tpu_pools.errors import Unavailable
from tpu_pools.kube.api import Conflict
from tpu_pools.model.stored.pool_lease import PoolLease

POOL = name("a", 0)
PATH = f"{LEASES}/pool-{POOL}"


@pytest.fixture
def with_lease(fleet):
    """Calls `work(store, lease)` for the lease of a fleet's one pool."""
    fleet.up({"a": fixed(1)})

    def call(work):
        async def main(run):
            store = await run.provisioner.cloud.store()
            return await work(store, await store.reread(PoolLease(pool=POOL, set="a")))

        return fleet.run(main)

    return call


def test_a_time_on_a_whole_second_is_written_with_six_digits(sandbox, with_lease):
    with_lease(lambda store, lease: store.save(lease.having(**held(renewed=1_767_225_600.0))))
    assert sandbox.kube.get(PATH)["spec"]["renewTime"] == "2026-01-01T00:00:00.000000Z"


def test_a_late_write_neither_revives_a_deleted_lease_nor_reaches_its_successor(fleet, with_lease):
    async def write_late(store, lease):
        fleet.sandbox.kube.delete(PATH)
        with pytest.raises(Conflict):
            await store.save(lease.having(**held("late")))
        assert fleet.leases() == {}
        await store.save(replace(lease, origin=None))
        for late in (store.save(lease.having(**held("late"))), store.remove(lease)):
            with pytest.raises(Conflict):
                await late

    with_lease(write_late)
    assert (states(fleet), holders(fleet)) == ({POOL: "free"}, {})


def test_a_lease_that_changed_since_it_was_read_is_neither_replaced_nor_removed(fleet, with_lease):
    async def write_stale(store, lease):
        await store.save(lease.having(**held("winner")))
        for stale in (store.save(lease.having(**held("loser"))), store.remove(lease)):
            with pytest.raises(Conflict):
                await stale

    with_lease(write_stale)
    assert holders(fleet) == {POOL: "winner"}


def test_holders_and_pods_on_later_pages_are_seen_even_after_an_empty_page(fleet, tap):
    fleet.up({"a": fixed(4)})
    for index in (0, 2):
        fleet.sandbox.kube.run_pod(f"train-{index}", name("a", index))
    fleet.client().acquire("a", holder="job").detach()
    emptied = set()

    async def short_pages(call, forward):
        if "limit" not in call.params:
            return await forward()
        reply = await forward({**call.params, "limit": "1"})
        if (token := call.params.get("continue")) and token not in emptied:
            emptied.add(token)
            empty = {"metadata": {"continue": token}, "items": []}
            return replace(reply, body=json.dumps(empty).encode())
        return reply

    tap.intercept = short_pages
    fleet.up({"a": fixed(0)})
    assert fleet.pools() == names("a", 0, 1, 2)
    assert emptied
    assert not any("resourceVersion" in call.params for call in tap.calls), "it could be stale"


def test_half_a_list_is_never_acted_on(fleet, tap):
    fleet.up({"a": fixed(2)})
    for index in range(2):
        fleet.sandbox.kube.run_pod(f"train-{index}", name("a", index))

    async def expire_tokens(call, forward):
        if call.path != "/api/v1/pods":
            return await forward()
        return refusal(410) if "continue" in call.params else await forward({"limit": "1"})

    tap.intercept = expire_tokens
    with pytest.raises(Unavailable, match="410"):
        fleet.up({"a": fixed(0)}, timeout=0.1)
    assert (fleet.sent("DELETE"), fleet.marks()) == ([], set())


def test_a_fleet_lives_its_life_while_every_kind_of_call_meets_a_429(fleet, tap):
    refused = set()

    async def throttle(call, forward):
        if (call.method, call.path) in refused:
            return await forward()
        refused.add((call.method, call.path))
        return refusal(429)

    tap.intercept = throttle
    fleet.up({"a": fixed(2)})
    with fleet.client().acquire("a", holder="job"):
        fleet.up({"a": fixed(0)})
        assert fleet.pools() == {POOL}
    assert fleet.destroy()
    assert {method for method, _ in refused} == {"GET", "POST", "PUT", "PATCH", "DELETE"}


def test_tainting_keeps_a_taint_that_somebody_else_adds_meanwhile(fleet, tap):
    kube, theirs = fleet.sandbox.kube, {"key": "maintenance", "effect": "NoSchedule"}
    fleet.up({"a": fixed(1, accelerator="v6e-4")})
    (node,) = kube.nodes(POOL)
    taints = [*node["spec"]["taints"], theirs]
    path = f"/api/v1/nodes/{node['metadata']['name']}"
    tap.once_before(
        lambda call: call.method == "PATCH", lambda: kube.patch(path, {"spec": {"taints": taints}})
    )
    client = fleet.client()
    client.drain(POOL)
    assert fleet.marks()
    client.drain(POOL, undo=True)
    assert kube.get(path)["spec"]["taints"] == taints


def test_an_ambient_kubeconfig_is_ignored_and_a_named_one_is_used(fleet, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    fleet.up({"a": fixed(1)})
    # This token has no rights in Kubernetes, so only the kubeconfig's can have worked.
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", fleet.sandbox.issue_token("gke-only"))
    cluster = fleet.sandbox.cluster | {"kubeconfig": str(fleet.sandbox.kubeconfig)}
    fleet.up({"a": fixed(0)}, cluster=cluster)
    assert fleet.pools() == set()
