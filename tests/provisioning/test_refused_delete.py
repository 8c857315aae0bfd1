import pytest

from tests.support.specs import fixed, name
from tpu_pools import NodePoolDeletionError
from tpu_pools.decide.notes import Cause, Failure
from tpu_pools.gke.api import Gke
from tpu_pools.gke.errors import Refused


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
