"""End-to-end tests of `t1d-cds study`."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.demo.simulator import HAZARDS, Clinic, write_clinic
from fhir_mapping.clinical.timeline import InMemoryCohort
from models.errors import ModelError
from models.study.cohort import build_cohort_table
from tests import fhir_builders
from tests.models.study import sibiu

MARKUP = "<b>DKA</b> $\\x$"


def run_study_command(output_directory, *arguments):
    command = ["study", *map(str, arguments), "--out", str(output_directory)]
    result = CliRunner().invoke(build_app(("study",)), command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout, json.loads((output_directory / "report.json").read_bytes())


def test_workbook_produces_complete_report(tmp_path, chromium):
    sibiu.build_clinic_table().rename(columns={"DKA": MARKUP}).to_excel(tmp_path / "clinic.xlsx", index=False)
    stdout, report = run_study_command(tmp_path / "out", tmp_path / "clinic.xlsx", "--outcome", "Poor control")

    assert stdout.startswith("79 of 79 rows analysed, 46 (58%) with poor control = Yes")
    models = report["models"]
    assert report["options"]["resamples"] == 10_000
    assert models["regression"]["firth"]
    assert all(term["bca"][0] < term["beta"] < term["bca"][1] for term in models["regression"]["coefficients"])
    assert sum(cluster["rows"] for cluster in models["clustering"]["clusters"]) == 79
    assert sum(map(sum, models["agreement"]["counts"])) == 79
    assert report["outliers"]["rerun"]["rows"] == 79 - report["outliers"]["rows"] < 79
    for name in ("regression", "tree"):
        assert 0.6 < report["cross_validation"][name]["auroc"] < models[name]["apparent"]["auroc"]

    with chromium.new_page(viewport={"width": 400, "height": 800}) as page:
        page.goto((tmp_path / "out" / "report.html").as_uri())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert MARKUP in page.inner_text("main")
        assert page.locator("b").count() == 0


def test_null_data_selects_no_variable(tmp_path):
    pd.DataFrame({"sex": ["F", "M"] * 20, "poor": [0, 0, 1, 1] * 10}).to_csv(tmp_path / "flat.csv", index=False)
    stdout, report = run_study_command(tmp_path / "out", tmp_path / "flat.csv", "--outcome", "poor")
    assert "no variable" in stdout and "No clusters" in stdout
    assert report["cross_validation"]["regression"]["auroc"] == 0.5


def test_error_leaves_no_output_directory(tmp_path):
    sibiu.build_clinic_table().to_csv(tmp_path / "clinic.csv")
    with pytest.raises(ModelError, match="no column is named 'hba1c'"):
        run_study_command(tmp_path / "out", tmp_path / "clinic.csv", "--outcome", "hba1c")
    assert [path.name for path in tmp_path.iterdir()] == ["clinic.csv"]


def test_real_hospital_stays(tmp_path, shared_data):
    """Predict whether the next stay is for DKA, in the UCI diabetes table (doi:10.24432/C5230J)."""
    stays = pd.read_csv(shared_data / "uci-diabetes-130" / "diabetic_data.csv.gz", dtype=str, keep_default_na=False)
    young = stays.age.isin(["[0-10)", "[10-20)"])
    # The next stay may come after the twentieth birthday.
    stays = stays[stays.patient_nbr.isin(stays.patient_nbr[young])].sort_values("encounter_id", key=pd.to_numeric)
    codes = stays[["diag_1", "diag_2", "diag_3"]]
    stays["DKA now"] = codes.apply(lambda code: code.str.match(r"250\.1")).any(axis=1)
    by_patient = stays.groupby("patient_nbr")["DKA now"]
    stays["earlier DKA"], stays["DKA next"] = (
        by_patient.cumsum() - stays["DKA now"],
        by_patient.shift(-1, fill_value=False),
    )
    type_1 = codes.apply(lambda code: code.str.fullmatch(r"250\.\d[13]")).any(axis=1)
    alive = ~stays.discharge_disposition_id.isin(["11", "13", "14", "19", "20", "21"])
    columns = ["patient_nbr", "DKA now", "earlier DKA", "number_inpatient", "number_emergency", "gender", "age"]
    stays.loc[type_1 & alive & young[stays.index], [*columns, "A1Cresult", "DKA next"]].to_csv(
        tmp_path / "stays.csv", index=False
    )

    _, report = run_study_command(
        tmp_path / "out", tmp_path / "stays.csv", "--outcome", "DKA next", "--group", "patient_nbr", "--resamples", 2000
    )
    assert [report["data"][key] for key in ("rows", "children", "events")] == [671, 558, 82]
    assert any("p-values treat rows as independent" in caution for caution in report["cautions"])
    assert 0.69 < report["cross_validation"]["regression"]["auroc"] < 0.83


def test_full_uci_table_exceeds_row_limit(tmp_path, shared_data):
    with pytest.raises(ModelError, match="over 5,000 rows"):
        run_study_command(
            tmp_path / "out", shared_data / "uci-diabetes-130" / "diabetic_data.csv.gz", "--outcome", "change"
        )


def test_saved_table_reproduces_cohort_results(tmp_path):
    (tmp_path / "clinic").mkdir()
    write_clinic(Clinic(seed=3, end=date(2026, 12, 31), hazard=HAZARDS["starter"]), 90, tmp_path / "clinic")
    stdout, report = run_study_command(tmp_path / "out", tmp_path / "clinic", "--save-table", "--resamples", 500)
    assert "These children are simulated" in stdout
    assert report["data"]["rows_read"] + sum(report["cohort"]["not_included"].values()) == 90

    table = tmp_path / "out" / "table.csv"
    _, table_report = run_study_command(tmp_path / "again", table, "--outcome", "poor control", "--resamples", 500)
    assert table_report["models"] == report["models"]
    assert "simulated" in table_report["cautions"][0]


def test_cohort_table_values():
    chart = [
        fhir_builders.build_patient(birth_date="2013-05-20"),
        fhir_builders.build_t1d_condition(onset="2023-05-21"),
        *fhir_builders.build_dka_stay("onset", "2023-05-21", "2023-05-24"),
        fhir_builders.build_observation("ph", "2023-05-21", "2746-6", 7.05, "[pH]"),
        fhir_builders.build_observation("bmi", "2023-05-21", "39156-5", 20, "kg/m2", category_code="vital-signs"),
        fhir_builders.build_hba1c("first", "2023-05-21", 13),
        fhir_builders.build_hba1c("last", "2025-05-21", 7.4),
        fhir_builders.build_hba1c("after", "2026-06-01", 12),
        fhir_builders.build_observation("cholesterol", "2025-05-21", "14647-2", 5.4, "mmol/L"),
        fhir_builders.build_condition("coeliac", "K90.0", recorded="2024-01-01"),
    ]
    cohort = InMemoryCohort(
        [fhir_builders.build_timeline(chart), fhir_builders.build_timeline([fhir_builders.build_patient("p2")], "p2")]
    )
    table, origin = build_cohort_table(cohort, date(2026, 1, 1))
    expected = {
        "poor control": "No",
        "type of onset": "severe DKA",
        "HbA1c ≥ 7.5% at onset": "Yes",
        "age at onset": "5 to 10",
        "weight at onset": "over",
        "duration (months)": "24.00",
        "autoimmune disease": "Yes",
        "DKA after onset": "No",
        "cholesterol ≥ 200 mg/dL": "Yes",
        "triglycerides ≥ 150 mg/dL": "",
        "family income": "",
    }
    assert table.iloc[0][list(expected)].to_dict() == expected
    assert origin.not_included == {"not type 1 diabetes": 1}


@pytest.mark.parametrize(("bound", "value", "grade"), [("<", 10, "DKA, not graded"), ("<", 5, "severe DKA")])
def test_comparator_grades_dka_only_if_conclusive(bound, value, grade):
    result = fhir_builders.build_observation("hco3", "2023-05-21", "1963-8", value, "mmol/L")
    result["valueQuantity"]["comparator"] = bound
    stay = fhir_builders.build_dka_stay("onset", "2023-05-21", "2023-05-24")
    chart = [
        fhir_builders.build_patient(birth_date="2013-05-20"),
        fhir_builders.build_t1d_condition(onset="2023-05-21"),
        *stay,
        result,
    ]
    table, _ = build_cohort_table(InMemoryCohort([fhir_builders.build_timeline(chart)]), date(2026, 1, 1))
    assert table["type of onset"].item() == grade


def test_chance_tree_has_no_risk_classes(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(80, 20)).round(2)).add_prefix("x")
    table.assign(poor=rng.choice(["yes", "no"], 80)).to_csv(tmp_path / "noise.csv", index=False)
    arguments = (tmp_path / "noise.csv", "--outcome", "poor", "--resamples", 200)
    stdout, report = run_study_command(tmp_path / "out", *arguments)
    assert report["models"]["tree"]["root"]["branches"]
    assert report["better_than_chance"] == {"regression": False, "tree": False}
    assert "Outcome: poor = Yes" in stdout and "Conclusion: These variables do not predict" in stdout
    tree_section = (tmp_path / "out" / "report.html").read_text().partition('id="tree"')[2]
    assert "This tree is no better than chance" in tree_section
    assert 'class="tag' not in tree_section
