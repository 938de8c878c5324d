"""An interrupted job leaves no temporary files and no worker processes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest

from fhir_mapping.temp_directory import create_temp_directory, remove_abandoned_directories

JOB = """
import signal, time
from fhir_mapping.signals import install_exit_handlers
from fhir_mapping.cohort.workers import start_workers
from fhir_mapping.temp_directory import create_temp_directory

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
install_exit_handlers()
with create_temp_directory() as directory, start_workers() as workers:
    (directory / "records").write_text("patient data")
    for _ in workers.map(time.sleep, [0, 600, 600]):
        print("running", flush=True)
"""


@contextmanager
def start_job(temp_root):
    environment = os.environ | {"TMPDIR": str(temp_root)}
    command = [sys.executable, "-c", JOB]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True) as job:
        try:
            assert job.stdout.readline() == b"running\n"
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGINT])
def test_repeated_signal_removes_directory(tmp_path, signal_number):
    with start_job(tmp_path) as job:
        for _ in range(50):
            os.killpg(job.pid, signal_number)
            time.sleep(0.001)
        job.communicate(timeout=60)  # stdout closes only when the workers have exited too
    assert not list(tmp_path.iterdir())


def test_next_command_removes_directory_of_killed_job(tmp_path):
    with start_job(tmp_path) as job:
        remove_abandoned_directories(tmp_path)
        job.kill()
        job.communicate(timeout=60)
    assert list(tmp_path.rglob("records"))
    command = [sys.executable, "-m", "cds_service", "queries", "--help"]
    subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, check=True, capture_output=True)
    assert not list(tmp_path.iterdir())


def test_sweep_keeps_unrelated_directories(tmp_path):
    (unrelated := tmp_path / "t1d-cds-temp-notes").mkdir()
    with create_temp_directory(tmp_path) as directory:
        assert not directory.parent.stat().st_mode & 0o077
    assert list(tmp_path.iterdir()) == [unrelated]
