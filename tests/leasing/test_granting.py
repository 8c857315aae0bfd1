"""Jobs only ask, and rounds grant."""

from asyncio import ensure_future, gather, sleep
from collections import Counter

import pytest

from tests.simulation.referee import EPOCH, holder_of
from tests.simulation.virtual_time import now
from tests.support.specs import demand, fixed, name, names
from tests.support.stage import staged, until
from tpu_pools import (
    Elastic,
    FleetError,
    LeaseCancelled,
    LeaseTimeout,
    PermissionDenied,
    Unavailable,
)

POOL = name("a", 0)


def job(stage):
    return stage.client(stage.process("job"))


def writes_to_asks(stage, since):
    """By holder, the writes that were not renewals."""
    events = (it for it in stage.kube.events["asks"] if it[0] > since and it[2] and it[3])
    return Counter(
        new["spec"]["holderIdentity"] for *_, old, new in events if old["spec"] == new["spec"]
    )


@staged
async def test_with_only_its_role_a_job_says_that_no_round_answers_and_waits_for_one(stage, caplog):
    await stage.up({"a": fixed(1)})
    with pytest.raises(LeaseTimeout, match="no round has seen the ask"):
        await job(stage).acquire("a", holder="hasty", timeout=0)
    waiting = ensure_future(job(stage).acquire("a", holder="job"))
    await sleep(600)
    assert (waiting.done(), stage.holders()) == (False, {})
    assert sum("no autoscaler answers" in line for line in caplog.messages) == 2
    stage.autoscale()
    assert (await waiting).pools == [POOL]


@staged
async def test_while_no_round_runs_leases_go_on_and_none_expires(stage):
    await stage.up({"a": fixed(2)})
    autoscaler = stage.autoscale()
    living = await job(stage).acquire("a", holder="living")
    await (await job(stage).acquire("a", holder="dead")).detach()
    autoscaler.stop()
    await sleep(3600)
    assert (living.unconfirmed, living.lost, len(stage.holders())) == (False, False, 2)
    stage.autoscale()
    await sleep(62)
    assert stage.holders() == {POOL: "living"}


@staged
async def test_closing_a_client_ends_its_renewals_and_its_waits(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    client = job(stage)
    await client.acquire("a", holder="holding")
    waiting = ensure_future(client.acquire("a", holder="waiting"))
    await sleep(1)
    await client.aclose()
    with pytest.raises(FleetError, match="is closed"):
        await waiting
    await sleep(300)
    assert stage.holders() == {}


@staged
async def test_a_job_that_asks_after_its_autoscaler_was_killed_is_told_that_nobody_has_seen_it(
    stage,
):
    await stage.up({"a": demand(0, 1)})
    stage.autoscale(process := stage.process("autoscaler"))
    await sleep(30)
    process.crashed.set()
    await sleep(10)
    waiting = ensure_future(job(stage).acquire("a", holder="job"))
    await sleep(1)
    said = [reason.message for reason in await job(stage).why("job")]
    assert (said[0], waiting.done()) == ("no round has seen the ask yet", False)
    assert "not yet accepted by GKE" not in said


@staged
async def test_a_grant_waits_neither_for_the_poll_nor_for_gke_nor_for_a_dead_turn(stage):
    await stage.up({"a": fixed(1)}, limits={"poll": 30})
    writer = stage.kube.objects["leases"]["writer"]
    stage.kube.put("leases", writer | {"spec": writer["spec"] | {"holderIdentity": "dead"}})
    process = stage.process("autoscaler")
    process.read = lambda *_: stage.world.never.wait()
    stage.autoscale(process)
    await sleep(1)
    began = now()
    assert (await job(stage).acquire("a", holder="job")).pools == [POOL]
    assert now() - began < 0.1


@pytest.mark.parametrize("writes", range(1, 6))
@staged
async def test_a_replica_that_is_killed_in_its_pass_costs_a_gang_ten_seconds(stage, writes):
    await stage.up({"a": fixed(2)})
    stage.autoscale(first := stage.process("autoscaler"))
    await sleep(5)
    send, sent = first.send, []

    async def dying(method, *rest):
        sent.extend([method] * (method != "GET"))
        if len(sent) > writes:
            first.crashed.set()
        return await send(method, *rest)

    first.send, began = dying, now()
    waiting = ensure_future(job(stage).acquire("a", holder="job", slices=2))
    await first.crashed.wait()
    stage.autoscale()
    assert set((await waiting).pools) == stage.holders().keys() == names("a", 0, 1)
    assert now() - began < 12
    told = Counter(event.kind for event in await job(stage).history("job"))
    assert told["leased"] - told["released"] == 2


@staged
async def test_a_script_that_is_unsure_of_its_release_answers_nobody_from_its_old_view(stage):
    await stage.up({"a": fixed(1), "b": demand(0, 1)})
    unsure = stage.process("script")
    send = unsure.send

    async def losing_the_release(method, path, params, body):
        reply = await send(method, path, params, body)
        if path.endswith("/granter") and not holder_of(stage.kube.objects["leases"]["granter"]):
            raise Unavailable("the connection broke")
        return reply

    unsure.send = losing_the_release
    for kind, seconds in {"asks": 1, "leases": 8, "nodes": 8}.items():
        unsure.delay_watches(kind, seconds)
    waiting = ensure_future(stage.client(unsure).acquire("b", holder="waiter"))
    await sleep(1)
    lease = await stage.client().acquire("a", holder="job")
    await sleep(30)
    assert (lease.pools, lease.trouble, waiting.done()) == ([POOL], {}, False)


@staged
async def test_a_script_grants_for_itself_soon_after_its_autoscaler_has_died(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale(process := stage.process("autoscaler"))
    await sleep(30)
    process.crashed.set()
    assert (await stage.client().acquire("a", holder="job", timeout=5)).pools == [POOL]


@pytest.mark.parametrize("forgery", ["answer", "has", "since", "restore"])
@staged
async def test_a_round_believes_nothing_that_an_ask_says_of_itself(stage, forgery):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    lease = await job(stage).acquire("a", holder="honest")
    first = ensure_future(job(stage).acquire("a", holder="first"))
    await sleep(5)
    process = stage.process("job")
    forger = ensure_future(stage.client(process).acquire("a", holder="forger"))
    await sleep(1)
    process.crashed.set()
    ask = stage.stored(called := stage.ask_of("forger"))
    answer = ask["answer"] | {"served": True, "groups": [[[2], [POOL]]]}
    forged = {"answer": answer, "has": [POOL], "since": 1.0, "restore": EPOCH + now()}[forgery]
    stage.overwrite(called, ask | {"restored_at" if forgery == "restore" else forgery: forged})
    await sleep(5)
    assert (stage.holders(), lease.lost, stage.fences(POOL)) == (
        {POOL: "honest"},
        False,
        {"honest"},
    )
    assert stage.stored(called)["answer"]["groups"] == []
    await lease.release()
    await sleep(1)
    assert (first.result().pools, forger.done()) == ([POOL], False)


@staged
async def test_a_hand_over_writes_only_to_the_asks_whose_answer_changes_in_kind(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    client = job(stage)
    lease, waits = await client.acquire("a", holder="running"), []
    for place in range(200):
        waits.append(ensure_future(client.acquire("a", holder=f"job-{place}")))
        await sleep(0.05)
    await sleep(2)
    version = stage.kube.version
    await lease.release()
    await sleep(2)
    assert [each.done() for each in waits] == [True] + [False] * 199
    # The winner, the new head of the line, and the one that is now among the first five.
    assert writes_to_asks(stage, version) == dict.fromkeys(
        ["running", "job-0", "job-1", "job-5"], 1
    )


@staged
async def test_each_job_costs_the_same_requests_however_many_compete(stage):
    async def cost(jobs):
        async def run(holder):
            async with client.acquire("a", holder=holder):
                await sleep(0.1)

        client = stage.client(process := stage.process("job"))
        scaler.requests.clear()
        await gather(*(run(f"job-{jobs}-{number}") for number in range(jobs)))
        return process.requests.total() / jobs, scaler.requests.total() / jobs

    await stage.up({"a": fixed(10)})
    stage.autoscale(scaler := stage.process("autoscaler"))
    await sleep(5)
    (few, for_few), (many, for_many) = await cost(50), await cost(300)
    assert many <= few < 4
    assert for_many < 1.2 * for_few < 16


@staged
async def test_2000_waiters_of_one_client_neither_cost_it_its_lease_nor_hold_up_its_renewals(stage):
    await stage.up({"a": fixed(1)}, teams={"lab": {"max": {"v6e": 800}}})
    client = stage.client(process := stage.process("job"))
    stage.autoscale(scaler := stage.process("autoscaler"))
    lease = await client.acquire("a", holder="running", team="lab", duration=3)
    scaler.limit_connections(64, latency=0.5)  # A pass takes no virtual time by itself.
    process.limit_connections(12, latency=0.05)
    waits = [ensure_future(client.acquire("a", holder=f"job-{i}", team="lab")) for i in range(2000)]
    while len(stage.kube.objects["asks"]) <= 2000:
        assert (lease.unconfirmed, lease.lost) == (False, False)
        await sleep(0.5)
    assert (stage.holders(), any(each.done() for each in waits)) == ({POOL: "running"}, False)


@pytest.mark.parametrize("order", ["cancel", "release"])
@staged
async def test_an_operator_ends_the_long_request_of_a_script_that_was_killed(stage, order):
    await stage.up({"a": demand(0, 2, ttlAfterFinished=0)})
    stage.autoscale()
    client = stage.client(process := stage.process("job"))
    await client.request("a", holder="sweep", scaling=Elastic(1, 2), duration=600_000)
    await until(lambda: len(stage.pools()) == 2)
    process.crashed.set()
    assert await getattr(stage.client(), order)("a", holder="sweep") in (True, [])
    await sleep(60)
    assert stage.pools() == set()


@staged
async def test_a_living_requester_hears_that_it_was_cancelled(stage):
    await stage.up({"a": fixed(1)})
    request = await stage.client().request("a", holder="sweep", scaling=Elastic(1, 2))
    assert await stage.client().cancel("a", holder="sweep")
    await sleep(1)
    with pytest.raises(LeaseCancelled, match="ended the wait"):
        await request.granted()


@staged
async def test_a_waiter_that_dies_is_not_granted_a_pool_for_its_whole_duration(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale()
    lease = await job(stage).acquire("a", holder="running", duration="1h")
    process = stage.process("job")
    dying = ensure_future(stage.client(process).acquire("a", holder="dead", duration="24h"))
    await sleep(1)
    process.crashed.set()
    await lease.release()
    assert (await job(stage).acquire("a", holder="next", timeout=181)).pools == [POOL]
    assert not dying.done()


@staged
async def test_a_namesake_that_gives_up_waiting_leaves_the_holder_its_lease(stage):
    await stage.up({"a": fixed(2)})
    stage.autoscale()
    lease = await job(stage).acquire("a", holder="job")
    await job(stage).acquire("a", holder="other")
    with pytest.raises(LeaseTimeout):
        await job(stage).acquire("a", holder="job", slices=2, timeout=5)
    await sleep(600)
    assert (lease.pools, lease.unconfirmed, stage.holders()[POOL]) == ([POOL], False, "job")


@staged
async def test_a_holder_that_releases_and_asks_again_goes_to_the_back_of_the_line(stage):
    await stage.up({"a": fixed(1)})
    autoscaler = stage.autoscale()
    lease = await job(stage).acquire("a", holder="greedy")
    patient = ensure_future(job(stage).acquire("a", holder="patient"))
    await sleep(2)
    autoscaler.stop()
    await lease.release()
    again = ensure_future(job(stage).acquire("a", holder="greedy"))
    await sleep(2)
    stage.autoscale()
    await sleep(2)
    assert (patient.result().pools, again.done()) == ([POOL], False)


@staged
async def test_with_the_job_role_status_and_why_answer_from_what_rounds_have_written(stage):
    await stage.up({"a": demand(1, 3)})
    stage.run_pod("train", POOL)
    stage.gke.hang_next_creates(1)
    stage.submit("pending", nodeSelector={"tpu-pools/set": "a"})
    stage.submit("too", nodeSelector={"tpu-pools/set": "a"})
    stage.autoscale()
    await sleep(5)
    whole, partial = [(await it.status()).sets["a"] for it in (stage.client(), job(stage))]
    assert (partial.target, partial.held, partial.pools) == (2, 1, whole.pools)
    assert [it.message for it in await job(stage).why(POOL)] == ["it is kept by pod default/train"]
    with pytest.raises(PermissionDenied, match="kubectl describe pod"):
        await job(stage).why("default/pending")


@staged
async def test_one_failure_to_keep_the_history_costs_no_later_hold(stage):
    await stage.up({"a": fixed(1)})
    stage.autoscale(process := stage.process("autoscaler"))
    client, holders = job(stage), [f"job-{index}" for index in range(6)]
    process.refusals["PUT", "configmaps"] = 403
    for holder in holders:
        async with client.acquire("a", holder=holder):
            await sleep(1)
        process.refusals.clear()
    await sleep(120)
    history = await stage.client().history()
    assert [it.holder for it in history if it.kind == "leased"] == holders


@staged
async def test_a_fleets_lease_duration_that_is_too_long_for_an_ask_still_lets_jobs_acquire(stage):
    await stage.up({"a": fixed(1)}, limits={"leaseDuration": "200h"})
    assert (await stage.client().acquire("a", holder="job")).pools == [POOL]


@pytest.mark.parametrize("turns", range(4))
@staged
async def test_a_wait_that_is_cancelled_just_as_news_comes_still_ends(stage, turns):
    await stage.up({"a": fixed(1)})
    lease = await stage.client().acquire("a", holder="job")
    waiting = ensure_future(lease.wait_for_trouble())
    await sleep(1)
    lease._handle.notify()
    for _ in range(turns):
        await sleep(0)
    waiting.cancel()
    await sleep(1)
    assert waiting.cancelled()


@staged
async def test_a_round_that_is_ahead_of_the_pass_buys_nothing_that_a_release_frees(stage):
    await stage.up({"a": demand(1, 2)})
    provisioner = stage.process("autoscaler").provisioner
    provisioner.granting._is_autoscaler = True
    first = ensure_future(job(stage).acquire("a", holder="first"))
    await sleep(1)
    await provisioner.granting._pass(None)
    ends = [(await first).release(), job(stage).acquire("a", holder="second")]
    both = gather(*map(ensure_future, ends))
    await sleep(1)
    await provisioner.round()
    assert stage.sent() == [POOL]
    assert (await both)[1].pools == [POOL]
