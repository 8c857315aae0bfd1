"""The pools run as whoever Pulumi's Google provider does."""

import asyncio
import json
import os

import pytest

from tests.support.google import token_servers
from tpu_pools import Cluster, PermissionDenied
from tpu_pools.gke import auth

TOKEN, KEY = "GOOGLE_OAUTH_ACCESS_TOKEN", "GOOGLE_CREDENTIALS"
ACCOUNT = "GOOGLE_IMPERSONATE_SERVICE_ACCOUNT"
LOCAL = Cluster("acme-ml", "us-east5", "training", gke_api_endpoint="http://127.0.0.1:1")


@pytest.fixture
def google_(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GCLOUD_"))]:
        monkeypatch.delenv(name)
    with token_servers("token-of-{}".format) as servers:
        yield servers


@pytest.fixture
def sign_in(google_, monkeypatch):
    def token(env, config=None):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        credentials = config and auth.stack_credentials(config, LOCAL)
        headers = asyncio.run(auth.GoogleAuth(credentials, loopback=True).headers())
        return headers["authorization"].removeprefix("Bearer ")

    return token


@pytest.mark.parametrize("variable", [KEY, "GOOGLE_CLOUD_KEYFILE_JSON", "GCLOUD_KEYFILE_JSON"])
def test_a_key_is_its_text_or_its_path_and_yields_to_a_token(google_, sign_in, tmp_path, variable):
    (tmp_path / "key.json").write_text(google_.key("file"))
    assert sign_in({variable: google_.key("text")}) == "token-of-text"
    assert sign_in({variable: str(tmp_path / "key.json")}) == "token-of-file"
    assert sign_in({TOKEN: "given"}) == "given"


def test_an_account_is_impersonated_with_the_key_or_the_token(google_, sign_in):
    assert sign_in({KEY: google_.key("ci"), ACCOUNT: "deploy"}) == "token-of-deploy"
    assert sign_in({TOKEN: "given"}) == "token-of-deploy"
    assert [caller for caller, *_ in google_.impersonations] == ["token-of-ci", "given"]
    assert "https://www.googleapis.com/auth/userinfo.email" in google_.impersonations[0][2]["scope"]


def test_the_stacks_config_outranks_the_environment(google_, sign_in):
    assert (
        sign_in({TOKEN: "ambient"}, {"gcp:credentials": google_.key("stack")}) == "token-of-stack"
    )
    assert sign_in({}, {"gcp:accessToken": "stacks"}) == "stacks"
    chain = {
        "gcp:impersonateServiceAccount": "deploy",
        "gcp:impersonateServiceAccountDelegates": '["via"]',
    }
    assert sign_in({ACCOUNT: "other"}, chain) == "token-of-deploy"
    [(caller, _, asked)] = google_.impersonations
    assert (caller, asked["delegates"]) == ("ambient", ["projects/-/serviceAccounts/via"])


def test_a_refused_impersonation_names_the_account_and_the_role(sign_in):
    with pytest.raises(PermissionDenied, match=r"roles/iam\.serviceAccountTokenCreator on forbid"):
        sign_in({TOKEN: "given", ACCOUNT: "forbidden"})


@pytest.mark.parametrize(
    "key",
    [
        "hunter2",
        "hunter2" * 999,
        '{"private_key": "hunter2"',
        '{"type": "hunter2", "token_uri": "http://127.0.0.1:1"}',
        '{"type": "service_account", "token_uri": "http://127.0.0.1:1", "private_key": "hunter2"}',
    ],
    ids=range(5),
)
def test_a_bad_key_is_named_and_never_shown(sign_in, key):
    with pytest.raises(PermissionDenied, match=f"{KEY} is neither") as refusal:
        sign_in({KEY: key})
    assert "hunter2" not in str(refusal.value)


def test_a_key_of_googles_own_is_not_used_for_an_endpoint_on_loopback(google_, sign_in):
    real = json.loads(google_.key("ci")) | {"token_uri": "https://oauth2.invalid/token"}
    with pytest.raises(PermissionDenied, match="an endpoint on loopback"):
        sign_in({KEY: json.dumps(real)})
