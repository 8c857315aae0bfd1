"""Sets of single-host slices that share pools, and what became of them on a `Stage`."""

from collections import Counter


def sharing(pool_set, slices_per_pool=8):
    return pool_set | {"accelerator": "v6e-4", "slicesPerPool": slices_per_pool}


def in_pools(stage):
    """How many slices each of the fleet's pools has."""
    counts = Counter(it.get("nodePool", name) for name, it in stage.world.ours().items())
    return {name: counts[name] for name in stage.world.our_node_pools()}


def calls(cloud):
    """Each write to Google: its own name if it has one, or else its HTTP method."""
    ends = ((it.method, it.path.replace(":", "/").rpartition("/")[2]) for it in cloud.gke.writes())
    return [end if end.endswith("Instances") or end[:3] == "set" else verb for verb, end in ends]
