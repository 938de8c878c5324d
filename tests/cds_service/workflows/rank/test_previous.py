import csv
from datetime import UTC, date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.rank.previous import read_previous_run
from tests import fhir_builders
from tests.cds_service import clinic

HEADER = "reference,risk,as_of,model\n"


def read_previous_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "old.csv").write_text(text, encoding=encoding)
    return read_previous_run(tmp_path / "old.csv", "m")


def test_list_saved_by_a_spreadsheet_gives_exact_risks(files, tmp_path):
    path = tmp_path / "list.csv"
    run = rank_files([files], Settings(), now=datetime.now(UTC), model="starter", out=path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["risk"] = row["risk"] and f"{float(row['risk']):.1%}".replace(".", ",")
        row["as_of"], row["patient"] = "01/02/27", row["patient"].lstrip("0")
    with path.open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0].keys(), *(row.values() for row in rows)])

    previous = read_previous_run(path, run.metadata.model)
    assert previous.as_of == run.metadata.as_of
    assert previous.risks == {row.patient: round(row.risk, 6) for row in run.get_group("ranked")}


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "Patient/007,0.213456,2027-01-02,m\n,,,\n\n",
        "Outreach\n" + HEADER + "Patient/007,2.13456E-01,46389,m",
        "reference;risk;as_of;model;name\nPatient/007;0,213456;02.01.2027;m;Zoë",
        "reference\trisk\tas_of\tmodel\nPatient/007\t21.3456%\t2-Jan-27\tm",
        "reference,risk,as_of,model,last_seen\nPatient/007,0.213456,1/2/2027,m,11/27/2026",
        "reference,risk,as_of,model,last_seen\nPatient/007,0.213456,02/01/27 00:00,m,27/11/26",
    ],
)
def test_list_without_comparison_key_is_read_where_unambiguous(tmp_path, text):
    previous = read_previous_text(tmp_path, text, "cp1252")
    assert (previous.as_of, previous.risks) == (date(2027, 1, 2), {"007": 0.213456})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient,risk,as_of,model\n7,0.213456,2027-01-02,m", "0 columns named 'reference'"),
        ('"reference,risk,as_of,model"\n', "no header with separate columns"),
        (HEADER + "Patient/a,0.21,2027-01-02,m", "rounded to 2 decimals"),
        (HEADER + "Patient/a,0.213400,2027-01-02,m\nPatient/b,0.051200,2027-01-02,m", "rounded to 4 decimals"),
        (HEADER + "Patient/a,0.213456,2027-01-02,m\nPatient/b,5.1%,2027-01-02,m", "line 3 is rounded to '5.1%'"),
        (HEADER + "Patient/a,213.456,2027-01-02,m", "not a number from 0 to 1"),
        (HEADER + "Patient/a,nan,2027-01-02,m", "not a number from 0 to 1"),
        (HEADER + "Patient/a,0.213456,02/01/2027,m", "may be 2027-01-02 or 2027-02-01"),
        (HEADER + "Patient/a,0.213456,Jan-27,m", "not a date"),
        (HEADER + "Patient/a,0.2", "line 2 has 2 cells"),
        (HEADER + "Patient/a,0.2,2027-01-02,m\nPatient/a,0.3,2027-01-02,m", "a second risk"),
        (HEADER + "Patient/a,0.2,2027-01-02,m\nPatient/b,0.3,2026-01-02,m", "holds 2 runs"),
        ("reference,model,comparison_key\nPatient/a,m,", "comparison_key on line 2"),
    ],
)
def test_ambiguous_list_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ServiceError, match=message):
        read_previous_text(tmp_path, text)


@given(
    st.lists(st.sampled_from([b"Patient/a", b"0.2", b"2027-01-02", b",", b",", b"\n", b'"']) | st.binary(max_size=3))
)
def test_any_file_gives_risks_or_a_service_error(tmp_path, pieces):
    (tmp_path / "old.csv").write_bytes(HEADER.encode() + b"Patient/z,0.123456,2027-01-02,m\n" + b"".join(pieces))
    try:
        risks = read_previous_run(tmp_path / "old.csv", "m").risks
    except ServiceError:
        assert b"".join(pieces).strip(b",\n"), "blank rows must be accepted"
    else:
        assert risks["z"] == 0.123456
        assert all(0 <= risk <= 1 for risk in risks.values())


def test_merged_patient_is_compared_with_the_retired_id(tmp_path):
    options = {"now": datetime.now(UTC), "model": "starter"}
    old_chart, previous = clinic.build_chart("old", "Name", 9.0), tmp_path / "previous.csv"
    before = rank_files([clinic.write_ndjson(tmp_path / "a.ndjson", old_chart)], Settings(), out=previous, **options)
    survivor = fhir_builders.build_patient(
        "new",
        clinic.format_days_ago(5400),
        link=[{"type": "replaces", "other": fhir_builders.build_reference("Patient/old")}],
    )
    merged = clinic.write_ndjson(tmp_path / "b.ndjson", [*old_chart, survivor])
    [row] = rank_files([merged], Settings(), previous=previous, **options).rows
    assert (row.patient, row.previous_risk) == ("new", round(before.rows[0].risk, 6))
