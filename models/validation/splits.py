"""Validation sets: the temporal split, the latest year, and the sensitivity analysis for loss to follow-up."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
from msgspec.structs import replace

from models.arrays import Mask
from models.training.rows import TrainingRows
from models.validation.performance import ValidationSplit, is_reportable, measure_performance
from models.validation.suppression import MIN_CELL_SIZE

_TEST_SHARE = 0.3
_HELD_OUT_PATIENT_SHARE = 0.25
_LOST_TO_FOLLOW_UP_AFTER = timedelta(days=365)
_TEMPORAL_TITLES = {
    "later": "Temporal validation, all children",
    "later_same": "Temporal validation, training children",
    "later_unseen": "Temporal validation, held-out children",
}


def split_in_time(data: TrainingRows, seed: int) -> tuple[TrainingRows, date]:
    """Return the training rows, censored before the cutoff, and the cutoff: the first test date."""
    dates = np.sort(data.as_of[data.labelled])
    cutoff: date = dates[int((1 - _TEST_SHARE) * len(dates))].item()
    earlier = data.censor_at(cutoff - timedelta(days=1))
    held_out = np.random.default_rng(seed).random(len(data.patient_ids)) < _HELD_OUT_PATIENT_SHARE
    return earlier.take(~held_out[earlier.patient_index]), cutoff


def measure_temporal_splits(
    test: pd.DataFrame, in_training: Mask, cutoff: date, seed: int
) -> dict[str, ValidationSplit]:
    """Measure the temporal test set and its two parts. `in_training` marks the rows of training patients."""
    descriptions = {
        "later": f"The model was refitted on records from before {cutoff}, and tested from that day on.",
        "later_same": "Of those, the children whose earlier records were used in that fit, as most will be in service.",
        "later_unseen": "Of those, a random quarter who were kept out of that fit, and children who joined since.",
    }
    parts = {"later": test, "later_same": test[in_training], "later_unseen": test[~in_training]}
    splits = {
        key: measure_performance(_TEMPORAL_TITLES[key], descriptions[key], part, seed) for key, part in parts.items()
    }
    if any(split.withheld for split in splits.values()) and not splits["later"].withheld:
        # Reporting one part with the total would disclose the other.
        reason = f"In one of the two parts, fewer than {MIN_CELL_SIZE} children had an admission, or had none."
        splits |= {
            key: ValidationSplit(_TEMPORAL_TITLES[key], descriptions[key], reason)
            for key in ("later_same", "later_unseen")
        }
    return splits


def withhold_temporal_splits(reason: str) -> dict[str, ValidationSplit]:
    return {
        "later": ValidationSplit(
            _TEMPORAL_TITLES["later"], "Fitted to earlier records and tested on later ones.", reason
        )
    }


def measure_without_lost_patients(rows: pd.DataFrame, end: date, seed: int) -> ValidationSplit:
    """Measure performance without patients lost to follow-up, whose admissions elsewhere are unobserved."""
    title = "Excluding children lost to follow-up"
    description = (
        "The primary analysis without children who were still being assessed after their last record, and who "
        "have no record in the data's last year. Any admission of theirs elsewhere is not seen."
    )
    after_last_record = (rows["last_seen"] < rows["as_of"]) & (
        rows["last_seen"] < pd.Timestamp(end - _LOST_TO_FOLLOW_UP_AFTER)
    )
    is_lost = rows["patient"].isin(rows["patient"][after_last_record])
    if not is_lost.any():
        return ValidationSplit(title, description, "No child was lost to follow-up.")
    # The difference from the primary split discloses the lost patients and their admissions.
    if any(0 < rows["patient"][part].nunique() < MIN_CELL_SIZE for part in (is_lost, is_lost & rows["label"])):
        split = measure_performance(title, description, rows[~is_lost], seed)
        # Points on the curves are ratios of small integers, from which the counts could be recovered.
        models = {
            name: replace(performance, roc=[], calibration=[], precision_at_k=[], net_benefit=[])
            for name, performance in split.models.items()
        }
        return ValidationSplit(title, description, split.withheld, models=models)
    return measure_performance(title, description, rows[~is_lost], seed)


def measure_latest_year(rows: pd.DataFrame, seed: int) -> dict[str, ValidationSplit]:
    """Measure the last four landmarks, to expose recent deterioration. Empty if too few rows precede them."""
    recent = rows["as_of"] > rows["as_of"].max() - pd.Timedelta(days=360)
    if not is_reportable(rows[~recent]):
        return {}
    return {
        "latest_year": measure_performance("Latest year", "The last four quarterly dates alone.", rows[recent], seed)
    }
