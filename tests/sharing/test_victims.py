"""Whom preemption may take, whom it takes first, and what it does when a victim stays."""

import json
from asyncio import sleep
from datetime import datetime, timedelta

import pytest

from tests.simulation.virtual_time import now
from tests.support.scenes import (
    GRACE,
    HAND_OVER,
    PREEMPTIBLE,
    RESERVED,
    Scene,
    aimed_at,
    noticed,
    running,
    team,
)
from tests.support.specs import demand, elastic, fixed, name, names
from tests.support.stage import staged, until
from tpu_pools import Elastic, LeaseTimeout

TERMINATION = 30
"""A pod's grace period."""


def keep_terminating(stage, stuck):
    """Evictions of this pod are accepted, and it stays. Returns the list of their times."""
    times, call = [], stage.world.call_kubernetes

    def answer(sender, method, path, *rest):
        if not path.endswith(f"/{stuck}/eviction") or stuck not in stage.kube.objects["pods"]:
            return call(sender, method, path, *rest)
        if not times:
            due = datetime.fromisoformat(stage.world.timestamp()) + timedelta(seconds=TERMINATION)
            amend(stage, stuck, deletionTimestamp=due.isoformat())
        times.append(now())
        return 201, {}

    stage.world.call_kubernetes = answer
    return times


def amend(stage, pod, **metadata):
    found = stage.kube.objects["pods"][pod]
    stage.kube.put("pods", found | {"metadata": found["metadata"] | metadata})


def run_replica(stage, index, job_set="train", namespace="default"):
    pod = f"{job_set}-{index}"
    stage.run_pod(pod, name("low", index), namespace)
    labels = {"jobset-name": job_set, "replicatedjob-name": "job", "job-index": str(index)}
    amend(stage, pod, labels={f"jobset.sigs.k8s.io/{key}": it for key, it in labels.items()})


def pods(stage):
    return set(stage.kube.objects["pods"])


async def filled_by_a_job(stage, least=0):
    sets = {
        "a": demand(0, 4, priority=10, **RESERVED),
        "low": elastic(least, 4, job={"name": "train"}, **RESERVED, **PREEMPTIBLE),
    }
    return await running(stage, sets, reserved=4)


@pytest.mark.parametrize(
    ("urgent_in", "spare"),
    [("a", 0), ("a", 1), ("b", 0)],
    ids=["in its set", "beside an idle pool", "from another set"],
)
@staged
async def test_a_team_at_its_cap_preempts_its_own_job(stage, urgent_in, spare):
    sets = {"a": demand(0, 8, spare, **PREEMPTIBLE), "b": demand(0, 8)}
    scene = await running(stage, sets, teams={"lab": team(cap=2)})
    leases = [*await scene.hold_each(2, team="lab"), await scene.hold("guest", priority=-1)]
    urgent = await scene.ask("urgent", urgent_in, team="lab", priority=100)
    await sleep(GRACE - 3)
    assert (noticed(leases), urgent.done()) == (["a1"], False)
    await scene.won(urgent)
    await sleep(0.1)  # The two hear of the same grant pass, in either order.
    assert [lease.lost for lease in leases] == [False, True, False]


@staged
async def test_a_team_at_its_cap_does_not_preempt_an_equal(stage):
    scene = await running(stage, {"a": demand(0, 8, **PREEMPTIBLE)}, teams={"lab": team(cap=1)})
    lease = await scene.hold("first", team="lab")
    await scene.ask("second", team="lab")
    assert await lease.wait_for_trouble(60) == {}
    assert "over-cap" in await scene.why("second")


@staged
async def test_a_youngest_job_that_is_too_small_does_not_shield_its_team(stage):
    teams = {"blue": team(3), "red": team(2)}
    scene = await running(stage, {"a": fixed(5, **PREEMPTIBLE)}, teams=teams)
    sizes = {"old": 2, "middle": 2, "young": 1}
    blue = [await scene.hold(holder, slices=n, team="blue") for holder, n in sizes.items()]
    await scene.won(await scene.ask("owner", slices=2, team="red"), GRACE + 5)
    assert noticed(blue) == ["middle"]


@staged
async def test_a_gang_that_borrows_goes_whole_though_its_team_falls_below_its_guarantee(stage):
    teams = {"blue": team(10), "red": team(10)}
    scene = await running(stage, {"a": fixed(20, **PREEMPTIBLE)}, teams=teams)
    gang = await scene.hold("gang", slices=12, team="blue")
    own = await scene.hold("own", slices=8, team="red")
    more = await scene.won(await scene.ask("more", slices=2, team="red"), GRACE + 5)
    assert (gang.pools, noticed([gang, own])) == ([], ["gang"])

    await gang.release()
    await scene.ask("gang", slices=12, team="blue", priority=100)
    assert (await more.wait_for_trouble(60), own.trouble) == ({}, {})


@pytest.mark.parametrize("small_is_of", ["blue", None])
@staged
async def test_victims_that_leave_their_team_its_guarantee_come_first(stage, small_is_of):
    teams = {"blue": team(3 if small_is_of else 2), "red": team(1)}
    scene = await running(stage, {"a": fixed(4, **PREEMPTIBLE)}, teams=teams)
    small = await scene.hold("small", team=small_is_of, priority=5)
    gang = await scene.hold("gang", slices=3, team="blue")
    await scene.ask("owner", team="red")
    assert noticed([small, gang]) == ["small"]


@staged
async def test_a_guarantee_preempts_for_no_more_than_itself(stage):
    scene = await running(stage, {"a": fixed(4, **PREEMPTIBLE)}, teams={"lab": team(2)})
    guests = await scene.hold_each(4)
    first = await scene.ask("first", slices=2, team="lab")
    await scene.ask("second", slices=2, team="lab")
    await scene.won(first, GRACE + 5)
    await sleep(10)
    assert noticed(guests) == ["a2", "a3"]


@pytest.mark.parametrize(
    ("held_by", "asked_by"),
    [
        pytest.param("blue", "red", id="a team within its guarantee"),
        pytest.param(None, "lab", id="a borrower, for one of another team"),
    ],
)
@staged
async def test_priority_alone_does_not_preempt_another_team_and_why_says_so(
    stage, held_by, asked_by
):
    teams = {"blue": team(1), "red": team(1), "lab": {}}
    scene = await running(stage, {"a": fixed(1, **PREEMPTIBLE)}, teams=teams)
    lease = await scene.hold("held", team=held_by)
    urgent = await scene.ask("urgent", team=asked_by, priority=100, timeout=60)
    assert "no-victims" in await scene.why("urgent")
    with pytest.raises(LeaseTimeout, match="preempt") as caught:
        await urgent
    assert "no-victims" in [reason.kind for reason in caught.value.reasons]
    assert lease.trouble == {}


@staged
async def test_a_higher_set_does_not_take_another_teams_guarantee(stage):
    sets = {
        "a": demand(0, 1, priority=10, **RESERVED),
        "b": demand(0, 1, **RESERVED, **PREEMPTIBLE),
    }
    scene = await running(stage, sets, reserved=1, teams={"lab": team(1)})
    lease = await scene.hold("owner", "b", team="lab")
    await scene.ask("guest", priority=100)
    await sleep(60)
    assert not lease.reclaimed


@staged
async def test_a_job_gets_its_notice_as_soon_as_it_is_past_its_minimum_runtime(stage):
    scene = await running(stage, {"a": fixed(1, preemption={"minRuntime": "100s"})})
    began, lease = now(), await scene.hold("low")
    await scene.ask("urgent", priority=100)
    await until(lambda: lease.reclaimed)
    assert 99 <= now() - began < 105


@staged
async def test_one_behind_a_head_with_too_few_victims_preempts_when_its_patience_ends(stage):
    scene = await running(stage, {"a": fixed(2, **PREEMPTIBLE)}, limits={"patience": "1m"})
    await scene.hold("high", priority=100)
    low, began = await scene.hold("low"), now()
    await scene.ask("head", slices=2, priority=50)
    await scene.ask("behind", priority=40)
    await until(lambda: low.reclaimed)
    assert 59 <= now() - began < 65


@staged
async def test_victims_are_gathered_from_all_the_sets_of_a_reservation(stage):
    low = demand(0, 1, **RESERVED, **PREEMPTIBLE)
    sets = {"a": demand(0, 1, accelerator="v6e-16", **RESERVED), "b": low, "c": low}
    scene = await running(stage, sets, reserved=2)
    leases = [await scene.hold("one", "b"), await scene.hold("two", "c")]
    urgent = await scene.ask("urgent", priority=100)
    assert "reclaiming" in await scene.why("urgent")
    await scene.won(urgent, GRACE + HAND_OVER)
    assert noticed(leases) == ["one", "two"]


@pytest.mark.parametrize(("slices", "victims"), [(1, ["b2"]), (2, [])])
@staged
async def test_no_set_is_preempted_below_its_minimum(stage, slices, victims):
    sets = {
        "a": demand(0, 2, priority=10, **RESERVED),
        "b": demand(2, 3, **RESERVED, **PREEMPTIBLE),
    }
    scene = await running(stage, sets, reserved=3)
    leases = await scene.hold_each(3, "b")
    urgent = await scene.ask("urgent", slices=slices)
    await sleep(GRACE + HAND_OVER)
    assert (noticed(leases), urgent.done()) == (victims, bool(victims))


@staged
async def test_a_victim_whose_pod_stays_is_named_and_another_is_chosen(stage):
    scene = await running(stage, {"a": fixed(2, **PREEMPTIBLE)})
    old, young = await scene.hold_each(2)
    stage.run_pod("wedged", *young.pools, **aimed_at(young.holder))
    evictions = keep_terminating(stage, "wedged")
    urgent = await scene.ask("urgent", priority=100)
    await until(lambda: evictions)
    await sleep(TERMINATION + 55)
    assert (len(evictions) <= 3, noticed([old, young])) == (True, [young.holder])

    await sleep(10)
    assert old.reclaimed
    assert "default/wedged" in await stage.warnings()
    await scene.won(urgent, GRACE + 5)
    await sleep(120)
    assert (old.lost, len(evictions) <= 5) == (True, True)


@staged
async def test_another_victim_is_chosen_for_a_reservations_chips_too(stage):
    sets = {"a": demand(0, 1, priority=1, **RESERVED), "b": demand(0, 2, **RESERVED, **PREEMPTIBLE)}
    scene = await running(stage, sets, reserved=2)
    old, young = await scene.hold_each(2, "b")
    stage.run_pod("wedged", *young.pools, **aimed_at(young.holder))
    evictions = keep_terminating(stage, "wedged")
    await scene.won(await scene.ask("urgent"), 2 * GRACE + TERMINATION + 60 + HAND_OVER)
    assert (old.lost, 1 <= len(evictions) <= 5, pods(stage)) == (True, True, {"wedged"})


@staged
async def test_with_no_other_victim_the_waiter_is_told_of_the_pod_and_runs_once_it_goes(stage):
    scene = await running(stage, {"a": fixed(1, **PREEMPTIBLE)})
    stage.run_pod("wedged", *(await scene.hold("low")).pools, **aimed_at("low"))
    evictions = keep_terminating(stage, "wedged")
    urgent = await scene.ask("urgent", priority=100)
    await sleep(GRACE + TERMINATION + 120)
    assert 1 <= len(evictions) <= 5
    why = {reason.kind: reason.message for reason in await scene.client.why("urgent")}
    assert "default/wedged" in why["victim-stuck"]
    assert "reclaiming" not in why

    stage.kube.drop("pods", "wedged")
    await scene.won(urgent, within=5)
    assert "wedged" not in await stage.warnings()


@pytest.mark.parametrize("is_elastic", [True, False], ids=["elastic", "a gang"])
@staged
async def test_a_leased_set_with_a_job_loses_its_highest_replicas(stage, is_elastic):
    scene = await filled_by_a_job(stage)
    if is_elastic:
        await scene.jobs.request("low", holder="train", scaling=Elastic(1, 4))
    lease = await scene.hold("train", "low", slices=4)
    await scene.won(await scene.ask("urgent", slices=2), GRACE + HAND_OVER)
    assert stage.pools() == names("low", 0, 1) | names("a", 0, 1)
    assert (lease.reclaimed, set(lease.pools)) == (True, names("low", 0, 1))


@staged
async def test_so_does_one_that_only_its_own_pods_hold_and_it_gets_them_back(stage):
    scene = await filled_by_a_job(stage)
    for index in range(4):
        run_replica(stage, index)
    urgent = await scene.ask("urgent", slices=2)
    await sleep(GRACE - 5)
    assert len(pods(stage)) == 4
    lease = await scene.won(urgent, 5 + HAND_OVER)
    assert pods(stage) == {"train-0", "train-1"}
    assert stage.pools() == names("low", 0, 1) | names("a", 0, 1)
    await scene.release_in_turn([lease])
    assert stage.pools() == names("low", *range(4))


@staged
async def test_a_replicas_pod_that_stays_is_named_too(stage):
    scene = await filled_by_a_job(stage)
    for index in range(4):
        run_replica(stage, index)
    evictions = keep_terminating(stage, "train-3")
    await scene.ask("urgent")
    await sleep(GRACE + TERMINATION + 70)
    assert 1 <= len(evictions) <= 3
    assert "default/train-3" in await stage.warnings()
    assert "victim-stuck" in await scene.why("urgent")


@staged
async def test_a_set_with_a_job_keeps_its_minimum_of_replicas(stage):
    scene = await filled_by_a_job(stage, least=3)
    for index in range(4):
        run_replica(stage, index)
    await scene.ask("urgent", slices=2)
    await sleep(GRACE + HAND_OVER)
    assert (len(pods(stage)), stage.sent("DELETE")) == (4, [])


@pytest.mark.parametrize("stranger", ["a bare pod", "another JobSet", "another namespace"])
@staged
async def test_a_strangers_pod_on_a_set_with_a_job_is_no_victim(stage, stranger):
    scene = await filled_by_a_job(stage)
    for index in range(3):
        run_replica(stage, index)
    if stranger == "a bare pod":
        stage.run_pod("bare", name("low", 3))
    elif stranger == "another JobSet":
        run_replica(stage, 3, job_set="other")
    else:
        run_replica(stage, 3, namespace="lab")
    urgent = await scene.ask("urgent", slices=4)
    await sleep(GRACE + HAND_OVER)
    assert (len(pods(stage)), stage.sent("DELETE"), urgent.done()) == (4, [], False)


@staged
async def test_a_teammates_grant_does_not_make_a_borrower_of_a_winner(stage):
    sets = {"a": fixed(1, **PREEMPTIBLE), "b": fixed(1)}
    scene = await running(stage, sets, teams={"blue": team(guaranteed=1)})
    guest = await scene.hold("guest", priority=9)
    winner = await scene.ask("winner", team="blue")
    teammate = await scene.ask("teammate", "b", team="blue")
    assert (guest.reclaimed, teammate.done()) == (True, False)
    assert [(await scene.won(it)).holder for it in (winner, teammate)] == ["winner", "teammate"]


@staged
async def test_a_raised_minimum_preempts_the_most_urgent_job_of_a_higher_set(stage):
    higher = demand(0, 2, priority=9, **RESERVED, **PREEMPTIBLE)
    scene = await running(stage, {"a": higher, "b": fixed(0, **RESERVED)}, reserved=2)
    leases = await scene.hold_each(2, priority=100)
    keys = {"reservations": {"res": {"name": "res"}}, "wait": False}
    await stage.up({"a": higher, "b": fixed(1, **RESERVED)}, **keys)
    await sleep(GRACE + HAND_OVER)
    assert ([it.lost for it in leases], sorted(it[0] for it in stage.pools())) == (
        [False, True],
        ["a", "b"],
    )


@staged
async def test_an_elastic_job_is_not_told_to_shrink_for_a_gang_that_cannot_fit_beside_its_least(
    stage,
):
    sets = {"a": demand(0, 3, **RESERVED, **PREEMPTIBLE), "b": demand(0, 3, priority=1, **RESERVED)}
    keys = {"teams": {"red": team(guaranteed=2)}, "limits": {"patience": 60}}
    scene = await running(stage, sets, reserved=3, **keys)
    request = await scene.jobs.request("a", holder="job", team="red", scaling=Elastic(2, 3))
    await scene.hold("job", slices=3, team="red")
    await scene.ask("gang", "b", slices=2)
    await sleep(90)
    assert ((await scene.why("gang"))[0], await request.granted()) == ("out-of-patience", 3)


@staged
async def test_a_hold_that_another_clock_has_dated_ahead_is_a_victim_at_once(stage):
    await stage.up({"a": fixed(1, preemption={"grace": 0})})
    await stage.client().acquire("a", holder="low")
    stored = stage.kube.objects["leases"][lease := f"pool-{name('a', 0)}"]
    state = json.loads(stored["metadata"]["annotations"]["tpu-pools/state"])
    state["use"]["hold"]["since"] += 2
    stage.overwrite(lease, state)
    stage.autoscale()
    scene = Scene(stage)
    assert (await scene.won(scene.start("urgent", priority=1), 10)).pools == [name("a", 0)]


@staged
async def test_in_a_set_with_a_job_a_teams_own_lease_does_not_go_with_a_borrowers(stage):
    sets = {"a": fixed(2, job={"name": "train"}, **PREEMPTIBLE)}
    scene = await running(stage, sets, teams={"lab": team(2)})
    guest, own = await scene.hold("guest", priority=2), await scene.hold("own", team="lab")
    assert (guest.pools, own.pools) == ([name("a", 0)], [name("a", 1)])
    await scene.won(await scene.ask("second", team="lab"), within=GRACE + HAND_OVER)
    assert (guest.lost, own.trouble) == (True, {})
