"""The instance groups of single-host pools."""

import pytest

from tests.sandbox.cloud import POOLS, V5P, Cloud, refusal, reserved


class Group:
    def __init__(self, cloud, config=None, **fields):
        self._cloud = cloud
        fields = {"initialNodeCount": 0, "placementPolicy": None} | fields
        cloud.outcome(cloud.create("a", config, **fields))
        self.path = cloud.pools()["a"]["instanceGroupUrls"][0].partition(".com")[2]

    def call(self, method, **body):
        return self._cloud.handle("POST", f"{self.path}/{method}", body)

    def create(self, *names):
        return self.call("createInstances", instances=[{"name": it} for it in names])

    def delete(self, *names, **body):
        urls = [f"zones/us-east5-a/instances/{it}" for it in names]
        return self.call("deleteInstances", instances=urls, **body)

    def ended(self, reply):
        self._cloud.time += 1
        return self._cloud.read(reply.body["selfLink"].partition(".com")[2])

    def actions(self):
        found = self.call("listManagedInstances").body.get("managedInstances", ())
        return {it["name"]: it["currentAction"] for it in found}


def nodes(cloud):
    return [it["metadata"]["name"] for it in cloud.nodes("a")]


def test_an_operation_ends_when_the_work_is_only_scheduled(cloud):
    group = Group(cloud)
    reply = group.create("x", "y")
    assert (reply.body["status"], group.actions()) == ("RUNNING", {})
    assert (group.ended(reply)["status"], nodes(cloud)) == ("DONE", [])
    assert group.actions() == {"x": "CREATING", "y": "CREATING"}
    cloud.time += 300
    assert group.ended(group.delete("x"))["status"] == "DONE"
    assert (group.actions(), nodes(cloud)) == ({"x": "DELETING", "y": "NONE"}, ["x", "y"])
    assert cloud.read(group.path)["targetSize"] == 1
    cloud.time += 120
    assert (group.actions(), nodes(cloud)) == ({"y": "NONE"}, ["y"])


def test_creates_fail_one_vm_at_a_time_and_are_tried_again(cloud):
    cloud.set_stock(1)
    (group := Group(cloud)).create("x", "y")
    cloud.time += 301
    [error] = cloud.read(f"{group.path}/listErrors")["items"]
    assert (error["error"]["code"], nodes(cloud)) == ("ZONE_RESOURCE_POOL_EXHAUSTED", ["x"])
    cloud.set_stock(2)
    cloud.time += 300
    assert (group.actions(), cloud.statuses()) == ({"x": "NONE", "y": "NONE"}, {"a": "RUNNING"})


def test_each_vm_takes_its_chips_of_a_reservation(cloud):
    cloud.add_reservation("res", "us-east5-a", V5P, chips=8)
    Group(cloud, reserved("res")).create("x", "y", "z")
    cloud.time += 301
    assert nodes(cloud) == ["x", "y"]


def test_a_repeated_call_fails_unless_it_skips_what_has_gone(cloud):
    group = Group(cloud)
    group.ended(group.create("x"))
    assert "already exists" in str(group.ended(group.create("x"))["error"])
    assert "not a member" in refusal(group.delete("gone"))
    assert "error" not in group.ended(group.delete("gone", skipInstancesOnValidationError=True))


def test_a_multi_host_slice_cannot_lose_one_vm(cloud):
    group = Group(cloud, initialNodeCount=2, placementPolicy={"tpuTopology": "2x2x2"})
    assert "gang mode" in refusal(group.delete(next(iter(group.actions()))))


@pytest.mark.parametrize(("enabled", "left"), [(True, 2), (False, 3)])
def test_gkes_autoscaler_removes_idle_nodes_while_it_is_on(enabled, left):
    Group(cloud := Cloud(), initialNodeCount=3)
    body = {"autoscaling": {"enabled": enabled, "maxNodeCount": 4}}
    cloud.outcome(cloud.handle("POST", f"{POOLS}/a:setAutoscaling", body))
    cloud.autoscale(busy=nodes(cloud)[:2])
    cloud.time += 120
    assert len(nodes(cloud)) == left
