"""What the list states about each child's DKA history and about the end of the data."""

import csv
from datetime import UTC, date, datetime

import pytest

from cds_service.config.settings import Settings
from cds_service.workflows.rank import formatting
from cds_service.workflows.rank.job import rank_files
from tests import fhir_builders
from tests.cds_service import clinic
from tests.cds_service.clinic import TODAY, format_days_ago


def build_new_onset_chart(patient):
    records = [record for record in clinic.build_chart(patient, patient) if record["resourceType"] != "Condition"]
    return [*records, fhir_builders.build_t1d_condition(f"{patient}-t1d", format_days_ago(640), patient=patient)]


RESOURCES = [
    *clinic.build_chart("admitted", "admitted", 9.0, admission_offsets=(300,)),
    *clinic.build_chart("possible", "possible", 9.0),
    fhir_builders.build_condition(
        "problem", "E10.10", onset=format_days_ago(45), recorded=format_days_ago(45), patient="possible"
    ),
    *clinic.build_chart("unknown", "unknown", last_seen_days=100),
    fhir_builders.build_condition("undated", "E10.10", patient="unknown"),
    *clinic.build_chart("untested", "untested", None),
    *clinic.build_chart("transferred", "transferred"),
    *build_new_onset_chart("dka-free"),
    *build_new_onset_chart("onset-dka"),
    *fhir_builders.build_dka_stay("onset", format_days_ago(640), format_days_ago(638), patient="onset-dka"),
]


def rank_resources(tmp_path, resources, output_name, **options):
    path = clinic.write_ndjson(tmp_path / "clinic.ndjson", resources)
    output = tmp_path / output_name
    return rank_files([path], Settings(), now=datetime.now(UTC), model="starter", out=output, **options), output


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["patient"]: row for row in csv.DictReader(file)}


def test_csv_shows_possible_dka_even_below_top(tmp_path):
    run, output = rank_resources(tmp_path, RESOURCES, "list.csv", top=1)
    rows = read_rows(output)
    assert list(rows) == ["admitted", "possible", "unknown", "untested"]
    possible = rows["possible"]
    assert float(possible["risk_upper"]) > float(possible["risk"])
    assert (possible["possible_dka"], possible["dka_episodes"]) == (format_days_ago(45), "")
    assert rows["admitted"]["risk_upper"] == ""
    assert "DKA history unknown, and so not scored: 1 child." in formatting.summarize_run(run, 1)


@pytest.mark.parametrize(("as_of", "group"), [(None, "not_scored"), (TODAY, "ranked")])
def test_future_dka_is_misdated_unless_an_as_of_date_is_given(tmp_path, as_of, group):
    run, _ = rank_resources(tmp_path, clinic.build_chart("p", "p", admission_offsets=(-60,)), "list.csv", as_of=as_of)
    assert [(row.group, row.has_unknown_dka_history) for row in run.rows] == [(group, as_of is None)]


def test_page_says_none_only_for_a_complete_history_without_dka(tmp_path, chromium):
    run, output = rank_resources(tmp_path, RESOURCES, "list.html")
    with chromium.new_page() as page:
        page.goto(output.as_uri())
        listed = "section:not(#first_admission)"
        names = page.locator(f"{listed} tbody th > b").all_inner_texts()
        cells = dict(
            zip(names, page.locator(f"{listed} [data-label='DKA since onset']").all_inner_texts(), strict=True)
        )
        risk_text = " ".join(page.locator(".risk:has(.upper) b").all_inner_texts())
        assert page.get_by_role("link", name="DKA history unknown: 1 child").is_visible()
    assert [name for name, text in cells.items() if "none" in text] == ["dka-free"]
    assert cells["possible"] == f"Possible DKA {formatting.format_long_date(date.fromisoformat(format_days_ago(45)))}"
    assert cells["transferred"].startswith(
        f"not known before {formatting.format_long_date(date.fromisoformat(format_days_ago(630)))}"
    )
    assert (cells["onset-dka"], cells["unknown"]) == ("at onset only", "unknown")
    [row] = [row for row in run.rows if row.possible_dka]
    assert risk_text.split()[:2] == [formatting.format_risk(row.risk), formatting.format_risk(row.risk_upper)]


@pytest.mark.parametrize(("patient_count", "expected_as_of"), [(2, format_days_ago(0)), (20, format_days_ago(600))])
def test_stale_data_is_not_reported_as_missed_visits(tmp_path, patient_count, expected_as_of):
    resources = [
        record
        for index in range(patient_count)
        for record in clinic.build_chart(f"p{index}", "Name", last_seen_days=600)
    ]
    run, output = rank_resources(tmp_path, resources, "list.html", as_of=TODAY)
    assert (str(run.metadata.as_of), str(run.metadata.data_end)) == (expected_as_of, format_days_ago(600))
    assert len(run.get_group("ranked")) == patient_count
    assert any("The records end on" in line for line in formatting.summarize_run(run, None))
    html = output.read_text(encoding="utf-8")
    assert f"Records up to <time>{formatting.format_long_date(TODAY)}" not in html
    assert not any(claim in html for claim in ("no clinic visit", "no HbA1c for", "not seen for"))
