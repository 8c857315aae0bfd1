"""From Google's JSON to the planner's values."""

import pytest

from tpu_pools.gke import reading

ROOT = "https://container.googleapis.com/v1/projects/123/zones/z/clusters"
QUEUED = {"status": "DONE", "error": {"code": 8, "message": "lack of capacity"}}


def operation(name, target, status="DONE", at="01"):
    started = f"2027-01-01T00:00:{at}Z"
    return {"name": name, "targetLink": f"{ROOT}/{target}", "status": status, "startTime": started}


def test_a_pools_operation_is_its_running_one_or_else_its_last():
    listed = [
        operation("running", "c/nodePools/a", "RUNNING"),
        operation("later", "c/nodePools/a", at="02"),
        operation("last", "c/nodePools/b", at="02"),
        operation("first", "c/nodePools/b"),
        operation("another cluster's", "c2/nodePools/b", "RUNNING"),
        operation("repair", "c/nodePools/d/node/n", "RUNNING"),
        operation("the cluster's", "c", "RUNNING"),
    ]
    latest = reading.latest_operations(listed, "c")
    assert {pool: each["name"] for pool, each in latest.items()} == {
        "a": "running",
        "b": "last",
        "d": "repair",
    }


@pytest.mark.parametrize(
    ("status", "operations", "running", "busy", "failed"),
    [
        ("RUNNING", None, True, False, False),
        ("RUNNING", {"n": QUEUED}, True, False, False),
        ("RECONCILING", None, True, True, False),
        ("PROVISIONING", None, False, True, False),
        ("PROVISIONING", {"n": {"status": "PENDING"}}, False, True, False),
        ("PROVISIONING", {"n": QUEUED}, False, False, True),
        ("RUNNING_WITH_ERROR", {}, False, False, True),
        ("ERROR", {"n": {"status": "ABORTING"}}, False, True, True),
        ("STOPPING", {}, False, True, False),
    ],
)
def test_status_and_operation_say_how_a_pool_stands(status, operations, running, busy, failed):
    pool = reading.pool({"name": "n", "status": status}, "p", operations)
    assert (pool.running, pool.busy, pool.failure is not None) == (running, busy, failed)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"status": "CREATING"}, "r is CREATING"),
        (
            {"specificReservation": {"instanceProperties": {"machineType": "n2-standard-4"}}},
            "n2-standard-4",
        ),
        ({"specificReservation": {"count": "4", "sourceInstanceTemplate": "t"}}, "`chips`"),
    ],
)
def test_a_reservation_that_cannot_be_counted_has_no_chips_and_says_why(body, problem):
    found = reading.reservation({"name": "r", "status": "READY"} | body)
    assert found.total == 0
    assert problem in found.problem
