"""What the engine hands over of a stack's config: secrets, and whom to sign in as."""

from tests.support.google import token_servers
from tests.support.specs import fixed, names
from tpu_pools.automation import FleetStack


def stored(sandbox):
    files = (path for path in (sandbox.directory / "pulumi-state").rglob("*") if path.is_file())
    return "".join(path.read_text() for path in files)


def test_a_secret_among_our_keys_is_refused_unseen(sandbox, project):
    project.declare({"a": fixed(1)})
    project.pulumi("config", "set", "--secret", "--path", "tpu-pools:sets.a.labels.x", "hunter2")
    said = project.up(ok=False)
    assert "sets: holds a secret" in said
    assert "hunter2" not in said + stored(sandbox)
    assert sandbox.gke.writes() == sandbox.kube.writes() == []


def test_the_pools_run_as_the_stacks_google_account_and_store_no_credential(
    sandbox, project, fleet, monkeypatch
):
    issued = []

    def issue(email):
        rights = {"groups": ["system:masters"]} if email == "deploy" else {"gke": "viewer"}
        issued.append(sandbox.issue_token(email, **rights))
        return issued[-1]

    stranger = {"GOOGLE_OAUTH_ACCESS_TOKEN": "good for nothing"}
    with token_servers(issue) as google:
        project.declare({"a": fixed(1)})
        project.pulumi("config", "set", "--secret", "gcp:credentials", google.key("ci"))
        project.pulumi("config", "set", "gcp:impersonateServiceAccount", "deploy")
        project.up(env=stranger)
        assert fleet.pools("RUNNING") == names("a", 0)

        with monkeypatch.context() as patch:
            patch.setenv(*stranger.popitem())
            stack = FleetStack.select("test", work_dir=project.directory)
            with stack.client() as client:
                assert client.status().sets["a"].running == 1
            state = project.pulumi("stack", "export", "--show-secrets")
            stack.destroy()
    assert fleet.pools() == set()
    assert not any(secret in state for secret in ("PRIVATE KEY", *issued))
