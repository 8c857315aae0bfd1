"""Every pod in the README, docs/ and examples/ is one that GKE admits.

A pod is a YAML mapping or a Python dict with a key that only a pod's spec has. In Python it may
use `lease`. A fragment, which has no containers, is given one that asks for a host's chips.
"""

import ast

import yaml

from tests.manual.pages import fenced
from tests.support.project import ROOT
from tests.support.specs import fixed
from tpu_sandbox import KubeError

KEYS = {"containers", "affinity", "nodeSelector", "tolerations"}
WORKER = {"name": "main", "image": "i", "resources": {"limits": {"google.com/tpu": 4}}}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml"}


def sources():
    """Each file or block of code, with its language."""
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*"), *ROOT.glob("examples/**/*")]):
        if path.suffix == ".md":
            yield from ((path, *it) for it in fenced(path) if it[0] in LANGUAGES.values())
        elif path.suffix in LANGUAGES:
            yield path, LANGUAGES[path.suffix], path.read_text()


def in_data(value):
    if isinstance(value, dict) and KEYS & value.keys():
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from in_data(item)


def in_code(node, lease):
    if isinstance(node, ast.Dict) and KEYS & {getattr(key, "value", None) for key in node.keys}:
        yield eval(ast.unparse(node), {"lease": lease})
    else:
        for child in ast.iter_child_nodes(node):
            yield from in_code(child, lease)


def pods(lease):
    for path, language, text in sources():
        if language == "yaml":
            found = in_data(list(yaml.safe_load_all(text)))
        else:
            found = in_code(ast.parse(text), lease)
        yield from ((path.relative_to(ROOT).as_posix(), spec) for spec in found)


def test_every_pod_in_the_manual_passes_admission(fleet, sandbox):
    fleet.up({"a": fixed(1)})
    with fleet.client().acquire("a", holder="job") as lease:
        found = list(pods(lease))
    refusals = []
    for page, spec in found:
        pod = {"metadata": {"name": "example"}, "spec": {"containers": [WORKER]} | spec}
        try:
            sandbox.kube.create("/api/v1/namespaces/default/pods?dryRun=All", pod)
        except KubeError as error:
            refusals.append(f"{page}: {error}")
    assert refusals == []
    assert {"docs/tasks/lease-from-python.md", "examples/workloads/jobset.yaml"} <= dict(
        found
    ).keys()
