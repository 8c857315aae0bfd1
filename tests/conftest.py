import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fleet import Fleet
from tests.support.project import Project

os.environ["NO_GCE_CHECK"] = "true"
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def fleet(sandbox):
    fleet = Fleet(sandbox)
    yield fleet
    fleet.close()


@pytest.fixture
def project(sandbox, tmp_path):
    return Project(sandbox, tmp_path / "project")
