import csv
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.store import open_store
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from fhir_mapping.errors import SourceError
from models.assessment.assess import assess_patient
from models.inference.pack import load_pack
from tests import fhir_builders
from tests.cds_service import clinic
from tests.cds_service.clinic import FORMULA, MARKUP, RANKED, TODAY, format_days_ago

NORTH, SOUTH = "https://north.example.org/fhir", "https://south.example.org/fhir"


@pytest.fixture
def run_rank(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.toml").write_text(f'[[ehr]]\nfhir_server = "{NORTH}"\n[[ehr]]\nfhir_server = "{SOUTH}"\n')

    def run(*arguments, paths=files, model=("--model", "starter")):
        command = ["rank", str(paths), *model, *arguments]
        return CliRunner().invoke(build_app(("rank",)), command, catch_exceptions=False).stdout

    return run


def read_rows(name="list.csv"):
    with open(name, encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        return {row["patient"]: row for row in csv.DictReader(file)}


def test_rows_match_individual_assessments(run_rank):
    output, rows, total = run_rank("--out", "list.csv"), read_rows(), 0
    assert list(rows)[:4] == RANKED
    for position, patient in enumerate(RANKED, 1):
        row, dka = (
            rows[patient],
            assess_patient(
                fhir_builders.build_timeline(clinic.build_resources(), patient), TODAY, load_pack("starter")
            ).dka,
        )
        total += dka.risk
        assert (row["rank"], row["tier"], row["as_of"]) == (str(position), dka.tier, str(TODAY))
        assert float(row["risk"]) == pytest.approx(dka.risk, abs=1e-6)
        assert float(row["lstm_risk"]) == pytest.approx(dka.lstm_risk, abs=1e-5)
        assert float(row["expected_admissions"]) == pytest.approx(total, abs=0.005)
        positive_drivers = [driver.phrase for driver in dka.drivers if driver.found and driver.shap > 0]
        assert [row[f"driver_{number}"] for number in (1, 2, 3)] == [*positive_drivers, "", "", ""][:3]
    assert (rows["often"]["dka_episodes"], rows["often"]["last_dka"], rows["often"]["hba1c"]) == (
        "3",
        format_days_ago(40),
        "13.0",
    )
    assert f"these 4 children: {total:.1f} admitted" in output
    assert "simulated" in output
    assert {row["trained_on"] for row in rows.values()} == {"simulated"}


def test_top_keeps_unranked_groups(run_rank):
    output, rows = run_rank("--out", "list.csv", "--top", "1"), read_rows()
    groups = {"often": "ranked", "gone": "not_seen", "untested": "not_scored", "well": "not_eligible"}
    assert {patient: row["group"] for patient, row in rows.items()} == groups
    assert all(row["notes"] and not row["risk"] and not row["rank"] for row in list(rows.values())[1:])
    assert "HbA1c" in rows["untested"]["notes"]
    assert rows["gone"]["last_seen"] == format_days_ago(600)
    assert "4 ranked, 1 not seen for 18 months, 1 not scored, 1 not eligible" in output


def test_as_of_defaults_to_data_end_and_ignores_later_records(run_rank, tmp_path):
    def get_resource_date(resource):
        if resource["id"].endswith(("s40-dka", "s50-dka")):
            return format_days_ago(40)
        return resource.get("effectiveDateTime") or resource.get("period", {}).get("start", "")

    older = clinic.write_ndjson(
        tmp_path / "older.ndjson",
        [resource for resource in clinic.build_resources() if get_resource_date(resource) <= format_days_ago(90)],
    )
    run_rank("--out", "older.csv", paths=older)
    run_rank("--out", "list.csv", "--as-of", format_days_ago(90))
    assert read_rows("older.csv")["once"]["as_of"] == format_days_ago(90)
    assert read_rows("older.csv") == read_rows()


def test_csv_columns_keep_their_released_positions(run_rank):
    run_rank("--out", "list.csv")
    assert ",".join(read_rows()["once"]).startswith(
        "rank,patient,name,birth_date,group,risk,lstm_risk,tier,above_threshold,change,expected_admissions,driver_1,"
        "driver_2,driver_3,notes,hba1c,hba1c_date,dka_episodes,last_dka,last_seen,as_of,compared_with,model,"
        "trained_on,reference,"
    )


def test_csv_escapes_formulas_and_is_owner_only(run_rank, tmp_path):
    run_rank("--out", "list.csv")
    assert (read_rows()["007"]["name"], read_rows()["007"]["reference"]) == (f"'{FORMULA}", "Patient/007")
    assert read_rows()["once"]["name"] == MARKUP
    assert (tmp_path / "list.csv").stat().st_mode & 0o777 == 0o600


def test_previous_may_be_the_output_file(run_rank):
    run_rank("--out", "list.csv", "--as-of", format_days_ago(90), "--top", "3")
    before = read_rows()
    run_rank("--out", "list.csv", "--previous", "list.csv")
    after = read_rows()
    assert float(after["once"]["change"]) == pytest.approx(
        float(after["once"]["risk"]) - float(before["once"]["risk"]), abs=2e-6
    )
    assert float(after["once"]["change"]) > 0
    assert (after["steady"]["change"], after["steady"]["compared_with"]) == ("", format_days_ago(90))
    with pytest.raises(ServiceError, match="which is after this list's"):
        run_rank("--out", "old.csv", "--previous", "list.csv", "--as-of", format_days_ago(90))


def test_runs_of_different_models_are_not_compared(run_rank, tmp_path):
    (tmp_path / "old.csv").write_text(f"reference,risk,as_of,model\nPatient/once,0.5,{format_days_ago(90)},another\n")
    assert "another model made the run" in run_rank("--out", "list.csv", "--previous", "old.csv")
    assert read_rows()["once"]["change"] == ""


def test_saved_run_is_complete_and_compared_per_ehr(run_rank):
    save = ("--save", "--config", "two.toml", "--ehr")
    run_rank(*save, NORTH, "--as-of", format_days_ago(90))
    for _ in range(2):  # a run that is repeated is not compared with itself
        run_rank(*save, NORTH, "--top", "1", "--out", "list.csv")
        assert read_rows()["often"]["compared_with"] == format_days_ago(90)
    run_rank(*save, SOUTH, "--out", "list.csv")
    assert read_rows()["often"]["compared_with"] == ""
    with closing(open_store("sqlite:///t1d-cds.db")) as store:
        metadata, rows = store.runs.get_latest_run(NORTH, RunMetadata, OutreachRow)
    assert (metadata.as_of, metadata.simulated, len(rows)) == (TODAY, True, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --out"),
        (["--out", "list.xlsx"], "must end in .csv or .html"),
        (["--out", "list.csv", "--as-of", format_days_ago(-2)], "in the future"),
        (["--save"], "need --config"),
        (["--save", "--config", "two.toml"], "--ehr must be one of https://north"),
    ],
)
def test_invalid_options_are_rejected(run_rank, arguments, message):
    with pytest.raises(ServiceError, match=message):
        run_rank(*arguments)


def test_failed_run_keeps_existing_output(run_rank, files, tmp_path):
    run_rank("--out", "list.csv")
    before = read_rows()
    (tmp_path / "cut.ndjson").write_bytes(files.read_bytes()[:-20])
    with pytest.raises(SourceError):
        run_rank("--out", "list.csv", paths=tmp_path / "cut.ndjson")
    assert read_rows() == before
    assert not list(tmp_path.glob(".*"))


def rank_and_summarize(files, **options):
    run = rank_files([files], Settings(), now=datetime.now(UTC), model="starter", **options)
    return [(row.patient, row.group, round(row.risk or 0, 9), row.drivers) for row in run.rows]


def test_worker_processes_and_dask_match_in_memory_ranking(files, monkeypatch):
    from distributed import LocalCluster

    in_memory = rank_and_summarize(files)
    monkeypatch.setattr("fhir_mapping.cohort.reader.IN_MEMORY_BYTES", 0)
    assert rank_and_summarize(files) == in_memory
    local = {"host": "127.0.0.1", "protocol": "tcp", "processes": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        assert rank_and_summarize(files, scheduler=cluster.scheduler_address) == in_memory


def test_rank_imports_no_training_library(files, tmp_path):
    command = [
        "-X",
        "importtime",
        "-m",
        "cds_service",
        "rank",
        files,
        "--model",
        "starter",
        "--out",
        tmp_path / "a.csv",
    ]
    imports = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "onnxruntime" in modules
    assert not modules & {"pandas", "torch", "xgboost", "sklearn", "sqlalchemy", "flask"}
