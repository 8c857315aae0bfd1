"""Each of GKE's known error texts gets the right kind."""

import asyncio

import pytest

from tests.support.specs import fixed
from tpu_pools.errors import ClusterNotFound, PermissionDenied, Unavailable
from tpu_pools.gke import reading
from tpu_pools.gke.errors import Busy, NoAnswer, NotFound, Refused, error_for
from tpu_pools.gke.wire import Request
from tpu_sandbox.gke.replies import Refusal
from tpu_sandbox.gke.runner import Runner

CLUSTER = "projects/p/zones/z/clusters/c"
WHERE = 'for node pool "n" at zone "z"'


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "Cluster is running incompatible operation operation-1.", Busy),
        (
            400,
            "Operation o is currently upgrading cluster c. Please wait and try again once it is "
            "done.",
            Busy,
        ),
        (
            400,
            "Cluster is currently being created, deleted, updated or repaired and cannot be "
            "updated.",
            Busy,
        ),
        (
            429,
            'Too many operations: cluster "c" hits the concurrent operations quota 100, please '
            "try again later.",
            Busy,
        ),
        (429, "Quota exceeded for quota metric 'Write requests' and limit 'l'", Unavailable),
        (403, "Rate Limit Exceeded", Unavailable),
        (409, f"Already exists: {CLUSTER}/nodePools/n.", Unavailable),
        (409, f"Already exists: {CLUSTER}/nodePools/stockout-1a2b-0.", Unavailable),
        (499, "The operation was cancelled.", NoAnswer),
        (500, "Internal error.", NoAnswer),
        (503, "The service is currently unavailable.", NoAnswer),
        (404, 'Not found: node pool "n" not found.', NotFound),
        (404, f'nodePool "{CLUSTER}/nodePools/n" not found', NotFound),
        (404, f"Not found: {CLUSTER}/nodePools/n.", NotFound),
        (404, f"Not found: {CLUSTER}.", ClusterNotFound),
        (401, "Request had invalid authentication credentials.", PermissionDenied),
        (403, 'Required "container.clusters.update" permission(s) for "c".', PermissionDenied),
        (400, 'The user does not have access to service account "nodes".', PermissionDenied),
    ],
)
def test_a_reply_that_says_nothing_of_the_set_is_not_held_against_it(status, message, kind):
    error = error_for(status, message, "create n")
    assert isinstance(error, kind)
    assert f"cannot create n: {message}" in str(error)


def test_a_write_whose_deadline_has_passed_is_not_sent(fleet, sandbox):
    async def write_late(run):
        request = Request("DELETE", f"{sandbox.gke.cluster.path}/nodePools/default-pool")
        await run.provisioner.cloud.gke.wire.write(request, asyncio.get_running_loop().time())

    with pytest.raises(Unavailable, match="before it could be sent"):
        fleet.run(write_late)
    assert sandbox.gke.writes() == []


def test_a_busy_cluster_is_known_by_its_reason_whatever_the_wording(fleet, sandbox, monkeypatch):
    admit, refusals = Runner.admit, iter(["Not just now."])

    def busy_once(*args, **how):
        if message := next(refusals, None):
            raise Refusal("FAILED_PRECONDITION", message, "CLUSTER_ALREADY_HAS_OPERATION")
        admit(*args, **how)

    monkeypatch.setattr(Runner, "admit", busy_once)
    fleet.up({"a": fixed(1)})
    assert [write.status for write in sandbox.gke.writes()] == [400, 200]


@pytest.mark.parametrize(
    ("status", "message", "cause"),
    [
        (404, f'Google Compute Engine: reservation "r" not found {WHERE}.', "reservation"),
        (
            429,
            "Reservation does not have enough resources for the request: specific reservation "
            f'"r" is insufficient {WHERE}',
            "reservation",
        ),
        (403, "resource \"CPUS\": request requires '8.0' and is short '4.0'.", "quota"),
        (400, "Cluster byte size limit reached", "quota"),
        (400, "TPU topology can't be specified with single-host TPU slice pool", "invalid"),
        (400, "Node_pool.name must be less than 40 characters.", "invalid"),
        (400, "Applying kubernetes label is not allowed: k8s.io/x.", "invalid"),
        (400, "Maximum node count 0 is not a valid size of TPU pod slice", "invalid"),
        (400, "Auto_upgrade cannot be false when release_channel REGULAR is set", "invalid"),
        (400, 'Node pool "ratelimit-1a2b-0" has an unknown disk type.', "invalid"),
    ],
)
def test_a_refusal_has_a_cause_whatever_its_status(status, message, cause):
    error = error_for(status, message, "create n")
    assert isinstance(error, Refused)
    assert (error.failure.cause, error.failure.message) == (cause, message)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            "TPU: the nodes (in pool n) cannot be created now due to lack of capacity in your "
            "reservation. They will be created asynchronously once capacity is available.",
            "reservation",
        ),
        ("Reservation 'r' is incorrect for the requested resources.", "reservation"),
        ("The nodes (managed by g) cannot be created now due to lack of capacity.", "stockout"),
        ("1 node cannot be created due to lack of capacity.", "stockout"),
        ("Not all instances running in IGM. Current errors: [GCE_STOCKOUT]: no.", "stockout"),
        ("Current errors: [ZONE_RESOURCE_POOL_EXHAUSTED]: no.", "stockout"),
        ("Requested resource is exhausted: Zone 'z' is not available.", "stockout"),
        ("Insufficient quota to satisfy the request: [GCE_QUOTA_EXCEEDED]: no.", "quota"),
        ("Instance 'i' creation failed: Quota 'TPUS' exceeded.  Limit: 0.0", "quota"),
        ("Requested invalid target size '16' for a Managed Instance Group", "invalid"),
        ("tpu7x-standard-4t machine type with placement policy is not supported.", "invalid"),
        ("Internal error.", "error"),
    ],
)
@pytest.mark.parametrize("where", ["statusMessage", "detail", "clusterConditions"])
def test_a_failed_create_has_a_cause_wherever_its_operation_puts_the_text(message, cause, where):
    said = [{"message": message}] if where.endswith("Conditions") else message
    operation = {"status": "DONE", "error": {"message": "Failed."}, where: said}
    failure = reading.pool({"name": "n", "status": "ERROR"}, "p", {"n": operation}).failure
    assert (failure.cause, failure.message) == (cause, " ".join(message.split()))


NO_ADDRESSES = (
    "Requested resource is exhausted: Not all instances running in IGM after 24s. Current errors: "
    "[IP_SPACE_EXHAUSTED]: Instance 'i' creation failed: IP space of 'subnetworks/s' is exhausted."
)


@pytest.mark.parametrize(
    "message",
    [
        NO_ADDRESSES,
        "IP space of 'subnetworks/s' is exhausted.",
        "Cannot find pod range with enough available IPs for nodepool",
        'The network "n" does not have available private IP space',
    ],
)
def test_running_out_of_addresses_is_a_quota_and_says_how_to_get_more(message):
    operation = {"status": "DONE", "error": {"code": 8, "message": message}}
    later = reading.pool({"name": "n", "status": "ERROR"}, "p", {"n": operation}).failure
    for failure in (later, error_for(400, message, "create n").failure):
        assert failure.cause == "quota"
        assert failure.message.startswith(message)
        assert "maxPodsPerNode" in failure.message
