"""The switches that make GKE behave as it is assumed not to."""

import pytest

from tests.sandbox.cloud import POOLS, pool
from tests.support.waiting import eventually


@pytest.mark.parametrize("quirk", [False, True])
def test_a_label_update_may_recreate_the_nodes(cloud, quirk):
    cloud.quirks.label_updates_recreate_nodes = quirk
    cloud.add_pool(pool("a"))
    before = cloud.nodes("a")[0]["metadata"]["name"]
    cloud.outcome(cloud.handle("PUT", f"{POOLS}/a", {"labels": {"labels": {"team": "x"}}}))
    assert (cloud.nodes("a")[0]["metadata"]["name"] != before) == quirk


@pytest.mark.parametrize(("quirk", "status"), [(False, 200), (True, 400)])
def test_no_reservation_may_be_refused_on_demand(cloud, quirk, status):
    cloud.quirks.refuses_no_reservation = quirk
    none = {"reservationAffinity": {"consumeReservationType": "NO_RESERVATION"}}
    assert cloud.create("on-demand", none).status == status
    assert cloud.create("spot", none | {"spot": True}).status == cloud.create("plain").status == 200


@pytest.mark.parametrize(("quirk", "status"), [(False, "RUNNING"), (True, "ERROR")])
def test_a_pool_may_stay_in_error_with_all_its_hosts(cloud, quirk, status):
    cloud.quirks.error_outlasts_stockout = quirk
    cloud.set_stock(0)
    cloud.outcome(cloud.create("a"))
    cloud.set_stock(None)
    cloud.time += 300
    assert (cloud.statuses(), cloud.hosts()) == ({"a": status}, {"a": 2})


def test_users_taints_may_be_removed(sandbox):
    sandbox.gke.add_pool(pool("a"))
    path = f"/api/v1/nodes/{sandbox.kube.nodes('a')[0]['metadata']['name']}"
    sandbox.gke.quirks.removes_user_taints = True
    mine = {"key": "mine", "effect": "NoSchedule"}
    tainted = sandbox.kube.patch(path, [{"op": "add", "path": "/spec/taints/-", "value": mine}])
    gkes, _ = tainted["spec"]["taints"]
    eventually(lambda: sandbox.kube.get(path)["spec"]["taints"] == [gkes])


def test_a_misspelt_quirk_is_no_silent_success(cloud):
    with pytest.raises(AttributeError):
        cloud.quirks.removes_taints = True
