"""One reservation is one budget."""

import pytest

from tests.support.specs import ZONE, demand, elastic, fixed, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually
from tpu_pools import PermissionDenied, SpecError
from tpu_pools.gke.api import Gke

pytestmark = virtual

V6E = "ct6e-standard-4t"
RESERVED = {"accelerator": "v6e-16", "capacity": {"reservation": "r"}}


def test_demand_on_the_higher_set_moves_idle_chips_over_and_spares_held_pools(
    fleet, sandbox, autoscale
):
    sandbox.gke.add_reservation("r", ZONE, V6E, chips=64)
    low = elastic(0, 8, capacity={"reservation": "r"})
    fleet.up({"low": low, "high": demand(0, 4, priority=1, **RESERVED)})
    client = fleet.client()
    sandbox.kube.run_pod("train", pool=name("low", 7))
    with client.acquire("low", holder="small") as small:
        sandbox.gke.clear_log()
        autoscale()
        with client.acquire("high", holder="big", slices=3, timeout=90):
            assert fleet.pools() == {*small.pools, name("low", 7), *names("high", 0, 1, 2)}
            assert len(fleet.sent("POST")) == 3, "no create met a full reservation"
            assert not small.trouble
        eventually(lambda: fleet.pools("RUNNING") == names("low", *range(8)))


def test_minimums_beyond_the_reservation_are_refused_and_a_full_one_of_ours_is_not(fleet, sandbox):
    sandbox.gke.add_reservation("r", ZONE, V6E, chips=64)
    with pytest.raises(SpecError, match=r"96 chips \(a 48, b 48\).* has 64"):
        fleet.up({"a": fixed(3, **RESERVED), "b": fixed(3, **RESERVED)})
    assert sandbox.gke.writes() == []

    fleet.up({"a": fixed(4, **RESERVED)})
    assert fleet.preview().in_sync
    fleet.up()
    assert (len(sandbox.gke.writes()), fleet.warnings) == (4, [])


def test_five_slices_spread_over_reservations_with_room_for_three_and_two(fleet, sandbox):
    sandbox.gke.add_reservation("first", ZONE, V6E, chips=24)
    sandbox.gke.add_reservation("second", ZONE, V6E, vms=4)
    fleet.up({"a": fixed(5, capacity=[{"reservation": "first"}, {"reservation": "second"}])})
    used = [p["config"]["reservationAffinity"]["values"] for p in sandbox.gke.pools().values()]
    assert sorted(used) == [["first"]] * 3 + [["second"]] * 2
    assert len(sandbox.gke.writes()) == 5


@pytest.mark.parametrize(
    "size", [{"chips": 64, "used_by_others": 24}, {"vms": 16, "used_by_others": 6}], ids=str
)
def test_computes_budget_is_its_chips_less_others_use(fleet, sandbox, size):
    sandbox.gke.add_reservation("r", ZONE, V6E, **size)
    fleet.up({"a": elastic(1, 4, **RESERVED)})
    (account,) = fleet.client().status().reservations.values()
    assert (account.budget, account.used, account.others) == (40, 32, 24)
    assert len(sandbox.gke.writes()) == 2
    assert "2 of 4" in fleet.warnings[0]
    assert "budget of 40 chips" in fleet.warnings[0]


def test_a_budget_in_the_config_binds_and_needs_no_answer_from_compute(fleet, sandbox, monkeypatch):
    async def refuse(*_):
        raise PermissionDenied("compute.reservations.get")

    monkeypatch.setattr(Gke, "reservation", refuse)
    sandbox.gke.add_reservation("r", ZONE, V6E, chips=64, project="other")
    shared = {"r": {"name": "r", "project": "other", "chips": 16}}
    fleet.up({"a": elastic(0, 4, **RESERVED)}, reservations=shared)
    assert fleet.pools() == names("a", 0)


@pytest.mark.parametrize("size", [{"chips": 64}, {"vms": 16}], ids=str)
def test_a_reservation_of_another_generation_is_refused_before_any_create(fleet, sandbox, size):
    sandbox.gke.add_reservation("r", ZONE, "ct5p-hightpu-4t", **size)
    with pytest.raises(SpecError, match=r"sets\.a\.capacity: .*(ct5p|v5p)"):
        fleet.up({"a": fixed(1, **RESERVED)})
    assert sandbox.gke.writes() == []


def test_a_missing_reservation_is_named(fleet):
    with pytest.raises(SpecError, match=f"no reservation r in {ZONE}"):
        fleet.up({"a": fixed(1, **RESERVED)})
