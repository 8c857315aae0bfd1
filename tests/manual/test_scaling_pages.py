"""The examples of scaling, and what the manual says of a user's own policy."""

import re
import sys
import tomllib

import pytest

from tests.manual.pages import blocks, stack_keys
from tests.support.specs import ZONE, demand, name, names
from tests.support.waiting import eventually
from tpu_pools import Elastic, Fixed, FleetError
from tpu_pools.spec import scaling


def example(language):
    [text] = blocks("tasks/write-a-scaling-policy", language)
    return text


def test_the_reservation_example_shares_as_it_says(fleet, sandbox):
    sandbox.gke.add_reservation("v6e-2027", ZONE, "ct6e-standard-4t", chips=32)
    fleet.up(**stack_keys(*blocks("concepts/scaling", "yaml")))
    assert fleet.pools() == names("filler", 0, 1, 2, 3)
    client = fleet.client()
    with client.request("pretrain", holder="job", scaling=Elastic(1, 2)):
        client.reconcile()
    assert fleet.pools() == names("filler", 0, 1) | names("pretrain", 0)


@pytest.fixture
def uninstall(tmp_path, monkeypatch):
    """Installs the page's policy, and gives the function that takes it away again."""
    (tmp_path / "acme_policies.py").write_text(example("python"))
    info = tmp_path / "acme_policies-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme-policies\nVersion: 1\n")
    project = tomllib.loads(example("toml"))["project"]
    ((group, points),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{key} = {value}" for key, value in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(scaling, "_installed", {})

    def uninstall():
        (info / "entry_points.txt").unlink(missing_ok=True)
        scaling._installed.clear()
        sys.modules.pop("acme_policies", None)

    yield uninstall
    uninstall()


@pytest.mark.parametrize("fault", ["not installed", "raised"])
def test_a_users_policy_sizes_its_set_which_is_left_alone_if_it_fails(
    fleet, uninstall, monkeypatch, fault
):
    sets = stack_keys(example("yaml"))["sets"]
    fleet.up({"evals": sets["evals"] | {"ttlAfterFinished": 0}, "other": demand(0, 1)})
    with fleet.client().request("evals", holder="job", scaling=Fixed(1)):
        fleet.round()
        eventually(lambda: fleet.pools("RUNNING") == names("evals", 0, 1, 2))

    if fault == "raised":
        monkeypatch.setattr(sys.modules["acme_policies"].Stepped, "ask", lambda *_: 1 / 0)
    else:
        uninstall()
    client = fleet.client()
    client.create_pools_to("other", 1)
    (warning,) = client.reconcile().warnings
    assert re.match(f"set evals is left alone: its scaling policy 'stepped' .*{fault}", warning)
    with pytest.raises(FleetError, match=fault):
        client.delete_pools_above("evals", 0)
    assert fleet.pools() == {*names("evals", 0, 1, 2), name("other", 0)}
