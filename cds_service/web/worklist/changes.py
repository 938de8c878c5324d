"""Describe what is new in a child's row since the run that it is compared with."""

from datetime import date

from cds_service.workflows.rank.rows import OutreachRow
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from models.formatting import format_hba1c_level


def describe_change(row: OutreachRow, previous: OutreachRow | None, unit: Hba1cUnit) -> str:
    """The text lists new records. It does not claim that they account for the whole change in risk."""
    if previous is None:
        return "no earlier details saved"
    changes = []
    if (difference := (row.dka_episodes or 0) - (previous.dka_episodes or 0)) != 0:
        changes.append("new DKA admission" if difference > 0 else "an admission is no longer counted")
    if set(row.possible_dka) - set(previous.possible_dka):
        changes.append("new possible DKA")
    if row.hba1c is not None and (row.hba1c, row.hba1c_date) != (previous.hba1c, previous.hba1c_date):
        earlier_level = previous.hba1c and format_hba1c_level(previous.hba1c, unit, previous.hba1c_bound)
        changes.append(f"new HbA1c, was {earlier_level}" if earlier_level else "first HbA1c")
    if row.last_visit and row.last_visit > (previous.last_visit or previous.last_seen or date.min):
        changes.append("new clinic visit")
    previous_codes = {flag.code for flag in previous.care_flags}
    changes += [f"new flag: {flag.label}" for flag in row.care_flags if flag.code not in previous_codes]
    return "; ".join(changes) or "no new admission, HbA1c or visit"
