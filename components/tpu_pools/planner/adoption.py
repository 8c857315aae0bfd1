"""Whether a pool that somebody else made can join a set, and in which place."""

from collections.abc import Iterable

from tpu_pools.model.snapshot import Pool
from tpu_pools.spec.autoscaling import autoscaling_of
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.live import read_shape, single_node_body
from tpu_pools.spec.names import FLEET_LABEL, JOB_KEY_LABEL, SHARED_LABEL, job_key, pool_index


def is_shared(fleet: str, specs: Iterable[FleetSpec], pool: Pool) -> bool:
    """Whether each of the pool's nodes is a slice of the fleet, or is to be adopted as one."""
    if FLEET_LABEL in pool.live.labels:
        return pool.set_in(fleet) is not None and SHARED_LABEL in pool.live.labels
    sets = (it for spec in specs for it in spec.sets.values() if it.slices_per_pool > 1)
    return any(pool.name in it.adopt for it in sets) and is_divisible(pool)


def is_divisible(pool: Pool) -> bool:
    """Whether each of the pool's nodes could be a slice by itself."""
    shape = read_shape(single_node_body(pool.body))
    return shape is not None and not shape.multi_host and pool.live.capacity != "flex-start"


def adoption_refusal(fleet: FleetSpec, set_name: str, pool: Pool, nodes: int) -> str | None:
    """Why a pool with this many nodes cannot join a set. Adoption must not get round a policy."""
    spec, live = fleet.sets[set_name], pool.live
    if owner := live.labels.get(FLEET_LABEL):
        other = pool.set_in(fleet.fleet)
        return f"it belongs to set {other}" if other else f"it belongs to fleet {owner}"
    has_many = pool.is_shared or live.shape is None or nodes > 1
    if has_many and spec.slices_per_pool == 1 and is_divisible(pool):
        return "it can have many single-host nodes, so its set needs slicesPerPool"
    if live.shape is None:
        return "it is not one TPU slice of a known shape"
    if live.shape != spec.shape:
        found, declared = (f"{s.machine_type} {s.topology}" for s in (live.shape, spec.shape))
        return f"it is {found}, and the set is {declared}"
    if {it.zone for it in fleet.offers(set_name) if live.covers(it)} != {*live.zones}:
        entries = ", ".join(offer.key for offer in fleet.offers(set_name))
        own = f"{live.reservation or live.capacity}/{','.join(live.zones)}"
        return f"it is on {own}, and the set's capacity entries are {entries}"
    if pool.body.get("queuedProvisioning", {}).get("enabled"):
        return "it has queued provisioning, which its replacement would lack"
    is_empty = not (pool.is_shared or nodes)
    if is_empty and autoscaling_of(pool.body):
        return "it is empty, and no longer needed, since a set makes its own slices; delete it"
    if is_empty and not (pool.body.get("initialNodeCount") or live.capacity == "flex-start"):
        fix = f"resize it to {spec.shape.hosts} first"
        return f"it is resized to 0 nodes, and its replacement would bill; {fix}"
    if spec.job and index_of(fleet, set_name, pool) is None:
        return f"its {JOB_KEY_LABEL} label names no replica of the set's job"
    return None


def index_of(fleet: FleetSpec, set_name: str, pool: Pool) -> int | None:
    """The index in a pool's name. An adopted pool has none, unless it serves a job's replica."""
    index = pool_index(fleet.fleet, set_name, pool.name)
    spec = fleet.sets.get(set_name)
    if index is None and spec and spec.job:
        keys = (job_key(spec.job, i) for i in range(spec.scaling.largest[1]))
        wanted = pool.live.labels.get(JOB_KEY_LABEL)
        return next((i for i, key in enumerate(keys) if key == wanted), None)
    return index
