"""Where GKE's list of pools disagrees with the fleet's Leases.

A list can be short, empty or out of date. What follows from a disagreement cannot be undone: a
Lease is overwritten or removed. So each such pool is read by itself first.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tpu_pools.model.grouping import group_by
from tpu_pools.model.snapshot import Node, incarnation_of, is_ready, set_of
from tpu_pools.model.stored.pool_lease import PoolLease

_AT_WORK = ("RECONCILING", "STOPPING")


def discrepancies(
    fleet: str, listed: Mapping[str, Mapping[str, Any]], leases: Mapping[str, PoolLease]
) -> Iterator[str]:
    """The pools on which the list and the Leases disagree."""
    yield from {it.node_pool for it in leases.values()} - listed.keys()
    parents = filter(None, {it.parent for it in leases.values()})
    yield from (name for name in parents if not _set_in(listed.get(name, {}), fleet))
    for name, body in listed.items():
        set_name = _set_in(body, fleet)
        if (lease := leases.get(name)) is None:
            if set_name:
                yield name
        elif (
            set_name is None
            or lease.facts.incarnation not in (None, incarnation_of(body))
            or (lease.phase.awaited and body.get("status") not in _AT_WORK)
        ):
            yield name


def node_discrepancies(
    fleet: str,
    listed: Mapping[str, Mapping[str, Any]],
    leases: Mapping[str, PoolLease],
    nodes: Iterable[Node],
) -> set[str]:
    """The pools whose cached nodes may be behind GKE: they have just come up, or just gone."""
    by_pool = group_by(nodes, lambda node: node.node_pool)
    return _unlisted(fleet, listed, by_pool) | {
        name
        for name, lease in leases.items()
        if lease.is_open
        and not lease.is_shared
        and lease.facts.unready_since is None
        and not is_ready(lease, by_pool[name])
        if listed.get(name, {}).get("status") == "RUNNING"
    }


def pool_discrepancies(
    fleet: str,
    listed: Mapping[str, Mapping[str, Any]],
    leases: Mapping[str, PoolLease],
    nodes: Iterable[Node],
    adoptees: Iterable[str],
) -> set[str]:
    """Where the nodes disagree with the list: it lacks their pool as ours, or shows one with none.

    A new Lease names no incarnation yet, so an old list could pass an earlier pool off as its own.
    """
    by_pool = group_by(nodes, lambda node: node.node_pool)
    ours = _unlisted(fleet, listed, by_pool) | ((by_pool.keys() & adoptees) - listed.keys())
    return ours | {
        name
        for name in leases.keys() & listed.keys()
        if leases[name].facts.incarnation is None and name not in by_pool
        if incarnation_of(listed[name]) and listed[name].get("status") != "PROVISIONING"
    }


def _unlisted(
    fleet: str, listed: Mapping[str, Mapping[str, Any]], nodes: Mapping[str, Sequence[Node]]
) -> set[str]:
    others = (name for name in nodes if not _set_in(listed.get(name, {}), fleet))
    return {name for name in others if any(node.fleet == fleet for node in nodes[name])}


def _set_in(body: Mapping[str, Any], fleet: str) -> str | None:
    return set_of(body.get("config", {}).get("labels", {}), fleet)
