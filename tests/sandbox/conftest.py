import pytest

from tests.sandbox.cloud import Cloud


@pytest.fixture
def cloud():
    return Cloud()
