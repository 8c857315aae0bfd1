from contextlib import ExitStack

import pytest

from tests.support.autoscaling import Autoscaling
from tests.support.virtual import fleet, sandbox, virtual_sandbox  # noqa: F401
from tpu_pools.client import autoscale as module


@pytest.fixture
def autoscale(sandbox, monkeypatch):  # noqa: F811
    """Starts an autoscaler with no periodic look, so that only watches and deadlines wake it."""
    monkeypatch.setattr(module, "RESYNC", 3600.0)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Autoscaling(sandbox))
