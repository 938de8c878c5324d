"""The list ordered by published risk factors, with its care flags, contact details and first-admission ranks."""

import csv
from datetime import UTC, datetime
from math import log

import pytest

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.safe_output import protect_identifier
from models.assessment.assess import assess_patient
from tests import fhir_builders
from tests.accessibility import list_wcag_violations
from tests.cds_service import clinic
from tests.cds_service.clinic import TODAY, format_days_ago

MRN_TYPE = fhir_builders.build_concept("http://terminology.hl7.org/CodeSystem/v2-0203", "MR")


def build_chart(patient_id, hba1c=8.0, *, onset_days=640, **options):
    """The first visit is 630 days ago, so the records reach back to the default onset."""
    records = clinic.build_chart(patient_id, patient_id, hba1c, **options)
    onset = fhir_builders.build_t1d_condition(f"{patient_id}-t1d", format_days_ago(onset_days), patient=patient_id)
    return [record for record in records if record["id"] != onset["id"]] + [onset]


RESOURCES = [
    *build_chart("recent", admission_offsets=(45,)),
    *build_chart("possible"),
    fhir_builders.build_condition(
        "problem", "E10.10", onset=format_days_ago(45), recorded=format_days_ago(45), patient="possible"
    ),
    *build_chart("high", 9.5, identifier=[{"type": MRN_TYPE, "value": "00123"}],
                 telecom=[{"system": "phone", "value": "+44 20 7946 0000"}]),
    *build_chart("transferred", onset_days=2500),
    *build_chart("reference"),
    *build_chart("low", 6.5),
    *build_chart("unknown"),
    fhir_builders.build_condition("undated", "E10.10", patient="unknown"),
]  # fmt: skip


@pytest.fixture
def rank_resources(tmp_path):
    def rank_resources(resources, name, settings=None, **options):
        path, out = clinic.write_ndjson(tmp_path / "clinic.ndjson", resources), tmp_path / name
        rank_files([path], settings or Settings(), now=datetime.now(UTC), out=out, **options)
        return out

    return rank_resources


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["patient"]: row for row in csv.DictReader(file)}


def get_risk_factors(resources, patient_id):
    return assess_patient(fhir_builders.build_timeline(resources, patient_id), TODAY, None).risk_factors


def test_csv_has_an_order_and_reasons_but_no_risk(rank_resources):
    rows = read_rows(rank_resources(RESOURCES, "list.csv"))
    assert list(rows) == ["recent", "possible", "high", "transferred", "reference", "low", "unknown"]
    assert [row["first_admission_rank"] for row in rows.values()] == ["", "", "1", "2", "3", "4", ""]
    empty_columns = ("risk", "risk_upper", "tier", "above_threshold", "expected_admissions", "change")
    assert {row[column] for row in rows.values() for column in empty_columns} == {""}
    for patient, reason in [
        ("recent", "DKA admission"),
        ("possible", "possible DKA on"),
        ("high", "HbA1c 9.5%"),
        ("transferred", "DKA history not seen before"),
    ]:
        assert reason in rows[patient]["driver_1"]
    high = rows["high"]
    assert (high["care_flags"], high["mrn"], high["phone"]) == ("hba1c_high", "'00123", "'+44 20 7946 0000")


def test_score_is_the_sum_of_the_published_log_ratios():
    reference_score = get_risk_factors(RESOURCES, "reference").score
    assert reference_score == pytest.approx(log(1.23))  # a girl of 14
    assert get_risk_factors(RESOURCES, "high").score - reference_score == pytest.approx(1.5 * log(1.43))
    assert get_risk_factors(RESOURCES, "recent").score - reference_score == pytest.approx(0.7 * log(10))
    assert get_risk_factors(RESOURCES, "unknown") is None


@pytest.mark.parametrize(
    ("patient_id", "expected"),
    [("recent", 17.6), ("high", 15.83), ("possible", 4.81), ("transferred", 4.81), ("reference", 2.8)],
)
def test_group_rate_claims_no_dka_only_for_a_complete_history(patient_id, expected):
    assert get_risk_factors(RESOURCES, patient_id).group_rate.rate == expected


def test_hba1c_at_onset_is_not_scored():
    resources = [
        fhir_builders.build_patient(),
        fhir_builders.build_t1d_condition(onset=format_days_ago(20)),
        fhir_builders.build_hba1c("a", format_days_ago(20), 13.0),
    ]
    risk_factors = get_risk_factors(resources, "p1")
    assert not any("HbA1c" in reason for reason in risk_factors.reasons)
    assert risk_factors.group_rate.rate == 2.8


def test_previous_list_gives_previous_ranks(rank_resources):
    previous = rank_resources(RESOURCES, "earlier.csv", as_of=TODAY.fromisoformat(format_days_ago(60)))
    rows, earlier_rows = read_rows(rank_resources(RESOURCES, "list.csv", previous=previous)), read_rows(previous)
    assert {name: row["previous_rank"] for name, row in rows.items()} == {
        name: row["rank"] for name, row in earlier_rows.items()
    }
    assert (earlier_rows["high"]["rank"], rows["high"]["rank"]) == ("1", "3")
    rows = read_rows(rank_resources(RESOURCES, "model.csv", previous=previous, model="starter"))
    assert {row["previous_rank"] + row["change"] for row in rows.values()} == {""}
    previous.write_text(previous.read_text(encoding="utf-8").replace("comparison_key", "other"), encoding="utf-8")
    with pytest.raises(ServiceError, match="comparison_key"):
        rank_resources(RESOURCES, "list.csv", previous=previous)


@pytest.mark.parametrize("model", [None, "starter"])
def test_html_file_filters_by_flag_and_lists_first_admissions(rank_resources, chromium, model):
    settings = Settings.model_validate({"outreach": {"first_admission_capacity": 2}, "hba1c_unit": "mmol/mol"})
    path = rank_resources(RESOURCES, "list.html", settings, model=model)
    with chromium.new_page(bypass_csp=True) as page:
        page.goto(path.as_uri())
        assert list_wcag_violations(page) == []
        assert "<script" not in path.read_text(encoding="utf-8")
        assert page.locator("#first_admission tbody tr").count() == 2
        assert ("Expected among" in page.content()) == bool(model)
        page.get_by_label("High HbA1c").check()
        assert page.locator("#ranked tbody th > b:visible").all_inner_texts() == ["high"]
        assert "80 mmol/mol" in page.locator("#ranked tbody tr:visible [data-label='Latest HbA1c']").inner_text()
        assert page.locator("#not_scored .empty").is_visible()
        page.get_by_label("All children").check()
        assert page.locator("#ranked tbody tr:visible").count() == 6


@pytest.mark.parametrize("text", ["00123", "123456789012", "12E4", "1-2-34", "MAR-12", "020 7946 0000", "12.50"])
def test_identifier_that_a_spreadsheet_would_convert_is_prefixed(text):
    assert protect_identifier(text) == f"'{text}"


@pytest.mark.parametrize("text", ["1234567", "E0012345", "MRN-007", "(555) 555-0100", "555-555-0100"])
def test_other_identifiers_are_unchanged(text):
    assert protect_identifier(text) == text
