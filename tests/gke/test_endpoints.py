"""Which address is used, whom it trusts, and what credentials it gets. Nothing here connects."""

import asyncio
import base64

import google.auth
import pytest
from google.oauth2.credentials import Credentials

from tpu_pools import Cluster, PermissionDenied, SpecError
from tpu_pools.errors import Unavailable
from tpu_pools.gke.api import Gke
from tpu_pools.gke.auth import GoogleAuth
from tpu_pools.gke.endpoint import control_plane
from tpu_pools.gke.sign_in import TOKEN_VARIABLE
from tpu_pools.provisioner.cloud import Cloud

CA = "the cluster's authority"
DNS, PUBLIC, PRIVATE = "dns.invalid", "public.invalid", "private.invalid"
BASE = {"name": "c", "masterAuth": {"clusterCaCertificate": base64.b64encode(CA.encode())}}


def cluster(*open_to_users):
    """As GKE describes it: the DNS name is always there, and what is false is left out."""
    dns = {"endpoint": DNS} | ({"allowExternalTraffic": True} if DNS in open_to_users else {})
    ips = {"enabled": True, "privateEndpoint": PRIVATE} if PRIVATE in open_to_users else {}
    if PUBLIC in open_to_users:
        ips |= {"enablePublicEndpoint": True, "publicEndpoint": PUBLIC}
    config = {"dnsEndpointConfig": dns, "ipEndpointsConfig": ips}
    return BASE | {"endpoint": (*open_to_users, DNS)[0], "controlPlaneEndpointsConfig": config}


OPEN = cluster(PUBLIC, PRIVATE, DNS)
LEGACY = {"publicEndpoint": PUBLIC, "privateEndpoint": PRIVATE}


@pytest.mark.parametrize(
    ("described", "choice", "host"),
    [
        (OPEN, "auto", DNS),
        (OPEN, "dns", DNS),
        (OPEN, "public", PUBLIC),
        (OPEN, "private", PRIVATE),
        (cluster(PUBLIC, PRIVATE), "auto", PUBLIC),
        (cluster(PRIVATE), "auto", PRIVATE),
        (cluster(DNS), "auto", DNS),
        (BASE | {"endpoint": PUBLIC}, "auto", PUBLIC),
        (BASE | {"privateClusterConfig": LEGACY}, "private", PRIVATE),
        (
            BASE | {"privateClusterConfig": LEGACY | {"enablePrivateEndpoint": True}},
            "auto",
            PRIVATE,
        ),
    ],
)
def test_each_choice_has_its_address_and_only_dns_has_public_roots(described, choice, host):
    plane = control_plane(described, choice)
    assert (plane.url, plane.ca) == (f"https://{host}", None if host == DNS else CA)


@pytest.mark.parametrize(
    ("described", "choice", "fix"),
    [
        (cluster(PRIVATE), "public", "private"),
        (cluster(DNS), "private", "dns"),
        (cluster(PUBLIC, PRIVATE), "dns", "public|--enable-dns-access"),
        (cluster(), "auto", "--enable-dns-access"),
    ],
)
def test_an_address_that_is_closed_to_users_is_refused_with_the_fix(described, choice, fix):
    with pytest.raises(SpecError, match=rf"cluster\.controlPlane: .*({fix})"):
        control_plane(described, choice)


def test_a_cluster_with_no_address_yet_is_described_again(sandbox, monkeypatch):
    async def still_provisioning(_gke):
        return BASE

    async def connect_twice():
        async with Cloud("test", Cluster.parse(sandbox.cluster)) as cloud:
            with monkeypatch.context() as patch:
                patch.setattr(Gke, "describe", still_provisioning)
                with pytest.raises(Unavailable, match="no control plane address yet"):
                    await cloud.store()
            await cloud.store()

    asyncio.run(connect_twice())
    assert len(sandbox.gke.requests) == 1


@pytest.fixture
def lookups(monkeypatch):
    """Stands in for Google's default lookup, and lists its calls."""
    calls = []

    def default(**how):
        calls.append(how)
        raise google.auth.exceptions.DefaultCredentialsError("none here")

    monkeypatch.setattr(google.auth, "default", default)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    return calls


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_loopback_endpoint_never_gets_the_default_credentials(lookups, sandbox, scheme):
    endpoint = sandbox.cluster["gkeApiEndpoint"].replace("http", scheme)

    async def describe():
        where = Cluster.parse(sandbox.cluster | {"gkeApiEndpoint": endpoint})
        async with Cloud("test", where) as cloud:
            await cloud.gke.describe()

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(TOKEN_VARIABLE)
        with pytest.raises(PermissionDenied, match=TOKEN_VARIABLE):
            asyncio.run(describe())
    assert (lookups, sandbox.gke.requests) == ([], [])


def test_having_no_credentials_is_one_error_with_the_fix(lookups):
    with pytest.raises(PermissionDenied, match="gcloud auth application-default login"):
        asyncio.run(GoogleAuth(loopback=False).headers())
    assert len(lookups) == 1


def test_the_token_variable_is_read_at_call_time_and_yields_to_explicit_ones(lookups, monkeypatch):
    ambient, explicit = GoogleAuth(loopback=False), GoogleAuth(Credentials("mine"), loopback=True)
    for token in ("first", "second"):
        monkeypatch.setenv(TOKEN_VARIABLE, token)
        assert asyncio.run(ambient.headers()) == {"authorization": f"Bearer {token}"}
    assert asyncio.run(explicit.headers())["authorization"] == "Bearer mine"
    assert lookups == []
