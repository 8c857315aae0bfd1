"""`tpu-pools doctor`, against the sandbox."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from tests.changing.test_versions import OLD, deny, on
from tests.foundation import mocks
from tests.foundation.test_kueue import ANYTHING, API, define
from tests.policies.test_no_flag import OWN_RULE
from tests.support import specs
from tests.support.acting import rewrite
from tests.support.fleet import LEASES
from tests.support.waiting import eventually
from tpu_pools.cli.app import main

TOKEN = "GOOGLE_OAUTH_ACCESS_TOKEN"
SETS = {"a": specs.fixed(1)}
BIG = {"reservation": "big"}
V6E = "ct6e-standard-4t"


class Doctor:
    def __init__(self, sandbox, directory, capsys):
        self._sandbox, self._directory, self._capsys = sandbox, directory, capsys
        (directory / "Pulumi.yaml").write_text("name: tpu-pools\nruntime: python\n")
        (directory / "test.policy.json").write_text("{}")

    def run(self, *options, sets=SETS, cluster=None, **keys):
        config = specs.config(self._sandbox.cluster | (cluster or {}), sets, **keys)
        stack = {"config": {f"tpu-pools:{key}": value for key, value in config.items()}}
        (self._directory / "Pulumi.test.yaml").write_text(yaml.safe_dump(stack))
        with pytest.raises(SystemExit) as ending:
            main(["doctor", "--stack", "test", "--cwd", str(self._directory), *options])
        return ending.value.code, self._capsys.readouterr()

    def __call__(self, **keys):
        """What is not ok, as {"status check": "detail | fix"}."""
        status, said = self.run("--json", **keys)
        report = json.loads(said.out)
        self.checks = report["checks"]
        trouble = [each for each in self.checks if each["status"] in ("failed", "warning")]
        assert all(each["fix"] for each in trouble)
        assert report["ok"] == (status == 0) == all(e["status"] != "failed" for e in trouble)
        found = {}
        for each in trouble:
            key = f"{each['status']} {each['check']}"
            found[key] = f"{found.get(key, '')}{each['detail']} | {each['fix']}\n"
        return found

    def only(self, key, **keys):
        found = self(**keys)
        assert list(found) == [key], found
        return found[key]


@pytest.fixture
def doctor(sandbox, tmp_path, capsys):
    return Doctor(sandbox, tmp_path, capsys)


def test_a_sound_stack_passes_and_nothing_is_changed(sandbox, doctor):
    sandbox.gke.add_reservation("big", specs.ZONE, "tpu7x-standard-4t", chips=16)
    sandbox.gke.add_workload_policy("mine", "2x2x2")
    sets = {"b": specs.fixed(2, accelerator="tpu7x-16", capacity=BIG, workloadPolicy="mine")}
    sets["c"] = specs.fixed(1, preemption={"grace": "1m"})
    assert doctor(sets=SETS | sets, foundation={"roles": True}) == {}
    assert {each["check"] for each in doctor.checks if each["status"] == "ok"} == {
        *("tools", "policies", "credentials", "cluster", "version", "kubernetes", "rights"),
        *("reservation", "workload policy", "upgrades"),
    }
    assert sandbox.gke.writes() == sandbox.kube.writes() == []


def test_the_table_shows_each_fix_and_keeps_text_as_text(sandbox, doctor):
    sandbox.gke.cluster.overrides = {"status": "[bold]\x1b[2J"}
    status, said = doctor.run()
    assert status == 1
    assert r"[bold]\x1b[2J" in said.out
    assert "Fix: Wait" in said.out
    assert said.out.endswith("1 check failed.\n")


def test_a_bad_config_is_bad_input(sandbox, doctor):
    status, said = doctor.run(sets={"a": specs.fixed(1, acelerator="v6e-8")})
    assert (status, said.out) == (2, "")
    assert "sets.a.acelerator" in said.err
    assert sandbox.gke.requests == []


@pytest.mark.parametrize(("version", "text"), [(None, "cannot run"), ("v3.99.0", "too old")])
def test_pulumi_must_be_there_and_new_enough(doctor, tmp_path, monkeypatch, version, text):
    if version:
        (tmp_path / "pulumi").write_text(f"#!/bin/sh\necho {version}")
        (tmp_path / "pulumi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert text in doctor.only("failed tools")


@pytest.mark.parametrize(("rules", "found"), [("", ["failed policies"]), ("max_slices", [])])
def test_a_rule_may_be_of_the_projects_own_pack(doctor, tmp_path, rules, found):
    (tmp_path / "test.policy.json").write_text('{"max-slices": {}}')
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies" / "PulumiPolicy.yaml").write_text("runtime: python")
    program = f"{OWN_RULE.rpartition('serve(')[0]}serve({rules})"
    (tmp_path / "policies" / "__main__.py").write_text(program)
    assert list(doctor()) == found


def test_the_policy_file_is_checked(doctor, tmp_path):
    (tmp_path / "test.policy.json").write_text('{"no-such-rule": {}}')
    assert "no-such-rule" in doctor.only("failed policies")
    (tmp_path / "test.policy.json").unlink()
    assert "test.policy.json" in doctor.only("warning policies")


def test_a_bad_token_stops_the_checks_that_need_it(doctor, monkeypatch):
    monkeypatch.setenv(TOKEN, "stale")
    assert "application-default login" in doctor.only("failed credentials")
    assert doctor.checks[-1]["status"] == "skipped"


def test_a_missing_cluster_fails_unless_the_foundation_makes_it(doctor):
    assert "clusters/other" in doctor.only("failed cluster", cluster={"name": "other"})
    assert doctor(cluster={"name": "other"}, foundation={"cluster": True}) == {}


def test_the_cluster_must_suit_each_generation_and_part(sandbox, doctor):
    sandbox.gke.cluster.version = "1.31.2-gke.999"
    sandbox.gke.cluster.workload_identity = False
    sets = SETS | {"old": specs.fixed(1, accelerator="v5p-8")}
    found = doctor(sets=sets, foundation={"autoscaler": {"image": "i"}, "kueue": True})
    assert list(found) == ["warning zones", "failed cluster", "failed version", "failed kueue"]
    assert found["failed version"].startswith("v6e needs GKE 1.31.2-gke.1115000, and the cluster")
    assert "v5p" not in found["failed version"]
    assert "--workload-pool acme-ml.svc.id.goog" in found["failed cluster"]
    assert "v5p is not documented in us-east5-b" in found["warning zones"]


def test_kubernetes_must_be_in_reach(sandbox, doctor):
    with sandbox.kube.down():
        assert "cannot reach Kubernetes" in doctor.only("failed kubernetes")
    assert "--enable-dns-access" in doctor.only(
        "failed kubernetes", cluster={"controlPlane": "dns"}
    )


def test_missing_rights_are_named_with_the_user_to_bind(sandbox, doctor, monkeypatch):
    parts = {"roles": {"provisioners": ["user:deploy"], "viewers": ["user:ada"]}}
    mocks.declare(specs.config(sandbox.cluster, SETS, foundation=parts)).apply(sandbox)
    tokens = {user: sandbox.issue_token(user) for user in ("deploy", "ada", "nobody")}
    for path in (LEASES, "/api/v1/nodes"):
        for user in ("deploy", "ada"):
            eventually(lambda path=path, user=user: sandbox.kube.status(path, tokens[user]) == 200)

    monkeypatch.setenv(TOKEN, tokens["deploy"])
    assert doctor() == {}
    assert "create, patch clusterroles" in doctor.only("warning rights", foundation=parts)
    preempting = {"a": specs.fixed(1, preemption={"grace": "1m"})}
    assert "may not create pods/eviction" in doctor.only("failed rights", sets=preempting)
    monkeypatch.setenv(TOKEN, tokens["ada"])
    said = doctor.only("failed rights")
    assert "user:ada may not" in said
    assert "watch the Leases of asks; patch, watch nodes; watch pods (a preview will work)" in said
    monkeypatch.setenv(TOKEN, tokens["nobody"])
    assert "preview" not in doctor.only("failed rights")


@pytest.mark.parametrize(
    ("reservation", "chips", "status", "text"),
    [
        (None, None, "failed", "there is no acme-ml/us-east5-b/big"),
        ({"machine_type": "ct5p-hightpu-4t", "chips": 64}, 64, "failed", "is for ct5p, and set a"),
        ({"machine_type": "ct6e-standard-8t", "vms": 8}, None, "failed", f"needs {V6E}"),
        ({"chips": 32, "used_by_others": 20}, None, "failed", "12 of its 32 chips"),
        ({"chips": 32}, 8, "failed", "budget is 8; the minimums need 16"),
        ({"chips": 32, "used_by_others": 8}, 32, "warning", "Lower `chips` to 24"),
    ],
)
def test_a_reservation_must_fit_and_have_room(sandbox, doctor, reservation, chips, status, text):
    if reservation:
        sandbox.gke.add_reservation("big", specs.ZONE, **{"machine_type": V6E} | reservation)
    aliases = {"big": {"name": "big"} | ({"chips": chips} if chips else {})}
    sets = {"a": specs.fixed(2, capacity=BIG)}
    assert text in doctor.only(f"{status} reservation", sets=sets, reservations=aliases)


def test_the_fleets_own_pools_and_fall_backs_count_as_room(sandbox, doctor, fleet):
    sandbox.gke.add_reservation("big", specs.ZONE, V6E, chips=16)
    sets = {"a": specs.fixed(3, capacity=[BIG, {"type": "spot", "max": 1}])}
    fleet.up(sets)
    assert doctor(sets=sets) == {}
    assert "0 of its 16 chips" in doctor.only("failed reservation", sets=sets, fleet="other")


def test_a_workload_policy_must_exist_with_the_sets_topology(sandbox, doctor):
    sandbox.gke.add_workload_policy("small", "2x4x4")
    cube = specs.fixed(1, accelerator="tpu7x-128")
    found = doctor(sets={"a": cube | {"workloadPolicy": "small"}})["failed workload policy"]
    assert "small is for 2x4x4 (32 chips), and set a is 4x4x4 (64 chips)" in found
    assert "--accelerator-topology 4x4x4" in doctor(sets={"a": cube})["failed workload policy"]
    found = doctor(sets={"a": cube}, foundation={"workloadPolicies": True})
    assert "failed workload policy" not in found


def test_pools_that_gke_may_upgrade_are_named(sandbox, doctor, fleet):
    sandbox.gke.cluster.release_channel = "REGULAR"
    fleet.up({"a": specs.fixed(1, autoUpgrade=True)})
    said = doctor.only("warning upgrades")
    assert f"restart, {specs.name('a', 0)} | Set sets.a.autoUpgrade to false" in said
    fleet.up({"a": specs.fixed(1, autoUpgrade=False)})
    assert doctor() == {}


def test_a_pool_that_up_will_adopt_and_exclude_is_no_trouble(sandbox, doctor):
    sandbox.gke.add_pool(specs.foreign_pool("old"))
    assert doctor(sets={"a": specs.fixed(1, adopt=["old"])}) == {}


def test_the_end_of_support_is_given_and_is_a_warning_once_it_is_near(sandbox, doctor, fleet):
    fleet.up(sets := on(OLD, 1))
    far, near = (str(datetime.now(UTC).date() + timedelta(days)) for days in (200, 30))
    sandbox.gke.cluster.end_of_support = {"1.33": far}
    assert doctor(sets=sets) == {}
    assert any(far in each["detail"] for each in doctor.checks)
    sandbox.gke.cluster.end_of_support = {"1.33": near}
    assert near in doctor.only("warning upgrades", sets=sets)


def test_a_version_must_be_valid_and_a_lack_of_rights_fails_nothing(
    sandbox, doctor, fleet, monkeypatch
):
    assert "GKE does not offer 1.33.6" in doctor.only("failed version", sets=on("1.33.6"))
    fleet.up(sets := on(OLD, 1))
    monkeypatch.setattr(sandbox.gke, "handle", sandbox.gke.handle)
    for call in ("/serverConfig", ":fetchNodePoolUpgradeInfo"):
        deny(sandbox.gke, call)
    found = doctor(sets=sets)
    assert found.keys() == {"warning version", "warning upgrades"}
    assert "container.clusters.list" in found["warning version"]


@pytest.mark.parametrize(
    ("workload_type", "misfit"), [("BATCH", "set single"), ("SERVING", "set multi")]
)
def test_a_reservations_workload_type_must_suit_the_set(sandbox, doctor, workload_type, misfit):
    sandbox.gke.add_reservation("big", specs.ZONE, V6E, chips=64, workload_type=workload_type)
    shapes = {"single": "v6e-4", "multi": "v6e-8"}
    sets = {name: specs.fixed(1, accelerator=it, capacity=BIG) for name, it in shapes.items()}
    [said] = doctor.only("failed reservation", sets=sets).splitlines()
    assert workload_type in said
    assert misfit in said


def test_a_set_that_would_not_wait_for_a_repair_is_named(doctor):
    hasty = {"replaceUnreadyAfter": "10m"}
    assert "after 10m unready" in doctor.only(
        "warning repairs", sets={"a": specs.fixed(1, capacity="on-demand", **hasty)}
    )
    assert doctor(sets={"a": specs.fixed(1, capacity="spot", **hasty)}) == {}


def test_maintenance_taints_and_a_numeric_identity_are_named(sandbox, doctor, fleet, monkeypatch):
    fleet.up(SETS)
    sandbox.gke.start_maintenance(specs.name("a", 0))
    assert specs.name("a", 0) in eventually(lambda: doctor().get("warning maintenance"))
    monkeypatch.setenv(TOKEN, sandbox.issue_token("104857600"))
    assert "userinfo.email" in doctor()["warning identity"]


def test_kueue_settings_that_hide_demand_are_named(sandbox, doctor):
    ours = {"nodeLabels": {"tpu-pools/fleet": specs.FLEET}}
    gated = {
        "resourceGroups": [{"flavors": [{"name": "ours"}]}],
        "admissionChecksStrategy": {"admissionChecks": [{"name": "dws"}]},
    }
    objects = {
        "ResourceFlavor": ("ours", ours | {"topologyName": "blocks"}),
        "ClusterQueue": ("tpu", gated),
        "AdmissionCheck": ("dws", {"controllerName": "kueue.x-k8s.io/provisioning-request"}),
    }
    for kind, (name, spec) in objects.items():
        define(sandbox, kind, ANYTHING)
        head = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}}
        sandbox.kube.apply(head | {"spec": spec})
    said = doctor.only("warning kueue")
    assert "flavor ours is topology-aware" in said
    assert "ClusterQueue tpu wait for the ProvisioningRequest of admission check dws" in said


def test_the_foundations_own_queue_passes_and_each_fault_in_it_is_named(sandbox, doctor):
    sets, kube = {"a": specs.demand(0, 2)}, sandbox.kube
    foundation = {"kueue": {"clusterQueue": "tpu", "topology": True}}
    keys = {"sets": sets, "foundation": foundation, "provisioningRequests": True}
    program = mocks.declare(specs.config(sandbox.cluster, **keys))
    for kind in {it["kind"] for it in program.manifests()}:
        define(sandbox, kind, ANYTHING)
    program.apply(sandbox)
    assert doctor(**keys) == {}
    assert "that the fleet does not serve" in doctor.only("warning kueue", sets=sets)

    large = keys | {"sets": {"a": specs.demand(0, 1, accelerator="v6e-32")}}
    said = doctor.only("warning kueue", **large)
    assert "a quota of 16 chips for set a, and one slice has 32" in said
    kube.patch(f"{API}/resourceflavors/tpu-pools-test.topology.v6e", {"spec": {"tolerations": []}})
    assert "tolerate the fence" in doctor.only("warning kueue", **keys)
    unsteered = {"spec": {"podSetUpdates": None}}
    kube.patch(f"{API}/provisioningrequestconfigs/tpu-pools-test", unsteered)
    assert "not steered to their own slices" in doctor.only("warning kueue", **keys)


def test_kueues_waits_that_work_against_growth_are_named(sandbox, doctor):
    define(sandbox, "ClusterQueue", ANYTHING)
    sandbox.kube.create("/api/v1/namespaces", {"metadata": {"name": "kueue-system"}})

    def said(config, **keys):
        metadata = {"name": "kueue-manager-config", "namespace": "kueue-system"}
        data = {"controller_manager_config.yaml": config}
        sandbox.kube.apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
        )
        text = doctor(sets={"a": specs.demand(0, 2)}, **keys).get("warning kueue", "")
        return "blockAdmission" in text, "evicts a job after 5m" in text

    assert said("waitForPodsReady: {timeout: 5m}") == (False, True)
    assert said("waitForPodsReady: {timeout: 5m}", provisioningRequests=True) == (False, False)
    assert said("waitForPodsReady: {timeout: 1h, blockAdmission: true}") == (True, False)
    assert said("waitForPodsReady: {enable: true}") == (True, True)
    assert said("waitForPodsReady: {enable: false, timeout: 5m}") == (False, False)
    assert said("leaderElection: {leaderElect: true}") == (False, False)


def test_priority_classes_that_would_kill_a_job_are_named(sandbox, doctor):
    sets = {"a": specs.demand(0, 2)}
    for name, keys in {"urgent": {}, "polite": {"preemptionPolicy": "Never"}}.items():
        body = {"metadata": {"name": name}, "value": 1000, **keys}
        sandbox.kube.create("/apis/scheduling.k8s.io/v1/priorityclasses", body)
    said = doctor.only("warning priorities", sets=sets)
    assert "PriorityClass urgent, the scheduler kills" in said
    assert "preemptionPolicy: Never" in said
    assert doctor(sets=sets, provisioningRequests=True) == {}


def test_node_auto_provisioning_is_named(sandbox, doctor):
    sandbox.gke.cluster.overrides["autoscaling"] = {"enableNodeAutoprovisioning": True}
    assert "may buy a second slice" in doctor.only("warning cluster")


def test_it_says_whether_the_admission_policy_is_in_force(sandbox, doctor, fleet):
    teams = {"lab": {"members": ["group:lab@example.com"]}}
    assert "`members` have no effect" in doctor.only("warning asks", teams=teams)
    fleet.up(SETS)
    assert "any job's ask" in doctor.only("warning asks", foundation={"roles": True})
    mocks.declare(specs.config(sandbox.cluster, SETS, foundation={"roles": True})).apply(sandbox)
    assert doctor(foundation={"roles": True}) == {}
    assert [it["status"] for it in doctor.checks if it["check"] == "asks"] == ["ok"]


def test_the_job_role_needs_an_autoscaler(sandbox, doctor, fleet):
    fleet.up(SETS)
    found = doctor(foundation={"roles": {"jobs": ["user:ada"]}})
    assert "the job role get no lease" in found["warning autoscaler"]


def test_daemon_sets_that_the_fence_would_keep_off_are_named(sandbox, doctor):
    tpu = {"key": "google.com/tpu", "operator": "Exists"}
    for called, spec in {
        "metrics": {"tolerations": [tpu]},
        "tolerant": {"tolerations": [{"operator": "Exists"}]},
        "fenced": {"tolerations": [tpu, {"key": "tpu-pools/holder", "operator": "Exists"}]},
        "elsewhere": {"tolerations": [tpu], "nodeSelector": {"gpu": "true"}},
        "cpu-only": {},
    }.items():
        pod = {"metadata": {"labels": {"app": called}}, "spec": spec}
        spec["containers"] = [{"name": "main", "image": "agent"}]
        body = {"selector": {"matchLabels": {"app": called}}, "template": pod}
        path = "/apis/apps/v1/namespaces/default/daemonsets"
        sandbox.kube.create(path, {"metadata": {"name": called}, "spec": body})
    assert "DaemonSet default/metrics | " in doctor.only("warning fence")


def test_the_holds_that_still_need_the_wider_job_role_are_named(sandbox, doctor, fleet):
    fleet.up({"a": specs.fixed(1)})
    path = f"{LEASES}/pool-{specs.name('a', 0)}"
    rewrite(sandbox, path, format=1, state="held")
    sandbox.kube.patch(path, {"spec": {"holderIdentity": "trainer", "leaseDurationSeconds": 60}})
    assert "wider role: trainer | " in doctor.only("warning holds")


def test_only_a_fleet_with_shared_pools_needs_to_list_vms(sandbox, doctor, monkeypatch):
    sets = {"a": specs.fixed(2, accelerator="v6e-4", slicesPerPool=8)}
    assert doctor(sets=sets) == {}
    monkeypatch.setenv(TOKEN, sandbox.issue_token("ada", ["system:masters"], gke="pools-only"))
    assert doctor() == {}
    assert "compute.instanceGroupManagers.update" in doctor(sets=sets)["failed instance groups"]


def test_a_policy_under_which_slices_span_pools_fails(sandbox, doctor):
    sandbox.gke.add_workload_policy("dynamic", "4x4x4", "PROVISION_ONLY")
    sets = {"a": specs.fixed(1, accelerator="tpu7x-128", workloadPolicy="dynamic")}
    assert (
        "dynamic is PROVISION_ONLY, so slices span" in doctor(sets=sets)["failed workload policy"]
    )


def test_creates_that_are_doomed_do_not_make_a_full_reservation_look_free(sandbox, doctor, fleet):
    sandbox.gke.add_reservation("big", specs.ZONE, V6E, chips=16, used_by_others=16)
    sandbox.gke.timings = replace(sandbox.gke.timings, create=60)
    keys = {"reservations": {"big": {"name": "big", "chips": 16}}}
    sets = {"a": specs.fixed(2, capacity=BIG)}
    fleet.up(sets, wait=False, **keys)
    assert len(fleet.pools("PROVISIONING")) == 2
    assert "Others use 16, unless" in doctor.only("warning reservation", sets=sets, **keys)
