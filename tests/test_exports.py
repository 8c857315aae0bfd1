"""The package's public names."""

import ast
import inspect
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tpu_pools
from tests.support.project import ROOT
from tpu_pools import automation, errors

HEAVY = {"pulumi", "pulumi_gcp", "pulumi_kubernetes", "google.cloud.container_v1", "lightkube"}


def loaded_by(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("package", [tpu_pools, automation])
def test_every_name_is_the_one_that_type_checkers_see(package):
    stub = Path(package.__file__).with_suffix(".pyi").read_text()
    # A type checker takes a name in a stub as exported only if it has `as`.
    imports = [(node.module, alias.asname) for node in ast.parse(stub).body for alias in node.names]
    assert sorted(name for _, name in imports) == package.__all__ == dir(package)
    assert {(getattr(package, name).__module__, name) for _, name in imports} == set(imports)


def test_every_error_is_exported():
    classes = inspect.getmembers(errors, inspect.isclass)
    assert {name for name, each in classes if issubclass(each, Exception)} <= {*tpu_pools.__all__}


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Fleet'"):
        tpu_pools.Fleet  # noqa: B018


def test_importing_the_package_imports_none_of_its_parts():
    loaded = {name for name in loaded_by("import tpu_pools") if name.startswith("tpu_pools.")}
    assert loaded == {"tpu_pools.exports"}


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
