"""Assessments and outreach lists as DataFrames. pandas is imported on use, so that no command waits for it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cds_service.workflows.rank.csv_file import COLUMNS, build_csv_rows
from cds_service.workflows.rank.ranking import RankingRun
from models.assessment.results import Assessment

if TYPE_CHECKING:
    import pandas as pd

_DATE = "datetime64[s]"
_ASSESSMENT_TYPES = {
    "patient": "str", "as_of": _DATE, "status": "str", "reason": "str", "level": "str", "risk": "float64",
    "risk_low": "float64", "risk_high": "float64", "risk_upper": "float64", "lstm_risk": "float64", "tier": "str",
    "tier_name": "str", "onset": _DATE, "hba1c": "float64", "hba1c_bound": "str", "hba1c_date": _DATE,
    "dka_episodes": "Int64", "possible_dka_count": "Int64", "care_flags": "str", "risk_factor_score": "float64",
    "missing": "str", "flags": "str", "model": "str", "trained_on": "str", "baseline_log_odds": "float64",
}  # fmt: skip
_RANKING_TYPES = {
    **dict.fromkeys(("rank", "first_admission_rank", "previous_rank", "dka_episodes"), "Int64"),
    **dict.fromkeys(("above_threshold", "dka_at_onset"), "boolean"),
    **dict.fromkeys(
        ("risk", "risk_low", "risk_high", "risk_upper", "lstm_risk", "change", "expected_admissions", "hba1c"),
        "float64",
    ),
    **dict.fromkeys(("birth_date", "hba1c_date", "last_dka", "last_seen", "last_clinic_visit", "history_start"), _DATE),
    **dict.fromkeys(("as_of", "compared_with", "data_end"), _DATE),
}
# These only protect values from a spreadsheet.
_CSV_ONLY_COLUMNS = ("reference", "comparison_key")


class AssessmentList(list[Assessment]):
    def to_frame(self) -> "pd.DataFrame":
        """Return one row per assessment, with a `shap_<concept>` column for each driver."""
        records = list(map(_flatten_assessment, self))
        shap_columns = sorted({name for record in records for name in record if name not in _ASSESSMENT_TYPES})
        return _build_frame(records, _ASSESSMENT_TYPES | dict.fromkeys(shap_columns, "float64"))


def build_ranking_frame(run: RankingRun) -> "pd.DataFrame":
    """Return the columns of the outreach CSV, with native types and without its rounding and spreadsheet escapes."""
    records = [
        record
        | {name: getattr(row, name) for name in ("risk", "hba1c", "hba1c_bound", "mrn", "phone")}
        | {"above_threshold": None if row.risk is None else row.above_threshold, "dka_at_onset": row.onset_dka}
        for row, record in zip(run.rows, build_csv_rows(run, None), strict=True)
    ]
    names = (name for name in (*COLUMNS, "hba1c_bound") if name not in _CSV_ONLY_COLUMNS)
    return _build_frame(records, {name: _RANKING_TYPES.get(name, "str") for name in names})


def _build_frame(records: Sequence[Mapping[str, object]], types: Mapping[str, str]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(
        {name: pd.Series([record.get(name) for record in records], dtype=dtype) for name, dtype in types.items()}
    )


def _flatten_assessment(assessment: Assessment) -> dict[str, object]:
    snapshot = assessment.snapshot
    record: dict[str, object] = {
        "patient": assessment.patient,
        "as_of": assessment.as_of,
        "status": assessment.status,
        "reason": assessment.reason,
        "level": assessment.level,
        "onset": snapshot.onset and snapshot.onset.event_date,
        "possible_dka_count": len(snapshot.possible_dka),
        "care_flags": "; ".join(flag.code for flag in assessment.care_flags),
        "risk_factor_score": assessment.risk_factors and assessment.risk_factors.score,
        "missing": "; ".join(assessment.missing),
        "flags": "; ".join(assessment.flags),
    }
    # With a possible DKA, zero would claim that there was no admission.
    if snapshot.dka_unknown_reason is None and (snapshot.dka_episodes or not snapshot.possible_dka):
        record["dka_episodes"] = len(snapshot.dka_episodes)
    if hba1c := snapshot.get_latest_measurement("hba1c"):
        record |= {"hba1c": hba1c.value, "hba1c_bound": hba1c.bound, "hba1c_date": hba1c.event_date}
    if assessment.model:
        record |= {"model": assessment.model.id, "trained_on": assessment.model.trained_on}
    if dka := assessment.dka:
        names = ("risk", "risk_upper", "lstm_risk", "tier", "tier_name", "baseline_log_odds")
        record |= {name: getattr(dka, name) for name in names}
        record["risk_low"], record["risk_high"] = dka.risk_interval or (None, None)
        record |= {f"shap_{driver.concept}": driver.shap for driver in dka.drivers}
    return record
