"""A round, as lines for a log."""

from tpu_pools.model.plan import SetPlan
from tpu_pools.model.reasons import Targeted
from tpu_pools.model.steps import Create, Step, Update, Verb
from tpu_pools.report.reasons import words
from tpu_pools.spec.values import counted


def step_line(step: Step) -> str | None:
    """What a step does and why. None for bookkeeping."""
    why = words(step.reason) if step.reason else ""
    match step:
        case Step(verb=None, evict=[_, *_] as pods):
            return f"evict {counted(len(pods), 'pod')}"
        case Step(verb=None):
            return None
        case Step(call=Create(entry=entry)):
            return f"create on {entry}: {why}"
        case Step(call=Update(change=change)):
            return f"{step.verb}: {', '.join(change)}"
        case Step(verb=Verb.KEEP):
            return f"keep after all: {f'{why} is on it' if why else 'it is wanted again'}"
        case Step(verb=Verb.RETAIN, lease=lease) if lease:
            return f"retain for {words(lease.user)}: {why}"
    return f"{step.verb}: {why}"


def target_line(set_plan: SetPlan) -> str:
    return words(Targeted(set_plan.target.pools, set_plan.target.basis))
