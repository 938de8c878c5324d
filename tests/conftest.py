import atexit
import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# The test processes already use every core, so OpenMP threads would oversubscribe them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("deep", settings.get_profile("quick"), derandomize=False, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_unconfigure():
    # Tests that call the command's `main` register this, and torch's extensions would then report leaks at exit.
    atexit.unregister(gc.freeze)


@pytest.fixture(scope="session")
def shared_data():
    """Public files that others wrote, which are kept outside the repository."""
    directory = Path(os.environ.get("T1D_CDS_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not directory.is_dir():
        pytest.skip("the public data sets are absent; set T1D_CDS_TEST_DATA to their directory")
    return directory


@pytest.fixture(scope="module")
def chromium():
    """A browser that refuses third-party cookies, as a hospital's may. Give each test its own context."""
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--test-third-party-cookie-phaseout"])
