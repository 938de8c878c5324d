import pytest
import requests

from tests.cds_service.web.smart.deployment import Deployment


@pytest.fixture
def deployment(tmp_path):
    """The service is not started, so that each test can choose its settings."""
    with Deployment(tmp_path) as deployment:
        yield deployment


@pytest.fixture
def browser():
    with requests.Session() as session:
        yield session
