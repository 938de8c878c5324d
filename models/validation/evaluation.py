"""Validate an existing pack on later or external records, and recalibrate it to them."""

from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fhir_mapping.progress import Progress, ignore_progress
from models.arrays import Floats, Integers, Mask
from models.errors import ModelError
from models.inference.calibration import sigmoid
from models.inference.model import AGE_MARGIN_YEARS, RiskModel
from models.inference.pack import Pack, write_pack
from models.statistics import assign_grouped_folds
from models.training.calibration import fit_recalibration, recalibrate_pack
from models.training.clustering import compute_ward_linkage, sum_shap_by_concept
from models.training.predictions import predict_rows
from models.training.rows import TrainingRows
from models.training.threads import limit_blas_threads
from models.validation.acceptance import find_failures
from models.validation.assembly import assemble_report
from models.validation.baselines import cross_validate_baselines
from models.validation.context import DEFAULT_CONTEXT, ReportContext
from models.validation.input_comparison import InputComparison, compare_with_training
from models.validation.input_report import InputReport, build_input_report
from models.validation.metrics import compute_log_odds
from models.validation.performance import (
    SERVED_MODEL,
    ValidationSplit,
    is_reportable,
    measure_performance,
)
from models.validation.prior_influence import describe_prior
from models.validation.reference import TrainingReference, find_training_end
from models.validation.report import ValidationReport
from models.validation.results import ReportKind
from models.validation.splits import measure_latest_year, measure_without_lost_patients
from models.validation.tables import add_predictions, build_row_table

_FOLD_COUNT = 5
_RANKING_METRICS = ("auroc", "auroc_behind_served", "auprc", "roc", "precision_at_k")


@dataclass(frozen=True)
class Evaluation:
    """A pack's predictions and performance on the evaluation rows."""

    pack: Pack
    reference: TrainingReference
    data: TrainingRows
    rows: pd.DataFrame
    split: ValidationSplit
    exclusions: dict[str, int]
    in_sample: bool
    linkage: Floats
    inputs: InputComparison
    context: ReportContext
    seed: int
    progress: Progress

    @limit_blas_threads()
    def build_report(self) -> ValidationReport:
        splits = {"new": self.split} | measure_latest_year(self.rows, self.seed)
        return self._assemble_report("evaluation", self.pack.model, self.rows, splits)

    @limit_blas_threads()
    def recalibrate(self, output_directory: Path, mapping: dict[str, Any]) -> tuple[Pack, ValidationReport]:
        """Write a recalibrated pack and its report into the existing `output_directory`, recording `mapping` in it."""
        if self.in_sample:
            raise ModelError(
                "the model was fitted to these records, so it cannot be recalibrated on them; export again when there"
                " are later admissions, or adapt a pooled pack with t1d-cds train --prior DIR"
            )
        self._require_no_outreach_effect()
        manifest, model = recalibrate_pack(self.pack, self.data, mapping)
        if failure := find_failures({"new": self.split}).get(SERVED_MODEL):
            raise ModelError(
                f"{failure}; recalibration cannot correct that, and no pack was written; run evaluate without"
                " --recalibrate to see whether inputs have drifted, or fit a model with t1d-cds train"
            )
        rows = self.rows.assign(**self._recalibrate_risks(np.ones(len(self.data), bool)))
        splits = {
            "recalibrated": self._cross_validate_recalibration(),
            "new": msgspec.structs.replace(self.split, title="Before recalibration"),
        }
        report = self._assemble_report("recalibration", model, rows, splits)
        manifest = msgspec.structs.replace(
            manifest, validation=report.manifest_metrics, lstm_served=report.lstm_beats_chance
        )
        pack = write_pack(output_directory, manifest, model)
        report.write(output_directory, pack.manifest)
        return pack, report

    def _require_no_outreach_effect(self) -> None:
        """Refuse to lower risks that recorded outreach may have lowered, which would end the outreach."""
        start_date = self.context.find_outreach_start(self.rows["as_of"].min().date(), self.data.end)
        ratio = self.split.models[SERVED_MODEL].observed_over_expected
        if start_date and ratio and ratio.high is not None and ratio.high < 1:
            raise ModelError(
                f"there were fewer admissions than predicted (observed over expected {ratio.value:.2f}) while outreach"
                f" was recorded, from {start_date}; that is what effective outreach looks like, so no pack was written;"
                f" assess it with t1d-cds monitor, or give --data-end {start_date - timedelta(1)} to use earlier dates"
            )

    def _recalibrate_risks(self, is_training: Mask) -> pd.DataFrame:
        before = {
            name: compute_log_odds(self.rows[name].to_numpy()) for name in (SERVED_MODEL, "lstm") if name in self.rows
        }
        label = self.data.label[is_training]
        return pd.DataFrame({name: sigmoid(fit_recalibration(x[is_training], label)(x)) for name, x in before.items()})

    def _cross_validate_recalibration(self) -> ValidationSplit:
        fold = _assign_folds(self.data, self.seed)
        risks = pd.concat(self._recalibrate_risks(fold != index)[fold == index] for index in range(_FOLD_COUNT))
        description = "The ranking is unchanged. Calibration is assessed by grouped cross-validation."
        split = measure_performance("After recalibration", description, self.rows.assign(**risks), self.seed)
        # The pack's single calibration preserves the ranking; per-fold calibrations would distort the ranking metrics.
        models = {
            name: msgspec.structs.replace(
                performance, **{key: getattr(self.split.models[name], key) for key in _RANKING_METRICS}
            )
            for name, performance in split.models.items()
        }
        return msgspec.structs.replace(split, models=models)

    def _assemble_report(
        self, kind: ReportKind, model: RiskModel, rows: pd.DataFrame, splits: dict[str, ValidationSplit]
    ) -> ValidationReport:
        prior = self.pack.manifest.prior
        return assemble_report(
            kind,
            model,
            self.data,
            rows,
            splits | {"without_leavers": measure_without_lost_patients(rows, self.data.end, self.seed)},
            linkage=self.linkage,
            exclusions=self.exclusions,
            earlier_reference=self.reference,
            inputs=self.inputs,
            prior=describe_prior(prior, model, self.context.features) if prior else None,
            context=self.context,
            in_sample=self.in_sample,
            seed=self.seed,
            progress=self.progress,
        )


@limit_blas_threads()
def evaluate_pack(
    pack: Pack,
    reference: TrainingReference,
    data: TrainingRows,
    *,
    since: date | None = None,
    context: ReportContext = DEFAULT_CONTEXT,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Evaluation | InputReport:
    """Score `data`, which must be built with `describe_patient` and the pack's inputs.

    `reference` comes from the pack's report. If `data` holds the pack's training patients and `since` is None, only
    dates after the training data are used, provided that they have enough events. Where outcomes are too few to
    measure performance, the result compares the inputs alone.
    """
    progress("Scoring", 0, None)
    all_data, data = data, data.take_labelled()
    rows = build_row_table(data)
    youngest, oldest = max(pack.ages[0] - AGE_MARGIN_YEARS, 0), pack.ages[1] + AGE_MARGIN_YEARS
    in_age_range = rows["age"].between(youngest, oldest + 1, inclusive="left")
    training_end = find_training_end(reference.fingerprints, rows)
    if (
        since is None
        and training_end
        and is_reportable(rows[in_age_range & (rows["as_of"] >= pd.Timestamp(training_end))])
    ):
        since = training_end
    selected = in_age_range & (rows["as_of"] >= pd.Timestamp(since or date.min))
    patient_counts = [
        rows["patient"].nunique(),
        rows["patient"][in_age_range].nunique(),
        rows["patient"][selected].nunique(),
    ]
    exclusions = {
        f"Outside the model's ages, {youngest} to {oldest}": patient_counts[0] - patient_counts[1],
        f"Not assessed since {since}": patient_counts[1] - patient_counts[2],
    }
    data, rows = data.take(selected.to_numpy()), rows[selected].reset_index(drop=True)
    inputs = compare_with_training(pack, reference, all_data, since, context)
    if not is_reportable(rows):
        return build_input_report(inputs, all_data)

    predictions = predict_rows(pack.model, data)
    rows = add_predictions(rows, predictions, lstm=pack.manifest.lstm_served)
    rows = rows.assign(**cross_validate_baselines(rows, _assign_folds(data, seed)))
    in_sample = training_end is not None and (since is None or since < training_end)
    split = measure_performance(*_describe_split(training_end, in_sample), rows, seed)
    linkage = compute_ward_linkage(sum_shap_by_concept(predictions.shap), seed=seed)
    return Evaluation(
        pack, reference, data, rows, split, exclusions, in_sample, linkage, inputs, context, seed, progress
    )


def _describe_split(training_end: date | None, in_sample: bool) -> tuple[str, str]:
    if in_sample:
        return "Apparent performance", f"The model was fitted to these children's records up to {training_end}."
    if training_end:
        return (
            "Temporal validation",
            f"The model was fitted to this clinic's records up to {training_end}; these dates follow.",
        )
    return "External validation", "The unchanged model, on records that were not recognised as its training data."


def _assign_folds(data: TrainingRows, seed: int) -> Integers:
    return assign_grouped_folds(data.patient_index, data.label, _FOLD_COUNT, seed)
