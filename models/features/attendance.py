"""Last attendance. Training and outreach include only recently seen patients."""

from collections.abc import Sequence
from datetime import date

from fhir_mapping.clinical.facts import UNATTENDED_KINDS, EncounterEvent
from fhir_mapping.clinical.timeline import PatientSnapshot

RECENTLY_SEEN_DAYS = 548  # 18 months


def filter_attended(encounters: Sequence[EncounterEvent]) -> list[EncounterEvent]:
    """Exclude calls, letters and other encounters that the patient did not attend in person."""
    return [encounter for encounter in encounters if encounter.kind not in UNATTENDED_KINDS]


def get_last_seen_date(snapshot: PatientSnapshot) -> date | None:
    encounters = filter_attended(snapshot.encounters)
    return encounters[-1].event_date if encounters else None


def is_recently_seen(snapshot: PatientSnapshot) -> bool:
    last_seen_date = get_last_seen_date(snapshot)
    return last_seen_date is not None and (snapshot.as_of - last_seen_date).days <= RECENTLY_SEEN_DAYS
