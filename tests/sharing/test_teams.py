"""Guarantees, caps and borrowing, on virtual time. A slice has 8 chips."""

import asyncio
from asyncio import sleep

import pytest

from tests.support.specs import demand, fixed
from tests.support.stage import staged
from tpu_pools import Elastic, LeaseTimeout, SpecError

TEAMS = {
    "research": {"namespaces": ["lab"], "guaranteed": {"v6e": 16}, "max": {"v6e": 32}},
    "evals": {"guaranteed": {"v6e": 16}},
}


async def fleet(stage, sets):
    await stage.up(sets, teams=TEAMS)
    stage.autoscale()
    return stage.client()


def waiting(stage, holder, team, set_name="a", **terms):
    return asyncio.ensure_future(
        stage.client().acquire(set_name, holder=holder, team=team, **terms)
    )


@staged
async def test_an_idle_guarantee_is_lent_and_given_back_when_its_owner_asks(stage):
    client = await fleet(stage, {"a": fixed(4, preemption={})})
    lent = [
        await client.acquire("a", holder=f"r{i}", team="research", priority=9) for i in range(4)
    ]
    use = {it.team: (it.used, it.borrowed) for it in (await client.status()).teams}
    assert use == {"research": (32, 16), "evals": (0, 0)}

    owner = await waiting(stage, "owner", "evals", slices=2)
    waiting(stage, "more", "evals")
    waiting(stage, "again", "research", priority=9)
    await sleep(900)
    assert (sum(lease.lost for lease in lent), owner.trouble) == (2, {})
    assert {"research", "evals"} <= {row.key for row in await client.usage()}


@staged
async def test_a_team_within_its_guarantee_loses_nothing_to_another(stage):
    client = await fleet(stage, {"a": fixed(2, preemption={})})
    gang = await client.acquire("a", holder="gang", team="research", slices=2)
    waiting(stage, "owner", "evals", priority=100)
    assert await gang.wait_for_trouble(900) == {}


@staged
async def test_a_guarantee_goes_before_a_borrowers_priority(stage):
    client = await fleet(stage, {"a": fixed(1)})
    first = await client.acquire("a", holder="first")
    borrower = waiting(stage, "borrower", None, priority=100)
    await sleep(5)
    owner = waiting(stage, "owner", "evals")
    await sleep(5)
    await first.release()
    await sleep(5)
    assert (owner.done(), borrower.done()) == (True, False)


@staged
async def test_an_ask_over_the_cap_buys_nothing_and_holds_nobody_up(stage):
    client = await fleet(stage, {"a": demand(0, 8), "b": demand(0, 8)})
    held = await client.acquire("b", holder="held", team="research", slices=4)
    over = waiting(stage, "over", "research", priority=9)
    await sleep(60)
    assert len(stage.pools()) == 4
    assert "over-cap" in [reason.kind for reason in await client.why("over")]
    await client.acquire("a", holder="other", timeout=60)
    await held.release()
    await asyncio.wait_for(over, 60)


@pytest.mark.parametrize("timeout", [0, 30])
@staged
async def test_twenty_racing_processes_never_pass_a_cap(stage, timeout):
    sets = {name: fixed(5) for name in "abcd"}
    await fleet(stage, sets)
    asks = [waiting(stage, f"j{i}", "research", "abcd"[i % 4], timeout=timeout) for i in range(20)]
    results = await asyncio.gather(*asks, return_exceptions=True)
    won = sum(not isinstance(result, LeaseTimeout) for result in results)
    assert won == 4 if timeout else won <= 4


@staged
async def test_an_elastic_request_is_granted_no_more_than_the_cap(stage):
    client = await fleet(stage, {"a": demand(0, 8)})
    request = await client.request("a", holder="job", team="research", scaling=Elastic(1, 8))
    await sleep(60)
    assert (await request.granted(), len(stage.pools())) == (4, 4)


@staged
async def test_pending_pods_buy_up_to_the_cap_and_a_team_beyond_it_is_reported(stage):
    client = await fleet(stage, {"a": demand(0, 8), "b": fixed(5, accelerator="v6e-4")})
    for index in range(12):
        stage.submit(f"p{index:02}", namespace="lab", nodeSelector={"tpu-pools/set": "a"})
    await sleep(10)
    status = await client.status()
    assert status.sets["a"].target == 4
    assert [(it.kind, len(it.pods)) for it in status.unplaced] == [("over-cap", 4)]
    for pool in stage.pools():
        stage.run_pod(pool, pool, namespace="lab")
    assert "team research has 52 v6e chips, and its max is 32" in await stage.warnings()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"team": "reserch"}, "no team 'reserch'; did you mean research"),
        ({"team": "research", "slices": 5}, "5 is 40 v6e chips, and team research has a max of 32"),
    ],
)
@staged
async def test_what_can_never_be_served_is_refused_at_once(stage, terms, message):
    client = await fleet(stage, {"a": demand(0, 8)})
    with pytest.raises(SpecError, match=message):
        await client.acquire("a", holder="job", **terms)


@staged
async def test_slices_that_a_job_only_says_it_runs_on_are_no_way_round_the_cap(stage):
    client = await fleet(stage, {"a": demand(0, 8)})
    await client.acquire("a", holder="held", team="research", slices=4)
    request = await client.request("a", holder="job", team="research", scaling=Elastic(2, 2))
    await request.decide(running=2)
    waiting(stage, "job", "research", slices=2)
    await sleep(60)
    assert len(stage.pools()) == 4


@staged
async def test_a_larger_slice_of_a_sets_earlier_shape_takes_no_team_past_its_cap(stage):
    teams = {"small": {"max": {"v6e": 8}}}
    await stage.up({"a": fixed(1, accelerator="v6e-16")}, teams=teams)
    await stage.up({"a": fixed(1, maxUnavailable=0)}, teams=teams)
    stage.autoscale()
    capped = waiting(stage, "capped", "small")
    await sleep(60)
    other = await stage.client().acquire("a", holder="other", timeout=60)
    assert not capped.done()

    await other.release()
    await stage.up({"a": fixed(1)}, teams=teams)
    await capped
    assert [it.used for it in (await stage.client().status()).teams if it.team == "small"] == [8]
