from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_pools.leasing.shares import Ask, share


@pytest.mark.parametrize(
    ("capacity", "asks", "grants"),
    [
        pytest.param(10, [Ask("a", 0, 3)], [3], id="alone"),
        pytest.param(10, [Ask("a", 3, 3), Ask("b", 2, 10, since=1)], [3, 7], id="takes the rest"),
        pytest.param(10, [Ask("a", 4, 4), Ask("b", 2, 10, since=1)], [4, 6], id="the first grows"),
        pytest.param(10, [Ask("b", 2, 10, since=1)], [10], id="the first has expired"),
        pytest.param(10, [], [], id="nobody asks"),
        pytest.param(0, [Ask("a", 1, 3)], [0], id="nothing to share"),
        pytest.param(5, [Ask("a", 0, 4, since=2), Ask("b", 0, 4, since=1)], [1, 4], id="age"),
        pytest.param(
            5, [Ask("a", 0, 4), Ask("b", 0, 4, priority=1, since=9)], [1, 4], id="priority"
        ),
        pytest.param(
            8, [Ask("a", 1, 8, priority=9), Ask("b", 3, 8)], [5, 3], id="a minimum beats a maximum"
        ),
        pytest.param(
            4, [Ask("a", 4, 4, priority=9), Ask("b", 0, 0, in_use=3)], [1, 3], id="use stays"
        ),
        pytest.param(
            4, [Ask("a", 0, 4, priority=9), Ask("b", 0, 4, has=4)], [4, 0], id="idle slices move up"
        ),
        pytest.param(
            4, [Ask("a", 0, 4), Ask("b", 0, 4, has=4, since=1)], [0, 4], id="but not sideways"
        ),
        pytest.param(
            40, [Ask("a", 0, 9, unit=16), Ask("b", 0, 9, unit=4)], [2, 2], id="whole slices"
        ),
        pytest.param(
            3, [Ask("a", 4, 4, gang=True), Ask("b", 1, 2, since=1)], [0, 2], id="no part of a gang"
        ),
        pytest.param(
            4,
            [Ask("a", 0, 3, in_use=3), Ask("b", 0, 3, in_use=3, priority=1)],
            [1, 3],
            id="a lowered budget drains the lowest priority",
        ),
    ],
)
def test_shares_a_capacity(capacity, asks, grants):
    granted = share(capacity, asks)
    assert [granted[ask.key] for ask in asks] == grants


@st.composite
def queues(draw):
    asks = []
    for key in range(draw(st.integers(1, 5))):
        low, more, in_use, idle = (draw(st.integers(0, 4)) for _ in range(4))
        asks.append(
            Ask(
                key,
                low,
                low + more,
                in_use=in_use,
                has=in_use + idle,
                unit=draw(st.sampled_from([1, 4, 16])),
                priority=draw(st.integers(0, 2)),
                since=draw(st.integers(0, 2)),
                gang=draw(st.booleans()),
            )
        )
    return asks


capacities = st.integers(0, 200)


@given(capacities, queues())
def test_never_grants_more_than_there_is_or_than_was_asked(capacity, asks):
    grants = share(capacity, asks)
    assert sum(grants[ask.key] * ask.unit for ask in asks) <= capacity
    assert all(0 <= grants[ask.key] <= max(ask.max, ask.in_use) for ask in asks)


@given(st.integers(0, 20), queues())
def test_meets_every_minimum_that_fits_and_leaves_what_is_in_use(extra, asks):
    floors = {ask.key: max(ask.min, ask.in_use) for ask in asks}
    grants = share(sum(floors[ask.key] * ask.unit for ask in asks) + extra, asks)
    assert all(grants[key] >= floor for key, floor in floors.items())


@given(capacities, queues())
def test_leaves_no_slice_that_somebody_could_use(capacity, asks):
    asks = [replace(ask, gang=False) for ask in asks]
    grants = share(capacity, asks)
    left = capacity - sum(grants[ask.key] * ask.unit for ask in asks)
    assert all(grants[ask.key] >= ask.max or left < ask.unit for ask in asks)


@given(capacities, queues(), st.data())
def test_does_not_depend_on_the_order_of_the_asks(capacity, asks, data):
    assert share(capacity, data.draw(st.permutations(asks))) == share(capacity, asks)
