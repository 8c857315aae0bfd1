"""From a resource's plain properties to the pools that it declares."""

from collections.abc import Mapping
from typing import Any

from tpu_policies.hand_written import HandWrittenPool
from tpu_policies.subjects import DeclaredSet, Fleet, Unknown, Unreadable
from tpu_pools.errors import SpecError
from tpu_pools.spec.deferred import UNKNOWN
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.names import BATCH_TYPE
from tpu_pools.spec.values import segment

NODE_POOL = "gcp:container/nodePool:NodePool"
CLUSTER = "gcp:container/cluster:Cluster"
TYPES = (BATCH_TYPE, NODE_POOL, CLUSTER)

Props = Mapping[str, Any]


def read(type: str, name: str, props: Props, provider: Props) -> Fleet:
    """Read a resource of one of `TYPES`, with UNKNOWN for each value that a preview lacks."""
    if type == BATCH_TYPE:
        return _read_batch(props.get("fleet"))
    if type == NODE_POOL:
        label = f"node pool {segment(name)}"
        pools = [HandWrittenPool(label, props, provider)]
    else:
        label = f"cluster {segment(name)}"
        pools = _inline_pools(label, props, provider)
    tpus, unknown = [], None
    for pool in pools:
        try:
            tpus += [pool] * pool.is_tpu
        except Unknown as error:
            unknown = str(error)
    return Fleet(label, tpus, unknown)


def _read_batch(wire: object) -> Fleet:
    if wire == UNKNOWN:
        return Fleet("the fleet", [], "fleet")
    try:
        # Read as stored, a scaling policy that is not installed here still gives its bounds.
        return declared(FleetSpec.parse(wire, stored=True))
    except SpecError as error:
        raise Unreadable("; ".join(map(str, error.problems))) from None


def declared(spec: FleetSpec) -> Fleet:
    """A fleet's spec in the terms that rules judge."""
    sets = [DeclaredSet(spec, name) for name in sorted(spec.sets)]
    return Fleet(f"fleet {spec.fleet}", sets, spec=spec)


def _inline_pools(label: str, props: Props, provider: Props) -> list[HandWrittenPool]:
    """A cluster's default pool, and those in its `nodePools`."""
    listed = props.get("nodePools") or []
    shared = {key: props[key] for key in ("project", "location", "nodeLocations") if key in props}
    pools = [HandWrittenPool(f"the default pool of {label}", props, provider)]
    for index, pool in enumerate(listed if isinstance(listed, list) else [listed]):
        own = pool if isinstance(pool, Mapping) else {"nodeConfig": pool}
        pools.append(HandWrittenPool(f"nodePools[{index}] of {label}", {**shared, **own}, provider))
    return pools
