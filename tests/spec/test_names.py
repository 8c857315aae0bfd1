import hashlib
import re

import pytest

from tests.spec.builders import a_set, config, problems
from tpu_pools.spec import names
from tpu_pools.spec.fleet import FleetSpec
from tpu_pools.spec.pool_set import Job


def test_names_never_change_between_releases():
    assert names.pool_name("prod", "train", 3) == "train-6754af-3"
    assert names.namespace("prod") == "tpu-pools-prod"
    assert names.default_workload_policy("prod", "4x4x4") == "tpu-pools-prod-4x4x4"


@pytest.mark.parametrize("length", [1, 26, 27, 37, 63])
def test_pool_names_are_valid_and_give_back_their_index(length):
    for index in (*range(100), 1999):
        name = names.pool_name("prod", "s" * length, index)
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,37}[0-9]", name)
        assert names.pool_index("prod", "s" * length, name) == index


def test_no_set_can_take_the_names_of_another():
    long = "a" * 36
    stem = names.pool_name("prod", long + "x", 0).rsplit("-", 2)[0]
    sets = [long + "x", long + "y", stem, "a", "a-6754af"]
    assert len({names.pool_name("prod", name, 0) for name in sets}) == len(sets)


def test_long_names_whose_hashes_collide_are_refused():
    seen, number = {}, 0
    while (prefix := names.pool_prefix("prod", name := f"{'a' * 30}-{number}")) not in seen:
        seen[prefix], number = name, number + 1
    found = problems(FleetSpec.parse, config(sets={seen[prefix]: a_set(), name: a_set()}))
    assert "same pool names" in found[f"sets.{name}"]


@pytest.mark.parametrize("name", ["train-6754af-03", "train-000000-3", "other-6754af-3", "7", ""])
def test_other_names_have_no_index(name):
    assert names.pool_index("prod", "train", name) is None


def test_the_longest_fleet_name_fits_everywhere():
    fleet = names.fleet_name("f" * 53)
    assert len(names.namespace(fleet)) == 63
    assert len(names.default_workload_policy(fleet, "16x16x24")) <= 63


def test_the_job_key_is_jobsets():
    expected = hashlib.sha1(b"ml/run-job-2").hexdigest()
    assert names.job_key(Job(namespace="ml", name="run"), 2) == expected
