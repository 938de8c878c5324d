import subprocess
import sys

import pytest

from tests.cds_service import clinic


@pytest.fixture
def run_command(tmp_path):
    """A function that runs `t1d-cds` as a subprocess in `tmp_path`."""

    def run_command(*arguments):
        command = [sys.executable, "-m", "cds_service", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run_command


@pytest.fixture
def write_chart(tmp_path):
    """A function that writes resources to chart.ndjson in `tmp_path` and returns that file name."""
    return lambda resources: clinic.write_ndjson(tmp_path / "chart.ndjson", resources).name


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The test clinic as one NDJSON file."""
    return clinic.write_ndjson(tmp_path_factory.mktemp("clinic") / "clinic.ndjson", clinic.build_resources())
