import json
import subprocess
import sys

import pytest

from tests.support.command import run
from tpu_pools.cli.fleet_options import FleetOptions, load_stack
from tpu_pools.errors import SpecError
from tpu_pools.resources.pulumi_yaml import read_yaml, to_yaml
from tpu_pools.resources.stack_file import StackFile

STACK = """\
config:
  tpu-pools:fleet: dev
  tpu-pools:cluster: {project: acme-ml, location: us-east5-b, name: training}
"""
SET = "  tpu-pools:sets:\n    a: {accelerator: v6e-8, capacity: spot"
SPELLINGS = """\
config:
  bare: 1
  other:ignored: 1
  tpu-pools:word: yes
  tpu-pools:octal: 010
  tpu-pools:decimal: 1.10
  tpu-pools:empty:
  tpu-pools:flag: True
  tpu-pools:nested: {a: yes, b: 010, c: 1.10, d: , f: True, g: 1:30, h: 1e3, i: 0x1f, j: 1_000,
    k: 0o17, l: 089, m: ~, on: off, 1: 2, n: no, o: 0b11, p: 2.0, q: +4, s: "010", t: [], u: {},
    v: &shared {k: 1, z: 1}, w: {<<: *shared, z: 2}, 010: a, x: =, true: 1}
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "Pulumi.yaml").write_text("name: ours\nruntime: python\nstackConfigDir: envs\n")
    (tmp_path / "envs").mkdir()

    def write(text=STACK, encoding="utf-8"):
        (tmp_path / "envs/Pulumi.dev.yaml").write_bytes(text.encode(encoding))
        return tmp_path

    return write


def test_values_are_read_as_pulumi_hands_them_to_the_program(project):
    with (project.directory / "Pulumi.yaml").open("a") as settings:
        settings.write("config:\n  short: 5\n  word: lost\n  tpu-pools:own: {value: {a: 1}}\n")
    project.stack_file.write_text(project.stack_file.read_text() + SPELLINGS)
    (project.directory / "__main__.py").write_text(
        "import json, pathlib\nfrom tpu_pools.resources.stack_config import stack_config\n"
        "pathlib.Path('seen.json').write_text(json.dumps(stack_config()))\n"
    )
    project.preview()
    texts = json.loads((project.directory / "seen.json").read_text())
    seen = {k: json.loads(v) if v and v[0] in "{[" else v for k, v in texts.items()}
    ours = StackFile.find("test", project.directory).config
    assert seen["nested"]["g"] == "1:30"
    assert json.dumps(ours, sort_keys=True) == json.dumps(seen, sort_keys=True)


def test_written_text_reads_back_as_text(tmp_path):
    document = {"labels": ["1e3", "089", "no", "", "2027-01-01", "1_0", "null", "0o7"], "size": 3}
    (tmp_path / "a.yaml").write_text(to_yaml(document))
    assert read_yaml(tmp_path / "a.yaml") == document


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stack_is_found_from_a_subdirectory_by_its_full_name(write, encoding):
    root = write(STACK.replace("\n", "\r\n"), encoding)
    spec, _ = load_stack("acme/ours/dev", root / "envs")
    assert (spec.fleet, spec.cluster.name) == ("dev", "training")


def test_a_relative_kubeconfig_is_relative_to_the_project(write):
    root = write(STACK.replace("training", "training, kubeconfig: kube/config"))
    assert load_stack("dev", root / "envs")[0].cluster.kubeconfig == str(root / "kube/config")


def test_connection_options_win_over_the_stack(write):
    root = write(STACK.replace("training", "training, controlPlane: private"))
    assert FleetOptions(stack="dev", cwd=root).resolve()[1].control_plane == "private"
    assert (
        FleetOptions(stack="dev", cwd=root, control_plane="dns").resolve()[1].control_plane == "dns"
    )


def test_a_half_edited_set_does_not_lock_operators_out(write):
    root = write(f"{STACK}{SET}, zome: x}}\n")
    assert FleetOptions(stack="dev", cwd=root).resolve()[0] == "dev"
    with pytest.raises(SpecError, match="did you mean zone"):
        load_stack("dev", root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{STACK}  tpu-pools:fleet: other\n", "line 4: is not valid YAML: the key"),
        (STACK.replace("  tpu-pools:fleet", "\ttpu-pools:fleet"), "indent with spaces"),
        (STACK.replace("config:", "config:\N{NO-BREAK SPACE}"), "no-break space"),
        (STACK.replace("dev", "{secure: 'v1:abc'}"), "fleet: holds a secret"),
        (STACK.replace("tpu-pools:", ""), "has no `tpu-pools:` keys"),
        ("- a\n", "is not a mapping"),
        ("config: [a]\n", "`config` is not a mapping"),
        ("config: \0\n", "is not text"),
    ],
)
def test_a_bad_stack_file_is_one_message_and_status_2(write, text, message):
    status, out, err = run("status", "--stack", "dev", "--cwd", write(text))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "which fleet?"),
        (["--fleet", "a"], "which fleet?"),
        (["--fleet", "a", "--cluster", "b"], "write PROJECT/LOCATION/NAME"),
        (["--stack", "prod"], "use one of dev"),
        (["--stack", "dev", "--fleet", "a"], "dev has no 'a'; it has dev"),
        (["--stack", "dev", "--control-plane", "dsn"], "did you mean dns?"),
    ],
)
def test_a_fleet_named_wrongly_gets_the_fix(write, words, message):
    status, _, err = run("status", "--cwd", write(), *words)
    assert status == 2
    assert message in err


@pytest.mark.parametrize("words", [["--help"], ["shapes", "v6e"]])
def test_help_and_shapes_load_no_client_library(words):
    code = (
        "import atexit, sys; from tpu_pools.cli import main\n"
        "slow = {'pulumi', 'google.auth', 'google.cloud', 'lightkube', 'httpx2', 'rattler'}\n"
        "atexit.register(lambda: print(sorted(slow & sys.modules.keys()))); main()"
    )
    out = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert out.splitlines()[-1] == "[]"


def test_the_older_spelling_of_stack_config_dir_is_read(write):
    root = write()
    expected = FleetOptions(stack="dev", cwd=root).resolve()
    (root / "Pulumi.yaml").write_text("name: ours\nruntime: python\nconfig: envs\n")
    assert FleetOptions(stack="dev", cwd=root).resolve() == expected
