import json
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from cds_service.config.settings import Settings, build_sandbox_settings
from cds_service.web.app import create_app
from cds_service.web.components import get_components
from models.inference.pack import load_pack, write_pack
from tests.cds_service.web.hooks.ehr import PUBLIC_URL, MockCdsClient


@pytest.fixture(autouse=True)
def extend_short_timeouts(monkeypatch):
    """A busy machine can exceed these timeouts. A test of a timeout sets its own value."""
    for name in (
        "hooks.keys._FETCH_TIMEOUT_SECONDS",
        "smart.revocation.TIMEOUT_SECONDS",
        "worklist.staff._TIMEOUT_SECONDS",
    ):
        monkeypatch.setattr(f"cds_service.web.{name}", 30)


@pytest.fixture(scope="session")
def make_pack(tmp_path_factory):
    """Return a function that writes the starter model with other manifest fields."""

    def make_pack(**manifest):
        starter, directory = load_pack("starter"), tmp_path_factory.mktemp("pack")
        write_pack(directory, replace(starter.manifest, **manifest), starter.model)
        return str(directory)

    return make_pack


@pytest.fixture(scope="session")
def site_pack(make_pack):
    """Only a site's own model may warn."""
    return make_pack(trained_on="site")


@pytest.fixture
def ehr(tmp_path):
    return MockCdsClient(tmp_path)


@pytest.fixture
def start_app(tmp_path, ehr):
    """Return a function that creates an app and returns its client. The apps of one test share a database."""
    apps = []

    def start_app(**keys):
        values = {"public_url": PUBLIC_URL, "ehr": [ehr.build_table()], "deadline_seconds": 60} | keys
        apps.append(create_app(Settings.model_validate(values, context=tmp_path)))
        return apps[-1].test_client()

    yield start_app
    for app in apps:
        get_components(app).close()


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    app = create_app(build_sandbox_settings("http://127.0.0.1:8000", [], tmp_path_factory.mktemp("sandbox")))
    yield app.test_client()
    get_components(app).close()


@pytest.fixture
def read_table(tmp_path):
    def read_rows(table):
        with closing(sqlite3.connect(tmp_path / "t1d-cds.db")) as database:
            database.row_factory = sqlite3.Row
            return [{**row, "detail": json.loads(row["detail"])} for row in database.execute(f"SELECT * FROM {table}")]

    return read_rows
