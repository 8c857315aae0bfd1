"""Short ways to write sets and fleets."""

from tpu_pools.spec.names import pool_name

FLEET = "test"
ZONE = "us-east5-b"
AUTOSCALING = {"enabled": True, "totalMaxNodeCount": 8, "locationPolicy": "ANY"}
QUICK = {"poll": 0.05, "settle": 0.1, "requestTimeout": 3, "retryAfter": 60}


def fixed(size, **keys):
    return pool_set({"policy": "fixed", "size": size}, **keys)


def elastic(low, high, **keys):
    return pool_set({"policy": "elastic", "min": low, "max": high}, **keys)


def demand(low, high, spare=0, **keys):
    return pool_set({"policy": "demand", "min": low, "max": high, "spare": spare}, **keys)


def pool_set(scaling, **keys):
    """Two-host slices of 8 chips, on demand, that go as soon as their job has."""
    base = {"accelerator": "v6e-8", "zone": ZONE, "capacity": "on-demand", "ttlAfterFinished": 0}
    return base | {"scaling": scaling} | keys


def config(cluster, sets, **keys):
    """The keys under `tpu-pools:`, with timings that suit a test."""
    limits = QUICK | keys.pop("limits", {})
    return {
        "fleet": FLEET,
        "cluster": cluster,
        "sets": sets,
        "timeout": 90,
        "limits": limits,
    } | keys


def name(set_name, index):
    return pool_name(FLEET, set_name, index)


def names(set_name, *indices):
    return {name(set_name, index) for index in indices}


def foreign_pool(pool, **config):
    """The body of a pool of the same shape as `pool_set`'s, made by some other tool."""
    return {
        "name": pool,
        "locations": [ZONE],
        "initialNodeCount": 2,
        "placementPolicy": {"type": "COMPACT", "tpuTopology": "2x4"},
        "config": {"machineType": "ct6e-standard-4t", **config},
    }


def autoscaled_pool(pool, nodes, **fields):
    """The body of a pool of v6e-4 slices, one on each node."""
    config = {"machineType": "ct6e-standard-4t"} | fields.pop("config", {})
    usual = {"locations": [ZONE], "initialNodeCount": nodes, "autoscaling": AUTOSCALING}
    return {"name": pool, "config": config} | usual | fields
