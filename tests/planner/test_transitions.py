"""The lease state machine."""

from dataclasses import replace

import pytest

from tests.support.world import request
from tpu_pools.leasing import transitions
from tpu_pools.leasing.transitions import Ttl
from tpu_pools.model.pods import Pod
from tpu_pools.model.stored.pool_lease import PoolLease
from tpu_pools.planner.disruption.guard import force_replacement
from tpu_pools.report.reasons import words

TTL = Ttl(default=300, most=3600)
FREE = PoolLease(pool="p", set="a")
POD = Pod("default/train", node="n", started=1000)


def granted(lease, holder, now, **terms):
    return transitions.grant(lease, request(holder, 1, 1, **terms), now - 0.001, taints=True)


def released(lease, now):
    return transitions.end(lease, "released", now, now, TTL)


def seen(lease, now, *pods):
    return transitions.observe(lease, pods, now, TTL)


def states(lease, *times):
    leases = (seen(lease, now) for now in times)
    return ["held" if it.is_held else "cooling" if it.use.cooling else "free" for it in leases]


HELD = granted(FREE, "job", 1000)
EXPIRED = transitions.end(HELD, "expired", 1060, 1100, TTL)
FORCED = force_replacement(FREE, "group", words, 1000, None)


def test_only_a_round_ends_a_hold_and_one_that_expires_cools_from_its_expiry():
    assert states(HELD, 10**9) + states(EXPIRED, 1359, 1360) == ["held", "cooling", "free"]


@pytest.mark.parametrize(("asked", "lasts"), [(None, 300), (10, 10), (9999, 3600)])
def test_a_release_starts_the_holders_ttl_up_to_the_sets_most(asked, lasts):
    lease = released(granted(FREE, "job", 1000, ttl=asked), 1010)
    assert lease.is_takeable
    assert states(lease, 1009 + lasts, 1010 + lasts) == ["cooling", "free"]


def test_a_pod_holds_a_pool_after_its_lease_has_run_out():
    lease = seen(EXPIRED, 9000, POD)
    assert (lease.is_held, words(lease.user), lease.is_takeable) == (
        True,
        "pod default/train",
        False,
    )


@pytest.mark.parametrize(
    ("annotation", "lasts"), [(None, 300), ("10m", 600), ("99h", 3600), ("600", 300), ("1d", 300)]
)
def test_a_vanished_pods_ttl_starts_when_the_pool_is_first_seen_empty(annotation, lasts):
    empty = seen(seen(FREE, 1000, replace(POD, ttl=annotation)), 5000)
    assert states(empty, 4999 + lasts, 5000 + lasts) == ["cooling", "free"]


@pytest.mark.parametrize("before", [FREE, seen(FREE, 1000, POD)], ids=["unseen", "seen"])
def test_a_finished_pods_ttl_starts_at_its_finish(before):
    done = replace(POD, finished=2000)
    lease = seen(before, 2100, done)
    assert (lease.is_held, lease.use.cooling_until) == (False, 2300)
    assert states(seen(lease, 2300, done), 2300) == ["free"]


def test_the_leases_own_ttl_beats_the_pods():
    lease = seen(granted(FREE, "job", 1000, ttl=20), 1010, replace(POD, ttl="10m"))
    assert released(lease, 1020).use.cooling_until == 1040


def test_the_next_job_does_not_inherit_the_last_ones_ttl():
    cooling = released(granted(FREE, "job", 1000, ttl=3000), 1010)
    assert released(granted(cooling, "next", 1020), 1030).use.cooling_until == 1330


def test_a_hold_keeps_its_start_when_confirmed_or_regained_and_the_next_one_has_its_own():
    urgent = request("job", 1, 1, priority=5)
    for lease in (
        transitions.confirm(HELD, urgent, 1020),
        transitions.regain(EXPIRED, urgent, 1200),
    ):
        assert (lease.use.hold.since, lease.use.hold.priority) == (1000, 5)
    again = granted(released(HELD, 1030), "job", 1040)
    assert (again.use.hold.since, again.use.hold.priority) == (1040, 0)


def test_confirming_a_hold_always_changes_its_lease():
    once = transitions.confirm(HELD, request("job", 1, 1), 900)
    assert HELD != once != transitions.confirm(once, request("job", 1, 1), 900)


def test_an_expiry_is_told_from_a_release():
    assert EXPIRED.expired_holder == "job"
    assert released(HELD, 1010).expired_holder is None
    assert released(EXPIRED, 9000).expired_holder is None


def test_a_pools_entries_rise_even_if_the_clock_does_not():
    lease = granted(released(HELD, 999), "next", 998).calling("updating", 997)
    assert [entry.kind for entry in lease.entries] == ["leased", "released", "leased", "updating"]
    assert len({entry.stamp for entry in lease.entries}) == 4


def test_an_unknown_state_is_held_for_ever():
    lease = seen(FREE.having(state="hibernating"), 10**9)
    assert (lease.is_held, lease.is_takeable) == (True, False)


@pytest.mark.parametrize(
    "lease",
    [
        HELD,
        transitions.start_return(FREE, "surplus", 1000),
        FORCED,
        FREE.having(draining="surplus"),
        FREE.having(drained=True),
        FREE.having(condemned=True),
        FREE.having(failure="stockout"),
    ],
)
def test_a_pool_that_is_spoken_for_cannot_be_taken(lease):
    assert not seen(lease, 1001).is_takeable


def test_a_return_can_be_undone_and_a_delete_outlasts_a_pod():
    assert transitions.undo_return(transitions.start_return(FREE, "surplus", 1000)).is_takeable
    assert seen(FORCED, 1001, POD).phase.state == "deleting"
