"""Back-off."""

import pytest

from tests.support.specs import ZONE, fixed
from tests.support.world import World
from tpu_pools.model.stored.backoff import Cause, Failure, Notes

FLEET = World({"a": fixed(1, capacity="spot")}).spec
SPOT = f"spot/{ZONE}"


def waits(cause, tries):
    """How long each of several failures in a row holds the entry back."""
    notes, now, found = Notes(), 0, []
    for _ in range(tries):
        notes = notes.with_failure(FLEET, "a", SPOT, "pool", Failure(cause, "no"), now)
        note = notes.in_force("a", now).get(SPOT)
        found.append(note.retry_at - now if note else 0)
        now += found[-1] + 1
    return found


@pytest.mark.parametrize("cause", [Cause.STOCKOUT, Cause.QUOTA, Cause.RESERVATION])
def test_a_shortage_doubles_the_wait_up_to_half_an_hour(cause):
    assert waits(cause, 7) == [60, 120, 240, 480, 960, 1800, 1800]


def test_a_failure_of_no_known_cause_is_retried_twice_at_once():
    assert waits(Cause.ERROR, 4) == [0, 0, 60, 120]


def test_pools_that_fail_together_are_one_try():
    notes = Notes()
    for pool in ("p0", "p1", "p2"):
        notes = notes.with_failure(FLEET, "a", SPOT, pool, Failure(Cause.STOCKOUT, "no"), 0)
    assert notes.in_force("a", 59)[SPOT].pools == ("p0", "p1", "p2")
    assert notes.in_force("a", 60) == {}


def test_an_invalid_spec_is_never_retried_by_time_alone():
    notes = Notes().with_failure(FLEET, "a", SPOT, "pool", Failure(Cause.INVALID, "no"), 0)
    assert SPOT in notes.in_force("a", 10**9)
