import json
import re
import signal
import socket

import httpx2
import pytest

from tests.support import specs
from tests.support.command import cluster_name, naming, run, started
from tests.support.waiting import eventually
from tpu_pools.cli.autoscale import parse_address

POOL = specs.name("a", 0)


def test_reconcile_restores_a_pool_with_the_fleet_named_by_the_environment(
    fleet, sandbox, monkeypatch
):
    fleet.up({"a": specs.fixed(2)})
    sandbox.gke.remove_pool(POOL)
    monkeypatch.setenv("TPU_POOLS_FLEET", specs.FLEET)
    monkeypatch.setenv("TPU_POOLS_CLUSTER", cluster_name(sandbox))
    monkeypatch.setenv("TPU_POOLS_GKE_API_ENDPOINT", sandbox.cluster["gkeApiEndpoint"])
    status, out, err = run("reconcile", "--json")
    assert (status, json.loads(out)["sets"]["a"]["running"]) == (0, 2)
    assert POOL in err
    assert fleet.pools("RUNNING") == specs.names("a", 0, 1)


def test_pins_size_a_set_until_unpinned(fleet, sandbox):
    fleet.up({"a": specs.demand(0, 4)})
    assert run("pin", "a", "--min", 3, *naming(sandbox)).out.startswith("a: 3 running")
    assert run("pin", "a", "--min", 1, "--max", 1, "--ttl", "never", *naming(sandbox)).status == 0
    assert fleet.pools() == {POOL}
    assert "the target is 0" in run("unpin", "a", *naming(sandbox)).out


def test_a_bad_pin_changes_nothing(fleet, sandbox):
    fleet.up({"a": specs.demand(0, 4)})
    sandbox.kube.clear_log()
    for words, message in [
        (["a"], "give --min N"),
        (["a", "--min", 2, "--max", 1], "2 is above --max 1"),
        (["a", "--min", 2, "--max", 9], "--max: 9 is outside the bounds of set a, 0 to 4"),
        (["a", "--min", 2, "--ttl", "1d"], "write 24h"),
        (["b", "--max", 2], "b"),
    ]:
        status, _, err = run("pin", *words, *naming(sandbox))
        assert status == 2, err
        assert message in err
    assert (sandbox.kube.writes(), sandbox.gke.writes()) == ([], [])


def test_a_held_pool_is_drained_and_replaced_only_by_force(fleet, sandbox):
    fleet.up({"a": specs.fixed(1)})
    fleet.client().acquire("a", holder="run")
    assert run("drain", POOL, *naming(sandbox)).status == 0
    assert fleet.marks(POOL) == {"tpu-pools/drained"}
    assert run("drain", POOL, "--undo", *naming(sandbox)).status == 0
    assert fleet.marks(POOL) == set()

    assert "not replaced yet: held by run" in run("replace", POOL, *naming(sandbox)).out
    assert fleet.sent("DELETE") == []
    status, _, err = run("replace", POOL, "--force", *naming(sandbox))
    assert (status, fleet.sent("DELETE"), len(fleet.pools("RUNNING"))) == (0, [POOL], 1)
    assert "evicting run" in err
    assert run("drain", "nobody", *naming(sandbox)).status == 2


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_autoscale_serves_demand_and_metrics_and_stops_cleanly(fleet, sandbox, tmp_path, stop):
    fleet.up({"a": specs.demand(0, 2)})
    log = tmp_path / "log"
    with started("autoscale", *naming(sandbox), log=log) as autoscaler:
        assert fleet.client().acquire("a", holder="run", timeout=120).pools == [POOL]
        url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
        assert httpx2.get(f"{url}/healthz").status_code == 200
        eventually(lambda: 'target_pools{set="a"} 1.0' in httpx2.get(f"{url}/metrics").text)
        autoscaler.send_signal(stop)
        assert autoscaler.wait(60) == 0
    assert "INFO a: the target is 1" in log.read_text()
    assert log.read_text().endswith("INFO stopped\n")


def test_autoscale_names_an_address_that_it_cannot_use(sandbox):
    assert parse_address("9090") == parse_address(":9090") == ("127.0.0.1", 9090)
    assert parse_address("0.0.0.0:9090") == ("0.0.0.0", 9090)
    assert run("autoscale", "--listen", "127.0.0.1", *naming(sandbox)).status == 2
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = run("autoscale", "--listen", taken.getsockname()[1], *naming(sandbox))
    assert status == 1
    assert "cannot listen on 127.0.0.1:" in err
