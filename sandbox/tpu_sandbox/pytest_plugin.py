"""The `sandbox` fixture: one local cloud for each test process, reset between tests."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tpu_sandbox.sandbox import Sandbox


@pytest.fixture(scope="session")
def _shared_sandbox() -> Iterator[Sandbox]:
    from tpu_sandbox.sandbox import Sandbox

    with Sandbox(cache_lag=1) as box:
        yield box


@pytest.fixture
def sandbox(_shared_sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch) -> Iterator[Sandbox]:
    """An empty local cloud, with its environment variables exported for the test's life."""
    for name, value in _shared_sandbox.env.items():
        monkeypatch.setenv(name, value)
    yield _shared_sandbox
    _shared_sandbox.reset()
