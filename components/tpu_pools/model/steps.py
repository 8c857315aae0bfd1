"""One pool's writes in one round, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar

from tpu_pools.model.pods import Pod
from tpu_pools.model.reasons import Reason
from tpu_pools.model.snapshot import FleetTaint, Node, Pool
from tpu_pools.model.stored.ask_lease import AskLease
from tpu_pools.model.stored.pool_lease import PoolLease


@dataclass(frozen=True, slots=True)
class Create:
    body: Mapping[str, Any]
    entry: str
    group: str | None = None
    """For a slice of a shared pool, the instance group that is to create it."""


@dataclass(frozen=True, slots=True)
class Update:
    change: Mapping[str, Any]
    """One setting, such as `labels`, `taints` or `autoscaling`, with its whole new value."""
    etag: str = ""
    group: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class Delete:
    group: str | None = None


Call = Create | Update | Delete


class Verb(StrEnum):
    CREATE = "create"
    UPDATE = "update"
    ADOPT = "adopt"
    ABANDON = "abandon"
    RETAIN = "retain"
    RETURN = "return"
    KEEP = "keep"
    """Undo a return."""
    DELETE = "delete"


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """One pool's writes, in the order of these fields. Each needs those before it to succeed."""

    pool: str
    set: str
    verb: Verb | None = None
    """None for bookkeeping."""
    reason: Reason | None = None
    confirm: Pool | None = None
    """The pool as the plan saw it. A direct read has to show the same."""
    cancel: AskLease | None = None
    """A waiter's ask to cancel before the pool is touched."""
    claimant: AskLease | None = None
    """The waiter for whom a lease is ended. A direct read has to show it still waiting."""
    lease: PoolLease | None = None
    nodes: Sequence[Node] = ()
    taints: frozenset[FleetTaint] = frozenset()
    """The fleet's taints that `nodes` are to have."""
    unfences: bool = False
    start_settling: PoolLease | None = None
    """The lease to stamp with the time by which every node was tainted."""
    evict: Sequence[Pod] = ()
    call: Call | None = None
    forget: PoolLease | None = None
    """The Lease to delete, once its pool is gone or no longer the fleet's."""

    @property
    def is_empty(self) -> bool:
        writes = self.lease, self.nodes, self.start_settling, self.evict, self.call, self.forget
        return not any(writes)
