import pytest

from cds_service.store import open_store
from tests.cds_service.store.postgres import run_private_cluster


@pytest.fixture(scope="session")
def cluster():
    with run_private_cluster() as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'store.db'}"
    return request.getfixturevalue("cluster").reset_database()


@pytest.fixture
def store(url):
    store = open_store(url)
    yield store
    store.close()


@pytest.fixture
def replica(store, url):
    """A second store on the same database."""
    store = open_store(url)
    yield store
    store.close()
