"""The examples in docs/leases.md."""

import re

import pytest

from tests.support.project import ROOT
from tests.support.specs import fixed

PAGE = ROOT / "docs" / "leases.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=["acquiring", "trouble", "restart"])
def test_the_example_runs_and_gives_its_pools_back(fleet, example):
    fleet.up({"sweeps": fixed(4)}, fleet="prod")
    exec(compile(example, PAGE, "exec"), {"cluster": fleet.sandbox.cluster})
    assert fleet.destroy()
