"""Who gets which of a set's pools."""

import pytest

from tests.support.world import NOW, held, request
from tpu_pools.leasing.queue import grants, promise
from tpu_pools.model.stored.pool_lease import PoolLease


def pools(zones, **fields):
    return [
        PoolLease(pool=f"{z}{i}", set="a").having(zone=z, **fields) for i, z in enumerate(zones)
    ]


def waiter(holder, slices, **fields):
    return request(holder, slices, slices, waiter=True, **fields)


@pytest.mark.parametrize(
    ("waiters", "zones", "shares"),
    [
        pytest.param(
            [waiter("new", 1, since=2), waiter("old", 1, since=1)],
            "x",
            {"old": ["x0"], "new": []},
            id="age",
        ),
        pytest.param(
            [waiter("old", 1), waiter("high", 1, since=9, priority=1)],
            "x",
            {"high": ["x0"], "old": []},
            id="priority",
        ),
        pytest.param([waiter("gang", 2)], "xyy", {"gang": ["y1", "y2"]}, id="one zone"),
        pytest.param(
            [waiter("big", 3), waiter("small", 1, since=1)],
            "xx",
            {"big": ["x0", "x1"], "small": []},
            id="a small gang cannot starve a large one",
        ),
        pytest.param(
            [waiter("hopeless", 9), waiter("small", 1, since=1)],
            "x",
            {"small": ["x0"], "hopeless": []},
            id="a gang above the maximum holds nobody up",
        ),
    ],
)
def test_waiters_are_served_in_line(waiters, zones, shares):
    promised = promise(waiters, pools(zones), [], largest=8)
    assert {holder: [each.pool for each in own] for holder, own in promised.items()} == shares


def test_a_gang_grows_in_the_zone_that_it_has():
    promised = promise([waiter("job", 2)], pools("xxy"), pools("y", **held("job")), largest=8)
    assert [lease.pool for lease in promised["job"]] == ["y2"]


@pytest.mark.parametrize(
    ("requests", "ready", "granted"),
    [
        ([request("a", 2, 8)], pools("x"), {"a": 0}),
        ([request("a", 2, 8)], pools("xxx"), {"a": 3}),
        ([request("a", 1, 2)], pools("xxx"), {"a": 2}),
        ([request("a", 1, 8)], pools("x") + pools("yy", **held("other")), {"a": 1}),
        ([request("a", 1, 8)], pools("x") + pools("yy", **held("a")), {"a": 3}),
        ([request("a", 1, 8)], pools("x") + pools("y", draining="surplus"), {"a": 1}),
        ([request("a", 1, 8, running=2)], pools("xx", pod="p"), {"a": 2}),
        ([request("a", 1, 8, priority=5), request("b", 2, 8)], pools("xxxxx"), {"a": 3, "b": 2}),
    ],
)
def test_requests_share_the_ready_slices_that_are_free_or_their_own(requests, ready, granted):
    assert grants(requests, ready) == granted


def test_a_request_lives_for_180_seconds_unless_it_is_cancelled():
    assert [request("a", 1, 1).wants(NOW + age) for age in (179.9, 180)] == [True, False]
    assert not request("a", 1, 1, cancelled="removed").wants(NOW)
