"""The `simulate` command and its output directory."""

import gzip
import json
import subprocess
import sys
from datetime import date

import pytest

from cds_service.demo.simulator import Clinic, batch_output, write_clinic

CLINIC = Clinic(seed=5, end=date(2026, 6, 30))


def run_simulate(*arguments):
    command = [sys.executable, "-m", "cds_service", "simulate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def read_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_command_writes_one_file_per_resource_type(tmp_path):
    result = run_simulate("--patients", 30, "--seed", 5, "--end", "2026-06-30", "--gzip", "--out", tmp_path / "packed")
    counts = write_clinic(CLINIC, 30, tmp_path / "plain")
    unpacked = {
        name.removesuffix(".gz"): gzip.decompress(data) for name, data in read_files(tmp_path / "packed").items()
    }

    assert f"30 simulated children ({counts.total():,} resources" in result.stdout
    assert unpacked == read_files(tmp_path / "plain")
    assert (counts["Patient"], counts["DocumentReference"]) == (30, 0)
    for name, data in unpacked.items():
        resource_type = name.removesuffix(".ndjson")
        assert [json.loads(line)["resourceType"] for line in data.splitlines()] == [resource_type] * counts[
            resource_type
        ]


def test_output_is_independent_of_process_count(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_output, "_BATCH_SIZE", 3)
    write_clinic(CLINIC, 20, tmp_path / "one")
    monkeypatch.setattr(batch_output, "_MIN_PARALLEL_PATIENTS", 1)
    write_clinic(CLINIC, 20, tmp_path / "two")
    assert read_files(tmp_path / "one") == read_files(tmp_path / "two")


def test_seeds_give_distinct_patients_and_ids():
    first, second = CLINIC.child(0), Clinic(seed=6, end=CLINIC.end).child(0)
    assert first.trajectory != second.trajectory
    assert not {resource["id"] for resource in first.build_chart()} & {
        resource["id"] for resource in second.build_chart()
    }


def test_notes_leave_other_resources_unchanged():
    with_notes = Clinic(seed=5, end=CLINIC.end, notes=True).child(1).build_chart()
    assert [resource for resource in with_notes if resource["resourceType"] != "DocumentReference"] == CLINIC.child(
        1
    ).build_chart()


def test_resources_returns_deep_copy():
    CLINIC.child(1).resources()[0]["meta"]["tag"].clear()
    assert CLINIC.child(1).resources()[0]["meta"]["tag"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--patients", 0], "--patients"),
        (["--end", "31/12/2026"], "expected a date"),
        (["--end", "1940-01-01"], "years 1950 to 2200"),
        (["--seed", 10**40], "the seed must be"),
    ],
)
def test_invalid_argument_writes_no_output(tmp_path, arguments, message):
    result = run_simulate(*arguments, "--out", tmp_path / "clinic")
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_nonempty_output_directory_is_preserved(tmp_path):
    (tmp_path / "Patient.ndjson").write_text("mine")
    assert "already exists" in run_simulate("--out", tmp_path).stderr
    assert read_files(tmp_path) == {"Patient.ndjson": b"mine"}
