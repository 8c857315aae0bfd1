from tests.support.specs import demand, name
from tests.support.virtual import virtual
from tests.support.waiting import eventually

pytestmark = virtual


def test_up_deletes_a_queued_pool_that_no_demand_wants_any_more(fleet):
    client = fleet.client()
    fleet.up({"a": demand(0, 2)}, limits={"poll": 1})
    fleet.sandbox.gke.fail_next_creates(1, "queued")
    client.create_pools_to("a", 1, wait=False)
    eventually(lambda: fleet.client().status().sets["a"].failed)
    client.unpin("a")
    fleet.up()
    assert (fleet.pools(), fleet.sent("DELETE")) == (set(), [name("a", 0)])
