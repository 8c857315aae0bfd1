"""The rules that keep the planner readable."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import tpu_pools
from tests.support.specs import ZONE, demand, fixed, name
from tests.support.world import World, held, request
from tpu_pools.model import reasons
from tpu_pools.model.stored.pool_lease import RECORD_OF, RECORDS
from tpu_pools.report.reasons import _WORDS

SOURCE = Path(tpu_pools.__file__).parent
REASONS = [
    each
    for each in vars(reasons).values()
    if isinstance(each, type) and getattr(each, "kind", "") and issubclass(each, reasons.Reason)
]


def test_every_reason_has_a_kind_of_its_own_and_words():
    kinds = [each.kind for each in REASONS]
    assert len(set(kinds)) == len(kinds)
    assert all(re.fullmatch(r"[a-z]+(-[a-z]+)*", kind) for kind in kinds)
    assert set(_WORDS) == set(REASONS)


def test_only_the_guard_makes_a_verdict_or_starts_a_delete():
    def decides(node):
        if not isinstance(node, ast.Call):
            return False
        verdict = ast.unparse(node.func) == "Verdict" and (node.args or node.keywords)
        return verdict or "state=State.DELETING" in map(ast.unparse, node.keywords)

    files = (path for path in SOURCE.rglob("*.py") if "cli" not in path.parts)
    found = {
        path.name for path in files if any(map(decides, ast.walk(ast.parse(path.read_text()))))
    }
    assert found == {"guard.py"}


def test_a_pools_state_is_five_small_records_whose_fields_have_names_of_their_own():
    sizes = [len(dataclasses.fields(record)) for record in RECORDS.values()]
    assert (len(sizes), sum(sizes)) == (5, len(RECORD_OF))
    assert max(sizes) <= 12


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"writesPerMinute": 2}, reasons.RateLimited(2)),
        ({"operations": 2}, reasons.OperationsFull(2)),
    ],
)
def test_a_create_that_a_limit_holds_back_has_a_reason(limits, reason):
    assert World({"a": fixed(3)}, limits=limits).plan().held_back == {name("a", 2): reason}


def test_a_pod_that_fits_no_set_has_a_reason():
    world = World({"a": demand(0, 4)}).pending_pods(1, {"team": "web"}).pending_pods(1)
    assert world.plan().unplaced == {"default/pod-0": reasons.NoSetFits(chips=4)}


def test_a_gang_that_is_split_over_zones_has_a_reason():
    zones = [{"type": "on-demand", "zone": zone} for zone in ("us-east5-a", ZONE)]
    world = World({"a": fixed(3, capacity=zones)}).pools("a", 2).pool("a", 2, entry=1)
    told = world.requests(request("big", 3, 3, waiter=True)).why("big")
    split = {it.kind: it.details for it in told}["zone-split"]
    assert split == {"slices": 3, "best": 2, "elsewhere": 1}


def test_the_worked_round_of_the_architecture_page():
    world = World({"train": fixed(4)}).pool("train", 0, **held()).pool("train", 1)
    world.pool("train", 2, "ERROR").pool("train", 3).running_pod("train", 3)
    world.declare({"train": fixed(2), "evals": demand(0, 8)}, limits={"operations": 2})
    plan = world.requests(request("job", 3, 3, "evals", waiter=True)).plan()
    assert [(step.pool, step.verb, step.reason.kind) for step in plan.steps if step.verb] == [
        (name("train", 1), "return", "surplus"),
        (name("train", 2), "return", "failed"),
        (name("evals", 0), "create", "targeted"),
        (name("evals", 1), "create", "targeted"),
    ]
    assert plan.held_back == {name("evals", 2): reasons.OperationsFull(2)}
