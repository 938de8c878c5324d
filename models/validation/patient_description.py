"""Per-patient data that the report needs beyond the features. Runs in worker processes, so it has few imports."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

from fhir_mapping.clinical.facts import UNDATED
from fhir_mapping.clinical.timeline import PatientSnapshot, Timeline
from models.assessment.eligibility import AGE_LIMIT
from models.features.catalogue import ANTIBODIES, compute_current_features
from models.features.context import EARLY_MONTHS
from models.features.model_inputs import filter_model_inputs
from models.published.predictors import has_dka_after_onset

BUCKET_COUNT = 128
HBA1C_BY_MONTH = {month: f"hba1c_{month}m" for month in (0, *EARLY_MONTHS)}
#: The features that the XGBoost study names, with the antibodies. HbA1c comes last, in order of time.
STUDY_FEATURES = ("duration", "onset_age", "onset_dka", "c_peptide", *ANTIBODIES, *HBA1C_BY_MONTH.values())


class PatientDescription(NamedTuple):
    """Includes information from after the landmarks, so it must never be a model input."""

    sex: str | None
    race: str | None
    ethnicity: str | None
    last_seen: date
    undated_insurance: bool
    bucket: int  # see reference.CohortFingerprint
    ever_admitted: bool
    study_features: dict[str, float] | None  # None if the XGBoost study's criteria exclude the patient
    local_subgroups: Mapping[date, Mapping[str, str | None]] = {}  # by landmark, then `[[subgroups]]` name


def describe_patient(
    timeline: Timeline, snapshots: Sequence[PatientSnapshot], final_snapshot: PatientSnapshot
) -> PatientDescription | None:
    """Return the patient's description, or None if the patient has no landmark."""
    if not snapshots:
        return None
    end = final_snapshot.as_of
    demographics, last_seen = timeline.demographics, timeline.get_last_record_date(end) or end
    values = compute_current_features(filter_model_inputs(timeline.get_snapshot(last_seen), None))
    ever_admitted = any(episode.event_date <= end for episode in timeline.get_outcome_episodes())
    in_study = values.get("onset_age", AGE_LIMIT) < AGE_LIMIT and any(map(values.get, ANTIBODIES))
    in_study = in_study and (ever_admitted or has_dka_after_onset(final_snapshot) is not None)
    return PatientDescription(
        demographics.sex,
        demographics.race,
        demographics.ethnicity,
        last_seen,
        undated_insurance=any(period.event_date == UNDATED for period in timeline.insurance_periods),
        # The birth date distinguishes sites that both number their patients from 1.
        bucket=hashlib.sha256(f"{demographics.id}|{demographics.birth_date}".encode()).digest()[0] % BUCKET_COUNT,
        ever_admitted=ever_admitted,
        study_features={name: float(values[name]) for name in STUDY_FEATURES if name in values} if in_study else None,
        local_subgroups={snapshot.as_of: groups for snapshot in snapshots if (groups := snapshot.subgroups)},
    )
