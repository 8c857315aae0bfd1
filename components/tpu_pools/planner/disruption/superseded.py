"""Pools on a fall-back whose successors on a better entry are ready."""

from collections.abc import Iterator

from tpu_pools.model.reasons import Superseded
from tpu_pools.planner.allocate import SetAllocation
from tpu_pools.planner.disruption.proposal import Proposal


def propose(each: SetAllocation) -> Iterator[Proposal]:
    if each.move and each.move.new.ready:
        yield Proposal(each.move.old, Superseded(each.move.new.name))
