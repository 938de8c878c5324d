import csv
import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import chain, count

import pytest

from cds_service.config.settings import load_settings
from cds_service.demo.simulator import Clinic
from cds_service.demo.simulator.chart.medications import build_shared_medications
from cds_service.store import open_store
from cds_service.workflows.export import export_from_server
from cds_service.workflows.rank.rows import RunMetadata
from cds_service.workflows.refresh import refresh_ehr
from fhir_mapping.export.directory import lock_export_directory
from fhir_mapping.parsing.files import read_raw_resources
from fhir_mapping.progress import ignore_progress
from tests import fhir_builders
from tests.cds_service.clinic import TODAY, build_chart, format_days_ago
from tests.fhir_mapping.client.server import build_response
from tests.fhir_mapping.export.changing_server import ChangingServer

PATIENT_IDS = [f"p{index}" for index in range(8)]


@pytest.fixture
def server(listeners):
    listeners[0].clear()
    resources = [resource for patient_id in PATIENT_IDS for resource in build_chart(patient_id, patient_id)]
    return ChangingServer(listeners[0], resources)


@pytest.fixture
def write_settings(server, tmp_path):
    def write_settings(keys='group = "kids"'):
        table = f'[ehr.refresh]\ndirectory = "export"\nout = ["list.csv"]\n{keys}'
        (tmp_path / "site.toml").write_text(f'[[ehr]]\nfhir_server = "{server.base}"\n{table}\n')

    write_settings()
    return write_settings


@pytest.fixture
def refresh(run_cli, write_settings, tmp_path):
    return lambda *arguments, **options: run_cli("refresh", "--config", tmp_path / "site.toml", *arguments, **options)


@pytest.fixture
def assert_equals_full_export(run_cli, server, tmp_path):
    numbers = count()

    def assert_equals_full_export():
        directory = tmp_path / f"full-{next(numbers)}"
        run_cli("export", "--fhir", server.base, "--group", "kids", "--no-answers", "--out", directory)
        assert read_exported(tmp_path / "export") == read_exported(directory)

    return assert_equals_full_export


def read_exported(directory):
    return {json.dumps(json.loads(text), sort_keys=True) for _, text in read_raw_resources([directory])}


def read_list(tmp_path):
    with (tmp_path / "list.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["patient"]: row for row in csv.DictReader(file)}


def count_saved_runs(tmp_path):
    with closing(open_store(f"sqlite:///{tmp_path}/t1d-cds.db")) as store:
        return len(store.runs.list_runs(None, RunMetadata))


def build_link(link_type, patient_id):
    return [{"type": link_type, "other": fhir_builders.build_reference(f"Patient/{patient_id}")}]


def build_appointment(patient_id, start):
    participant = [{"actor": fhir_builders.build_reference(f"Patient/{patient_id}"), "status": "accepted"}]
    fields = {"status": "noshow", "start": f"{start}T09:00:00Z", "participant": participant}
    return {"resourceType": "Appointment", "id": f"{patient_id}-{start}", **fields}


@pytest.mark.parametrize("unsupported", ["", "deleted", "group", "bulk", "bulk lists"])
def test_incremental_export_equals_full_export(server, refresh, assert_equals_full_export, tmp_path, unsupported):
    server.unsupported = set(unsupported.split())
    server.put(*build_chart("joined", "Joined", 10.0), *build_chart("old", "p4", admission_offsets=(300,)))
    assert "full export of 8 patients" in refresh()

    server.put(*fhir_builders.build_dka_stay("new", format_days_ago(5), format_days_ago(3), patient="p0"))
    server.put(fhir_builders.build_hba1c("p1-a0", format_days_ago(0), 12.5, patient="p1"))
    server.delete("Observation", "p2-a0")
    server.put(fhir_builders.build_hba1c("p3-a90", format_days_ago(90), 7.0, patient="p5"))
    server.put(server.records["Patient", "p4"][0] | {"link": build_link("replaces", "old")})
    server.delete("Patient", "p6")
    server.members = [*PATIENT_IDS[:6], "joined"]

    assert "incremental export" in refresh()
    assert_equals_full_export()
    rows = read_list(tmp_path)
    assert set(rows) == {*PATIENT_IDS[:6], "joined"}
    assert (rows["p0"]["dka_episodes"], rows["p4"]["dka_episodes"], rows["p1"]["hba1c"]) == ("1", "1", "12.5")
    assert (rows["p2"]["hba1c_date"], rows["joined"]["hba1c"]) == (format_days_ago(90), "10.0")

    server.put({name: value for name, value in server.records["Patient", "p4"][0].items() if name != "link"})
    assert "incremental export" in refresh()
    assert_equals_full_export()
    assert read_list(tmp_path)["p4"]["dka_episodes"] == "0"


def test_server_clock_is_used_where_records_have_no_update_time(server, refresh, tmp_path):
    server.unsupported = {"bulk", "meta"}
    server.put(*build_chart("p0", "p0"))
    refresh()
    server.now, server.requests = datetime.now(UTC), []
    server.put(fhir_builders.build_hba1c("p1-a0", format_days_ago(0), 12.5, patient="p1"))
    assert "incremental export" in refresh()
    assert read_list(tmp_path)["p1"]["hba1c"] == "12.5"
    assert [request.path for request in server.find_requests("GET /fhir/Patient/")] == ["/fhir/Patient/p1"]


def test_merge_recorded_only_on_a_retired_outside_patient_is_found(server, refresh, tmp_path):
    server.unsupported = {"bulk"}
    refresh()
    server.put(*build_chart("old", "p4", admission_offsets=(300,), link=build_link("replaced-by", "p4")))
    assert "incremental export" in refresh()
    assert read_list(tmp_path)["p4"]["dka_episodes"] == "1"


@pytest.mark.parametrize("unsupported", ["since", "bulk last_updated", "search"])
def test_full_export_is_the_fallback(server, refresh, assert_equals_full_export, unsupported):
    server.unsupported = set(unsupported.split())
    refresh()
    server.put(*build_chart("joined", "Joined"))
    server.members.append("joined")
    assert "full export of 9 patients" in refresh()
    assert_equals_full_export()


def test_periodic_full_export_repairs_an_unreported_deletion(server, write_settings, tmp_path):
    server.unsupported = {"bulk", "count"}
    settings, start = load_settings(tmp_path / "site.toml"), datetime.now(UTC)
    refresh_ehr(settings, now=start)
    server.delete("Observation", "p2-a0")
    exports = [refresh_ehr(settings, now=start + timedelta(days)).export for days in (6, 7, 8)]
    assert [export.is_incremental for export in exports] == [True, False, True]
    assert read_list(tmp_path)["p2"]["hba1c_date"] == format_days_ago(90)


def test_patient_file_may_change(server, refresh, write_settings, tmp_path):
    write_settings('patients = "ids.txt"')
    (tmp_path / "ids.txt").write_text("p0\np1\np2\n")
    refresh()
    (tmp_path / "ids.txt").write_text("p1\np2\np3\n")
    assert "incremental export" in refresh()
    assert set(read_list(tmp_path)) == {"p1", "p2", "p3"}


@pytest.mark.parametrize("command", ["refresh", "export"])
def test_failed_incremental_job_is_not_resumed_as_a_full_export(
    server, refresh, run_cli, assert_equals_full_export, tmp_path, command
):
    refresh()
    server.put(*build_chart("p0", "Renamed", 11.0))
    server.add_responses("/files/Observation", build_response(None, 500), times=5)
    assert "still holds the earlier export" in refresh(fails=True)
    assert count_saved_runs(tmp_path) == 1
    if command == "refresh":
        assert "incremental export" in refresh()
    else:
        run_cli("export", "--fhir", server.base, "--group", "kids", "--no-answers", "--out", tmp_path / "export")
    assert_equals_full_export()


def test_export_directory_of_the_previous_release_gets_a_full_export(server, refresh, tmp_path):
    refresh()
    state_file = tmp_path / "export" / ".export" / "state"
    state = json.loads(state_file.read_text())
    names = ("format", "request", "files", "draft", "abandoned_status_url")
    state_file.write_text(json.dumps({name: state[name] for name in names}))
    assert "full export" in refresh()


def test_degraded_export_keeps_the_list_and_forces_a_full_export(server, refresh, tmp_path):
    refresh()
    good_list, members = read_list(tmp_path), server.members
    server.members = members[:2]
    assert "6 of the 8 children ranked in the last run are not in the files" in refresh(fails=True)
    assert (read_list(tmp_path), count_saved_runs(tmp_path)) == (good_list, 1)
    assert "full export of 2 patients" in refresh("--force")
    assert (len(read_list(tmp_path)), count_saved_runs(tmp_path)) == (2, 2)


def test_runs_cannot_overlap(server, refresh, run_cli, tmp_path):
    refresh()
    server.requests.clear()
    with lock_export_directory(tmp_path / "export", exclusive=True):
        assert "another run is using" in refresh(fails=True)
        arguments = ("rank", tmp_path / "export", "--save", "--config", tmp_path / "site.toml")
        assert "another run is using" in run_cli(*arguments, fails=True)
    assert not server.requests
    refresh()


@pytest.mark.parametrize("unsupported", ["", "bulk"])
def test_refused_appointments_are_recorded_as_not_read(server, refresh, tmp_path, unsupported):
    server.put(*(build_appointment("p0", format_days_ago(days)) for days in (30, 60, 400, 600)))
    server.unsupported = {"Appointment", unsupported} - {""}
    for kind in ("full", "incremental"):
        output = refresh()
        assert f"{kind} export" in output
        assert "Appointments were not read" in output
        assert "refused access: Appointment" in (tmp_path / "export" / "server-messages.txt").read_text()
    server.unsupported.remove("Appointment")
    assert "Appointments were not read" not in refresh("--full")
    assert "repeated_no_shows" in read_list(tmp_path)["p0"]["care_flags"]


def test_appointments_refused_for_one_chart_are_dropped_from_all(server, refresh, monkeypatch):
    monkeypatch.setattr("fhir_mapping.export.patient_export.CHARTS_PER_PART", 2)
    server.put(build_appointment("p0", format_days_ago(30)))
    server.unsupported = {"bulk"}
    server.add_responses("Appointment.*patient=p7", build_response(None, 403))
    assert "Appointments were not read" in refresh()


def test_refused_cgm_search_keeps_other_observations(server, refresh, tmp_path):
    server.unsupported = {"bulk"}
    server.add_responses(r"GET /fhir/Observation\?.*107931-8", build_response(None, 400))
    refresh()
    assert "refused access: cgm" in (tmp_path / "export" / "server-messages.txt").read_text()
    assert read_list(tmp_path)["p0"]["hba1c"] == "7.0"


@pytest.fixture(scope="module")
def simulated_charts():
    return [Clinic(seed=4, end=TODAY).child(number).build_chart() for number in range(100)]


@pytest.mark.parametrize("unsupported", ["", "bulk"])
def test_one_changed_chart_in_100_moves_under_5_percent_of_the_bytes(server, simulated_charts, tmp_path, unsupported):
    def update_export():
        return export_from_server(
            server.base, tmp_path / "export", load_settings(None), today=TODAY, model=None, group="kids",
            patient_ids=(), method="auto", answers=False, notes=False, restart=False, workers=2, poll=None,
            trusted_urls=(), full_export_days=7, progress=ignore_progress,
        )  # fmt: skip

    server.put(*build_shared_medications(), *chain(*simulated_charts))
    server.members, server.unsupported = [chart[0]["id"] for chart in simulated_charts], {unsupported} - {""}
    update_export()
    full_byte_count, server.byte_count = server.byte_count, 0
    server.put(fhir_builders.build_hba1c("new", format_days_ago(0), 12.5, patient=server.members[40]))
    export = update_export()
    assert (export.is_incremental, export.patients) == (True, 100)
    assert any(b'"id":"new"' in path.read_bytes().replace(b" ", b"") for path in export.files)
    assert server.byte_count < 0.05 * full_byte_count
