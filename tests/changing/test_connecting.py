"""Tokens that expire, and the control plane's addresses."""

import itertools

import pytest
from google.auth.credentials import Credentials

from tests.support.specs import fixed, names
from tpu_pools import FleetClient, Unavailable


class Refreshing(Credentials):
    """Does not know when its token ends, so only a 401 can prompt a refresh."""

    def __init__(self, sandbox):
        super().__init__()
        self.sandbox, self.issued = sandbox, []

    def refresh(self, request):
        self.token = self.sandbox.issue_token("script", ["system:masters"])
        self.issued.append(self.token)


def test_a_token_that_expires_between_two_creates_is_refreshed(fleet, sandbox):
    credentials, creates = Refreshing(sandbox), itertools.count()

    def expire(request):
        if request.method == "POST" and next(creates) == 1:
            sandbox.expire_token(credentials.token, wait=False)

    sandbox.gke.before_request = expire
    fleet.up({"a": fixed(3)}, credentials=credentials, limits={"operations": 1})
    assert {write.status for write in sandbox.gke.writes()} == {200, 401}
    assert (fleet.pools("RUNNING"), len(credentials.issued)) == (names("a", 0, 1, 2), 2)


def test_a_token_that_kubernetes_refuses_in_mid_batch_is_refreshed(fleet, sandbox):
    credentials = Refreshing(sandbox)

    def expire(request):
        if request.method == "POST" and len(credentials.issued) == 1:
            # Never shown to the API server, so not in its cache of good tokens.
            credentials.token = "expired"

    sandbox.gke.before_request = expire
    fleet.up({"a": fixed(2)}, credentials=credentials, limits={"operations": 1})
    assert (fleet.pools("RUNNING"), len(credentials.issued)) == (names("a", 0, 1), 2)
    assert 401 not in {request.status for request in sandbox.gke.requests}


def test_an_address_is_trusted_by_the_clusters_authority_and_a_dns_name_is_not(fleet, sandbox):
    fleet.up({})
    address = sandbox.gke.cluster.endpoint
    sandbox.gke.cluster.overrides["controlPlaneEndpointsConfig"] = {
        "dnsEndpointConfig": {"endpoint": address, "allowExternalTraffic": True},
        "ipEndpointsConfig": {"enabled": True, "privateEndpoint": address},
    }

    def status(choice):
        with FleetClient("test", cluster=sandbox.cluster | {"controlPlane": choice}) as client:
            return client.status()

    assert status("private").fleet == "test"
    with pytest.raises(Unavailable, match=r"(?i)certificate"):
        status("dns")
