import csv
import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.errors import ServiceError
from cds_service.store import open_store
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from tests.cds_service.store.samples import (
    DAY,
    EHR,
    NOW,
    OTHER_EHR,
    add_feedback,
    add_shown_card,
    build_event,
    build_record,
)


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(open_store("sqlite:///t1d-cds.db")) as store:
        add_feedback(store, add_shown_card(store, card="c1", simulated=True), reason="disagree", comment="=1+1\x1b[2J")
        add_shown_card(store, card="c2", simulated=True, indicator="info", patient="p2", at=NOW + DAY)
        store.audit.add_record(
            build_record(cards=[], patient="p3", simulated=True, status="not_eligible", at=NOW + 2 * DAY)
        )
        add_shown_card(store, card="c3", ehr=OTHER_EHR, shown=False)
        metadata = RunMetadata(as_of=NOW.date(), created_at=NOW, model="m1", simulated=True)
        rows = [OutreachRow("p1", "ranked", rank=1, risk=0.2, mrn="007"), OutreachRow("p2", "not_scored")]
        store.runs.save_run(EHR, NOW.date(), metadata, rows, now=NOW)
        store.outreach.add_events([build_event(result="no_answer", note="=1+1"), build_event("closure", patient="p2")])
        store.outreach.add_events([build_event(result="reached", corrects=1, at=NOW + DAY)])
    app = build_app(("records",))
    return lambda *words: CliRunner().invoke(app, ["records", *words], catch_exceptions=False).stdout


def test_summary_reports_firing_and_override_rates(records):
    words = " ".join(records().split())
    assert f"dka-risk at {EHR}, model m1 (trained on simulated children) Calls 3 Children 3" in words
    assert "Warnings 1 33.3% of calls" in words
    assert "Warnings overridden 1 100.0% of warnings Overridden 1 50.0% of cards disagree 1" in words
    assert f"{OTHER_EHR}, model m1 Silent mode" in words


def test_date_range_is_inclusive(records):
    assert json.loads(records("--json", "--since", "2027-01-03", "--until", "2027-01-04"))["calls"] == 2
    assert json.loads(records("--json", "--ehr", EHR + "/", "--until", "2027-01-02"))["calls"] == 1


def test_past_card_is_explained_from_audit_record(records):
    text = records("--card", "c1")
    for expected in (
        "Shown to Practitioner/1 on 2027-01-02 at 09:30:00 UTC",
        "Risk 21%",
        "+1.98  Earlier DKA: 1 admission, 141 days ago",
        "-1.32  In all, a risk of 21.0% in 180 days",
        "2026-11-02  HbA1c 10.4% (Observation/a9)",
        "Excluded: Observation/a3",
        "insurance: not found",
        "overridden; disagree; =1+1",
    ):
        assert expected in text
    assert "\x1b" not in text
    assert records("--card", "c3").startswith("Held back in silent mode")


def test_export_is_complete_private_and_escapes_formulas(records, tmp_path):
    records("--out", "all.ndjson")
    records("--out", "all.csv")
    lines = [json.loads(line) for line in (tmp_path / "all.ndjson").read_bytes().splitlines()]
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [line["patient"] for line in lines] == [row["patient"] for row in rows] == ["p1", "p2", "p3", "p1"]
    assert lines[0]["inputs"] == {"hba1c": 10.4, "insurance": None}
    assert lines[0]["feedback"][0]["comment"].startswith("=1+1")
    assert rows[0]["comment"].startswith("'=1+1")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("all.*")} == {0o600}


def test_runs_and_contacts_are_exported(records, tmp_path):
    records("--runs", "--out", "runs.csv")
    records("--contacts", "--out", "contacts.csv")
    runs, contacts = (
        list(csv.DictReader((tmp_path / name).read_text(encoding="utf-8-sig").splitlines()))
        for name in ("runs.csv", "contacts.csv")
    )
    assert [(row["patient"], row["risk"], row["mrn"]) for row in runs] == [("p1", "0.2", "'007"), ("p2", "", "")]
    assert [(row["kind"], row["note"], row["superseded"]) for row in contacts] == [
        ("attempt", "'=1+1", "True"), ("closure", "", "False"), ("attempt", "", "False"),
    ]  # fmt: skip
    assert json.loads(records("--runs", "--json", "--patient", "p1"))["mrn"] == "007"
    assert json.loads(records("--contacts", "--json", "--since", "2027-01-03"))["corrects"] == 1
    assert records("--runs", "--json", "--since", "2027-01-03") == ""


def test_patient_filter_follows_merged_ids(records):
    with closing(open_store("sqlite:///t1d-cds.db")) as store:
        add_shown_card(store, patient="p9", simulated=True, merged_ids=("p2",))
    for patient in ("p2", "Patient/p9"):
        assert json.loads(records("--json", "--patient", patient))["calls"] == 2
        for option in ("--runs", "--contacts"):
            record = json.loads(records(option, "--json", "--patient", patient))
            assert (record["patient"], record["current_patient"]) == ("p2", "p9")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--card", "c9"], "no card 'c9' is on record"),
        (["--card", "c9", "--out", "c9.csv"], "no card 'c9' is on record"),
        (["--patient", "p\udcff"], "must be plain text"),
        (["--runs"], "need --out FILE or --json"),
        (["--runs", "--contacts", "--json"], "give only one of"),
        (["--out", "all.xlsx"], "must end in .ndjson or .csv"),
        (["--since", "2027-02-01", "--until", "2027-01-01"], "--since is after --until"),
    ],
)
def test_invalid_arguments_are_reported(records, words, message):
    with pytest.raises(ServiceError, match=message):
        records(*words)


def test_missing_database_is_an_error(records, tmp_path):
    (tmp_path / "t1d-cds.db").unlink()
    with pytest.raises(ServiceError, match="No such file"):
        records()
    assert not (tmp_path / "t1d-cds.db").exists()
