"""One line for the fleet: who is next, who may pass, and who is not in the way."""

import asyncio
from asyncio import sleep

import pytest

from tests.simulation.referee import FENCE, capacity_of
from tests.simulation.virtual_time import now
from tests.support.scenes import (
    GRACE,
    HAND_OVER,
    PREEMPTIBLE,
    RESERVED,
    aimed_at,
    noticed,
    running,
    scheduled,
    served,
    team,
)
from tests.support.specs import ZONE, demand, elastic, fixed, name, names
from tests.support.stage import staged
from tpu_pools import Elastic, Fixed, LeaseTimeout

SHARING = {"a": demand(0, 4, **RESERVED), "b": demand(0, 4, **RESERVED)}


def submit(stage, set_name, count):
    for index in range(count):
        stage.submit(f"pod{index}", nodeSelector={"tpu-pools/set": set_name})


def fence_of(stage, pool):
    """The values of the fence's label and of its taint, on which the pool's nodes must agree."""
    found = set()
    for node in map(stage.kube.objects["nodes"].get, stage.world.nodes_of(pool)):
        taints = {taint["key"]: taint.get("value") for taint in node["spec"]["taints"]}
        found.add((node["metadata"]["labels"].get(FENCE), taints.get(FENCE)))
    [fence] = found
    return fence


async def schedule_early(stage, *holders):
    """The scheduler, for jobs that submit pods from a static template before they have a lease."""
    while True:
        for pool in sorted(stage.pools() - set(stage.kube.objects["pods"])):
            label, taint = fence_of(stage, pool)
            if label in holders and taint in (label, None):
                stage.run_pod(pool, pool, **aimed_at(label))
        await sleep(1)


@staged
async def test_a_minimum_goes_before_the_most_urgent_ask(stage):
    sets = {
        "a": demand(0, 4, priority=10, **RESERVED),
        "b": scheduled(demand(0, 1, **RESERVED), min=1, **{"from": "08:01"}),
    }
    scene = await running(stage, sets, reserved=2, teams={"lab": team(2)})
    first, second = await scene.hold_each(2)
    urgent = await scene.ask("urgent", team="lab", priority=100)
    await sleep(65 - now())
    await scene.release_in_turn([first])
    assert (stage.pools(), urgent.done()) == ({*second.pools, name("b", 0)}, False)


@staged
async def test_a_guarantee_is_next_though_guests_keep_another_set_busy(stage):
    scene = await running(stage, SHARING, reserved=4, teams={"lab": team(2)})
    guests = await scene.hold_each(4, "b")
    others = [await scene.ask("earlier", "b")]
    owner = await scene.ask("owner", slices=2, team="lab")
    others.append(await scene.ask("later", "b"))
    await scene.release_in_turn(guests[:2])
    assert served([owner, *others]) == ["owner"]
    await scene.release_in_turn(guests[2:3])
    assert served(others) == ["earlier"]


@staged
async def test_a_guarantee_preempts_the_guests_of_another_set(stage):
    sets = SHARING | {"b": demand(0, 4, **RESERVED, **PREEMPTIBLE)}
    scene = await running(stage, sets, reserved=4, teams={"lab": team(2)})
    guests = await scene.hold_each(4, "b")
    guest = await scene.ask("guest", "b")
    await scene.won(await scene.ask("owner", slices=2, team="lab"), GRACE + HAND_OVER)
    assert (noticed(guests), guest.done()) == (["b2", "b3"], False)


@pytest.mark.parametrize("others_in", ["a", "b"])
@staged
async def test_a_gang_is_not_passed_for_the_room_under_its_teams_cap(stage, others_in):
    sets = {"a": demand(0, 8), "b": demand(0, 8)}
    scene = await running(stage, sets, teams={"lab": team(cap=4)})
    held = await scene.hold_each(2, others_in, team="lab")
    gang = await scene.ask("gang", slices=4, team="lab")
    later = await scene.ask("later", others_in, team="lab")
    await scene.hold("of-another-team", others_in)
    await scene.release_in_turn(held)
    assert served([gang, later]) == ["gang"]
    await gang.result().release()
    await scene.won(later)


@staged
async def test_a_borrower_is_told_that_guarantees_keep_it_waiting(stage):
    scene = await running(stage, {"a": fixed(2)}, teams={"lab": team(2)})
    for index in range(8):
        scene.run(f"owner{index}", team="lab", lasts=25 + index)
    await sleep(3)
    gang = await scene.ask("gang", slices=2, priority=100, timeout=60)
    assert "borrowing" in await scene.why("gang")
    with pytest.raises(LeaseTimeout, match="guarantee") as caught:
        await gang
    kinds = [reason.kind for reason in caught.value.reasons]
    assert "borrowing" in kinds
    assert kinds[0] != "set-full"


@staged
async def test_a_borrowers_gang_takes_nothing_from_its_teams_guarantee(stage):
    scene = await running(stage, {"a": fixed(3)}, teams={"lab": team(2)})
    guests = await scene.hold_each(3)
    asks = [
        await scene.ask("guest"),
        await scene.ask("gang", slices=3, team="lab"),
        await scene.ask("small", team="lab"),
    ]
    await scene.release_in_turn(guests[:1])
    assert served(asks) == ["small"]


@staged
async def test_a_pins_floor_is_not_passed_by_later_leases(stage):
    scene = await running(stage, SHARING, reserved=2)
    held = await scene.hold_each(2, "b")
    await scene.client.create_pools_to("a", 2, wait=False)
    await sleep(3)
    later = await scene.ask("later", "b")
    await scene.release_in_turn(held)
    assert (stage.pools(), later.done()) == (names("a", 0, 1), False)
    await scene.client.unpin("a")
    await scene.won(later)


@pytest.mark.parametrize("terms", [{}, {"team": "lab"}], ids=["older", "guaranteed"])
@staged
async def test_a_pins_floor_is_no_minimum_and_waits_its_turn(stage, terms):
    scene = await running(stage, SHARING, reserved=1, teams={"lab": team(1)})
    held = await scene.hold("held", "b")
    ahead = await scene.ask("ahead", "b", **terms)
    await scene.client.create_pools_to("a", 1, wait=False)
    await scene.release_in_turn([held])
    assert (served([ahead]), stage.pools()) == (["ahead"], names("b", 0))


@staged
async def test_a_request_and_its_acquire_count_once(stage):
    scene = await running(stage, {"a": demand(0, 8)}, teams={"lab": team(cap=3)})
    await scene.jobs.request("a", holder="job", team="lab", scaling=Fixed(2))
    await scene.hold("job", slices=2, team="lab")
    await scene.hold("other", team="lab")
    assert len(stage.sent("POST")) == 3


@staged
async def test_an_acquire_has_the_age_of_its_request(stage):
    scene = await running(stage, {"a": fixed(1)})
    held = await scene.hold("held")
    await scene.jobs.request("a", holder="requested", scaling=Fixed(1))
    await sleep(3)
    asks = [await scene.ask("between"), await scene.ask("requested")]
    await scene.release_in_turn([held])
    assert served(asks) == ["requested"]


@pytest.mark.parametrize(
    "greedy",
    [demand(0, 2, spare=2, priority=10, **RESERVED), elastic(0, 2, priority=10, **RESERVED)],
    ids=["spares", "an elastic set"],
)
@staged
async def test_what_a_higher_set_would_merely_like_neither_blocks_nor_preempts(stage, greedy):
    sets = {"a": greedy, "b": demand(0, 2, **RESERVED, **PREEMPTIBLE)}
    scene = await running(stage, sets, reserved=2)
    assert stage.pools() == names("a", 0, 1)
    lease = await scene.hold("job", "b", slices=2)
    assert await lease.wait_for_trouble(120) == {}
    await scene.release_in_turn([lease])
    assert stage.pools() == names("a", 0, 1)


@staged
async def test_nor_does_what_an_elastic_job_wants_beyond_its_least(stage):
    scene = await running(stage, {"a": fixed(3, **PREEMPTIBLE)})
    request = await scene.jobs.request("a", holder="big", scaling=Elastic(1, 3), priority=100)
    await scene.hold("big", priority=100)
    assert await request.granted() == 3
    lease = await scene.hold("small", slices=2)
    assert (await lease.wait_for_trouble(120), await request.granted()) == ({}, 1)


@staged
async def test_the_head_is_not_passed_by_leases_in_another_set(stage):
    scene = await running(stage, SHARING, reserved=3)
    held = await scene.hold_each(3, "b")
    gang, later = await scene.ask("gang", slices=3), await scene.ask("later", "b")
    await scene.release_in_turn(held[:2])
    assert served([gang, later]) == []
    assert "behind-in-line" in await scene.why("later")
    await scene.release_in_turn(held[2:])
    assert served([gang, later]) == ["gang"]


@staged
async def test_nothing_that_the_head_needs_is_bought_for_later_pods(stage):
    sets = SHARING | {"a": demand(0, 1, accelerator="v6e-16", **RESERVED)}
    scene = await running(stage, sets, reserved=2)
    held = await scene.hold("held", "b")
    for index in range(2):
        stage.run_pod(f"held{index}", held.pools[0], **aimed_at("held"))
    head = await scene.ask("head")
    submit(stage, "b", 2)
    await sleep(HAND_OVER)
    assert stage.sent("POST") == held.pools
    assert "behind-in-line" in await scene.why("default/pod0")
    for index in range(2):
        stage.kube.drop("pods", f"held{index}")
    await held.release()
    await (await scene.won(head)).release()
    await sleep(HAND_OVER)
    assert stage.pools() == names("b", 0)


@staged
async def test_pods_at_the_head_gather_chips_from_the_leases_of_another_set(stage):
    sets = SHARING | {"a": demand(0, 1, accelerator="v6e-16", **RESERVED)}
    scene = await running(stage, sets, reserved=2)
    held = await scene.hold_each(2, "b")
    submit(stage, "a", 4)
    await sleep(3)
    later = [await scene.ask(f"later{index}", "b") for index in range(2)]
    await scene.release_in_turn(held)
    assert (stage.pools(), served(later)) == (names("a", 0), [])


@staged
async def test_those_behind_the_head_take_capacity_that_it_cannot_use(stage):
    sets = SHARING | {"b": demand(0, 4, capacity=[{"reservation": "res"}, "on-demand"])}
    scene = await running(stage, sets, reserved=2)
    held = await scene.hold("held", "b")
    gang = await scene.ask("gang", slices=2)
    [pool] = (await scene.hold("behind", "b")).pools
    assert capacity_of(stage.world.ours()[pool]) == "on-demand"
    await held.release()
    await scene.won(gang)


@staged
async def test_those_behind_the_head_take_a_slice_in_a_zone_that_is_too_small_for_it(stage):
    capacity = [{"type": "spot", "zone": "us-east5-a", "max": 1}, "on-demand"]
    scene = await running(stage, {"a": fixed(3, capacity=capacity)})
    held = await scene.hold("held", slices=2)
    gang = await scene.ask("gang", slices=2)
    await scene.hold("behind")
    await held.release()
    pools = (await scene.won(gang)).pools
    assert [stage.world.ours()[pool]["locations"] for pool in pools] == [[ZONE]] * 2


@staged
async def test_a_slice_that_is_set_aside_is_tainted_until_its_waiter_leaves(stage):
    scene = await running(stage, {"a": fixed(2)})
    [free] = stage.pools() - set((await scene.hold("held")).pools)
    gang = await scene.ask("gang", slices=2)
    assert fence_of(stage, free) == (None, "gang")
    assert [it.holder for it in await scene.client.leases() if it.holder] == ["held"]
    gang.cancel()
    await sleep(3)
    assert fence_of(stage, free) == (None, None)


@staged
async def test_the_fence_of_a_slice_that_is_set_aside_passes_to_a_new_head(stage):
    scene = await running(stage, {"a": fixed(2)})
    await scene.hold("held")
    await scene.ask("gang", slices=2)
    urgent = await scene.won(await scene.ask("urgent", priority=100), within=1)
    assert (fence_of(stage, *urgent.pools), urgent.trouble) == (("urgent", "urgent"), {})


@pytest.mark.parametrize("declared", [fixed(2), demand(0, 2)], ids=["fixed", "demand"])
@staged
async def test_pods_that_a_waiter_submits_early_do_not_keep_it_waiting(stage, declared):
    scene = await running(stage, {"a": declared})
    held, done = await scene.hold_each(2)
    gang, later = await scene.ask("gang", slices=2), await scene.ask("later")
    stage.submit("pending", **aimed_at("gang"))
    scheduler = asyncio.create_task(schedule_early(stage, "gang"))
    await scene.release_in_turn([done])
    await held.release()
    lease = await scene.won(gang, within=5)
    await sleep(3)
    assert set(lease.pools) == names("a", 0, 1) == set(stage.kube.objects["pods"]) - {"pending"}
    assert (lease.trouble, later.done(), scheduler.done()) == ({}, False, False)


@staged
async def test_two_gangs_that_submit_their_pods_early_do_not_deadlock(stage):
    scene = await running(stage, {"a": fixed(2)})
    held = await scene.hold("held")
    scheduler = asyncio.create_task(schedule_early(stage, "first", "urgent"))
    gangs = [await scene.ask("first", slices=2), await scene.ask("urgent", slices=2, priority=100)]
    await scene.release_in_turn([held])
    assert (served(gangs), scheduler.done()) == (["urgent"], False)


@pytest.mark.parametrize("by_pods", [False, True], ids=["a lease", "serving pods"])
@staged
async def test_a_gang_that_has_waited_out_its_patience_lets_others_pass(stage, by_pods):
    scene = await running(stage, {"a": fixed(2)}, limits={"patience": "2m"})
    if by_pods:
        stage.run_pod("server", name("a", 0))
    else:
        server = await scene.hold("server")
    gang, small = await scene.ask("gang", slices=2), await scene.ask("small")
    await sleep(105)
    assert (small.done(), "gang" in await stage.warnings()) == (False, False)

    lease = await scene.won(small, within=20)
    await sleep(2)  # Clocks are read to the second.
    assert "gang" in await stage.warnings()
    assert "out-of-patience" in await scene.why("gang")

    await lease.release()
    if by_pods:
        stage.kube.drop("pods", "server")
    else:
        await server.release()
    await scene.won(gang, within=5)
    assert "gang" not in await stage.warnings()


@staged
async def test_a_gang_that_is_out_of_patience_keeps_no_pool_and_none_of_its_teams_cap(stage):
    sets, keys = {"a": demand(0, 3), "b": demand(0, 3)}, {"teams": {"lab": team(cap=3)}}
    scene = await running(stage, sets, limits={"patience": "1m"}, **keys)
    server = await scene.hold("server")
    await scene.ask("gang", slices=3, team="lab")
    small = await scene.won(await scene.ask("small", "b", team="lab"), 60 + HAND_OVER)
    await sleep(HAND_OVER)
    assert stage.pools() == {*server.pools, *small.pools}


@staged
async def test_a_stream_of_jobs_that_outlast_its_patience_does_not_starve_a_gang(stage):
    scene = await running(stage, {"a": fixed(2)}, limits={"patience": "30s"})
    scene.run("first", lasts=50)
    scene.run("second", lasts=100)
    await sleep(3)
    gang = await scene.ask("gang", slices=2)
    stream = [scene.run(f"long{index}", lasts=100) for index in range(8)]
    await scene.won(gang, within=350)
    assert 0 < len(served(stream)) < len(stream)


@staged
async def test_a_pod_that_no_scheduler_places_keeps_a_slice_from_a_lease_only_briefly(stage):
    scene = await running(stage, {"a": fixed(1)})
    stage.submit("forgotten")
    await sleep(5)
    later = await scene.ask("later")
    await sleep(30)
    assert not later.done()
    assert (await scene.won(later, within=40)).holder == "later"
