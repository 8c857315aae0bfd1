"""What jobs, operators and the passing of time do to a fleet."""

import json
import secrets

import pytest
from google.oauth2.credentials import Credentials

from tests.support import specs
from tests.support.fleet import ASKS, LEASES, TOKEN
from tests.support.waiting import eventually, in_background
from tpu_pools.provisioner import lifecycle
from tpu_sandbox import Timings

CONFIG_MAPS = f"/api/v1/namespaces/tpu-pools-{specs.FLEET}/configmaps"
DEADLINE = 120


@pytest.fixture(autouse=True)
def quick_operations(request):
    if "sandbox" in request.fixturenames:
        timings = Timings(create=0.02, delete=0.02, update=0.02)
        request.getfixturevalue("sandbox").gke.timings = timings


def asks(fleet):
    return {raw["spec"]["holderIdentity"]: stored(raw) for raw in fleet.sandbox.kube.list(ASKS)}


def waiters(fleet):
    """The asks, less those that have got their pools."""
    return {
        holder: ask
        for holder, ask in asks(fleet).items()
        if not (ask.get("answer", {}).get("served") and ask["answer"]["serial"] == ask["serial"])
    }


def queue_up(fleet, client, set_name, holder, **terms):
    """Start an `acquire` that has to wait, and return its future once it is in line."""
    future = in_background(client.acquire, set_name, holder=holder, timeout=DEADLINE, **terms)
    eventually(lambda: "answer" in waiters(fleet).get(holder, ()) or future.done())
    assert not future.done(), future.result().pools
    return future


def holders(fleet):
    return {pool: lease["holder"] for pool, lease in fleet.leases().items() if lease["holder"]}


def states(fleet):
    return {pool: lease["state"] for pool, lease in fleet.leases().items()}


def declare(fleet, sets, **keys):
    """Write the record and stop, so that the test can run the rounds one by one."""

    class DeclaredError(Exception):
        pass

    async def no_round(options=None):
        raise DeclaredError

    async def work(run):
        run.provisioner.round = no_round
        with pytest.raises(DeclaredError):
            await lifecycle.up(run, fleet.spec, TOKEN)

    fleet.spec = fleet.parse(sets, **keys)
    fleet.run(work)


def stored(raw):
    """The JSON document in one of the fleet's Leases or ConfigMaps."""
    if "data" in raw:
        return json.loads(raw["data"]["state.json"])
    return json.loads(raw["metadata"]["annotations"]["tpu-pools/state"])


def rewrite(sandbox, path, **fields):
    """Change a stored document, as another release would."""
    raw = sandbox.kube.get(path)
    text = json.dumps(stored(raw) | fields)
    in_lease = {"metadata": {"annotations": {"tpu-pools/state": text}}}
    sandbox.kube.patch(path, {"data": {"state.json": text}} if "data" in raw else in_lease)


def credentials_with(sandbox, rules, gke="admin"):
    """Credentials that may do just this in Kubernetes. `rules` maps resources to verbs."""
    rbac = "rbac.authorization.k8s.io"
    user = f"limited-{secrets.token_hex(4)}"
    granted = [
        {"apiGroups": ["", "coordination.k8s.io"], "resources": [resource], "verbs": verbs.split()}
        for resource, verbs in rules.items()
    ]
    role = {"metadata": {"name": user}, "rules": granted}
    sandbox.kube.create(f"/apis/{rbac}/v1/clusterroles", role)
    binding = {
        "metadata": {"name": user},
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": user},
        "subjects": [{"apiGroup": rbac, "kind": "User", "name": user}],
    }
    sandbox.kube.create(f"/apis/{rbac}/v1/clusterrolebindings", binding)
    token = sandbox.issue_token(user, gke=gke)
    eventually(lambda: sandbox.kube.status(LEASES, token) == 200)
    return Credentials(token)
