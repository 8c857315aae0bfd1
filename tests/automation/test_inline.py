"""Stacks that scripts own, on the real engine."""

import pytest

from tests.automation.scripts import go, inline, put_set_elsewhere
from tests.support import specs
from tests.support.specs import fixed, names
from tests.support.vault import KMS
from tpu_pools import FleetError, NodePoolDeletionError, SpecError, Unavailable

RECORD = f"/api/v1/namespaces/tpu-pools-{specs.FLEET}/configmaps/record"


def test_two_processes_that_put_a_set_at_once_both_take_effect(sandbox, fleet):
    with (
        put_set_elsewhere(sandbox, "a", fixed(1)) as one,
        put_set_elsewhere(sandbox, "b", fixed(2)) as other,
    ):
        go(one, other)
        assert [script.communicate(timeout=240)[0] for script in (one, other)] == ["", ""]

    assert fleet.client().status().sets.keys() == {"a", "b"}
    assert fleet.pools("RUNNING") == names("a", 0) | names("b", 0, 1)
    assert fleet.sent("DELETE") == []


def test_wait_is_for_one_call_and_other_sets_stay(sandbox, fleet):
    events = []
    stack = inline(sandbox, on_event=events.append, teams={"lab": {"max": {"v6e": 8}}})
    sandbox.gke.pause()
    sent = stack.put_set("a", fixed(2), wait=False)
    assert (sent.sets["a"].target, sent.sets["a"].running) == (2, 0)
    assert any(specs.name("a", 1) in line for line in sent.plan)
    assert set(sent.plan) <= {event.message for event in events if event.kind == "progress"}
    assert "wait" not in str(sandbox.kube.get(RECORD)["data"])
    assert [team.team for team in fleet.client().status().teams if team.max] == ["lab"]

    sandbox.gke.resume()
    both = stack.put_set("b", fixed(1))
    assert {name: it.running for name, it in both.sets.items()} == {"a": 2, "b": 1}
    assert both.sets["b"].node_selector["tpu-pools/set"] == "b"

    assert stack.remove_set("a").sets.keys() == {"b"}
    assert fleet.pools() == names("b", 0)


def test_a_refused_edit_leaves_the_record_and_a_lost_record_is_restored(sandbox, fleet):
    stack = inline(sandbox)
    stack.put_set("kept", fixed(1, deletionPolicy="prevent"))
    record = sandbox.kube.get(RECORD)

    with pytest.raises(FleetError, match="deletionPolicy is prevent for kept"):
        stack.remove_set("kept")
    with pytest.raises(SpecError) as bad:
        stack.put_set("typo", fixed(1, accelerator="v6e-9"))
    assert bad.value.problems[0].path == "sets.typo.accelerator"
    with sandbox.kube.down(), pytest.raises(Unavailable):
        stack.put_set("blind", fixed(1))
    assert sandbox.kube.get(RECORD) == record

    sandbox.kube.delete(RECORD)
    assert stack.up().sets.keys() == {"kept"}
    assert fleet.sent("DELETE") == []


def test_a_set_put_after_a_failed_destroy_brings_no_old_set_back(sandbox, fleet):
    stack = inline(sandbox)
    stack.put_set("old", fixed(1))
    with stack.client() as client, client.acquire("old", holder="run-1"):
        with pytest.raises(NodePoolDeletionError) as held:
            stack.destroy()
        assert held.value.causes == {specs.name("old", 0): "held by run-1"}

        result = stack.put_set("new", fixed(1))
        assert result.sets.keys() == {"new"}
        assert any("was being destroyed" in warning for warning in result.warnings)
        assert fleet.pools() == names("old", 0) | names("new", 0)

        stack.destroy(force="old")
    assert fleet.pools() == set()


def test_another_stacks_fleet_is_edited_only_when_taken_over(sandbox, fleet, monkeypatch):
    fleet.up({"theirs": fixed(1)})
    monkeypatch.setenv("TPU_POOLS_TAKE_OVER", specs.FLEET)
    stack = inline(sandbox)
    with pytest.raises(FleetError, match="belongs to another stack"):
        stack.put_set("ours", fixed(1))
    assert fleet.pools() == names("theirs", 0)

    assert stack.put_set("ours", fixed(1), take_over=True).sets.keys() == {"theirs", "ours"}


def test_pools_that_neither_record_nor_state_knows_are_not_deleted(sandbox, fleet):
    fleet.up({"theirs": fixed(1)})
    sandbox.kube.delete(RECORD)
    with pytest.raises(FleetError, match="does not know the sets theirs"):
        inline(sandbox).put_set("ours", fixed(1))
    assert fleet.pools() == names("theirs", 0)


def test_a_script_whose_call_failed_exits_quietly(sandbox):
    sandbox.gke.set_stock(0)
    with put_set_elsewhere(sandbox, "a", fixed(1), secrets_provider=KMS) as script:
        go(script)
        out, err = script.communicate(timeout=240)
    assert out == "NodePoolCreationError\n"
    assert "Exception ignored" not in err
    assert "Traceback" not in err
