"""The autoscaler, from a job's side and from an operator's."""

import logging

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.specs import demand, fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools import Fixed, PermissionDenied, Unavailable
from tpu_pools.client.monitor import serving


def test_a_request_grows_an_empty_set_which_shrinks_after_release_and_the_ttl(
    fleet, autoscale, caplog
):
    caplog.set_level(logging.INFO, "tpu_pools")
    fleet.up({"a": demand(0, 8, ttlAfterFinished=2)})
    scaler, client, four = autoscale(), fleet.client(), names("a", 0, 1, 2, 3)
    with client.request("a", holder="job", scaling=Fixed(4)):
        eventually(lambda: fleet.pools("RUNNING") == four)
        eventually(lambda: {each["state"] for each in fleet.leases().values()} == {"free"})
        assert not scaler.fresh_round().plan.has_work
        lease = client.acquire("a", holder="job", slices=4)
    assert set(lease.pools) == four
    assert scaler.fresh_round().plan.sets["a"].target.pools == 4

    released = client.status().time
    lease.release()
    eventually(lambda: not fleet.pools())
    assert sorted(fleet.sent("POST")) == sorted(fleet.sent("DELETE")) == sorted(four)
    first = next(r for r in scaler.rounds if any(step.verb == "return" for step in r.plan.steps))
    assert first.plan.now >= released + 1.9  # Two processes' readings of the clock differ.
    assert "a: the target is 4 (demand 0..8: 4 requested)" in caplog.messages
    assert f"{name('a', 0)}: delete: the target is 0 (demand 0..8: no demand)" in caplog.messages


@virtual
def test_it_waits_for_a_record_and_serves_sets_that_are_declared_later(fleet, autoscale, caplog):
    caplog.set_level(logging.INFO, "tpu_pools")
    autoscale()
    eventually(lambda: "waiting for `pulumi up` to declare fleet test" in caplog.messages)
    assert fleet.sandbox.kube.writes() == []
    sets = {}
    for later in "ab":
        fleet.up(sets := sets | {later: demand(0, 2)})
        assert fleet.client().acquire(later, holder="job", timeout=60).pools == [name(later, 0)]


@virtual
def test_an_idle_one_sends_no_write(fleet, sandbox, autoscale):
    fleet.up({"a": fixed(2), "b": demand(0, 2, spare=1)})
    sandbox.kube.run_pod("train", pool=name("a", 0))
    scaler = autoscale()
    eventually(lambda: not scaler.fresh_round().plan.has_work)
    sandbox.gke.clear_log()
    sandbox.kube.clear_log()
    for _ in range(3):
        scaler.fresh_round()
    assert (sandbox.gke.writes(), sandbox.kube.writes()) == ([], [])


def test_replicas_create_each_pool_once(fleet, sandbox, autoscale):
    fleet.up({"a": demand(0, 8)})
    for _ in range(3):
        autoscale()
    assert len(fleet.client().acquire("a", holder="job", slices=5, timeout=60).pools) == 5
    assert [write.status for write in sandbox.gke.writes()] == [200] * 5


def test_it_outlives_an_outage_and_a_lack_of_rights(fleet, sandbox, autoscale, monkeypatch):
    fleet.up({"a": fixed(1)})
    sandbox.gke.remove_pool(name("a", 0))
    with monkeypatch.context() as patch:
        patch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", "revoked")
        scaler = autoscale()
        eventually(lambda: scaler.errors)
        assert isinstance(scaler.errors[0], PermissionDenied)
        with sandbox.kube.down():
            patch.undo()
            eventually(lambda: isinstance(scaler.errors[-1], Unavailable))
    eventually(lambda: fleet.pools("RUNNING"))


def scrape(port):
    text = httpx2.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text
    return {
        (sample.name.removeprefix("tpu_pools_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@virtual
def test_metrics_show_pools_idle_chips_waits_and_failures(fleet, sandbox, autoscale):
    fleet.up({"a": demand(0, 4, spare=1, capacity=["spot", "on-demand"]), "b": fixed(0)})
    sandbox.gke.set_stock(1, capacity="spot")
    scaler = autoscale()
    with (
        serving(scaler.monitor, "127.0.0.1", 0) as port,
        fleet.client().acquire("a", holder="job", slices=2, timeout=60),
    ):
        # One pool is also free while the job is halfway through its claim.
        settled = {("pools", "held", "ready", "a"): 2, ("pools", "free", "ready", "a"): 1}
        eventually(lambda: settled.items() <= scrape(port).items())
        scaler.fresh_round()
        metrics = scrape(port)
    expected = {
        ("pools", "held", "ready", "a"): 2,
        ("target_pools", "a"): 3,
        ("chips", "a"): 24,
        ("idle_chips", "a"): 8,
        ("chips", "b"): 0,
        ("requests", "a"): 0,
        ("wait_seconds_count", "a"): 1,
        ("failures_total", "stockout", "a"): 2,
        ("calls_total", "a", "create"): 4,
        ("calls_total", "a", "delete"): 2,
    }
    assert {key: metrics.get(key) for key in expected} == expected


@virtual
def test_it_is_unhealthy_after_five_minutes_without_a_round(fleet, sandbox, autoscale):
    fleet.up({})
    scaler = autoscale()
    with serving(scaler.monitor, "127.0.0.1", 0) as port, httpx2.Client(trust_env=False) as http:

        def health():
            return http.get(f"http://127.0.0.1:{port}/healthz", timeout=60).status_code

        scaler.fresh_round()
        assert health() == 200
        sandbox.gke.throttle(1)
        scaler.wake()
        eventually(lambda: scaler.errors)
        scaler.skew = 301
        assert (health(), scrape(port)["rounds_total", "error"] > 0) == (503, True)
        sandbox.gke.throttle(0)
        eventually(lambda: health() == 200)


def test_it_is_ready_only_after_a_good_round(fleet, sandbox, autoscale):
    fleet.up({})
    with sandbox.kube.down():
        scaler = autoscale()
        eventually(lambda: scaler.errors)
        assert [scaler.monitor.respond(path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
    eventually(lambda: scaler.monitor.respond("/readyz")[0] == 200)
