"""States in which one part of the planner could wait on, or undo, another."""

from dataclasses import replace

from tests.support import specs
from tests.support.specs import demand, elastic, fixed
from tests.support.world import NOW, World, cooling, held, request
from tpu_pools.granting import grants as granting
from tpu_pools.leasing.transitions import Ttl, end, observe
from tpu_pools.model.plan import Disposition
from tpu_pools.model.reasons import NoReplacement
from tpu_pools.model.snapshot import FleetTaint, ReservationUse
from tpu_pools.model.steps import Create, Update
from tpu_pools.model.stored.answer import Answer
from tpu_pools.model.stored.backoff import Cause, Failure, Notes
from tpu_pools.model.stored.writer import Unanswered, Writer
from tpu_pools.planner.declaring import closed, declared
from tpu_pools.planner.goal import Goal
from tpu_pools.report.outcome import failure_of_up
from tpu_pools.report.preview import describe_sets
from tpu_pools.report.reasons import words

RESERVED = {"reservation": "res"}
ZONES = [
    {"type": "on-demand", "zone": "us-east5-a", "max": 2},
    {"type": "on-demand", "zone": "us-east5-b"},
]


def budget(slices):
    return {"reservations": {"res": {"name": "res", "chips": 8 * slices}}}


def refused(world, entry):
    notes = Notes().with_failure(
        world.spec, "a", entry, "a-0", Failure(Cause.INVALID, "no"), NOW - 1e5
    )
    return world.having(notes=notes)


def up(world, spec=None):
    world.snapshot = declared(world.snapshot, spec or world.spec, "t", words, take_over=False)
    return world


def after_rolling_one(world, set_name):
    """Store the plan's notes, and let the one pool that it rolls go."""
    plan, snapshot = world.plan(), world.snapshot
    [verdict] = plan.sets[set_name].having(Disposition.DELETE)
    gone = verdict.view.name
    return world.having(
        notes=plan.bookkeeping.notes,
        pools={name: pool for name, pool in snapshot.pools.items() if name != gone},
        leases={name: lease for name, lease in snapshot.leases.items() if name != gone},
        nodes=[node for node in snapshot.nodes if node.pool != gone],
    )


def test_a_roll_stops_when_another_team_takes_the_room_that_it_freed():
    world = World({"a": fixed(4, capacity=RESERVED, diskSizeGb=100)}).pools("a", 4)
    world.declare({"a": fixed(4, capacity=RESERVED, diskSizeGb=200)})
    world.having(reservations={world.spec.offers("a")[0].budget: ReservationUse(32, 32)})
    after_rolling_one(world, "a")
    assert (world.indices(), world.created()) == (set(), {})
    assert world.plan().sets["a"].pools[0].verdict.waits == NoReplacement()


def test_a_rolling_set_keeps_its_chips_from_its_equal():
    def sets(disk):
        return {
            "a": elastic(0, 4, capacity=RESERVED),
            "b": elastic(0, 4, capacity=RESERVED, diskSizeGb=disk),
        }

    world = World(sets(100), **budget(4)).pools("b", 4).declare(sets(200), **budget(4))
    after_rolling_one(world, "b")
    assert (world.created("a"), world.created("b")) == ({}, {0: "reservation"})


def test_a_roll_does_not_shrink_an_elastic_job():
    world = World({"a": fixed(8, diskSizeGb=100)}).pools("a", 8, **held())
    leases = {
        it.pool: it.lease for it in world.declare({"a": fixed(8, diskSizeGb=200)}).plan().steps
    }
    assert all(lease.phase.draining for lease in leases.values())
    assert world.having(leases=leases).requests(request("job", 2, 8)).granted() == {"job": 8}


def test_up_tries_an_invalid_update_once_more():
    world = World({"a": fixed(1)}).pool("a", 0).declare({"a": fixed(1, labels={"x": "y"})})
    assert not any(step.call for step in refused(world, "update").plan().steps)
    assert [type(step.call) for step in up(world).plan().steps] == [Update]


def test_an_old_refusal_does_not_fail_an_up_that_needs_no_pool():
    world = World({"a": demand(0, 4)})
    refused(world, world.spec.offers("a")[0].key)
    assert failure_of_up(up(world).plan(), {}, waited=True) is None


def test_a_refused_abandon_is_not_sent_again_in_every_round():
    world = refused(World({"a": fixed(1, deletionPolicy="abandon")}).pool("a", 0), "update")
    plan = world.having(record=closed(world.snapshot.record)).plan()
    assert not any(step.call for step in plan.steps)
    assert Goal().remaining(plan) == {}


def test_a_batch_does_not_wait_for_a_delete_that_a_pod_holds_up():
    world = World({"a": fixed(1)}).pool("a", 0, state="deleting", marks={FleetTaint.RETURNING})
    plan = world.running_pod("a", 0).plan()
    assert (world.deletes_sent(), Goal().remaining(plan)) == (set(), {})


def test_an_old_deleting_lease_does_not_doom_an_adopted_pool_of_its_name():
    name = specs.name("a", 0)
    world = World({"a": fixed(1, adopt=[name])}).pool("a", 0, state="deleting")
    pool = world.snapshot.pools[name]
    world.having(pools={name: replace(pool, live=replace(pool.live, labels={}))})
    [step] = world.plan(adopt=True).steps
    assert (step.lease.has_unknown_holder, type(step.call)) == (True, Update)


def test_a_gang_split_over_zones_gets_more_pools_until_one_zone_has_it_all():
    world = World({"a": demand(0, 8, capacity=ZONES)}).requests(request("big", 4, 4, waiter=True))
    world.pools("a", 4, entry=1).pools("a", 2)
    assert list(world.created()) == [4, 5]
    world.pool("a", 4, entry=1).pool("a", 5, entry=1)
    assert (world.created(), world.indices()) == ({}, {0, 1})


def test_a_pool_that_nobody_can_take_is_not_supply():
    waiter = request("job", 1, 1, waiter=True)
    cordoned = World({"a": demand(0, 8)}).pool("a", 0).requests(waiter)
    cordoned.having(nodes=[replace(node, cordoned=True) for node in cordoned.snapshot.nodes])
    outdated = World({"a": demand(0, 8, diskSizeGb=100)}).requests(waiter)
    outdated.pool("a", 0, draining="disk", **cooling("job")).declare(
        {"a": demand(0, 8, diskSizeGb=200)}
    )
    assert list(cordoned.created()) == list(outdated.created()) == [1]


def test_a_released_pool_of_a_removed_set_yields_only_if_its_chips_are_needed():
    def deleted(slices):
        world = World({"a": fixed(1, capacity=RESERVED)}, **budget(slices))
        world.pool("a", 0, **cooling("released"))
        return up(world, World({"b": fixed(1, capacity=RESERVED)}, **budget(slices)).spec).indices()

    assert (deleted(1), deleted(2)) == ({0}, set())


def test_cooling_after_a_release_yields_to_a_higher_set_and_after_a_crash_does_not():
    def deleted(why):
        sets = {
            "a": demand(0, 1, capacity=RESERVED),
            "b": elastic(0, 1, capacity=RESERVED, priority=1),
        }
        return World(sets, **budget(1)).pool("a", 0, **cooling(why)).indices()

    assert (deleted("released"), deleted("job")) == ({0}, set())


def test_a_minimum_with_nowhere_else_to_go_outranks_one_with_a_fall_back():
    sets = {
        "a": fixed(2, capacity=RESERVED),
        "b": fixed(2, capacity=[RESERVED, "spot"], priority=9),
    }
    world = World(sets, **budget(2)).pools("a", 2)
    assert (world.indices(), world.created("b")) == (set(), {0: "spot", 1: "spot"})


def test_an_old_sighting_of_missing_hosts_does_not_count_against_a_new_spell():
    world = World({"a": fixed(1)}).pool("a", 0, ready=1, unready_since=NOW - 9000)
    assert world.indices() == {0}
    world.having(nodes=[replace(node, since=NOW - 30) for node in world.snapshot.nodes])
    assert world.indices() == set()


def test_no_ttl_means_no_wait_even_to_a_process_whose_clock_reads_earlier():
    lease = World({"a": fixed(1)}).pool("a", 0, **held()).snapshot.leases[specs.name("a", 0)]
    assert (
        observe(end(lease, "released", NOW, NOW, Ttl(0)), (), NOW - 0.9, Ttl(0)).use.cooling is None
    )


def test_a_newcomer_whose_clock_reads_earlier_does_not_jump_the_line():
    world = World({"a": fixed(1)})
    first = request("first", 1, 1, waiter=True, since=NOW, answer=Answer(serial=1))
    second = request("second", 1, 1, waiter=True, since=NOW - 0.9)
    snapshot = world.pool("a", 0).requests(second, first).snapshot
    assert [it.holder for it in granting.grants(snapshot, snapshot, words).leases] == ["first"]


def test_the_preview_of_a_shrink_says_which_pools_it_spares_and_for_whom():
    world = World({"a": fixed(3)}).pools("a", 3).pool("a", 2, **held("run-42"))
    before = world.plan()
    lines = describe_sets(world.declare({"a": fixed(1)}).plan(), before)
    assert f"  keep {specs.name('a', 2)}, held by run-42" in lines


def test_an_unanswered_create_is_repeated_only_within_the_present_maximum():
    def creates(size):
        world = World({"a": demand(2, 3)}).pools("a", 3).pool("a", 0, condemned=True)
        unseen = specs.name("a", 2)
        world.declare({"a": demand(2, size)}).having(
            pools={name: pool for name, pool in world.snapshot.pools.items() if name != unseen},
            writer=Writer(unanswered=(Unanswered(unseen, creates=True, until=NOW + 5),)),
        )
        return [step.pool for step in world.plan().steps if isinstance(step.call, Create)]

    assert (creates(3), creates(2)) == ([specs.name("a", 2)], [])


def test_a_label_stays_ours_while_an_update_that_brings_it_is_under_way():
    def labels(status):
        world = World({"a": fixed(1)}).pool("a", 0, status=status)
        [(name, lease)] = world.snapshot.leases.items()
        lease = lease.having(labels=("team", *lease.applied.labels))
        steps = world.having(leases={name: lease}).plan().steps
        return (steps[0].lease if steps else lease).applied.labels

    assert "team" in labels("RECONCILING")
    assert "team" not in labels("RUNNING")


def test_pools_that_need_no_move_take_no_turn_in_a_surge():
    def declared(disk):
        keys = {"maxSurge": 1, "maxUnavailable": 0, "returnToPreferred": True, "diskSizeGb": disk}
        return {"a": fixed(2, capacity=["on-demand", "spot"], **keys)}

    world = World(declared(100)).pool("a", 1).declare(declared(200)).pool("a", 0)
    assert [new.supersedes for new in world.plan().sets["a"].creates] == [specs.name("a", 1)]


def test_a_holder_hears_of_no_loss_while_only_its_pools_lease_has_gone():
    ask = request("job", 1, 1, waiter=True, has=(specs.name("a", 0),))
    world = World({"a": fixed(1)}).pool("a", 0).requests(ask).having(leases={})
    assert world.grants().replies == []
    [reply] = world.having(nodes=[]).grants().replies
    assert list(reply.ask.answer.losses) == [specs.name("a", 0)]


def test_a_job_does_not_re_attach_to_a_pool_with_no_nodes_until_a_round_has_seen_that():
    def told(**facts):
        world = World({"a": fixed(1)}).pool("a", 0, **held(), **facts).having(nodes=[])
        return [
            it.pools for it in world.requests(request("job", 1, 1, waiter=True)).grants().replies
        ]

    assert (told(), told(unready_since=NOW)) == ([], [[specs.name("a", 0)]])
    assert told(ready_at=None) == [], "it was granted before any round had noted it ready"
