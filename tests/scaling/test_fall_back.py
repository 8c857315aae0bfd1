"""Sets that cannot have what they prefer."""

import pytest

from tests.support.specs import demand, elastic, fixed, name
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools import Elastic, LeaseTimeout

pytestmark = virtual

SPOT_FIRST = {"capacity": ["spot", "on-demand"]}


def running_spot(sandbox):
    pools = sandbox.gke.pools().values()
    return [p["config"].get("spot", False) for p in pools if p["status"] == "RUNNING"]


@pytest.mark.parametrize("cause", ["stockout", "queued"])
def test_calls_that_never_wait_reach_the_fall_back(fleet, sandbox, cause):
    fleet.up({"a": demand(0, 2, **SPOT_FIRST)})
    sandbox.gke.fail_next_creates(2, cause)

    def a_new_script_sees():
        with fleet.client() as script:
            return script.create_pools_to("a", 2, wait=False)

    eventually(lambda: a_new_script_sees() == 2)
    assert running_spot(sandbox) == [False, False]
    assert len(fleet.sent("POST")) == 4


def test_a_hopeless_set_backs_off(fleet, sandbox):
    fleet.up({"a": demand(0, 2, **SPOT_FIRST)}, limits={"retryAfter": "1h"})
    sandbox.gke.set_stock(0)
    client = fleet.client()

    def running():
        return client.create_pools_to("a", 1, wait=False)

    eventually(lambda: running() == 0 and len(fleet.sent("DELETE")) == 2 and not fleet.pools())
    assert [running() for _ in range(5)] == [0] * 5
    assert len(fleet.sent("POST")) == 2
    status = client.status().sets["a"]
    assert 3000 < status.retry_in <= 3601
    assert "stockout" in status.problems[0]


def test_the_autoscaler_tries_again_after_ever_longer_waits(fleet, sandbox, autoscale):
    fleet.up({"a": demand(0, 2)}, limits={"retryAfter": 0.5})
    sandbox.gke.fail_next_creates(2, "quota")
    scaler = autoscale()
    fleet.client().acquire("a", holder="job", timeout=90)
    assert [write.method for write in sandbox.gke.writes()] == ["POST", "DELETE"] * 2 + ["POST"]
    _, first_delete, second, second_delete, third = (r.plan.now for r in scaler.rounds if r.sent)
    assert second - first_delete >= 0.5
    assert third - second_delete >= 1


def test_a_spot_wipe_out_reaches_the_fall_back(fleet, sandbox, autoscale):
    fleet.up({"a": fixed(1, replaceUnreadyAfter=1, **SPOT_FIRST)})
    autoscale().fresh_round()
    sandbox.gke.preempt(name("a", 0))
    eventually(lambda: running_spot(sandbox) == [False])


def test_a_pool_short_of_a_host_is_degraded_and_unleasable_yet_counts(fleet, sandbox):
    fleet.up({"a": elastic(1, 2, accelerator="v6e-16")})
    sandbox.gke.preempt(name("a", 0), hosts=1)
    client = fleet.client()
    pools = client.reconcile().sets["a"].pools
    assert [(pool.phase, pool.hosts_ready) for pool in pools] == [("degraded", 3), ("ready", 4)]
    with client.request("a", holder="job", scaling=Elastic(1, 2)) as request:
        assert request.granted() == 1
    with pytest.raises(LeaseTimeout, match="1 not ready, 1 free"):
        client.acquire("a", holder="job", slices=2, timeout=0.3)
    assert client.acquire("a", holder="job").pools == [name("a", 1)]
    assert len(sandbox.gke.writes()) == 2
