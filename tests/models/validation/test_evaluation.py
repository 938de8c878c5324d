"""The starter pack on a simulated clinic that it has not seen."""

import json
import re
import shutil
from dataclasses import replace
from datetime import date, timedelta

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.demo.simulator import Clinic, write_clinic
from cds_service.errors import ServiceError
from models.errors import ModelError
from models.inference.calibration import LogisticRecalibration
from models.inference.pack import STARTER_DIRECTORY, load_pack, write_pack
from models.validation.context import DEFAULT_CONTEXT
from models.validation.evaluation import evaluate_pack
from models.validation.input_comparison import compare_with_training
from models.validation.reference import build_fingerprint, read_stored_report
from models.validation.tables import build_row_table


@pytest.fixture
def starter():
    return load_pack("starter")


@pytest.fixture
def reference():
    return read_stored_report(STARTER_DIRECTORY).reference


def run_evaluate(*arguments):
    return CliRunner().invoke(build_app(("evaluate",)), ["evaluate", *map(str, arguments)], catch_exceptions=False)


def build_seen_reference(reference, rows, end_date):
    seen = rows.censor_at(end_date)
    return msgspec.structs.replace(
        reference, fingerprints=[build_fingerprint(build_row_table(seen.take(seen.labelled)), end_date)]
    )


def test_recalibration_corrects_overestimated_risks(starter, tmp_path):
    write_clinic(Clinic(seed=4105, end=date(2025, 12, 31)), 160, clinic_files := tmp_path / "clinic")
    line, old, new = starter.model.calibration, tmp_path / "old", tmp_path / "new"
    shutil.copytree(STARTER_DIRECTORY, old)
    parent = write_pack(
        old,
        starter.manifest,
        replace(starter.model, calibration=LogisticRecalibration(line.slope, line.intercept + 1.2)),
    )

    printed = run_evaluate(clinic_files, "--model", old, "--recalibrate", "--out", new).stdout

    pack, report = load_pack(new), json.loads((new / "report.json").read_text())
    ratios = {
        key: report["designs"][key]["models"]["xgboost"]["observed_over_expected"] for key in ("new", "recalibrated")
    }
    assert ratios["new"]["high"] < 0.6
    assert ratios["recalibrated"]["low"] < 1 < ratios["recalibrated"]["high"]
    assert pack.model.baseline == pytest.approx(starter.model.baseline, abs=0.4)
    assert pack.manifest.recalibration.parent == parent.id
    assert pack.manifest.validation[0].value == report["designs"]["new"]["models"]["xgboost"]["auroc"]["value"]
    assert pack.simulated
    assert printed.startswith("Simulated data")
    assert report["model"]["id"] == pack.id
    assert pack.id in printed
    assert {shift["size"] for shift in report["drift"]} <= {"small", "moderate"}
    assert len(read_stored_report(new).reference.fingerprints) == 2


def test_uninformative_model_is_reported_and_not_recalibrated(starter, reference, rows, tmp_path):
    current = rows.current[np.random.default_rng(0).permutation(len(rows))]
    # Labelled as a real site's pack without an LSTM, to cover both variants of the page.
    broken = replace(
        rows,
        current=current,
        simulated=False,
        has_uncertain_dka=rows.patient_index < 3,
        held_by={name: share for name, share in rows.held_by.items() if name != "MedicationRequest"},
        tokens=[token.replace("medication|", "medication|local-") for token in rows.tokens],
    )
    manifest = msgspec.structs.replace(starter.manifest, id="site-1", trained_on="site", lstm_served=False)
    # The starter's reference holds the simulator's display names, such as "Simulated medication 101".
    reference = msgspec.structs.replace(reference, code_names={})
    broken.get_column("not_private")[:] = broken.get_column("self_pay")[:] = np.nan
    evaluation = evaluate_pack(replace(starter, manifest=manifest), reference, broken)

    report = evaluation.build_report()
    report.write(tmp_path, manifest)
    assert report.summary[0].startswith("Do not use this model")
    assert any("differ greatly" in line and "insurance" in line for line in report.summary)
    assert any("reads MedicationRequest, and these records hold none" in line for line in report.summary)
    assert any("A few children have a DKA code that may or may not" in line for line in report.summary)
    medications = sum(name.startswith("medication|") for name in starter.model.lstm.encoder.period_names)
    assert 0 < medications <= report.results.lstm_inputs.absent < report.results.lstm_inputs.learned / 2
    text = re.sub(r"(?s)<style>.*?</style>", "", (tmp_path / "report.html").read_text())
    assert "Drift from the training population" in text
    assert "simulated" not in text.lower()
    assert "lstm" not in report.results.primary_split.models
    with pytest.raises(ModelError, match="recalibration cannot correct that"):
        evaluation.recalibrate(tmp_path, {})


def test_drift_lists_tree_inputs_first(starter, reference, rows):
    drift = compare_with_training(starter, reference, rows, None, DEFAULT_CONTEXT).drift
    used = len(starter.model.used_columns)
    assert [shift.drives_risk for shift in drift] == [True] * used + [False] * (len(drift) - used)


def test_later_export_is_evaluated_after_training_end(starter, reference, rows):
    end_date = rows.end - timedelta(1000)
    evaluation = evaluate_pack(starter, build_seen_reference(reference, rows, end_date), rows)
    assert evaluation.data.as_of.min() >= np.datetime64(end_date)
    assert (evaluation.split.title, evaluation.in_sample) == ("Temporal validation", False)
    assert evaluate_pack(
        starter, build_seen_reference(reference, rows, end_date), rows, since=date(2000, 1, 1)
    ).in_sample


def test_training_records_are_in_sample(starter, reference, rows, tmp_path):
    evaluation = evaluate_pack(starter, build_seen_reference(reference, rows, rows.end), rows)
    assert evaluation.in_sample
    with pytest.raises(ModelError, match="fitted to these records"):
        evaluation.recalibrate(tmp_path, {})


def test_patients_outside_age_range_are_excluded(starter, reference, rows):
    evaluation = evaluate_pack(replace(starter, model=replace(starter.model, ages=(10, 10))), reference, rows)
    assert set(evaluation.rows["age"].astype(int)) == set(range(6, 15))
    assert evaluation.exclusions["Outside the model's ages, 6 to 14"] > 0


@pytest.mark.parametrize(("children", "since"), [(20, None), (300, date(2030, 1, 1))])
def test_too_few_admissions_give_drift_alone(starter, reference, rows, children, since, tmp_path):
    evaluate_pack(starter, reference, rows.take(rows.patient_index < children), since=since).write(
        tmp_path, starter.manifest
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert re.match(r"too few children .* at least 11 .* export more", report["failures"]["xgboost"])
    assert report["drift"] and not report["designs"]
    assert "Performance was not measured" in (tmp_path / "report.html").read_text()


def test_too_few_children_are_rejected(starter, reference, rows):
    with pytest.raises(ModelError, match="export more children"):
        evaluate_pack(starter, reference, rows.take(rows.patient_index < 10))


def test_invalid_arguments_are_rejected_before_reading_records(tmp_path):
    with pytest.raises(ServiceError, match="--model"):
        run_evaluate(tmp_path, "--out", tmp_path / "out")
    shutil.copytree(STARTER_DIRECTORY, tmp_path / "pack")
    with pytest.raises(ServiceError, match="already exists"):
        run_evaluate(tmp_path, "--model", "starter", "--out", tmp_path / "pack")
    (tmp_path / "pack" / "report.json").write_text("{}")
    with pytest.raises(ModelError, match=r"report\.json"):
        run_evaluate(tmp_path, "--model", tmp_path / "pack", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
