"""From a snapshot to a plan."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import specs
from tests.support.specs import demand, elastic, fixed
from tests.support.world import NOW, World, cooling, held, request, returning
from tpu_pools.model.plan import Disposition
from tpu_pools.model.snapshot import FleetTaint
from tpu_pools.model.steps import Create
from tpu_pools.planner.goal import Goal

SHARED = {"capacity": {"reservation": "r"}}
JOB = {"job": {"namespace": "ml", "name": "run"}}


def budget(chips):
    return {"reservations": {"r": {"name": "r", "chips": chips}}}


def test_a_settled_fleet_or_one_with_no_record_calls_for_no_write():
    world = World({"a": fixed(2)}).pool("a", 0).pool("a", 5, **held())
    assert not world.plan().has_work
    assert not world.having(record=None).plan().has_work


def test_growth_fills_the_lowest_gaps():
    assert set(World({"a": fixed(4)}).pool("a", 1).pool("a", 7).created()) == {0, 2}


@pytest.mark.parametrize("size", range(6))
def test_shrinking_takes_failed_then_unfinished_then_the_least_preferred_and_highest(size):
    world = World({"a": fixed(size, capacity=["spot", "on-demand"])})
    world.pool("a", 0, "ERROR").pool("a", 1, "PROVISIONING").pool("a", 2, entry=1)
    world.pool("a", 3).pool("a", 4).pool("a", 5, **held())
    assert world.indices() == set([0, 1, 2, 4, 3][: 6 - size])
    assert world.indices(Disposition.RETAIN) == ({5} if size == 0 else set())


def test_a_pool_promised_to_a_waiter_goes_last_and_its_waiter_hears_first():
    world = World({"a": elastic(0, 2)}).pools("a", 2, status="PROVISIONING")
    world.requests(request("job", 1, 1, waiter=True))
    assert not any(step.cancel for step in world.pin("a", ceiling=1).plan().steps)
    told = {step.pool: step.cancel for step in world.pin("a", ceiling=0).plan().steps}
    assert "wanted back" in told[specs.name("a", 0)].cancelled
    assert told[specs.name("a", 1)] is None


def test_a_job_set_owns_exactly_the_indices_below_its_target():
    world = World({"a": elastic(0, 8, **JOB)}).pin("a", ceiling=3)
    world.pool("a", 1).pool("a", 3).pool("a", 4, **held())
    assert (set(world.created()), world.indices()) == ({0, 2}, {3})
    assert world.indices(Disposition.RETAIN) == {4}


@pytest.mark.parametrize(
    ("lease", "sent"),
    [
        ({}, False),
        (returning(4), False),
        (returning(5) | {"marks": ()}, False),
        (returning(5), True),
    ],
    ids=["just chosen", "settling", "not tainted", "settled"],
)
def test_a_delete_is_sent_only_after_every_node_has_been_tainted_for_the_settle_time(lease, sent):
    world = World({"a": fixed(0)}, limits={"settle": 5}).pool("a", 0, **lease)
    assert bool(world.deletes_sent()) == sent


def test_a_pod_that_lands_on_a_returning_pool_undoes_the_return():
    world = World({"a": fixed(0)}).pool("a", 0, **returning(60)).running_pod("a", 0)
    (step,) = world.plan().steps
    assert (step.lease.is_open, step.taints, step.call) == (True, {FleetTaint.DRAINING}, None)


def test_force_sends_the_delete_of_just_the_named_pool_at_once():
    world, name = World({"a": fixed(0)}).pools("a", 2, **held()), specs.name("a", 1)
    assert world.deletes_sent(force=frozenset({name})) == {name}


def test_a_plan_wakes_at_the_next_ttl_or_expiry():
    world = World({"a": demand(0, 4)}).pool("a", 0, **cooling("job", left=200))
    assert world.plan().wake_at == NOW + 200
    assert world.requests(request("job", 1, 1)).plan().wake_at == NOW + 180


@pytest.mark.parametrize("limits", [{"operations": 4}, {"writesPerMinute": 3}])
def test_a_round_sends_what_the_limits_allow_with_minimums_first(limits):
    world = World({"a": elastic(0, 9, priority=1), "b": fixed(3)}, limits=limits)
    steps = world.pool("b", 0, "PROVISIONING").plan().steps
    assert [step.set for step in steps if isinstance(step.call, Create)] == ["b", "b", "a"]


def test_an_entry_at_its_max_spills_to_the_next():
    world = World({"a": fixed(3, capacity=[{"type": "spot", "max": 2}, "on-demand"])})
    assert world.created() == {0: "spot", 1: "spot", 2: "on-demand"}


def test_one_budget_serves_several_shapes_and_no_minimum_is_starved():
    sets = {
        "a": elastic(1, 8, priority=9, accelerator="v6e-16", **SHARED),
        "b": fixed(3, **SHARED),
    }
    world = World(sets, **budget(64))
    assert (len(world.created("a")), len(world.created("b"))) == (2, 3)


@pytest.mark.parametrize(
    ("lease", "yields"),
    [({}, True), (cooling("released"), True), (cooling("job"), False), (held(), False)],
    ids=["idle", "released", "its job may come back", "held"],
)
def test_a_higher_sets_need_takes_only_pools_that_are_not_in_use(lease, yields):
    sets = {"a": elastic(0, 1, **SHARED), "high": fixed(1, priority=1, **SHARED)}
    world = World(sets, **budget(8)).pool("a", 0, **lease)
    assert world.indices(Disposition.DELETE if yields else Disposition.RETAIN) == {0}
    assert world.created("high") == {}


def test_a_lowered_budget_drains_the_lowest_priority_first():
    sets = {"a": elastic(0, 2, **SHARED), "high": elastic(0, 2, priority=1, **SHARED)}
    world = World(sets, **budget(24)).pools("a", 2, **held()).pools("high", 2, **held())
    assert (world.indices(Disposition.RETAIN), world.indices(Disposition.RETAIN, "high")) == (
        {1},
        set(),
    )


@pytest.mark.parametrize(("most", "rolled"), [(0, 0), (1, 1), (2, 2), (9, 3)])
def test_a_roll_takes_max_unavailable_idle_pools(most, rolled):
    world = World({"a": fixed(4)}).pools("a", 3).pool("a", 3, **held())
    world.declare({"a": fixed(4, diskSizeGb=200, maxUnavailable=most)})
    assert len(world.indices()) == rolled
    assert 3 not in world.indices()


def test_a_roll_waits_until_the_last_replacement_is_ready():
    world = World({"a": fixed(3)}).pools("a", 2).declare({"a": fixed(3, diskSizeGb=200)})
    assert world.pool("a", 2, ready=1).indices() == set()
    assert Goal().remaining(world.plan()), "an `up` must not end here"


POOLS = {
    "idle": {},
    "held": held(),
    "cooling": cooling("job"),
    "released": cooling("released"),
    "settled": returning(60),
    "creating": {"status": "PROVISIONING"},
    "failed": {"status": "ERROR"},
    "failed and held": {"status": "RUNNING_WITH_ERROR", **held()},
    "going": {"status": "STOPPING", "state": "deleting"},
}
sets = st.tuples(
    st.integers(0, 2),
    st.integers(0, 3),
    st.integers(0, 1),
    st.lists(st.sampled_from(sorted(POOLS)), max_size=4),
)


@given(st.tuples(sets, sets), st.integers(4, 8))
def test_a_plan_keeps_pools_in_use_and_stays_inside_bounds_and_budgets(drawn, slices):
    drawn = dict(zip("ab", drawn, strict=True))
    declared = {
        name: elastic(low, low + more, priority=priority, **SHARED)
        for name, (low, more, priority, _) in drawn.items()
    }
    world = World(declared, **budget(8 * slices))
    for name, (*_, kinds) in drawn.items():
        for index, kind in enumerate(kinds):
            world.pool(name, index, **POOLS[kind])

    for name, (low, more, _, kinds) in drawn.items():
        assert not {kinds[i] for i in world.indices(set_name=name)} & {
            "held",
            "cooling",
            "failed and held",
        }
        assert len(world.created(name)) <= max(0, low + more - len(kinds))
    new = sum(len(world.created(name)) for name in drawn)
    assert new <= max(0, slices - len(world.snapshot.pools))

    steps, backwards = world.plan().steps, dict(reversed(world.snapshot.pools.items()))
    world.snapshot = replace(world.snapshot, pools=backwards)
    assert world.plan().steps == steps
