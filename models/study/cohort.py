"""Build the variables of the published study's Table 1 from a FHIR cohort, one row per eligible patient."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from functools import partial

import pandas as pd

from fhir_mapping.clinical.facts import Measurement
from fhir_mapping.clinical.timeline import Cohort, PatientSnapshot, Timeline
from models.errors import ModelError
from models.published import predictors
from models.published.measured import compute_measured_control
from models.study.options import MAX_ROWS, OUTCOME, SIMULATED

_MAX_ONSET_AGE = 18
_ALBUMINURIA = 30  # mg/g
# ISPAD's limits for severe DKA.
_SEVERE_PH, _SEVERE_BICARBONATE = 7.1, 5
_AUTOIMMUNE = ("coeliac", "thyroid", "addison", "vitiligo")

_PatientRow = dict[str, str | float | bool | None]


@dataclass(frozen=True)
class CohortOrigin:
    as_of: date
    patients: int
    not_included: dict[str, int]  # by reason


def build_cohort_table(cohort: Cohort, as_of: date) -> tuple[pd.DataFrame, CohortOrigin]:
    """Return the table, with string cells like those of `read_table`, and the cohort's exclusion counts."""
    rows: list[_PatientRow] = []
    reasons: Counter[str] = Counter()
    for batch in cohort.map(partial(_build_rows, as_of=as_of)):
        rows += [row for row in batch if isinstance(row, dict)]
        reasons.update(row for row in batch if isinstance(row, str))
        if len(rows) > MAX_ROWS:
            raise ModelError(f"the cohort has over {MAX_ROWS:,} children, the limit of this analysis for small cohorts")
    if not rows:
        raise ModelError(f"none of the {cohort.size:,} patients is a child with type 1 diabetes as of {as_of}")
    rows.sort(key=lambda row: str(row["patient"]))
    table = pd.DataFrame([{name: _format_cell(value) for name, value in row.items()} for row in rows])
    table.index += 2  # as a spreadsheet would number the rows of table.csv
    return table, CohortOrigin(as_of, cohort.size, dict(sorted(reasons.items())))


def _build_rows(timelines: Iterable[Timeline], as_of: date) -> list[_PatientRow | str]:
    return [_build_row(timeline.get_snapshot(as_of)) for timeline in timelines]


def _build_row(snapshot: PatientSnapshot) -> _PatientRow | str:
    """Return the patient's row, or the reason for exclusion."""
    demographics, onset = snapshot.demographics, snapshot.onset
    if snapshot.not_t1d_reason:
        return "not type 1 diabetes"
    if onset is None or demographics.birth_date is None:
        return "no birth date or dated diagnosis"
    onset_age = (
        onset.event_date.year
        - demographics.birth_date.year
        - (onset.event_date.timetuple()[1:3] < demographics.birth_date.timetuple()[1:3])
    )
    if onset_age > _MAX_ONSET_AGE:
        return f"first seen with diabetes after age {_MAX_ONSET_AGE}"
    measured, bmi_z = compute_measured_control(snapshot), predictors.get_onset_bmi_z(snapshot)
    # Duration ends at the last result: it must not keep growing for a patient lost to follow-up.
    duration_days = (
        (measured.latest.event_date - onset.event_date).days if measured.latest and onset.confirmed else None
    )
    paternal = snapshot.get_latest_finding("paternal_education")
    return {
        "patient": f"Patient/{demographics.id}",
        SIMULATED: demographics.simulated,
        OUTCOME: measured.poor_control,
        "sex": demographics.sex,
        "family income": predictors.get_answer(snapshot, "income"),
        "home setting": predictors.get_answer(snapshot, "home_setting"),
        "mother has higher education": _is_higher(predictors.get_answer(snapshot, "maternal_education")),
        "father has higher education": _is_higher(paternal.value if paternal else None),
        "family history of diabetes": _has_diagnosis(snapshot, "family_history"),
        "type of onset": _get_onset_type(snapshot),
        "HbA1c ≥ 7.5% at onset": predictors.has_high_onset_hba1c(snapshot),
        "age at onset": _get_age_band(onset_age) if onset.confirmed else None,
        "BMI z at onset": bmi_z,
        "weight at onset": None if bmi_z is None else "under" if bmi_z < -2 else "over" if bmi_z > 1 else "normal",
        "duration (months)": None if duration_days is None else round(duration_days / predictors.DAYS_IN_MONTH, 1),
        "autoimmune disease": _has_diagnosis(snapshot, *_AUTOIMMUNE),
        "hypoglycaemia": _has_diagnosis(snapshot, "hypoglycaemia"),
        "DKA after onset": predictors.has_dka_after_onset(snapshot),
        "viral infection": _has_diagnosis(snapshot, "viral_infection"),
        "bacterial infection": _has_diagnosis(snapshot, "bacterial_infection"),
        "microalbuminuria": _has_diagnosis(snapshot, "microalbuminuria")
        or any(
            predictors.is_at_least(result, _ALBUMINURIA) for result in snapshot.get_daily_means("albumin_creatinine")
        ),
        "cholesterol ≥ 200 mg/dL": predictors.has_high_cholesterol(snapshot),
        "triglycerides ≥ 150 mg/dL": predictors.has_high_triglycerides(snapshot),
        "insulin regimen": _get_insulin_regimen(
            snapshot, measured.latest.event_date if measured.latest else snapshot.as_of
        ),
        "neutrophil to lymphocyte ratio": _get_exact_value(snapshot.get_latest_measurement("nl_ratio")),
        "mean platelet volume (fL)": _get_exact_value(snapshot.get_latest_measurement("platelet_volume")),
    }


def _has_diagnosis(snapshot: PatientSnapshot, *concepts: str) -> bool:
    return any(snapshot.diagnoses.get(concept) for concept in concepts)


def _is_higher(education: str | None) -> bool | None:
    return None if education is None else education == "higher"


def _get_age_band(years: int) -> str:
    return "under 5" if years < 5 else "5 to 10" if years <= 10 else "over 10"


def _get_onset_type(snapshot: PatientSnapshot) -> str | None:
    if (episode := snapshot.onset_episode) is None:
        return None if snapshot.onset_dka is None else "no DKA"
    mild = {
        predictors.is_at_least(result, limit)
        for concept, limit in (("ph", _SEVERE_PH), ("bicarbonate", _SEVERE_BICARBONATE))
        for result in snapshot.measurements.get(concept, ())
        if episode.event_date <= result.event_date <= episode.end_date
    }
    return "severe DKA" if False in mild else "mild or moderate DKA" if True in mild else "DKA, not graded"


def _get_insulin_regimen(snapshot: PatientSnapshot, as_of: date) -> str | None:
    """Return one of the published study's two regimens, "pump", "other", or None without active insulin."""
    if snapshot.get_active_treatment("pump", as_of):
        return "pump"
    kinds = ("rapid", "long", "regular", "intermediate", "premixed", "inhaled", "other")
    active_kinds = {kind for kind in kinds if snapshot.get_active_treatment(f"insulin_{kind}", as_of)}
    if active_kinds >= {"rapid", "long"}:
        return "rapid and long-acting"
    if active_kinds >= {"regular", "intermediate"}:
        return "short and intermediate-acting"
    return "other" if active_kinds else None


def _get_exact_value(result: Measurement | None) -> float | None:
    return result.value if result and not result.bound else None


def _format_cell(value: str | float | bool | None) -> str:
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return f"{value:.2f}" if isinstance(value, float | int) else value or ""
