"""Reading a pool in a set's terms."""

import pytest

from tests.spec.builders import body_of, config, fleet_with
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import budget_of, read_pool
from tpu_pools.spec.node_pool import merge


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"machineType": "n2-standard-4"}},
        {"initialNodeCount": 3},
        {"locations": ["us-east5-a", "us-east5-b"]},
        {"autoscaling": {"enabled": True, "totalMaxNodeCount": 9}},
    ],
)
def test_a_pool_that_is_not_one_slice_has_no_shape(change):
    assert read_pool(merge(body_of(fleet_with(accelerator="v6e-4")), change), "p").shape is None


def test_a_pool_fits_only_its_own_zone_and_capacity():
    entries = [
        {"reservation": "projects/acme-ml/reservations/r"},
        {"reservation": "r", "zone": "us-east5-a"},
        {"reservation": "projects/other/reservations/r"},
        {"reservation": "r/reservationBlocks/b"},
        "on-demand",
    ]
    live = read_pool(body_of(fleet_with(capacity={"reservation": "r"})), "acme-ml")
    fits = [live.fits(offer) for offer in fleet_with(capacity=entries).offers("a")]
    assert fits == [True, False, False, False, False]
    assert budget_of(FleetSpec.parse(config(sets={})), live) == "acme-ml/us-east5-b/r"
