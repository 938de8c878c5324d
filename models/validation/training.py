"""Internal validation of a newly fitted model: grouped cross-validation and temporal validation."""

import numpy as np

from fhir_mapping.progress import Progress, ignore_progress
from models.inference.manifest import PriorSummary
from models.training.fitting import CrossValidatedLstm, FitResult, assign_folds, fit_served_model, fit_usable_lstm
from models.training.predictions import explain_in_batches, predict_lstm_risks, predict_lstm_scores
from models.training.rows import TrainingRows
from models.training.sample_size import MIN_EVENT_PATIENT_COUNT, ModelRefusedError
from models.training.threads import start_threads
from models.validation.acceptance import find_contradiction
from models.validation.assembly import assemble_report
from models.validation.baselines import cross_validate_baselines, predict_baselines
from models.validation.context import DEFAULT_CONTEXT, ReportContext
from models.validation.input_comparison import compare_with_previous_year
from models.validation.performance import PLAIN_LSTM, SERVED_MODEL, ValidationSplit, measure_performance
from models.validation.prior_influence import describe_prior
from models.validation.report import ValidationReport
from models.validation.splits import (
    measure_temporal_splits,
    measure_without_lost_patients,
    split_in_time,
    withhold_temporal_splits,
)
from models.validation.tables import add_predictions, build_row_table

# The temporal refit is never served, so its LSTM has fewer calibration folds and a lower minimum.
_TEMPORAL_FOLD_COUNT = 3
_MIN_TEMPORAL_LSTM_EVENT_PATIENT_COUNT = 20
_CROSS_VALIDATION_TEXT = (
    "Grouped cross-validation",
    "Every risk comes from models tuned, fitted and calibrated without that child.",
)


def validate_training(
    data: TrainingRows,
    fitted: FitResult,
    *,
    seed: int,
    use_race: bool = False,
    prior: PriorSummary | None = None,
    context: ReportContext = DEFAULT_CONTEXT,
    progress: Progress = ignore_progress,
) -> ValidationReport:
    """Validate on `data`, built with `describe_patient`. Raises ModelRefusedError if the outcomes refute it."""
    progress("Cross-validating", 0, None)
    rows = add_predictions(build_row_table(data), fitted.held_out)[data.labelled].reset_index(drop=True)
    rows = rows.assign(**cross_validate_baselines(rows, fitted.fold[data.labelled]))
    # A pack needs 10 admitted children, so suppressing a count of 10 as "under 11" would conceal nothing.
    splits = {"unseen": measure_performance(*_CROSS_VALIDATION_TEXT, rows, seed, MIN_EVENT_PATIENT_COUNT)}
    _require_acceptance(splits)
    progress("Running temporal validation", 0, None)
    splits |= validate_temporally(data, fitted, seed=seed, use_race=use_race)
    _require_acceptance(splits)
    splits["without_leavers"] = measure_without_lost_patients(rows, data.end, seed)
    return assemble_report(
        "training",
        fitted.model,
        data.take_labelled(),
        rows,
        splits,
        linkage=fitted.linkage,
        exclusions={},
        inputs=compare_with_previous_year(fitted.model, data, context),
        prior=describe_prior(prior, fitted.model, context.features, fitted) if prior else None,
        context=context,
        seed=seed,
        progress=progress,
    )


def _require_acceptance(splits: dict[str, ValidationSplit]) -> None:
    if failure := find_contradiction(splits):
        raise ModelRefusedError(
            f"{failure}; run t1d-cds check to look for unmapped DKA or HbA1c codes, or combine sites with t1d-cds pool"
        )


def validate_temporally(
    data: TrainingRows, fitted: FitResult, *, seed: int, use_race: bool
) -> dict[str, ValidationSplit]:
    earlier, cutoff = split_in_time(data, seed)
    admitted_count = earlier.population.children_with_event
    if admitted_count < MIN_EVENT_PATIENT_COUNT:
        return withhold_temporal_splits(
            f"Too few children had an admission before {cutoff}, or had none, to fit a model."
        )
    later = data.take(data.labelled & (data.as_of >= np.datetime64(cutoff)))
    test = build_row_table(later)
    test = test.assign(**predict_baselines(build_row_table(earlier.take(earlier.labelled)), test))
    with start_threads(len(data)) as executor:
        served_fit = executor.submit(fit_served_model, earlier, fitted.prior, seed=seed, use_race=use_race)
        if fitted.model.optional_lstm and admitted_count >= _MIN_TEMPORAL_LSTM_EVENT_PATIENT_COUNT:
            fold = assign_folds(earlier, _TEMPORAL_FOLD_COUNT, seed)
            lstm_fit = CrossValidatedLstm(executor, earlier, fold, seed=seed, use_race=use_race)
            plain_fit = executor.submit(fit_usable_lstm, earlier, seed=seed, use_race=use_race, learned=False)
            test["lstm"] = predict_lstm_risks(lstm_fit.add_to(served_fit.result()[0])[0], later)
            test[PLAIN_LSTM] = predict_lstm_scores(plain_fit.result(), later)
        test[SERVED_MODEL] = explain_in_batches(served_fit.result()[0], later.current)[0]
    return measure_temporal_splits(test, np.isin(later.patient_index, earlier.patient_index), cutoff, seed)
