"""Ways to break each rule of the line, which the busy histories have to notice."""

from tpu_pools.allocator.feasibility import Feasibility
from tpu_pools.allocator.line import _Line
from tpu_pools.allocator.teams import Teams
from tpu_pools.allocator.victims import Victims
from tpu_pools.model.asks import Status
from tpu_pools.planner import slices


def no_order(patch):
    """An ask within its team's guarantee stands among the borrowers."""
    patch.setattr(Teams, "has_guarantee", lambda *_: False)


def passing_the_head(patch):
    """An ask that waits sets nothing aside."""

    def only_wait(line, outcome, way):
        outcome.status, outcome.lacking = Status.WAITING, way.need.slices

    patch.setattr(_Line, "_set_aside", only_wait)


def endless_patience(patch):
    """An ask keeps others waiting, however long the holds in its way last."""
    patch.setattr(Feasibility, "lasting", lambda *_: 0)


def buying_parts(patch):
    """A gang buys what it can, though that does not complete it."""

    def buy(line, outcome, way):
        outcome.status, outcome.lacking = Status.WAITING, way.need.slices - line._take(outcome, way)

    patch.setattr(_Line, "_keep_part", buy)


def preempting_equals(patch):
    """Any job may preempt any other, which can then take its slices back."""
    patch.setattr(Victims, "outranks", lambda victims, winner, set_name, it: it.preemptible)


def no_dip(patch):
    """A pool is returned the moment that demand falls."""
    patch.setattr(slices, "_DIP", 0)
