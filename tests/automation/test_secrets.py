"""Stacks with secrets in them, on the real engine."""

import json

import pytest

from tests.automation import scripts
from tests.support import specs
from tests.support.project import Project
from tests.support.vault import KMS
from tpu_pools import SpecError
from tpu_pools.automation import FleetStack

PROGRAM = """
import pulumi
from tpu_pools import TpuFleet

cluster = {cluster}
cluster["name"] = pulumi.Output.secret(cluster["name"])
TpuFleet("test", cluster=cluster, sets={{}})
"""


def test_a_cluster_whose_name_is_secret_has_a_client(sandbox, tmp_path):
    project = Project(sandbox, tmp_path)
    (project.directory / "__main__.py").write_text(PROGRAM.format(cluster=sandbox.cluster))
    stack = FleetStack.select("test", work_dir=project.directory)
    stack.up()
    with stack.client() as client:
        assert client.status().cluster.endswith("/clusters/training")


def test_an_inline_stack_keeps_the_secrets_provider_that_it_was_given(sandbox, monkeypatch):
    def provider():
        state = json.loads(scripts.state_file(scripts.backend(sandbox)).read_text())
        return state["checkpoint"]["latest"]["secrets_providers"]["state"]

    monkeypatch.delenv("PULUMI_CONFIG_PASSPHRASE")
    scripts.inline(sandbox, secrets_provider=KMS).up()
    first = provider()
    assert first["url"] == KMS

    scripts.inline(sandbox, secrets_provider=None).put_set("a", specs.fixed(0))
    assert provider() == first


def test_a_secrets_provider_that_pulumi_does_not_know_is_refused():
    with pytest.raises(SpecError, match=r"secrets_provider: .*gcpkms://"):
        FleetStack.inline("test", cluster="a/us-east5/c", secrets_provider="projects/p/keys/k")
