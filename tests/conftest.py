import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fleet import Fleet
from tests.support.project import Project
from tests.support.vault import KMS, vault
from tests.support.warm_python import warm_python

os.environ["NO_GCE_CHECK"] = "true"
# Pulumi's commands are too short to need their garbage collected.
os.environ |= {"GOGC": "off", "GOMEMLIMIT": "400MiB"}
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _vault():
    with vault():
        yield


@pytest.fixture(scope="session")
def _shared_sandbox(_shared_sandbox):
    with warm_python() as _shared_sandbox.env["PULUMI_PYTHON_CMD"]:
        yield _shared_sandbox


@pytest.fixture(autouse=True)
def _no_default_credentials(monkeypatch):
    """A test that forgets the sandbox must not go on to Google with a developer's own."""
    monkeypatch.setattr("google.auth.default", lambda **_: pytest.fail("the default lookup ran"))


@pytest.fixture
def fleet(sandbox):
    fleet = Fleet(sandbox)
    yield fleet
    fleet.close()


@pytest.fixture
def project(sandbox, tmp_path):
    return Project(sandbox, tmp_path / "project", secrets=KMS)


def pytest_collection_finish():
    """What has been imported stays, so the garbage collector need not go through it again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    """Each worker starts with its share of the long tests, so that all end together."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    slow = [item for item in items if _is_long(item)]
    quick = [item for item in items if not _is_long(item)]
    share = len(quick) // workers + 1
    items[:] = [
        item for i in range(workers) for item in slow[i::workers] + quick[i * share :][:share]
    ]


def _is_long(item):
    places = ("/automation/", "/examples/", "/simulation/", "/test_demo_")
    return "project" in item.fixturenames or any(it in item.nodeid for it in places)
