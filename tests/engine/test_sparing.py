"""The real engine spares pools that are in use, and says whose they are."""

from tests.support.specs import fixed, name, names
from tests.support.waiting import eventually


def test_a_shrink_takes_idle_pools_and_retains_held_ones_until_release_and_ttl(project, fleet):
    project.declare({"a": fixed(8)}).up()
    client = fleet.client()
    with client.acquire("a", holder="earlier", slices=6):
        lease = client.acquire("a", holder="run-42", slices=2, ttl="1s", duration="1h")
    assert set(lease.pools) == names("a", 6, 7)

    project.declare({"a": fixed(4)}).up()
    assert fleet.pools() == names("a", 0, 1, 6, 7)
    assert not lease.draining

    output = project.declare({"a": fixed(0)}).up()
    assert fleet.pools() == names("a", 6, 7)
    for pool in lease.pools:
        assert f"{pool} is retained, held by run-42" in output
    assert project.outputs()["a"]["retained"] == dict.fromkeys(lease.pools, "run-42")
    eventually(lambda: lease.draining)
    assert not lease.lost

    lease.release()
    eventually(lambda: {pool.lease for pool in client.status().sets["a"].pools} == {"free"})
    project.up()
    assert fleet.pools() == set()
    assert fleet.leases() == {}


def test_destroy_fails_on_a_held_pool_and_succeeds_after_release_or_force(project, fleet):
    project.declare({"a": fixed(3, ttlAfterFinished="1h")}, limits={"leaseDuration": "1h"}).up()
    client = fleet.client()
    kept, evicted = client.acquire("a", holder="run-42"), client.acquire("a", holder="run-43")

    output = project.destroy(ok=False, env={"TPU_POOLS_FORCE": name("a", 1)})
    assert "NodePoolDeletionError" in output
    assert f"{name('a', 0)}: held by run-42" in output
    assert "evicting run-43" in output
    assert fleet.pools() == names("a", 0)
    eventually(lambda: evicted.lost)
    assert not kept.lost

    kept.release()
    project.destroy()
    assert fleet.pools() == set()
