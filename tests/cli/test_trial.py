"""What `tpu-pools sandbox` takes from a stack file and from flags."""

import re

import httpx2
import pytest

from tests.sandbox.cloud import pool, reserved
from tests.support import specs
from tests.support.command import run, started
from tests.support.project import ROOT
from tests.support.waiting import eventually
from tpu_pools.cli.stack_copy import Compute, Reserved, StackCopy
from tpu_pools.spec.stack import parse_stack_config

V5P = "ct5p-hightpu-4t"


def test_a_stacks_reservations_and_policies_exist_and_flags_override_them():
    def on(reservation, size, accelerator="v5p-32"):
        return specs.fixed(size, accelerator=accelerator, capacity={"reservation": reservation})

    fleet, _ = parse_stack_config(
        {
            "fleet": "f",
            "cluster": "acme/us-east5/c",
            "reservations": {"big": {"name": "shared", "project": "owner", "chips": 64}},
            "sets": {
                "a": on("big", 1),
                "b": on("projects/acme/reservations/own", 2),
                "c": on(
                    "projects/acme/reservations/own/reservationBlocks/b/reservationSubBlocks/s", 3
                ),
                "d": specs.fixed(1, accelerator="tpu7x-16", workloadPolicy="small"),
            },
        }
    )
    compute = Compute.expected_by(fleet)
    own, shared = ("acme", specs.ZONE, "own"), ("owner", specs.ZONE, "shared")
    assert compute.reservations == {
        shared: Reserved(V5P, 64),
        own: Reserved(V5P, 5 * 16, {"b": {"s"}}),
    }
    compute.add_reservations([f"{specs.ZONE}/own=v5p:16", "x/us-east5-c/new=v6e:8"], "acme")
    compute.add_workload_policies(["large=4x4x4"])
    assert compute.reservations[own] == Reserved(V5P, 16, {"b": {"s"}})
    assert compute.reservations["x", "us-east5-c", "new"] == Reserved("ct6e-standard-4t", 8)
    assert compute.workload_policies == {"small": "2x2x2", "large": "4x4x4"}


def test_the_copy_of_a_stack_has_its_sets_and_reaches_only_the_sandbox(tmp_path):
    real, url = StackCopy.of("prod", ROOT), "http://127.0.0.1:1"
    cluster = {"project": "acme-ml", "location": "us-east5", "name": "training"}
    real.write_copy(tmp_path, cluster | {"gkeApiEndpoint": url, "computeApiEndpoint": url})
    copy = StackCopy.of("prod", tmp_path)
    assert (copy.fleet.sets, copy.fleet.reservations) == (real.fleet.sets, real.fleet.reservations)
    assert copy.fleet.cluster.gke_api_endpoint == copy.fleet.cluster.compute_api_endpoint == url
    assert real.foundation.to_wire()
    assert not copy.foundation.to_wire()
    assert copy.file.policy_file.read_text() == real.file.policy_file.read_text()
    assert (tmp_path / "policies" / "__main__.py").is_file()


def test_the_copy_keeps_text_that_pulumi_would_read_as_a_number(tmp_path):
    real = StackCopy.of("dev", ROOT)
    real.config["sets"] = {"a": specs.fixed(1, labels={"run": "1e3"})}
    real.write_copy(tmp_path, real.file.config["cluster"])
    assert StackCopy.of("dev", tmp_path).fleet.sets["a"].labels == {"run": "1e3"}


def test_the_command_starts_the_cloud_that_a_stack_and_its_flags_describe(tmp_path):
    log, box = tmp_path / "log", tmp_path / "box"
    words = ("--port", 0, "--directory", box, "--stack", "staging", "--cwd", ROOT)
    flags = ("--release-channel", "stable", "--quirk", "refuses-no-reservation")
    with started("sandbox", *words, *flags, "--workload-policy", "p=2x2x2", log=log) as cloud:
        eventually(lambda: "Ctrl-C" in log.read_text() or cloud.poll() is not None, 300)
        assert f"cd {box / 'project'}" in log.read_text()
        cluster = StackCopy.of("staging", box / "project").fleet.cluster
        assert cluster.project == "acme-ml-staging"
        [token] = re.findall(r"ACCESS_TOKEN=(.*)", (box / "env.sh").read_text())
        bearer = {"Authorization": f"Bearer {token}"}
        with httpx2.Client(
            base_url=cluster.gke_api_endpoint, headers=bearer, trust_env=False
        ) as gke:

            def create(*args, **fields):
                body = {"nodePool": pool(*args, **fields)}
                return gke.post(f"/v1/{cluster.path}/nodePools", json=body).status_code

            assert gke.get(f"/v1/{cluster.path}").json()["releaseChannel"] == {"channel": "STABLE"}
            shared = reserved("projects/acme-capacity/reservations/v5p-2027")
            assert create("a", shared, placementPolicy={"policyName": "p"}) == 200
            none = {"reservationAffinity": {"consumeReservationType": "NO_RESERVATION"}}
            assert create("b", none) == 400


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("--reservation", "big=1024"), "us-east5-a/big=v5p:1024"),
        (("--reservation", "us-east5-a/big=v9:8"), "v5p, v6e"),
        (("--workload-policy", "small"), "small=2x2x2"),
        (("--quirk", "flood"), "removes-user-taints"),
        (("--stack", "absent", "--cwd", ROOT), "prod, staging"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(words, advice, tmp_path):
    status, _, error = run("sandbox", "--directory", tmp_path / "box", *words)
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert advice in " ".join(error.split())
