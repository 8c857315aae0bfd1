"""Small valid specs, for a test to change one thing in."""

import pytest

from tpu_pools.errors import SpecError
from tpu_pools.spec.body import ClusterTraits, node_pool_body
from tpu_pools.spec.fleet import FleetSpec

CLUSTER = {"project": "acme-ml", "location": "us-east5", "name": "training"}
PLAIN_CLUSTER = ClusterTraits()


def a_set(**keys):
    scaling = {"policy": "fixed", "size": 1}
    return {
        "accelerator": "v6e-16",
        "zone": "us-east5-b",
        "capacity": "spot",
        "scaling": scaling,
    } | keys


def config(**keys):
    return {"fleet": "prod", "cluster": CLUSTER, "sets": {"a": a_set()}} | keys


def fleet_with(**set_keys):
    return FleetSpec.parse(config(sets={"a": a_set(**set_keys)}))


def body_of(fleet, name="a", index=0, traits=PLAIN_CLUSTER):
    return node_pool_body(fleet, name, index, fleet.offers(name)[0], traits)


def problems(call, *args, **keys):
    with pytest.raises(SpecError) as caught:
        call(*args, **keys)
    return {problem.path: problem.message for problem in caught.value.problems}


def through_pulumi(value):
    """Whole numbers come back as floats."""
    if isinstance(value, dict):
        return {key: through_pulumi(item) for key, item in value.items()}
    if isinstance(value, list):
        return [through_pulumi(item) for item in value]
    return float(value) if type(value) is int else value
