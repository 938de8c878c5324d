"""Check that training recovers the known hazard of simulated clinics, and finds no signal where there is none.

Each model is fitted to one clinic and tested on the children of the others. The hazard's own AUROC on those children
is about the best that any model of the chart could reach. Nothing here is evidence of clinical accuracy.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchmarks.harness import BenchmarkRun
from benchmarks.learning_samples import (
    Sample,
    build_sample,
    compute_auroc_gap,
    compute_coverage,
    compute_reach,
    predict_risks,
    record_mean_goal,
)
from benchmarks.learning_small_clinics import run_small_clinics
from cds_service.demo.simulator import HAZARDS
from models.arrays import Floats
from models.features.catalogue import FEATURES
from models.inference.manifest import FIRST_ADMISSION_SHARE
from models.inference.model import RiskModel
from models.training.fitting import FitResult, fit_model, fit_served_model
from models.training.predictions import predict_rows
from models.training.prior import build_literature_prior
from models.training.rows import TrainingRows
from models.training.sample_size import ModelRefusedError
from models.validation.baselines import predict_baselines
from models.validation.tables import build_row_table
from models.validation.training import validate_training

PATIENT_COUNT = 1800
SIGNAL_PATIENT_COUNT = 1500
SEED_COUNT = 3
MAX_AUROC_GAP = {"XGBoost": 0.015, "LSTM": 0.02}
OBSERVED_OVER_EXPECTED = (0.85, 1.15)
_ADULT_AGE = 19  # simulated children leave for adult care from this age
# The concepts of the early signals, on which the `literature` hazard does not depend.
_SIGNAL_CONCEPTS = (
    "time_in_range", "cgm_wear", "cgm_highs", "cgm_lows", "cgm_variation", "missed_appointments", "cancellations",
    "pump_stopped", "cgm_stopped", "insulin_lapsed", "ketones", "hyperglycaemia", "insurance_change",
)  # fmt: skip


def run_benchmark(bench: BenchmarkRun) -> None:
    children, seeds = (400, 2) if bench.quick else (PATIENT_COUNT, SEED_COUNT)
    for hazard in ["unrelated"] if bench.quick else HAZARDS:
        run_hazard(
            bench, hazard, min(children, SIGNAL_PATIENT_COUNT) if hazard == "wear_and_no_shows" else children, seeds
        )
    run_small_clinics(bench)


def run_hazard(bench: BenchmarkRun, hazard: str, children: int, seeds: int) -> None:
    samples = [build_sample(hazard, seed, children) for seed in range(bench.seed, bench.seed + seeds)]
    fits = [fit_model(sample.rows, seed=bench.seed + index) for index, sample in enumerate(samples)]
    trials = [
        (fitted.model, training, test)
        for fitted, training in zip(fits, samples, strict=True)
        for test in samples
        if test is not training
    ]
    _record_model_goals(bench, hazard, trials)
    if hazard == "unrelated":
        count = sum(_is_rejected(sample.rows, fitted, bench.seed) for sample, fitted in zip(samples, fits, strict=True))
        bench.record_goal("unrelated: no pack is written", f"{count} of {seeds} refused", count == seeds)
        return
    deficits = [
        compute_auroc_gap(predict_risks(model, test), test) - compute_auroc_gap(_predict_logistic(training, test), test)
        for model, training, test in trials
    ]
    record_mean_goal(bench, f"{hazard}: AUROC below the three-factor logistic model", deficits, high=0.005)
    coverage = [compute_coverage(model, test) for model, _, test in trials]
    record_mean_goal(bench, f"{hazard}: coverage of the 95% interval", coverage, low=0.9)
    if hazard == "wear_and_no_shows":
        _record_first_admission_goals(bench, trials)
    if hazard == "literature":
        _record_noise_and_leaver_goals(bench, trials)


#: A model, the sample that it was fitted to, and another sample.
Trial = tuple[RiskModel, Sample, Sample]


def _record_model_goals(bench: BenchmarkRun, hazard: str, trials: Sequence[Trial]) -> None:
    predictions = [(predict_rows(model, test.labelled), test) for model, _, test in trials]
    risks_by_model = {
        "XGBoost": [(predicted.risk, test) for predicted, test in predictions],
        "LSTM": [(predicted.lstm_risk, test) for predicted, test in predictions if predicted.lstm_risk is not None],
    }
    for name, risks in risks_by_model.items():
        gaps = [compute_auroc_gap(risk, test) for risk, test in risks]
        if hazard == "unrelated":  # the true hazard is constant, so its AUROC is 0.5
            record_mean_goal(bench, f"unrelated: {name}, AUROC below 0.5", gaps, low=-0.02, high=0.02)
        else:
            record_mean_goal(bench, f"{hazard}: {name}, AUROC below the true hazard's", gaps, high=MAX_AUROC_GAP[name])
        ratios = [test.labelled.label.sum() / risk.sum() for risk, test in risks]
        low, high = OBSERVED_OVER_EXPECTED
        record_mean_goal(bench, f"{hazard}: {name}, observed over expected", ratios, low=low, high=high)


def _predict_logistic(training: Sample, test: Sample) -> Floats:
    return predict_baselines(build_row_table(training.labelled), build_row_table(test.labelled))["logistic"]


def _record_first_admission_goals(bench: BenchmarkRun, trials: Sequence[Trial]) -> None:
    gaps, shortfalls = [], []
    for model, _, test in trials:
        first = test.take(test.labelled.get_column("dka_count") == 0)
        risk = predict_risks(model, first)
        gaps.append(compute_auroc_gap(risk, first))
        true_reach, reach = (
            compute_reach(scores, first, FIRST_ADMISSION_SHARE) for scores in (first.true_hazard, risk)
        )
        shortfalls.append(true_reach - reach)
    record_mean_goal(bench, "no earlier DKA: AUROC below the true hazard's", gaps, high=0.02)
    record_mean_goal(bench, "no earlier DKA: reach of the top tenth below the true hazard's", shortfalls, high=0.04)


def _record_noise_and_leaver_goals(bench: BenchmarkRun, trials: Sequence[Trial]) -> None:
    is_signal, costs, ratios = np.array([feature.concept in _SIGNAL_CONCEPTS for feature in FEATURES]), [], []
    for model, training, test in trials:
        rows = replace(training.rows, current=np.where(is_signal, np.nan, training.rows.current))
        without_signals, _ = fit_served_model(rows, build_literature_prior(), seed=bench.seed)
        risk = predict_risks(model, test)
        costs.append(compute_auroc_gap(risk, test) - compute_auroc_gap(predict_risks(without_signals, test), test))
        is_adult = test.labelled.get_column("age") >= _ADULT_AGE
        ratios.append(risk[is_adult].sum() / test.true_risk[is_adult].sum())
    record_mean_goal(bench, "signals that are noise: cost in AUROC", costs, high=0.005)
    record_mean_goal(
        bench, f"from age {_ADULT_AGE}, with leavers: predicted over true risk", ratios, low=0.8, high=1.25
    )


def _is_rejected(rows: TrainingRows, fitted: FitResult, seed: int) -> bool:
    try:
        validate_training(rows, fitted, seed=seed)
    except ModelRefusedError:
        return True
    return False
