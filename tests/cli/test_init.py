import json
import os
import subprocess
import tomllib

import pytest
import yaml

from tests.support import specs
from tests.support.command import cluster_name, endpoints, run
from tests.support.project import ROOT
from tpu_pools.cli.fleet_options import load_stack
from tpu_pools.cli.scaffold import project_files, requirements


def files_in(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_new_project_has_this_projects_own_stacks_and_policies(tmp_path):
    assert run("init", tmp_path / "My fleet").status == 0
    for path in ("__main__.py", "policies/__main__.py", *(ROOT / "stacks").iterdir()):
        relative = (ROOT / path).relative_to(ROOT)
        assert (tmp_path / "My fleet" / relative).read_text() == (ROOT / relative).read_text()
    assert load_stack("prod", tmp_path / "My fleet")[0].fleet == "prod"
    assert 'name: "My-fleet"' in (tmp_path / "My fleet/Pulumi.yaml").read_text()


@pytest.mark.parametrize("obstacle", ["requirements.txt", "stacks"])
def test_nothing_is_written_if_a_file_is_in_the_way(tmp_path, obstacle):
    (tmp_path / obstacle).write_text("mine")
    status, _, err = run("init", tmp_path)
    assert (status, files_in(tmp_path)) == (2, {tmp_path / obstacle: b"mine"})
    assert f"{obstacle} exists" in err


def test_requirements_name_the_source_and_never_the_bare_name():
    def wanted(origin):
        lines = requirements(origin and json.dumps(origin)).splitlines()
        return [line for line in lines if not line.startswith("#")]

    git = {"url": "https://example.com/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert wanted(git) == ["tpu-pools[foundation] @ git+https://example.com/r.git@abc"]
    assert wanted({"url": "file:///w/a.whl"}) == ["tpu-pools[foundation] @ file:///w/a.whl"]
    assert wanted(None) == []
    assert "tpu-pools[foundation] @ " in project_files("a")["requirements.txt"]


def test_a_project_runs_in_an_environment_that_uv_made():
    """uv installs only what is asked for, and its lock file would choose Pulumi's Python."""
    assert "pip" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for name in ("Pulumi.yaml", "policies/PulumiPolicy.yaml"):
        runtime = yaml.safe_load(project_files("a")[name])["runtime"]
        assert runtime == {"name": "python", "options": {"toolchain": "pip"}}


def test_a_clusters_pools_are_adopted_as_they_are(sandbox, tmp_path):
    gke, reserved = sandbox.gke, "projects/acme-capacity/reservations/big"
    gke.add_reservation("big", specs.ZONE, "ct6e-standard-4t", chips=64, project="acme-capacity")
    affinity = {
        "consumeReservationType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": [reserved],
    }
    taint = {"key": "team", "value": "a", "effect": "NO_EXECUTE"}
    for body in (
        specs.foreign_pool("tf-10", labels={"build": "1e3", "own": "x"}),
        specs.foreign_pool("tf-2", labels={"build": "1e3", "own": "y"}),
        specs.foreign_pool("tainted", taints=[taint], diskSizeGb=200),
        specs.foreign_pool("cheap", spot=True),
        specs.foreign_pool("booked", reservationAffinity=affinity),
        specs.foreign_pool("wide", machineType="ct6e-standard-8t")
        | {"initialNodeCount": 1, "placementPolicy": {}},
        specs.foreign_pool("theirs", labels={"tpu-pools/fleet": "other", "tpu-pools/set": "a"}),
        specs.foreign_pool("many") | {"initialNodeCount": 3, "placementPolicy": {}},
    ):
        gke.add_pool(body)
    gke.add_pool(specs.foreign_pool("broken"), "ERROR")
    before = gke.pools()

    words = ("init", tmp_path, "--from-cluster", cluster_name(sandbox), *endpoints(sandbox))
    status, out, err = run(*words)
    assert (status, gke.writes()) == (0, []), err
    assert "left out theirs: it belongs to fleet other" in out
    assert "left out broken: it is ERROR" in out
    for told in (out, (tmp_path / "stacks/Pulumi.prod.yaml").read_text()):
        assert 'config.labels.own: "y" (on tf-2)' in told
    sets = {each.adopt: each for each in load_stack("prod", tmp_path)[0].sets.values()}
    assert set(sets) == {("tf-2", "tf-10"), *zip(("tainted", "cheap", "booked", "wide", "many"))}
    assert sets["tf-2", "tf-10"].labels == {"build": "1e3"}
    assert sets["tainted",].disk_size_gb == 200

    pulumi_lines = [line for line in out.splitlines() if line.startswith("  pulumi ")]
    script = (
        " && ".join(pulumi_lines) + " --yes --skip-preview && pulumi preview --expect-no-changes"
    )
    ran = subprocess.run(
        script,
        shell=True,
        cwd=tmp_path,
        env=os.environ | sandbox.env,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert all(it.method == "PUT" or it.path.endswith(":setManagement") for it in gke.writes())
    after = gke.pools()
    adopted = {
        n for n in before if after[n]["config"].get("labels", {}).get("tpu-pools/fleet") == "prod"
    }
    assert adopted == {pool for pools in sets for pool in pools}
    assert after["tf-2"]["config"]["labels"]["own"] == "y"


def test_a_cluster_that_cannot_be_read_leaves_no_files(sandbox, tmp_path):
    sandbox.gke.remove_cluster()
    status, _, _ = run(
        "init", tmp_path, "--from-cluster", cluster_name(sandbox), *endpoints(sandbox)
    )
    assert (status, files_in(tmp_path)) == (1, {})
