"""One round's decisions. Each stage is a function from frozen data to frozen data.

To delete pools for a new reason, add a module to `disruption/` and list it in its `propose`.
"""

from tpu_pools.model.plan import Options, Plan
from tpu_pools.model.reasons import Wording
from tpu_pools.model.snapshot import Snapshot
from tpu_pools.planner.admit import admit
from tpu_pools.planner.allocate import allocate
from tpu_pools.planner.assemble import assemble, set_plans
from tpu_pools.planner.at_rest import pools_at_rest
from tpu_pools.planner.disruption import emptied, reclaimed, rolls
from tpu_pools.planner.disruption.guard import guard
from tpu_pools.planner.disruption.propose import propose
from tpu_pools.planner.grow import grow
from tpu_pools.planner.observe import observe


def plan(
    snapshot: Snapshot, words: Wording, options: Options | None = None, last: Plan | None = None
) -> Plan:
    """Decide what a round should do.

    `words` gives the text that Leases keep for jobs, and the `last` plan saves time. No decision
    depends on either.
    """
    if snapshot.record is None:
        return Plan(now=snapshot.now)
    options, at_rest = options or Options(), pools_at_rest(last, snapshot)

    # Each pool, joined with its lease, nodes and pods.
    fleet = observe(snapshot, snapshot.record, words, options, at_rest)
    # Who gets which slices, which are to be created, and which can go.
    allocation = allocate(fleet, notes_refusals=True)
    # A verdict on each pool that is to be deleted. Nothing else decides a delete.
    verdicts = guard(fleet, propose(fleet, allocation), options.force)
    # The new pools that there is room for.
    growth = grow(fleet, allocation, verdicts, options)
    # Rolls come later and pass the same guard, since new pools count against `maxUnavailable`.
    for name, grown in growth.items():
        set_view = fleet.declared[name]
        turns = rolls.propose(set_view, allocation, verdicts, grown, options.force, fleet.now)
        verdicts = verdicts | guard(fleet, turns, options.force)
    # A notice of preemption outranks any reason that would wait for the job.
    notices = reclaimed.propose(fleet, allocation.assignment, verdicts)
    verdicts = verdicts | guard(fleet, notices, options.force)
    # A shared pool goes once it has no slice, and is to get none.
    verdicts = verdicts | guard(fleet, emptied.propose(fleet, growth), options.force)
    # The steps that the limits allow, and a reason for each call that they hold back.
    sets = set_plans(fleet, allocation, verdicts, growth, at_rest)
    admitted = admit(fleet, sets.values(), words, options, at_rest)

    return assemble(fleet, allocation, sets, admitted, at_rest)
