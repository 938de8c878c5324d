import json
from dataclasses import fields, replace
from datetime import timedelta

import numpy as np
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.config.settings import load_settings
from cds_service.demo.simulator import Clinic, write_clinic
from cds_service.errors import ServiceError
from cds_service.workflows.train import train_pack
from fhir_mapping.inputs import ALL_TYPES
from models.assessment.assess import assess_patient, assess_timelines
from models.errors import ModelError
from models.features.attendance import is_recently_seen
from models.features.catalogue import FEATURE_COLUMNS, FEATURES
from models.inference.pack import FILES, MANIFEST, load_pack, write_pack
from models.pooling.statistics_file import STATISTICS_FILE
from models.training.calibration import recalibrate_pack
from models.training.fitting import fit_model
from models.training.predictions import predict_rows
from models.training.sample_size import TooFewEventsError
from tests.models.patient_builders import AS_OF, build_high_risk_timeline

RACE = {column for column, feature in enumerate(FEATURES) if feature.concept == "race"}


def test_out_of_fold_risks_discriminate_and_are_calibrated(fitted, rows):
    held_out, labelled = fitted.held_out, rows.labelled
    for risk in (held_out.risk[labelled], held_out.lstm_risk[labelled]):
        assert roc_auc_score(rows.label[labelled], risk) > 0.65
        assert risk.mean() == pytest.approx(fitted.model.clinic_average, rel=0.15)
    baseline = logit(held_out.risk) - held_out.shap.sum(axis=1)
    assert np.ptp(baseline[fitted.fold == 0]) < 1e-9
    assert all(len(set(fitted.fold[rows.patient_index == child])) == 1 for child in range(len(rows.patient_ids)))


def test_fold_ranking_is_independent_of_its_outcomes(fitted, rows):
    # Each patient keeps the same event count, so fold assignment is unchanged, but the events move to other dates.
    in_fold, order = fitted.fold == 0, np.arange(len(rows))
    for child in np.unique(rows.patient_index[in_fold]):
        indices = np.flatnonzero((rows.patient_index == child) & rows.labelled)
        order[indices] = indices[::-1]
    refitted = fit_model(
        replace(rows, follow_up_days=rows.follow_up_days[order], event=rows.event[order]),
        seed=3,
        fold_count=3,
        min_lstm_event_patient_count=20,
    )
    assert (refitted.fold == fitted.fold).all()
    assert (refitted.held_out.tier[in_fold] == fitted.held_out.tier[in_fold]).all()
    for name in ("risk", "lstm_risk"):
        before, after = (np.log(1 / getattr(result.held_out, name) - 1) for result in (fitted, refitted))
        assert (
            np.corrcoef(before[in_fold], after[in_fold])[0, 1]
            > 1 - 1e-9
            > np.corrcoef(before[~in_fold], after[~in_fold])[0, 1]
        )


def test_thresholds_hold_for_the_children_on_the_list_today(fitted, timelines, changed_pack, rows):
    pack = changed_pack(
        {field.name: getattr(fitted.model, field.name) for field in fields(fitted.model)}, inputs=rows.inputs
    )
    results = [
        item for item in assess_timelines(timelines, AS_OF, pack) if item.dka and is_recently_seen(item.snapshot)
    ]
    assert sum(item.dka.above_threshold for item in results) == int(0.05 * len(results))
    without_dka = [item for item in results if not item.snapshot.dka_episodes]
    priority_count = sum(item.dka.is_first_admission_priority for item in results)
    assert priority_count == sum(item.dka.is_first_admission_priority for item in without_dka)
    assert priority_count == int(0.1 * len(without_dka))


def test_race_is_an_input_only_on_request(fitted, rows):
    assert not RACE & set(fitted.model.columns)
    subset = replace(rows, has_uncertain_dka=np.zeros(len(rows), bool)).take(rows.patient_index < 150)
    current = subset.current.copy()
    current[:, FEATURE_COLUMNS["hispanic"]] = subset.label
    with_race = fit_model(
        replace(subset, current=current), seed=0, fold_count=3, use_race=True, min_lstm_event_patient_count=len(rows)
    )
    assert FEATURE_COLUMNS["hispanic"] in with_race.model.trees.used_columns


def test_recalibration_matches_event_rate_and_preserves_ranking(changed_pack, starter, rows, tmp_path):
    calibration = starter.model.calibration
    too_high = changed_pack(
        {"calibration": type(calibration)(calibration.slope, calibration.intercept + 1)}, trained_on="site"
    )
    pack = write_pack(tmp_path, *recalibrate_pack(too_high, rows, {}))
    labelled = rows.take(rows.labelled)
    before, after = predict_rows(too_high.model, labelled), predict_rows(pack.model, labelled)
    assert (after.risk.mean(), after.lstm_risk.mean()) == pytest.approx((labelled.label.mean(),) * 2, rel=1e-3)
    assert roc_auc_score(labelled.label, after.risk) == pytest.approx(roc_auc_score(labelled.label, before.risk), 1e-4)
    assert pack.model.tiers.rates["high"] == labelled.label[after.tier == 2].mean()
    assert 0.04 < (pack.model.explain(rows.latest)[0] >= pack.alert_threshold).mean() <= 0.0501
    assert (pack.trained_on, pack.manifest.recalibration.parent) == ("simulated", too_high.id)
    assert recalibrate_pack(starter, replace(rows, simulated=False), {})[0].simulated


def test_many_uncertain_outcomes_are_rejected(starter, rows):
    uncertain_rows = replace(rows, has_uncertain_dka=rows.patient_index < 20)
    with pytest.raises(ModelError, match=r"cannot train: \d+ children have a DKA code that may or may not"):
        fit_model(uncertain_rows, seed=0)
    with pytest.raises(ModelError, match=r"cannot recalibrate: .* t1d-cds check"):
        recalibrate_pack(starter, uncertain_rows, {})


@pytest.fixture(scope="module")
def medium_clinic(clinic, tmp_path_factory):
    """The first 90 children of the shared clinic."""
    directory = tmp_path_factory.mktemp("clinic")
    write_clinic(clinic, 90, directory)
    return directory


def test_small_clinic_gets_a_pack_without_patient_ids(medium_clinic, tmp_path):
    out = tmp_path / "pack"
    result = CliRunner().invoke(build_app(("train",)), ["train", str(medium_clinic), "--out", str(out), "--notes"])
    assert result.exit_code == 0, result.exception
    pack = load_pack(out)
    assert {file.name for file in out.iterdir()} == {
        *FILES,
        MANIFEST,
        STATISTICS_FILE,
        "report.json",
        "report.html",
    } - {"lstm.onnx"}
    assert 10 <= pack.manifest.population.children_with_event < 25
    assert 0.3 < pack.manifest.prior.share < 0.9
    dka = assess_patient(build_high_risk_timeline(), AS_OF, pack).dka
    assert (dka.lstm_risk, dka.above_threshold, dka.drivers[0].concept in ("dka", "hba1c")) == (None, True, True)
    assert (pack.inputs, pack.simulated, pack.id in result.stdout) == (ALL_TYPES, True, True)
    assert json.loads((out / "report.json").read_bytes())["model"]["id"] == pack.id
    assert not [file.name for file in out.iterdir() if b"sim8101-" in file.read_bytes()]


@pytest.fixture(scope="module")
def small_clinic(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    write_clinic(Clinic(seed=2, end=AS_OF), 30, directory)
    return directory


def test_refused_clinic_gets_only_statistics_and_a_next_step(small_clinic, tmp_path):
    with pytest.raises(TooFewEventsError, match=r"10 children with a DKA admission .* t1d-cds pool"):
        train_pack([small_clinic], tmp_path / "pack", load_settings(None), today=AS_OF)
    assert [file.name for file in (tmp_path / "pack").iterdir()] == [STATISTICS_FILE]


def raise_interrupt(step, *_):
    if step == "Building quarterly rows":
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"prior": "starter"}, ServiceError, "never a prior"),
        ({"notes": True}, ServiceError, "no DocumentReference"),
        ({"end": AS_OF + timedelta(60), "today": AS_OF + timedelta(90)}, ServiceError, "would pass as free of DKA"),
        ({"end": AS_OF + timedelta(10)}, ServiceError, "has not come yet"),
        ({"progress": raise_interrupt}, KeyboardInterrupt, None),
    ],
)
def test_failed_training_reports_reason_and_writes_nothing(small_clinic, tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        train_pack([small_clinic], tmp_path / "pack", load_settings(None), **{"today": AS_OF} | options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", [["assess", "--json"], ["rank", "--out", "list.csv"]])
def test_missing_resource_file_is_rejected_for_site_model(
    command, changed_pack, rows, medium_clinic, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pack = changed_pack(trained_on="site", held_by=rows.held_by)
    write_pack(tmp_path, pack.manifest, pack.model)

    def run_without(exclusions):
        files = [str(path) for path in medium_clinic.glob("*.ndjson") if path.stem != exclusions]
        CliRunner().invoke(build_app((command[0],)), [*command, *files, "--model", "."], catch_exceptions=False)

    with pytest.raises(ServiceError, match="reads Coverage, and the files hold none for any of 90 patients"):
        run_without("Coverage")
    assert not (tmp_path / "list.csv").exists()
    run_without("QuestionnaireResponse")  # which this pack does not read
