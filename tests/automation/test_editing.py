import pytest

from tests.support.specs import fixed
from tpu_pools import PoolSet, SpecError
from tpu_pools.automation.editing import Edit, edited
from tpu_pools.spec.fleet import FleetSpec

BASE = {"fleet": "jobs", "cluster": "acme-ml/us-east5/training"}


def reservation(name):
    return {name: {"name": name, "zone": "us-east5-b", "chips": 64}}


def test_settings_that_a_script_leaves_out_stay_as_last_declared():
    theirs = {"a": fixed(1, capacity={"reservation": "big"})}
    last = BASE | {"sets": theirs, "reservations": reservation("big"), "timeout": "5m"}
    ours = FleetSpec.parse(BASE | {"reservations": reservation("small"), "limits": {"poll": 3}})

    spec = edited(last, ours, Edit(put={"b": PoolSet.parse(fixed(2))}))

    assert spec.sets.keys() == {"a", "b"}
    assert spec.reservations.keys() == {"big", "small"}
    assert (spec.timeout, spec.limits.poll) == (300, 3)


def test_putting_a_set_replaces_its_whole_spec():
    last = BASE | {"sets": {"a": fixed(1, priority=7)}}
    spec = edited(last, FleetSpec.parse(BASE), Edit(put={"a": PoolSet.parse(fixed(2))}))
    assert (spec.sets["a"].scaling.bounds, spec.sets["a"].priority) == ((2, 2), 0)


def test_the_edited_fleet_is_checked_as_a_whole():
    elsewhere = PoolSet.parse(fixed(1, zone="europe-west4-a"))
    with pytest.raises(SpecError, match=r"sets\.a\.zone"):
        edited({}, FleetSpec.parse(BASE), Edit(put={"a": elsewhere}))
