"""How rounds call GKE: limits, refusals, timeouts and other people's pools."""

import pytest
from google.oauth2.credentials import Credentials

from tests.support.acting import DEADLINE, credentials_with, declare
from tests.support.specs import fixed, foreign_pool, name, names
from tests.support.virtual import virtual
from tests.support.waiting import eventually, in_background, sleep
from tpu_pools.errors import NodePoolCreationError, NodePoolDeletionError, PermissionDenied
from tpu_pools.spec.body import ClusterTraits, node_pool_body

READ_ONLY = dict.fromkeys(["leases", "configmaps", "nodes", "pods"], "get list watch")


def pool_lists(gke):
    return sum(request.path.endswith("/nodePools") for request in gke.requests)


@virtual
def test_a_run_waits_for_a_busy_cluster(fleet):
    gke = fleet.sandbox.gke
    gke.busy()
    up = in_background(fleet.up, {"a": fixed(2)})
    eventually(lambda: len(gke.writes()) > 2 or up.done())
    assert {request.status for request in gke.writes()} == {400}
    gke.idle()
    up.result(DEADLINE)
    assert fleet.pools("RUNNING") == names("a", 0, 1)


def test_30_pools_come_up_through_throttling_lost_replies_and_an_operation_cap(fleet):
    gke = fleet.sandbox.gke
    gke.throttle(0.2)
    gke.operation_cap = 5
    # Which requests a share hits depends on timing, so every reply is lost until each fault shows.
    gke.lose_replies(1)
    up = in_background(fleet.up, {"a": fixed(30, accelerator="v6e-4")}, timeout=200)
    eventually(lambda: {503, 0} <= {request.status for request in gke.writes()})
    gke.lose_replies(0.2)
    up.result(200)

    assert fleet.pools("RUNNING") == fleet.pools() == names("a", *range(30))
    assert {429, 503, 0} <= {request.status for request in gke.writes()}
    assert {request.method for request in gke.writes()} == {"POST"}


@virtual
def test_an_invalid_set_is_not_retried_and_other_sets_finish(fleet):
    gke = fleet.sandbox.gke
    bad = fixed(1, accelerator="tpu7x-16", workloadPolicy="missing")
    with pytest.raises(NodePoolCreationError, match="missing"):
        fleet.up({"bad": bad, "good": fixed(2)})
    assert fleet.pools("RUNNING") == fleet.pools() == names("good", 0, 1)
    sleep(86400)
    fleet.round()
    assert [r.method for r in gke.writes() if r.pool == name("bad", 0)].count("POST") == 1

    gke.add_workload_policy("missing", "2x2x2")
    fleet.up()
    assert name("bad", 0) in fleet.pools("RUNNING")


@virtual
def test_reads_do_not_grow_with_our_pools_or_with_foreign_ones(fleet, tap):
    gke = fleet.sandbox.gke

    def reads_of_an_up():
        fleet.up()
        fleet.up()  # It puts what the first one did on record.
        gke.clear_log()
        tap.calls.clear()
        fleet.up()
        return len(gke.requests), len(tap.calls)

    # Flex-start pools have no nodes, which keeps 500 of them quick.
    keys = {"accelerator": "v6e-4", "capacity": "flex-start"}
    fleet.up({"a": fixed(1, **keys)})
    few = reads_of_an_up()
    declare(fleet, {"a": fixed(300, **keys)})
    for index in range(1, 300):
        offer = fleet.spec.offers("a")[0]
        gke.add_pool(node_pool_body(fleet.spec, "a", index, offer, ClusterTraits()))
    for index in range(200):
        gke.add_pool(foreign_pool(f"theirs-{index}") | {"initialNodeCount": 0})
    assert reads_of_an_up() == few
    assert len(fleet.pools()) == 500


@virtual
def test_the_next_run_waits_for_a_create_that_outlasted_the_timeout(fleet):
    gke = fleet.sandbox.gke
    gke.pause()
    with pytest.raises(NodePoolCreationError, match="run it again") as caught:
        fleet.up({"a": fixed(1)}, timeout=0.2)
    assert caught.value.causes == {name("a", 0): "still being created"}

    gke.clear_log()
    up = in_background(fleet.up, {"a": fixed(1)})
    eventually(lambda: pool_lists(gke) > 3 or up.done())
    assert not up.done()
    gke.resume()
    up.result(DEADLINE)
    assert gke.writes() == []
    assert fleet.pools("RUNNING") == names("a", 0)


@virtual
def test_the_next_destroy_finishes_one_that_ran_out_of_time(fleet):
    fleet.up({"a": fixed(1)})
    fleet.sandbox.gke.pause()
    declare(fleet, {"a": fixed(1)}, timeout=0.5)
    with pytest.raises(NodePoolDeletionError, match="run it again"):
        fleet.destroy()
    fleet.sandbox.gke.resume()
    fleet.spec = fleet.parse({})
    assert fleet.destroy()
    assert fleet.sent("DELETE") == [name("a", 0)]


@virtual
def test_without_wait_a_shrink_sends_its_deletes(fleet):
    fleet.up({"a": fixed(3)})
    fleet.sandbox.gke.pause()
    fleet.up({"a": fixed(1)}, wait=False)
    assert fleet.pools("STOPPING") == names("a", 1, 2)


@virtual
def test_a_pool_with_our_name_but_not_our_labels_is_neither_adopted_nor_deleted(fleet):
    gke, squatter = fleet.sandbox.gke, name("a", 0)
    gke.add_pool(foreign_pool(squatter))
    before = gke.pools()
    fleet.up({"a": fixed(2)})
    assert fleet.leases().keys() == names("a", 1, 2)
    fleet.destroy()
    assert gke.pools() == before
    assert fleet.marks() == set()


@virtual
def test_the_window_of_operations_slides(fleet):
    fleet.up({"a": fixed(7, accelerator="v6e-4")}, limits={"operations": 2})
    assert len(fleet.pools("RUNNING")) == 7
    assert fleet.sandbox.gke.peak_operations <= 2


@virtual
def test_the_rate_limit_is_shared_by_every_process(fleet):
    fleet.up({"a": fixed(5)}, limits={"writesPerMinute": 3}, wait=False)
    fleet.round()
    assert len(fleet.sandbox.gke.writes()) == 3
    sleep(62)
    fleet.round()
    assert fleet.pools() == names("a", *range(5))


@virtual
def test_destroy_waits_for_a_create_that_may_still_land(fleet):
    gke, delayed = fleet.sandbox.gke, []

    def hang_up_on_creates(request):
        if request.method == "POST":
            delayed.append(request)
            raise ConnectionResetError

    gke.before_request = hang_up_on_creates
    declare(fleet, {"a": fixed(1)}, limits={"requestTimeout": 300}, timeout=400)
    fleet.round()
    gke.clear_log()
    destroy = in_background(fleet.destroy)
    eventually(lambda: pool_lists(gke) > 4 or destroy.done())
    assert not destroy.done()

    (create,) = delayed
    assert gke.handle("POST", create.path, create.body).status == 200
    sleep(302)
    assert destroy.result(DEADLINE)
    assert fleet.pools() == set()


def test_permission_denied_stops_only_the_process_that_lacks_the_right(fleet):
    token = fleet.sandbox.issue_token("viewer", ["system:masters"], gke="viewer")
    with pytest.raises(PermissionDenied, match=r"container\.clusters\.update"):
        fleet.up({"a": fixed(1)}, credentials=Credentials(token))
    assert len(fleet.sandbox.gke.writes()) == 1
    fleet.client().reconcile()
    assert fleet.pools("RUNNING") == names("a", 0)


def test_a_preview_needs_only_read_rights(fleet, monkeypatch):
    fleet.up({"a": fixed(2)})
    fleet.client().acquire("a", holder="run-42")
    reader = credentials_with(fleet.sandbox, READ_ONLY, gke="viewer")
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", reader.token)
    text = "\n".join(fleet.preview({"a": fixed(0)}).lines)
    assert f"keep {name('a', 0)}, held by run-42" in text
    assert f"delete {name('a', 1)}" in text


def test_runs_at_once_send_each_create_once(fleet):
    declare(fleet, {"a": fixed(6)})
    for run in [in_background(fleet.client().reconcile) for _ in range(3)]:
        assert run.result(DEADLINE).sets["a"].running == 6
    assert sorted(r.pool for r in fleet.sandbox.gke.writes()) == sorted(names("a", *range(6)))
