"""Stored states that the recorded fleets do not show."""

import json

import pytest

from tpu_pools.errors import FleetError
from tpu_pools.kube import formats
from tpu_pools.model.stored.hold import Hold
from tpu_pools.model.stored.pins import Bound, Pins
from tpu_pools.model.stored.pool_lease import PoolLease

STAMP = {"holder": "job", "since": 900.0, "renewed": 1000.0, "priority": 5, "expired": False}
HOLD = {"holder": "job", "since": 900.0, "priority": 5, "team": "lab"}
META = {"uid": "1", "resourceVersion": "1"}


def lease(holder, **document):
    state = json.dumps({"format": 1, "pool": "p", "set": "a", **document})
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 60}
    return {
        "metadata": {"name": "pool-p", "annotations": {"tpu-pools/state": state}, **META},
        "spec": spec | {"renewTime": formats.micro_time(1000)},
    }


@pytest.mark.parametrize(
    ("raw", "place", "terms"),
    [
        (lease("job", stamp=STAMP, team="lab"), "hold", HOLD),
        (lease(None, stamp=STAMP, team="lab", ended=1010), "former", HOLD),
        (lease(None, stamp=STAMP | {"expired": True}, team="lab"), "expired", HOLD),
        (lease(None, stamp=STAMP, team="lab", ended=1060), "expired", HOLD),
        (lease("job"), "hold", {"holder": "job", "since": 1000}),
        (lease("next", stamp=STAMP, team="lab"), "hold", {"holder": "next", "since": 1000}),
        (lease(None, stamp=STAMP | {"renewed": 950.0}, ended=1060), "former", None),
    ],
)
def test_a_stored_hold_keeps_its_age_priority_and_team(raw, place, terms):
    found = formats.decode(PoolLease, raw)
    hold = terms and Hold(**terms, renewed=1000, duration=60, taints=False, inherited=True)
    assert found == formats.decode(PoolLease, formats.encode(found))
    assert (found.use.hold if place == "hold" else found.use.former) == hold
    assert found.use.may_return == (place == "expired")


def written(lease):
    return json.loads(formats.encode(lease)["metadata"]["annotations"]["tpu-pools/state"])


def test_a_lease_stays_in_format_1_for_as_long_as_its_job_renews_it():
    found = formats.decode(PoolLease, lease("job", stamp=STAMP, state="held", hosts=2))
    told = written(found.having(draining="surplus"))
    assert told.items() >= {"format": 1, "state": "held", "stamp": STAMP, "hosts": 2}.items()
    assert told["draining"] == "surplus"
    assert formats.encode(found)["spec"] == found.origin.raw["spec"]
    assert written(found.having(hold=None)) == {
        "format": 2,
        "pool": "p",
        "set": "a",
        "facts": {"hosts": 2},
    }


@pytest.mark.parametrize(
    ("document", "reads"),
    [
        ({"state": "deleting", "forced": True}, lambda it: it.orders.forced and not it.is_open),
        ({"state": "held", "grace_until": 1060.0}, lambda it: it.use.hold.reprieve == 1060),
        ({"state": "held", "pod": "default/p"}, lambda it: it.is_held and it.is_open),
        ({"state": "hibernating"}, lambda it: it.is_unreadable),
    ],
)
def test_each_stored_state_keeps_its_meaning(document, reads):
    assert reads(formats.decode(PoolLease, lease(None, **document)))


def pins(pin):
    document = json.dumps({"format": 1, "sets": {"a": pin}})
    return {"metadata": {"name": "pins", **META}, "data": {"state.json": document}}


def test_stored_floors_and_ceilings_become_bounds():
    found = formats.decode(Pins, pins({"floors": [[4, 70.0], [2, None]], "ceiling": 6}))
    assert found.sets["a"].bounds == (Bound(4, 70), Bound(2), Bound(6, is_ceiling=True))
    assert formats.decode(Pins, formats.encode(found)) == found


def test_stored_pins_that_are_damaged_are_told_so():
    with pytest.raises(FleetError, match="damaged"):
        formats.decode(Pins, pins({"floors": 3}))
