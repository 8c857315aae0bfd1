"""The package's public names."""

import ast
import inspect
import shlex
import subprocess
import sys
import tomllib

import pytest

import tpu_pools
from tests.support.project import ROOT
from tpu_pools import errors

HEAVY = {"pulumi", "pulumi_gcp", "pulumi_kubernetes", "google.cloud.container_v1", "lightkube"}


def loaded_by(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_every_name_is_the_one_that_type_checkers_see():
    imports = [
        (node.module, alias.name)
        for node in ast.walk(ast.parse(inspect.getsource(tpu_pools)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tpu_pools.")
        for alias in node.names
    ]
    assert sorted(name for _, name in imports) == sorted(tpu_pools.__all__) == dir(tpu_pools)
    assert {(getattr(tpu_pools, name).__module__, name) for _, name in imports} == set(imports)


def test_every_error_is_exported():
    classes = inspect.getmembers(errors, inspect.isclass)
    assert {name for name, each in classes if issubclass(each, Exception)} <= {*tpu_pools.__all__}


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Fleet'"):
        tpu_pools.Fleet  # noqa: B018


def test_importing_the_package_imports_none_of_its_parts():
    assert not {name for name in loaded_by("import tpu_pools") if name.startswith("tpu_pools.")}


@pytest.mark.parametrize(
    ("names", "needed"), [("Cluster, PoolSet, FleetClient", set()), ("TpuFleet", {"pulumi"})]
)
def test_a_name_loads_only_the_large_libraries_that_it_needs(names, needed):
    assert loaded_by(f"from tpu_pools import {names}") & HEAVY == needed


def test_every_name_imports_without_the_foundations_sdks_and_using_one_says_what_to_install():
    code = """
import sys
sys.modules.update(pulumi_gcp=None, pulumi_kubernetes=None)
from tpu_pools import *
for component in (NodeServiceAccount, FleetNamespace):
    try:
        component("prod", cluster="acme-ml/us-east5/training")
    except SpecError as error:
        print(error)
"""
    google, kubernetes = subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).splitlines()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    install = shlex.join(["pip", "install", *project["optional-dependencies"]["foundation"]])
    assert google == f"foundation: needs pulumi-gcp; run {install}"
    assert kubernetes == f"foundation: needs pulumi-kubernetes; run {install}"
