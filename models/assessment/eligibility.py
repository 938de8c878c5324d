"""Eligibility for assessment."""

from typing import Literal

from fhir_mapping.clinical.facts import ExclusionReason
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting

AssessmentStatus = Literal["not_eligible", "in_hospital", "insufficient_data", "assessed"]

AGE_LIMIT = 22


def get_assessment_status(snapshot: PatientSnapshot) -> tuple[AssessmentStatus, str | None]:
    """Return the status, and the reason for any status other than `assessed`."""
    age = snapshot.age
    if snapshot.is_deceased:
        return "not_eligible", "the patient has died"
    if age is not None and age >= AGE_LIMIT:
        return "not_eligible", f"aged {AGE_LIMIT} or older"
    if snapshot.not_t1d_reason and not _has_only_unverified_type1(snapshot):
        return "not_eligible", snapshot.not_t1d_reason
    if stay := snapshot.current_stay:
        return "in_hospital", f"in hospital since {formatting.format_date(stay.event_date, snapshot.as_of)}"
    if missing := list_missing_essentials(snapshot):
        reasons = [f"no {name}" for name in missing if name != "DKA history"]
        if snapshot.dka_unknown_reason:
            reasons.append(f"the DKA history is unknown ({snapshot.dka_unknown_reason})")
        return "insufficient_data", "; ".join(reasons)
    return "assessed", None


def list_missing_essentials(snapshot: PatientSnapshot) -> list[str]:
    age = snapshot.age
    essentials = {
        "usable birth date": age is not None and age >= 0,
        "confirmed type 1 diagnosis" if _has_only_unverified_type1(snapshot) else "dated diagnosis": (
            snapshot.onset is not None
        ),
        "usable HbA1c": bool(snapshot.hba1c),
        "DKA history": not snapshot.dka_unknown_reason,
    }
    return [name for name, present in essentials.items() if not present]


def _has_only_unverified_type1(snapshot: PatientSnapshot) -> bool:
    categories = (ExclusionReason.UNVERIFIED_DIAGNOSIS, ExclusionReason.MODIFIER_EXTENSION)
    return snapshot.diagnoses.keys().isdisjoint(("t1d", "type2", "other_diabetes")) and any(
        record.concept == "t1d" and record.category in categories for record in snapshot.excluded_records
    )
