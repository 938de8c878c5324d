"""`monitor` on simulated programmes, with each kind of database."""

import json
import subprocess
import sys
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta

import pytest
from msgspec.structs import replace

from cds_service import api
from cds_service.config.outreach import OutreachSection
from cds_service.demo.programme import ProgrammePlan, map_resources, simulate_programme
from cds_service.demo.simulator import Clinic, write_clinic
from cds_service.store import Feedback, open_store
from cds_service.store.outreach import OutreachEvent
from cds_service.web.audit_records import build_audit_record
from cds_service.workflows.monitor import build_monitoring_report, load_programme
from cds_service.workflows.programme_record import read_programme_record
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from fhir_mapping.clinical.timeline import InMemoryCohort
from fhir_mapping.mapping.mapper import Mapper
from models.assessment.assess import assess_patient
from models.inference.pack import load_pack
from tests.cds_service.store.conftest import cluster, url  # noqa: F401

END, EHR = date(2026, 12, 31), "https://ehr.example/fhir"
SMALL_CLINIC_SIZE = 24


def compute_constant_hazard(view):
    return 1.0


def write_settings(directory, database_url, capacity=6, extra=""):
    path = directory / "settings.toml"
    path.write_text(
        f'database = "{database_url}"\n{extra}\n[outreach]\ncapacity = {capacity}\n[[ehr]]\nfhir_server = "{EHR}"\n'
    )
    return path


def build_timelines(clinic, patient_count):
    mapper = Mapper()
    return [map_resources(mapper, clinic.child(number).resources())[0] for number in range(patient_count)]


@pytest.fixture(scope="module")
def small_clinic(tmp_path_factory):
    clinic, export = (
        Clinic(seed=5, end=END, hazard=compute_constant_hazard),
        tmp_path_factory.mktemp("monitor") / "export",
    )
    write_clinic(clinic, SMALL_CLINIC_SIZE, export)
    return clinic, export


def test_lists_match_the_saved_runs_and_the_export(url, small_clinic, tmp_path):  # noqa: F811
    clinic, export = small_clinic
    plan = ProgrammePlan(ehr=EHR, list_dates=[END - timedelta(days) for days in (400, 180, 179)], capacity=6)
    with closing(open_store(url)) as store:
        simulate_programme(clinic, SMALL_CLINIC_SIZE, load_pack("starter"), store, plan)
        runs = [store.runs.get_rows(run.id, OutreachRow) for run in store.runs.list_runs(EHR, RunMetadata)]
        attempts = store.outreach.list_attempts(EHR)
    settings = api.load_settings(write_settings(tmp_path, url, extra='model = "starter"'))
    api.monitor_files(export, tmp_path / "out", settings, today=END, end=END)
    report = json.loads((tmp_path / "out/report.json").read_text())

    admissions = {
        item.demographics.id: item.get_outcome_episodes() for item in build_timelines(clinic, SMALL_CLINIC_SIZE)
    }
    for as_of, rows, actual in zip(plan.list_dates, runs, report["lists"], strict=True):
        ranked = [row for row in rows if row.rank]
        admitted = [
            row for row in ranked if any(0 < (e.event_date - as_of).days <= 180 for e in admissions[row.patient])
        ]
        assert (actual["as_of"], actual["patient_count"]) == (as_of.isoformat(), len(ranked))
        assert actual["expected_count"] == pytest.approx(sum(row.risk for row in ranked))
        assert admitted
        assert actual["observed_count"] == (len(admitted) if (END - as_of).days >= 180 else None)
    assert report["activity"]["first_date"] == attempts[0].event_date.isoformat()


def test_selection_skips_closed_children_until_an_admission_reopens_them(tmp_path):
    def get_time(day):
        return datetime(2026, 3, day, 12, tzinfo=UTC)

    with closing(open_store(f"sqlite:///{tmp_path}/store.db")) as store:
        store.outreach.add_events([OutreachEvent(ehr=EHR, patient="a", user="u", at=get_time(2), kind="closure")])
        for day, last_dka in ((1, None), (3, None), (9, date(2026, 3, 6))):
            rows = [
                OutreachRow("a", "ranked", rank=1, risk=0.4, last_dka=last_dka),
                OutreachRow("b", "ranked", rank=2, risk=0.3),
                OutreachRow("c", "ranked", rank=3, risk=0.2),
                OutreachRow("d", "ranked", rank=4, risk=0.1, risk_upper=0.35),
            ]
            now = get_time(day)
            metadata = RunMetadata(as_of=now.date(), created_at=now, model="m", simulated=False)
            store.runs.save_run(EHR, now.date(), metadata, rows, now=now)
        predictions = read_programme_record(store, EHR, None, OutreachSection(capacity=1)).predictions

    selected = [(item.as_of.day, item.patient, item.rank) for item in predictions if item.is_selected]
    assert selected == [(1, "a", 1), (3, "b", 1), (3, "d", 3), (9, "a", 1)]


def test_command_reports_silent_cards_without_the_train_extra(small_clinic, tmp_path):
    clinic, export = small_clinic
    database_url, at = (
        f"sqlite:///{tmp_path}/store.db",
        datetime.combine(END - timedelta(300), time(12)).astimezone(UTC),
    )
    with closing(open_store(database_url)) as store:
        for index, timeline in enumerate(build_timelines(clinic, SMALL_CLINIC_SIZE)):
            assessment = assess_patient(timeline, at.date(), None if index % 2 else load_pack("starter"))
            for service in ("dka-risk", "glycaemic-control"):
                record = build_audit_record(assessment, at=at, ehr=EHR, service=service, user="u", level="info")
                card = {"uuid": f"{service}{index}", "indicator": "info"}
                store.audit.add_record(replace(record, cards=[card], shown=index == 0))
        store.feedback.add_items(EHR, "dka-risk", [Feedback(card="dka-risk0", outcome="overridden", at=at)], at)
    config = write_settings(tmp_path, database_url, extra="retention_days = 90")
    arguments = ["monitor", export, "--config", config, "--out", tmp_path / "out"]
    command = [sys.executable, "-X", "importtime", "-m", "cds_service", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert process.returncode == 0, process.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported & {"scipy", "matplotlib", "sklearn", "torch", "xgboost", "statsmodels"} == {"scipy"}
    assert "Did it help? Cannot tell. The estimate needs saved lists" in process.stdout
    assert "Caution: retention_days is 90" in process.stdout
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["cards"] == {"shown": 1, "silent": SMALL_CLINIC_SIZE - 1, "accepted": 0, "overridden": 1}
    assert {item["has_risks"] for item in report["accuracy"] if item["source"] == "silent_cards"} == {True, False}
    assert report["lists"] == []


def test_empty_database_and_another_export_are_refused(small_clinic, tmp_path):
    database_url, out = f"sqlite:///{tmp_path}/store.db", tmp_path / "out"
    settings = api.load_settings(write_settings(tmp_path, database_url))
    with closing(open_store(database_url)) as store:
        with pytest.raises(api.ServiceError, match="no list or card"):
            api.monitor_files(small_clinic[1], out, settings, today=END)
        simulate_programme(Clinic(seed=6, end=END), 3, None, store, ProgrammePlan(ehr=EHR, list_dates=[END]))
    with pytest.raises(api.ServiceError, match="the same Patient ids"):
        api.monitor_files(small_clinic[1], out, settings, today=END)
    assert not out.exists()


@pytest.mark.parametrize(("factor", "expected_status"), [(0, "fewer"), (1, "inconclusive")])
def test_known_effect_is_found_and_none_is_invented(factor, expected_status, tmp_path):
    """The hazard is far above a real clinic's, so that 100 children suffice. The lists have no model."""
    database_url, patient_count = f"sqlite:///{tmp_path}/store.db", 100
    settings = api.load_settings(write_settings(tmp_path, database_url, capacity=30))
    list_dates = [END - timedelta(days) for days in range(900, 0, -180)]
    plan = ProgrammePlan(ehr=EHR, list_dates=list_dates, capacity=30, reach_probability=0.9)
    clinic = Clinic(seed=2, end=END, hazard=compute_constant_hazard, leavers=False, contact_factor=factor)
    with closing(open_store(database_url)) as store:
        clinic = simulate_programme(clinic, patient_count, None, store, plan)
        record = load_programme(store, EHR, None, settings)
    cohort = InMemoryCohort(build_timelines(clinic, patient_count))
    report = build_monitoring_report(record, cohort, None, settings, end=END)
    effect = report.results.threshold_effect

    assert (effect.status, effect.cutoff.rank) == (expected_status, 30)
    assert effect.contact_effect.low < (factor - 1) * 0.39 < effect.contact_effect.high  # 1 - exp(-180 / 365)
    assert {item.expected_count for item in report.results.lists} == {None}
    assert "regression discontinuity" in report.render_page()
