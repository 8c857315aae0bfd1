"""One round's decisions. Each stage is a function from frozen data to frozen data.

To give pools back for a new reason, add a module to `disruption/` and list it in its `propose`.
"""

from tpu_pools.model.plan import Options, Plan
from tpu_pools.model.reasons import Wording
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.planner.admit import admit
from tpu_pools.planner.allocate import allocate
from tpu_pools.planner.assemble import assemble, set_plans
from tpu_pools.planner.demand import demand
from tpu_pools.planner.disruption import reclaimed
from tpu_pools.planner.disruption.guard import guard
from tpu_pools.planner.disruption.propose import propose, propose_rolls
from tpu_pools.planner.grow import grow
from tpu_pools.planner.observe import observe


def plan(snapshot: Snapshot, words: Wording, options: Options | None = None) -> Plan:
    """`words` gives the text that Leases keep for jobs. No decision depends on what it says."""
    if snapshot.record is None:
        return Plan(now=snapshot.now)
    options = options or Options()

    # Each pool, joined with its lease, nodes and pods.
    fleet = observe(snapshot, snapshot.record, words, options)
    # Each set's target.
    wanted = demand(fleet)
    # The targets, spread over capacity entries and budgets.
    allocation = allocate(fleet, wanted)
    # The pools that are wanted back, each with its reason.
    proposals = propose(fleet, allocation)
    # A verdict on each. Nothing else decides a delete.
    verdicts = guard(fleet, proposals, options.force)
    # The new pools.
    growth = grow(fleet, allocation, verdicts)
    # Rolls come later and pass the same guard, since new pools count against `maxUnavailable`.
    rolls = propose_rolls(allocation, verdicts, growth, options.force)
    verdicts = verdicts | guard(fleet, rolls, options.force)
    # So does preemption, which is only for waiters whom none of the above will serve.
    claims = reclaimed.propose(fleet, allocation, verdicts, growth)
    verdicts = verdicts | guard(fleet, claims, options.force)
    # The steps that the limits allow, and a reason for each call that they hold back.
    sets = set_plans(fleet, wanted, verdicts, growth)
    admitted = admit(fleet, sets.values(), words, options)

    return assemble(fleet, wanted, sets, admitted)
