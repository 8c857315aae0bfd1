"""A job's standing request."""

import pytest

from tests.support.specs import demand, elastic, fixed, name
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools import Elastic, Fixed, LeaseCancelled, Noop, Resize, SpecError


def holders(client):
    return [request.holder for request in client.status().sets["a"].requests]


def test_a_request_is_cancelled_on_exit_and_on_error(fleet):
    fleet.up({"a": demand(0, 4)})
    client = fleet.client()
    with client.request("a", holder="job", scaling=Fixed(2)):
        assert holders(client) == ["job"]
    assert holders(client) == []
    with pytest.raises(RuntimeError), client.request("a", holder="job", scaling=Fixed(2)):
        raise RuntimeError
    assert holders(client) == []


@virtual
def test_a_running_job_grows_when_slices_come_free_and_shrinks_when_one_is_lost(fleet, sandbox):
    fleet.up({"a": elastic(0, 3)})
    client = fleet.client()
    other = client.acquire("a", holder="other")
    with client.request("a", holder="job", scaling=Elastic(2, 3, interval=0)) as request:
        assert request.decide() == Resize(2)
        lease = client.acquire("a", holder="job", slices=2)
        assert request.decide(running=2) == Noop()
        other.release()
        eventually(lambda: request.decide(running=2) == Resize(3))
        lease.resize(3)
        assert request.decide(running=3) == Noop()

        sandbox.gke.preempt(name("a", 1), hosts=1)
        eventually(lambda: request.decide(running=3) == Resize(2))
        sandbox.gke.preempt(name("a", 2))
        eventually(lambda: request.granted() < 2)
        assert request.decide(running=3) == Noop()


@virtual
def test_a_running_job_shrinks_when_one_of_its_pools_is_wanted_back(fleet):
    fleet.up({"a": elastic(0, 3)})
    client = fleet.client()
    with (
        client.request("a", holder="job", scaling=Elastic(1, 3, interval=0)) as request,
        client.acquire("a", holder="job", slices=3) as lease,
    ):
        assert client.delete_pools_above("a", 2, wait=False) == 1
        assert request.decide(running=3) == Resize(2)
        (wanted_back,) = lease.wait_for_trouble(60)
        lease.resize(2)
        assert wanted_back not in lease.pools
        assert request.decide(running=2) == Noop()


@virtual
def test_a_job_without_a_lease_is_not_counted_twice(fleet, sandbox):
    fleet.up({"a": demand(2, 8)})
    client = fleet.client()
    with client.request("a", holder="job", scaling=Fixed(2)) as request:
        for index in range(2):
            sandbox.kube.run_pod(f"train-{index}", pool=name("a", index))
        request.decide(running=2)
        assert client.status().sets["a"].target == 2


@virtual
def test_a_restarted_requester_keeps_its_place_in_line(fleet):
    fleet.up({"a": demand(0, 4)})
    with fleet.client() as dying:
        dying.request("a", holder="older", scaling=Fixed(1))
    client = fleet.client()
    eventually(lambda: client.status().sets["a"].requests[0].age > 1)
    for holder in ("newer", "older"):
        client.request("a", holder=holder, scaling=Fixed(1))
    assert holders(client) == ["older", "newer"]


@virtual
def test_a_minimum_that_the_set_can_never_meet_is_refused(fleet):
    fleet.up({"a": demand(0, 4)})
    with pytest.raises(SpecError, match=r"scaling\.min: 5 is outside the bounds of set a, 0 to 4"):
        fleet.client().request("a", holder="job", scaling=Elastic(5, 8))


@virtual
def test_removing_the_set_cancels_its_requests(fleet):
    fleet.up({"a": fixed(0), "b": demand(0, 1)})
    with fleet.client().request("b", holder="job", scaling=Fixed(1)) as request:
        fleet.up({"a": fixed(0)})
        with pytest.raises(LeaseCancelled, match="set b was removed"):
            request.decide()
