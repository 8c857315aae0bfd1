"""Create bodies, and a GKE model on a clock that the test moves."""

from tpu_sandbox import GkeModel, Timings

CLUSTER = "/v1/projects/acme-ml/locations/us-east5/clusters/training"
POOLS = f"{CLUSTER}/nodePools"
OPERATIONS = "/v1/projects/acme-ml/locations/us-east5/operations"
COMPUTE = "/compute/v1/projects"
V5P = "ct5p-hightpu-4t"


def pool(name="a", config=None, **fields):
    """A two-host v5p slice."""
    return {
        "name": name,
        "locations": ["us-east5-a"],
        "initialNodeCount": 2,
        "placementPolicy": {"type": "COMPACT", "tpuTopology": "2x2x2"},
        "config": {"machineType": V5P, **(config or {})},
        **fields,
    }


def reserved(reference):
    return {
        "reservationAffinity": {
            "consumeReservationType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [reference],
        }
    }


class Cloud(GkeModel):
    def __init__(self, seed=0):
        self.time = 0.0
        super().__init__(lambda: self.time, Timings(create=300, delete=120, update=30), seed)

    def create(self, *args, **fields):
        return self.handle("POST", POOLS, {"nodePool": pool(*args, **fields)})

    def delete(self, name):
        return self.handle("DELETE", f"{POOLS}/{name}")

    def read(self, path):
        status, body = self.handle("GET", path)
        assert status == 200, body
        return body

    def outcome(self, reply):
        """The operation of an accepted write, once it has had the time to end."""
        assert reply.status == 200, reply.body
        self.time += 300
        return self.read(f"{OPERATIONS}/{reply.body['name']}")

    def statuses(self):
        return {name: found["status"] for name, found in self.pools().items()}


def refusal(reply):
    return f"{reply.status} {reply.body['error']['status']} {reply.body['error']['message']}"
