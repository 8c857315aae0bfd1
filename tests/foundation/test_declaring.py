"""What a foundation declares, under Pulumi's mocks."""

import asyncio
import json
import os
import re
import subprocess
import sys
from unittest.mock import AsyncMock

import pulumi
import pytest
import yaml

from tests.foundation import mocks
from tests.foundation.mocks import BATCH, OWNER, PROVIDER
from tests.support import specs
from tests.support.google import token_servers
from tests.support.project import ROOT
from tpu_pools import TpuFleet, TpuNodePoolSet
from tpu_pools.gke.api import Gke
from tpu_pools.kube.api import KubeApi
from tpu_pools.kube.transport import HttpTransport
from tpu_pools.resources.foundation import identities, sdks
from tpu_pools.spec.body import workload_policy_name
from tpu_pools.spec.deferred import UNKNOWN, has_unknowns
from tpu_pools.spec.fleet import FleetSpec

EVERYTHING = {
    "cluster": True,
    "workloadPolicies": True,
    "roles": {"jobs": ["serviceAccount:training/scheduler"]},
    "kueue": {"clusterQueue": "tpu"},
    "autoscaler": {"image": "example.com/tpu-pools:1"},
}
SETS = {"a": specs.fixed(1), "b": specs.fixed(1, accelerator="tpu7x-16")}
NODES = "tpu-nodes-test-9f86d0@acme-ml.iam.gserviceaccount.com"
SCALER = "tpu-scaler-test-9f86d0@acme-ml.iam.gserviceaccount.com"
CLUSTER = "acme-ml/us-east5/training"


def declare(cluster, foundation, sets=SETS, **how):
    return mocks.declare(specs.config(cluster, sets, foundation=foundation), **how)


def test_the_fleet_is_created_after_every_part_and_removed_before_it(sandbox):
    program = declare(sandbox.cluster, EVERYTHING)
    owner, batch = program.one(OWNER), program.one(BATCH)
    parts = {each.urn for each in program} - {owner.urn, batch.urn}
    assert program.needs(owner) == parts
    assert len(parts) == len(program) - 2

    namespaces = {it.inputs["metadata"]["name"]: it.urn for it in program.all(":Namespace")}
    for each in program:
        if within := each.inputs.get("metadata", {}).get("namespace"):
            assert {namespaces[within], program.one(":Cluster").urn} <= program.needs(each)
    grants = {each.urn for each in program.all(":IAMMember")}
    assert grants <= program.needs(program.one(":Deployment"))
    flavors = {each.urn for each in program.all(":ResourceFlavor")}
    assert flavors <= program.needs(program.one(":ClusterQueue"))


def test_what_pools_and_leases_outlive_is_never_deleted(sandbox):
    program = declare(sandbox.cluster, EVERYTHING)

    def kinds(option):
        return {e.type.rpartition(":")[2] for e in program if getattr(e.request, option)}

    assert kinds("protect") == {"Cluster", "NodePool"}
    assert program.one(":Cluster").inputs["deletionProtection"] is True
    assert kinds("retainOnDelete") == {"Namespace", "Account", "IAMMember"}


def test_only_the_namespace_may_take_over_an_object_that_exists(sandbox):
    program = declare(sandbox.cluster, EVERYTHING)
    (taker,) = (p for p in program.all(PROVIDER) if p.inputs["upsertExistingObjects"] == "true")
    users = [each.type for each in program if each.request.provider.startswith(f"{taker.urn}::")]
    assert users == ["kubernetes:core/v1:Namespace"] * 2


def test_the_first_preview_of_a_new_cluster_calls_nothing(sandbox):
    program = declare(sandbox.cluster, EVERYTHING | {"kueue": False}, first_preview=True)
    assert program.one(":Cluster").inputs["name"] == "training"
    assert program.one(BATCH).inputs["fleet"]["cluster"]["name"] == UNKNOWN
    assert {each.inputs["kubeconfig"] for each in program.all(PROVIDER)} == {UNKNOWN}
    assert sandbox.gke.requests == []


def test_kueue_on_a_cluster_that_is_yet_to_be_made_is_refused_before_anything_is(sandbox):
    sandbox.gke.remove_cluster()
    program = declare(sandbox.cluster, EVERYTHING, first_preview=True)
    refusal = program.one(":Refusal")
    assert re.search("foundation.kueue: .* without .* install Kueue", refusal.inputs["reason"])
    assert all(refusal.urn in program.needs(each) for each in program if each is not refusal)


@pytest.mark.parametrize(
    ("image", "repository"),
    [
        ("us-east5-docker.pkg.dev/acme/tools/a/tpu-pools:1", ("acme", "us-east5", "tools")),
        ("us-docker.pkg.dev/example.com/ml/tools/tpu-pools", ("example.com:ml", "us", "tools")),
        ("gcr.io/acme/tpu-pools@sha256:0", ("acme", "us", "gcr.io")),
        ("eu.gcr.io/acme/team/tpu-pools", ("acme", "europe", "eu.gcr.io")),
    ],
)
def test_a_new_clusters_nodes_may_pull_the_autoscalers_image(sandbox, image, repository):
    program = declare(sandbox.cluster, {"cluster": True, "autoscaler": {"image": image}})
    grant = program.one(":RepositoryIamMember")
    assert grant.inputs == dict(
        zip(("project", "location", "repository"), repository, strict=True),
        role="roles/artifactregistry.reader",
        member=f"serviceAccount:{NODES}",
    )
    assert grant.urn in program.needs(program.one(":Deployment"))


def test_the_node_account_is_a_known_default_that_rolls_no_pool(sandbox, fleet):
    sets = {"old": specs.fixed(1), "own": specs.fixed(1, serviceAccount="own@example.com")}
    fleet.up(sets)
    sets["old"] = specs.fixed(2)
    program = declare(sandbox.cluster, {"nodeServiceAccount": True}, sets, first_preview=True)
    wire = program.one(BATCH).inputs["fleet"]
    assert not has_unknowns(wire)
    assert NODES.startswith(program.one(":Account").inputs["accountId"] + "@")
    assert program.one(":IAMMember").inputs["role"] == "roles/container.defaultNodeServiceAccount"

    fleet.spec = FleetSpec.parse(wire)
    fleet.up()
    accounts = {n: p["config"].get("serviceAccount") for n, p in sandbox.gke.pools().items()}
    assert accounts[specs.name("old", 0)] != NODES
    assert accounts[specs.name("old", 1)] == NODES
    assert accounts[specs.name("own", 0)] == "own@example.com"
    assert fleet.sent("DELETE") == []
    assert fleet.preview().lines == []


def test_each_tpu7x_topology_gets_the_policy_that_its_pools_name():
    sets = {
        "a": specs.fixed(1, accelerator="tpu7x-16"),
        "same": specs.fixed(1, accelerator="tpu7x-16"),
        "cube": specs.fixed(1, accelerator="tpu7x-128"),
        "own": specs.fixed(1, accelerator="tpu7x-32", workloadPolicy="mine"),
        "one-host": specs.fixed(1, accelerator="tpu7x-8"),
        "v6e": specs.fixed(1),
    }
    program = declare("acme-ml/us-east5-b/training", {"workloadPolicies": True}, sets)
    spec = FleetSpec.parse(program.one(BATCH).inputs["fleet"])
    found = {
        each.inputs["name"]: (each.inputs["region"], each.inputs["workloadPolicy"])
        for each in program.all(":ResourcePolicy")
    }
    assert found == {
        workload_policy_name(spec, name): (
            "us-east5",
            {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology},
        )
        for name, topology in (("a", "2x2x2"), ("cube", "4x4x4"))
    }


@pytest.mark.parametrize(
    ("parts", "default"),
    [
        ({}, "projects/acme-ml/serviceAccounts/compute"),
        ({"nodeServiceAccount": True}, f"projects/-/serviceAccounts/{NODES}"),
    ],
)
def test_the_autoscaler_may_act_as_the_sets_accounts_and_no_other(sandbox, parts, default):
    sets = SETS | {"own": specs.fixed(1, serviceAccount="own@example.com")}
    program = declare(sandbox.cluster, parts | {"autoscaler": EVERYTHING["autoscaler"]}, sets)
    grants = [
        (each.inputs["role"], each.inputs["serviceAccountId"], each.inputs["member"])
        for each in program.all("serviceaccount/iAMMember:IAMMember")
    ]
    pods = "serviceAccount:acme-ml.svc.id.goog[tpu-pools-test/autoscaler]"
    acts_as = [default, "projects/-/serviceAccounts/own@example.com"]
    assert sorted(grants) == sorted(
        [
            ("roles/iam.workloadIdentityUser", f"projects/acme-ml/serviceAccounts/{SCALER}", pods),
            *(("roles/iam.serviceAccountUser", a, f"serviceAccount:{SCALER}") for a in acts_as),
        ]
    )


def test_the_autoscalers_pod_meets_the_restricted_standard(sandbox):
    settings = {"image": "example.com/tpu-pools:1", "controlPlane": "private"}
    declare(sandbox.cluster, {"autoscaler": settings}).apply(sandbox)
    namespace = "/api/v1/namespaces/tpu-pools-test"
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    sandbox.kube.patch(namespace, {"metadata": {"labels": labels}})
    spec = sandbox.kube.get("/apis/apps/v1/namespaces/tpu-pools-test/deployments/autoscaler")[
        "spec"
    ]
    assert spec["replicas"] == 2
    pod = sandbox.kube.create(f"{namespace}/pods", spec["template"] | {"metadata": {"name": "a"}})
    (container,) = pod["spec"]["containers"]
    assert " ".join(container["command"] + container["args"]) == (
        f"tpu-pools autoscale --fleet test --cluster {CLUSTER} --control-plane private"
        " --listen 0.0.0.0:9090"
    )
    account = sandbox.kube.get(f"{namespace}/serviceaccounts/{pod['spec']['serviceAccountName']}")
    assert account["metadata"]["annotations"] == {"iam.gke.io/gcp-service-account": SCALER}


def test_the_provider_reaches_the_gke_cluster_and_stores_no_token(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "ambient"))
    program = declare(sandbox.cluster, {"namespace": True})
    state = json.dumps([each.inputs for each in program])
    assert os.environ["GOOGLE_OAUTH_ACCESS_TOKEN"] not in state
    assert "ambient" not in state

    (tmp_path / "made").write_text(program.one(PROVIDER).inputs["kubeconfig"])
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", sandbox.issue_token("later@example.com"))

    async def caller():
        transport = HttpTransport.from_kubeconfig(str(tmp_path / "made"), None)
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        review = await KubeApi(transport).write("POST", path, {"metadata": {}})
        await transport.aclose()
        return review["status"]["userInfo"]["username"]

    assert asyncio.run(caller()) == "later@example.com"


def test_without_a_token_the_provider_asks_googles_plugin_and_trusts_public_roots(
    sandbox, tmp_path
):
    dns = {"endpoint": "gke-1.example.com", "allowExternalTraffic": True}
    sandbox.gke.cluster.overrides = {"controlPlaneEndpointsConfig": {"dnsEndpointConfig": dns}}
    program = declare(sandbox.cluster, {"namespace": True})
    config = yaml.safe_load(program.one(PROVIDER).inputs["kubeconfig"])
    assert config["clusters"][0]["cluster"] == {"server": "https://gke-1.example.com"}

    (tmp_path / "gke-gcloud-auth-plugin").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "gke-gcloud-auth-plugin").chmod(0o755)
    command = config["users"][0]["user"]["exec"]
    said = subprocess.check_output(["/bin/sh", *command["args"]], env={"PATH": str(tmp_path)})
    assert said == b"--use_application_default_credentials\n"


def test_the_kubernetes_provider_signs_in_with_the_google_providers_settings(sandbox, monkeypatch):
    with token_servers("token-of-{}".format):
        monkeypatch.setenv("GOOGLE_IMPERSONATE_SERVICE_ACCOUNT", "deploy")
        monkeypatch.setattr(Gke, "describe", AsyncMock(return_value={"endpoint": "127.0.0.1"}))
        program = declare(sandbox.cluster, {"namespace": True})
        stored = program.one(PROVIDER).inputs["kubeconfig"]
        command = json.loads(stored)["users"][0]["user"]["exec"]
        said = subprocess.check_output([command["command"], *command["args"]])
    assert json.loads(said)["status"] == {"token": "token-of-deploy"}
    assert "token-of" not in stored


def test_a_kubeconfig_in_the_config_is_passed_by_its_path(sandbox):
    program = declare(sandbox.cluster | {"kubeconfig": str(sandbox.kubeconfig)}, {"kueue": True})
    assert program.one(PROVIDER).inputs["kubeconfig"] == str(sandbox.kubeconfig)


def test_a_missing_cluster_is_one_message(sandbox):
    sandbox.gke.remove_cluster()
    with pytest.raises(pulumi.RunError, match="the foundation of fleet test: cannot read the clus"):
        declare(sandbox.cluster, {"namespace": True})


def test_every_field_of_the_cluster_may_be_an_output(sandbox):
    def program():
        cluster = {key: pulumi.Output.from_input(value) for key, value in sandbox.cluster.items()}
        TpuFleet("test", cluster=cluster, sets=SETS, foundation=EVERYTHING)

    def inputs(program):
        parts = (each for each in program if each.type not in (OWNER, BATCH))
        return sorted(json.dumps([each.type, each.inputs], sort_keys=True) for each in parts)

    assert inputs(mocks.run(program)) == inputs(declare(sandbox.cluster, EVERYTHING))


def test_parts_stand_alone_and_depends_on_reaches_the_fleets_resources(sandbox):
    from tpu_pools.resources.foundation.google import NodeServiceAccount
    from tpu_pools.resources.foundation.kubernetes import FleetRoles

    def program():
        account = NodeServiceAccount("test", cluster=sandbox.cluster)
        roles = FleetRoles("test", cluster=sandbox.cluster)
        opts = pulumi.ResourceOptions(depends_on=[account, roles])
        TpuFleet("test", cluster=sandbox.cluster, sets=SETS, opts=opts)
        TpuNodePoolSet("alone", cluster=sandbox.cluster, spec=SETS["a"], opts=opts)

    declared = mocks.run(program)
    ours = [*declared.all(OWNER), *declared.all(BATCH)]
    parts = {each.urn for each in declared if each not in ours}
    assert (len(ours), len(parts)) == (4, 14)
    assert all(parts <= set(each.request.dependencies) for each in ours)


@pytest.mark.parametrize(
    ("parts", "imported"), [({}, []), ({"nodeServiceAccount": True}, ["pulumi_gcp"])]
)
def test_only_the_sdks_in_use_are_imported(parts, imported):
    config = specs.config(CLUSTER, SETS, foundation=parts)
    script = (
        f"import sys; from tests.foundation import mocks; mocks.declare({config!r});"
        " print([sdk for sdk in ('pulumi_gcp', 'pulumi_kubernetes') if sdk in sys.modules])"
    )
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert said.strip() == str(imported)


def test_missing_sdks_are_one_message(monkeypatch):
    monkeypatch.setattr(sdks, "find_spec", lambda name: None)
    with pytest.raises(pulumi.RunError) as error:
        declare(CLUSTER, EVERYTHING)
    assert str(error.value).endswith(
        f"foundation: needs pulumi-gcp and pulumi-kubernetes; run {sdks.INSTALL}"
    )


def test_account_names_fit_iam_and_differ_between_fleets():
    fleets = ["a", "elevenchars-x", "elevenchars-y", "x" * 53]
    found = {identities.account_id(kind, name) for kind in ("nodes", "scaler") for name in fleets}
    assert len(found) == 8
    assert all(re.fullmatch("[a-z][a-z0-9-]{4,28}[a-z0-9]", each) for each in found)
    email = identities.account_email("nodes", "test", "example.com:ml")
    assert email == "tpu-nodes-test-9f86d0@ml.example.com.iam.gserviceaccount.com"
