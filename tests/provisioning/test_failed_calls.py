"""Updates and deletes that GKE refuses, or accepts and cannot finish."""

import pytest

from tests.support.specs import fixed, name
from tests.support.virtual import virtual
from tpu_pools import NodePoolDeletionError
from tpu_pools.gke.api import Gke
from tpu_pools.gke.errors import Refused
from tpu_pools.model.stored.backoff import Cause, Failure

pytestmark = virtual

NOT_UPDATED = f"set a has 1 pool not updated in place; {name('a', 0)}"


def test_a_refused_delete_is_named_and_the_next_destroy_tries_again(fleet, monkeypatch):
    async def refuse(*_):
        raise Refused(Failure(Cause.INVALID, "a lien forbids it"))

    fleet.up({"a": fixed(1)})
    with monkeypatch.context() as patch:
        patch.setattr(Gke, "send", refuse)
        with pytest.raises(NodePoolDeletionError) as error:
            fleet.destroy()
    assert error.value.causes == {name("a", 0): "GKE refused the delete: a lien forbids it"}
    fleet.destroy()
    assert fleet.pools() == set()


def teams(fleet):
    return [pool["config"]["labels"].get("team") for pool in fleet.sandbox.gke.pools().values()]


def test_a_delete_that_fails_once_is_sent_again_at_once(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    sandbox.gke.fail_next_deletes(1)
    fleet.destroy()
    assert fleet.sent("DELETE") == [name("a", 0)] * 2
    assert fleet.pools() == set()


def test_a_delete_that_keeps_failing_backs_off_and_is_named(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    sandbox.gke.fail_next_deletes(99)
    with pytest.raises(NodePoolDeletionError) as error:
        fleet.up({"a": fixed(0)})
    assert error.value.causes == {name("a", 0): "GKE could not finish the delete: Internal error."}
    fleet.round()
    assert fleet.sent("DELETE") == [name("a", 0)] * 3

    sandbox.gke.fail_next_deletes(0)
    fleet.up()
    assert fleet.pools() == set()


def test_an_update_that_keeps_failing_backs_off_and_the_next_up_tries_again(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    sandbox.gke.fail_next_updates(99)
    fleet.up({"a": fixed(1, labels={"team": "ml"})})
    assert fleet.warnings == [f"{NOT_UPDATED}: Internal error."]
    fleet.round()
    assert fleet.sent("PUT") == [name("a", 0)] * 3
    assert teams(fleet) == [None]

    sandbox.gke.fail_next_updates(0)
    assert not fleet.preview().in_sync
    fleet.up()
    assert (teams(fleet), fleet.warnings) == (["ml"], [])
    assert fleet.preview().in_sync


def test_an_update_refused_for_quota_is_not_repeated(fleet, monkeypatch):
    refusals = []

    async def refuse(_gke, pool, *_):
        refusals.append(pool)
        raise Refused(Failure(Cause.QUOTA, "no quota"))

    fleet.up({"a": fixed(1)})
    monkeypatch.setattr(Gke, "send", refuse)
    fleet.up({"a": fixed(1, labels={"team": "ml"})})
    assert refusals == [name("a", 0)]
    assert fleet.warnings == [f"{NOT_UPDATED}: no quota"]


def test_a_pool_that_cannot_be_abandoned_fails_the_destroy_and_is_kept(fleet, sandbox):
    fleet.up({"a": fixed(1, deletionPolicy="abandon")})
    sandbox.gke.fail_next_updates(99)
    with pytest.raises(NodePoolDeletionError) as error:
        fleet.destroy()
    assert error.value.causes == {
        name("a", 0): "GKE could not drop the fleet's labels: Internal error."
    }
    assert fleet.pools("RUNNING") == {name("a", 0)}
