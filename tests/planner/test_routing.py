"""Which set and entry a pending pod counts towards."""

import pytest

from tests.support.specs import ZONE, demand, elastic, fixed
from tests.support.world import NOW, World, held, request
from tpu_pools.model import reasons
from tpu_pools.model.plan import Disposition
from tpu_pools.model.stored.backoff import Backoff, Notes
from tpu_pools.model.stored.freeze import Freeze
from tpu_pools.model.stored.writer import Writer

BOTH = {"capacity": ["on-demand", "spot"]}
SPOT = {"cloud.google.com/gke-spot": "true"}
STUCK = {"unschedulable_since": NOW - 60, "message": "no memory", "template": "t"}


def targets(world):
    return {name: each.target.pools for name, each in world.plan().sets.items()}


def stockout(set_name, kind="on-demand"):
    return Notes(failures=(Backoff(set_name, f"{kind}/{ZONE}", "stockout", "", (), 1, NOW + 60),))


@pytest.mark.parametrize(
    "closed",
    [
        {"notes": stockout("a")},
        {"writer": Writer(freezes=(Freeze(set="a", reason="r", by="b", since=0),))},
    ],
)
def test_a_pod_passes_over_a_set_that_is_backing_off_or_frozen(closed):
    world = World({"a": demand(0, 8), "b": demand(0, 8)}).having(**closed)
    assert targets(world.pending_pods(1)) == {"a": 0, "b": 1}


@pytest.mark.parametrize("first", [demand(0, 1), fixed(1), elastic(0, 1)])
@pytest.mark.parametrize("group", ["job", None])
def test_a_pod_passes_over_a_set_that_is_at_its_maximum(first, group):
    world = World({"a": first, "b": demand(0, 8)}).pool("a", 0, **held())
    assert targets(world.pending_pods(1, group=group)) == {"a": 1, "b": 1}


def test_what_one_set_has_no_room_for_spills_to_the_next():
    world = World({"a": demand(0, 2), "b": demand(0, 8)})
    assert targets(world.pending_pods(10)) == {"a": 2, "b": 3}


def test_a_pod_stays_with_the_pool_that_is_coming_for_it_when_the_first_set_recovers():
    world = World({"a": demand(0, 8), "b": demand(0, 8)}).pool("b", 0, "PROVISIONING")
    assert targets(world.pending_pods(1)) == {"a": 0, "b": 1}


def test_a_pool_that_is_promised_to_a_waiter_is_not_a_pods_too():
    world = World({"a": demand(0, 8)}).pool("a", 0, "PROVISIONING")
    assert world.requests(request("job", 1, 1, waiter=True)).pending_pods(1).target() == 2


def test_a_pod_buys_the_entry_that_it_fits_and_no_other():
    world = World({"a": demand(0, 8, **BOTH)}).pending_pods(1, SPOT)
    assert world.created() == {0: "spot"}
    assert world.having(notes=stockout("a", "spot")).created() == {}


@pytest.mark.parametrize(
    ("low", "high", "created", "deleted"),
    [(0, 8, {1: "spot"}, {0}), (1, 8, {1: "spot"}, set()), (0, 1, {}, {0}), (1, 1, {}, set())],
)
def test_an_idle_pool_that_a_pod_cannot_use_is_no_supply(low, high, created, deleted):
    world = World({"a": demand(low, high, **BOTH)}).pool("a", 0).pending_pods(1, SPOT)
    assert (world.created(), world.indices()) == (created, deleted)


def test_an_outdated_pool_of_another_shape_is_no_supply():
    world = World({"a": demand(0, 8)}).pool("a", 0)
    world.declare({"a": demand(0, 8, accelerator="v6e-16", maxUnavailable=0)})
    assert world.pending_pods(1, {"cloud.google.com/gke-tpu-topology": "4x4"}).created() == {
        1: "on-demand"
    }


def test_a_head_and_its_workers_that_wait_together_need_one_slice():
    world = World({"a": demand(0, 8)}).pending_pods(1, chips=0, group="head", job_set="pw")
    assert world.pending_pods(2, group="workers", job_set="pw").target() == 1


@pytest.mark.parametrize(("job_set", "target"), [("pw", 1), ("other", 2)])
def test_a_heads_slice_is_kept_for_its_own_workers(job_set, target):
    world = World({"a": demand(0, 8)}).pool("a", 0)
    world.running_pod("a", 0, chips=0, group="head", job_set="pw")
    assert world.pending_pods(2, group="workers", job_set=job_set).target() == target


def test_a_refused_pod_moves_to_the_next_entry_then_the_next_set_and_then_buys_nothing():
    world = World({"a": demand(0, 8, **BOTH), "b": demand(0, 8)}).pending_pods(1, **STUCK)
    tried = []
    for set_name, index, entry in (("a", 0, 0), ("a", 1, 1), ("b", 0, 0)):
        plan = world.pool(set_name, index, entry=entry).plan()
        tried += [(new.name[0], new.offer.type) for it in plan.sets.values() for new in it.creates]
        world.having(notes=plan.bookkeeping.notes)
    assert tried == [("a", "spot"), ("b", "on-demand")]
    [refused] = plan.warnings
    assert (refused.kind, refused.refusal.message, targets(world)) == (
        "refused",
        "no memory",
        {"a": 0, "b": 0},
    )


def test_a_refusal_lapses_and_each_one_lasts_longer():
    world = World({"a": demand(0, 8)}).pool("a", 0).pending_pods(1, **STUCK)
    lengths = []
    for _ in range(3):
        plan = world.plan()
        lengths.append(plan.warnings[0].until - plan.now)
        world.having(notes=plan.bookkeeping.notes, now=plan.warnings[0].until)
    assert lengths == [3600, 7200, 14400]


def test_a_pod_is_not_refused_early_or_while_its_gang_is_still_being_created():
    world = World({"a": demand(0, 8)}).pool("a", 0, ended=NOW - 10).pending_pods(1, **STUCK)
    assert (world.plan().warnings, world.plan().wake_at) == ([], NOW + 50)
    assert world.pool("a", 0).pool("a", 1, "PROVISIONING").plan().warnings == []


def test_a_flex_start_pool_cools_from_the_last_demand():
    world = World({"a": demand(0, 8, capacity="flex-start", ttlAfterFinished="5m")})
    world.pool("a", 0).having(nodes=[]).pending_pods(2, **STUCK)
    [step] = world.plan().steps
    assert world.having(leases={step.pool: step.lease}, now=NOW + 3600).plan().steps == []
    [pool] = world.having(pods=[]).plan().pools()
    assert (pool.disposition, pool.view.lease.use.cooling_until) == (Disposition.RETAIN, NOW + 3900)


def test_a_pod_that_is_aimed_at_a_pool_says_so():
    world = World({"a": demand(0, 8)}).pending_pods(1, {"cloud.google.com/gke-nodepool": "p"})
    assert world.plan().unplaced == {"default/pod-0": reasons.AimedAtPools(("p",))}
