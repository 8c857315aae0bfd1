"""`why`, `history`, `usage` and `preview`, on the real API server and engine."""

import csv
import json
import time

import pytest

from tests.support.command import naming, run
from tests.support.specs import FLEET, demand, fixed, name
from tests.support.stage import staged
from tests.support.workloads import container, pod, shape, submit
from tpu_pools.automation import FleetStack
from tpu_pools.cli.usage import _as_text

POOL = name("a", 0)


def test_why_history_and_usage(fleet, sandbox):
    def said(*words):
        result = run(*words, *naming(sandbox))
        assert result.status == 0, result.err
        return result.out

    fleet.up({"a": demand(1, 2)})
    client = fleet.client()
    with client.watch() as watch:
        client.acquire("a", holder="[red]job")
        assert next(watch)[1:5] == ("leased", "a", POOL, "[red]job")
    submit(sandbox, pod("train", shape("4x4"), containers=[container(4)]))
    time.sleep(3)  # Some use to account for, beyond the error of two readings of the clock.
    said("drain", POOL, "--reason", "a bad link")
    said("lease", "release", "a", "[red]job", "--reason", "it hangs")

    assert "gke-tpu-topology, which is 2x4 there, and not 4x4" in " ".join(
        said("why", "default/train").split()
    )
    assert json.loads(said("why", "default/train", "--json"))["reasons"][0]["kind"] == "no-set-fits"
    assert "pod default/train" in said("status")
    assert "no autoscaler is alive" in said("status")
    [event] = sandbox.kube.list(
        "/api/v1/namespaces/default/events", fieldSelector="reason=NoSetFits"
    )
    assert event["involvedObject"]["name"] == "train"

    events = {it["kind"]: it for it in json.loads(said("history", POOL, "--json"))["events"]}
    assert events["drained"]["actor"] == "admin@example.com (tpu-pools drain)"
    assert events["released"]["reason"] == "it hangs"
    assert "for [red]job" in said("history")
    mirrored = sandbox.kube.list(f"/api/v1/namespaces/tpu-pools-{FLEET}/events")
    assert {"Declared", "Created", "Drained"} <= {it["reason"] for it in mirrored}

    rows = list(csv.DictReader(said("usage", "--csv", "--by", "set").splitlines()))
    assert ([row["key"] for row in rows], float(rows[0]["used_chip_hours"]) > 0) == (["a"], True)
    assert "total" in said("usage")
    assert run("why", "nothing", *naming(sandbox)).status == 2


@pytest.mark.parametrize("text", ["=1+1", "-x", "007", "1e5", "march1", "dec-25", "TRUE"])
def test_a_name_stays_text_in_a_spreadsheet(text):
    assert (_as_text(text), _as_text("research"), _as_text("(idle)")) == (
        f"'{text}",
        "research",
        "(idle)",
    )


def test_a_plan_as_data_as_markdown_and_before_a_destroy(project, fleet, sandbox):
    events = []
    stack = FleetStack.select(
        "test", project.declare({"a": fixed(2)}).directory, on_event=events.append
    )
    result = stack.up()
    assert [(it.verb, it.pool, it.kind) for it in result.actions] == [
        ("create", name("a", index), "targeted") for index in range(2)
    ]
    assert (result.change.cost_change, "::tpu-pools::" in result.output) == (43.2, False)
    assert next(it.counts for it in events if it.counts)["creating"] == 2
    fleet.client().acquire("a", holder="a|`b`")

    project.declare({"a": fixed(0)})
    gated = run("preview", "--markdown", "--fail-on-delete", "--cwd", project.directory)
    assert (gated.status, gated.err.strip()) == (3, "error: this change deletes 2 pools")
    page = gated.out
    assert f"| `a` | **delete** | `{name('a', 1)}` | `the target is 0 (fixed 0)` |" in page
    assert r"`` held by a\|`b`, then delete: the target" in page
    assert "(**-21.60**)" in page
    plan = json.loads(run("preview", "--destroy", "--json", *naming(sandbox)).out)
    assert [(it["verb"], it["kind"]) for it in plan["actions"]] == [
        ("keep", "removed"),
        ("delete", "removed"),
    ]
    assert f"keep {POOL}, held by a|`b`" in project.destroy(ok=False)


@staged
async def test_a_preview_says_when_a_change_reaches_new_pools_only(stage):
    await stage.up({"a": fixed(1)})
    seen = await stage.preview({"a": fixed(1, resourceLabels={"team": "x"}, labels={"team": "x"})})
    assert seen.lines[-1] == "a: resourceLabels will change on new pools only"
