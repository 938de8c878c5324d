"""The summary of the training population that a pack's report stores."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct

from models.errors import ModelError
from models.features.catalogue import FEATURE_NAMES
from models.inference.model import RiskModel
from models.training.rows import TrainingRows
from models.validation import drift
from models.validation.codes import CodeNameFinder, select_common_codes
from models.validation.patient_description import BUCKET_COUNT

# For unrelated cohorts the correlation has a standard deviation of 0.09. A sixth of the same cohort gives 0.4.
_MIN_SAME_COHORT_CORRELATION = 0.35


class CohortFingerprint(Struct, frozen=True):
    """Patient counts per hash bucket, which identify a cohort without identifying any patient.

    The counts of two exports of one clinic are correlated; those of different clinics are independent.
    """

    last_day: date  # the end date of the training data
    last_as_of: date
    buckets: list[int]


def build_fingerprint(rows: pd.DataFrame, last_day: date) -> CohortFingerprint:
    return CohortFingerprint(last_day, rows["as_of"].max().date(), _count_buckets(rows))


def _count_buckets(rows: pd.DataFrame) -> list[int]:
    return [int(size) for size in np.bincount(rows.drop_duplicates("patient")["bucket"], minlength=BUCKET_COUNT)]


def find_training_end(fingerprints: Sequence[CohortFingerprint], rows: pd.DataFrame) -> date | None:
    """Return the end date of these patients' records in the pack's training data, or None if they were not in it."""
    end_dates = []
    for fingerprint in fingerprints:
        sizes = _count_buckets(rows[rows["as_of"] <= pd.Timestamp(fingerprint.last_as_of)])
        if np.std(sizes) and np.corrcoef(sizes, fingerprint.buckets)[0, 1] > _MIN_SAME_COHORT_CORRELATION:
            end_dates.append(fingerprint.last_day)
    return max(end_dates, default=None)


class TrainingReference(Struct, frozen=True, rename={"distributions": "spreads", "fingerprints": "tallies"}):
    distributions: dict[str, drift.InputDistribution]  # by feature name
    fingerprints: list[CohortFingerprint]  # one per training or recalibration cohort, oldest first
    code_shares: dict[str, float] = {}  # the share of patients with each common code; empty in older reports
    code_names: dict[str, str] = {}


class StoredReport(Struct):
    """The parts of a pack's report.json that `evaluate` reads."""

    reference: TrainingReference
    model_facts: dict[str, str] = {}


def build_reference(
    model: RiskModel,
    data: TrainingRows,
    rows: pd.DataFrame,
    reference: TrainingReference | None,
    find_code_names: CodeNameFinder,
) -> TrainingReference:
    patient_index, code_shares = rows["patient"].to_numpy(), select_common_codes(data)
    return TrainingReference(
        {
            FEATURE_NAMES[column]: drift.compute_distribution(data.current[:, column], patient_index)
            for column in model.columns
        },
        [*(reference.fingerprints if reference else ()), build_fingerprint(rows, data.end)],
        code_shares,
        find_code_names(code_shares),
    )


def read_stored_report(pack_directory: Path) -> StoredReport:
    path = pack_directory / "report.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=StoredReport)
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError(
            f"cannot read the pack's training population from {path}: {error}; copy the pack's whole directory again"
        ) from error
