"""Calls whose end is not known yet, or was a failure."""

from dataclasses import replace

import pytest

from tests.support import specs
from tests.support.specs import fixed, name
from tests.support.world import NOW, World, returning
from tpu_pools.gke import reading
from tpu_pools.model.plan import Disposition
from tpu_pools.model.snapshot import FleetTaint
from tpu_pools.model.steps import Update
from tpu_pools.model.stored.backoff import Cause
from tpu_pools.model.stored.writer import Unanswered, Writer
from tpu_pools.planner.declaring import closed
from tpu_pools.report.reasons import words

POOL = name("a", 0)


def with_operation(world, pool, **operation):
    body, operations = world.snapshot.pools[pool].body, {pool: {"status": "DONE"} | operation}
    return world.having(pools=world.snapshot.pools | {pool: reading.pool(body, "p", operations)})


def fail_update(world, pool, operation, code=13):
    """Show the operation as failed, and store the notes of the round that sees it."""
    error = {"code": code, "message": "no"}
    with_operation(world, pool, name=operation, operationType="UPGRADE_NODES", error=error)
    return world.having(notes=world.plan().bookkeeping.notes or world.snapshot.notes)


def updates_sent(world):
    return {step.pool for step in world.plan().steps if isinstance(step.call, Update)}


def relabelling(pools):
    world = World({"a": fixed(pools)}).pools("a", pools, awaited=True)
    return world.declare({"a": fixed(pools, labels={"team": "ml"})})


def test_a_failed_operation_counts_once_however_often_it_is_seen():
    world = relabelling(1)
    for _ in range(5):
        fail_update(world, POOL, "first")
    assert [note.count for note in world.snapshot.notes.failures] == [1]
    assert updates_sent(world) == {POOL}


def test_each_pool_has_three_tries_of_its_own():
    world = relabelling(4)
    for index in range(4):
        fail_update(world, name("a", index), f"first of {index}")
    assert updates_sent(world) == specs.names("a", 0, 1, 2, 3)
    fail_update(fail_update(world, POOL, "second"), POOL, "third")
    assert updates_sent(world) == specs.names("a", 1, 2, 3)


@pytest.mark.parametrize("code", [3, 8])
def test_a_late_failure_does_not_condemn_the_spec_whatever_it_says(code):
    world = fail_update(relabelling(1), POOL, "under the last spec", code)
    assert [note.cause for note in world.snapshot.notes.failures] == [Cause.ERROR]
    assert updates_sent(world) == {POOL}


@pytest.mark.parametrize(("updates", "sent"), [(True, set()), (False, {POOL})])
def test_a_delete_waits_for_an_unanswered_update_but_not_for_a_delete(updates, sent):
    world = World({"a": fixed(0)}).pool("a", 0, state="deleting", marks={FleetTaint.RETURNING})
    world.having(writer=Writer(unanswered=(Unanswered(POOL, False, NOW + 5, updates),)))
    assert world.deletes_sent() == sent


@pytest.mark.parametrize(("updates", "sent"), [(True, {POOL}), (False, set())])
def test_an_update_waits_for_an_unanswered_delete_but_not_for_an_update(updates, sent):
    world = World({"a": fixed(1, deletionPolicy="abandon")}).pool("a", 0)
    world.having(record=closed(world.snapshot.record))
    world.having(writer=Writer(unanswered=(Unanswered(POOL, False, NOW + 5, updates),)))
    assert updates_sent(world) == sent


@pytest.mark.parametrize(("status", "sent"), [("RECONCILING", set()), ("RUNNING", {POOL})])
def test_a_pool_that_was_listed_during_an_update_is_read_again_before_a_delete(status, sent):
    world = World({"a": fixed(0)}).pool("a", 0, status, **returning(100))
    assert with_operation(world, POOL).deletes_sent() == sent


@pytest.mark.parametrize(("labels", "untainted"), [({}, 2), ({"tpu-pools/fleet": "other"}, 0)])
def test_a_pool_abandoned_while_being_returned_loses_our_taints(labels, untainted):
    world = World({"a": fixed(0)}).pool("a", 0, **returning(1))
    pool = world.snapshot.pools[POOL]
    world.having(pools={POOL: replace(pool, live=replace(pool.live, labels=labels))})
    [step] = world.plan().steps
    assert (step.forget.pool, len(step.nodes), step.taints) == (POOL, untainted, frozenset())


@pytest.mark.parametrize(
    ("change", "outdated"), [({"accelerator": "v6e-16"}, True), ({"diskSizeGb": 300}, False)]
)
def test_an_adopted_pool_without_its_lease_is_taken_as_it_is_but_for_its_shape(change, outdated):
    world = World({"a": fixed(1)}).pool("a", 0).having(leases={})
    [verdict] = world.declare({"a": fixed(1, adopt=[POOL], **change)}).plan().sets["a"].pools
    assert bool(verdict.view.outdated) == outdated
    assert verdict.disposition is not Disposition.DELETE


def test_a_repeated_create_remembers_the_labels_of_the_try_that_may_still_land():
    world = World({"a": fixed(1, labels={"team": "ml"})}).pool("a", 0).declare({"a": fixed(1)})
    world.having(pools={}, nodes=[], writer=Writer(unanswered=(Unanswered(POOL, True, NOW + 5),)))
    [step] = world.plan().steps
    assert "team" not in step.call.body["config"]["labels"]
    assert "team" in step.lease.applied.labels


def test_a_pool_is_rolled_if_the_create_of_a_lost_lease_won_with_another_shape():
    winner = World({"a": fixed(1)}).pool("a", 0).snapshot
    world = World({"a": fixed(1, accelerator="v6e-16")}).pool("a", 0)
    (pool,) = world.having(pools=winner.pools, nodes=winner.nodes).plan().pools()
    assert (pool.disposition, pool.view.lease.facts.chips) == (Disposition.DELETE, 8)
    assert "shape v6e-8 → v6e-16" in words(pool.reason)
