"""Handle DKA records whose dates contradict each other, so that a mistyped date does not hide an admission."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta

from msgspec.structs import replace

from fhir_mapping.clinical.facts import STAY_KINDS, UNDATED, Diagnosis, EncounterEvent
from fhir_mapping.mapping.records import ConditionRecord, EncounterRecord

# Two dates of one event that are further apart than this differ in the year.
_MAX_DATE_SPREAD = timedelta(days=330)
# A diagnosis that is dated this close to a stay refers to it.
_MAX_DAYS_FROM_STAY = timedelta(days=7)
# No patient is assessed after this age, so a later date would hide the record on every as-of date.
_MAX_AGE = timedelta(days=22 * 366)


def link_misdated_stay(
    condition: ConditionRecord, encounter_records: Sequence[EncounterRecord], birth_date: date
) -> ConditionRecord:
    """Link `condition` to a stay with the same impossible date. Undated, it would pass as a restatement."""
    own_date = condition.onset[0] if condition.onset else condition.recorded_date
    if condition.encounter or not own_date or not (own_date < birth_date or _exceeds_max_age(own_date, birth_date)):
        return condition
    for record in encounter_records:
        if record.kind not in STAY_KINDS or record.start is None:
            continue
        if record.start - _MAX_DAYS_FROM_STAY <= own_date <= (record.end or record.start) + _MAX_DAYS_FROM_STAY:
            return replace(condition, encounter=record.source)
    return condition


def drop_impossible_dates(
    condition: ConditionRecord, encounters: Mapping[str, EncounterEvent], birth_date: date
) -> ConditionRecord:
    """Return `condition` without the dates that precede birth, or that lie long after the event's other dates."""
    onset, recorded, abatement = condition.onset, condition.recorded_date, condition.abatement_date
    if recorded and recorded < birth_date:
        recorded = None
    if abatement and abatement <= birth_date:
        abatement = None
    encounter = encounters.get(condition.encounter or "")
    upper_bound = min(filter(None, (recorded, encounter.last_possible_date if encounter else None)), default=None)
    if onset and upper_bound and onset[0] - upper_bound > _MAX_DATE_SPREAD:
        onset = None
    if recorded and encounter and encounter.may_hold_dka and not condition.is_recurrence:
        if recorded - encounter.last_possible_date > _MAX_DATE_SPREAD:
            recorded = None
    elif recorded and _exceeds_max_age(recorded, birth_date):
        other_date = encounter.event_date if encounter else onset and onset[1]
        if other_date is None or recorded - other_date > _MAX_DATE_SPREAD:
            recorded = None
    if onset and not (recorded or encounter) and _exceeds_max_age(onset[0], birth_date):
        onset = None
    return replace(condition, onset=onset, recorded_date=recorded, abatement_date=abatement)


def is_stay_misdated(condition: ConditionRecord, own_date: date, stay: EncounterEvent, birth_date: date) -> bool:
    """Return whether `stay` starts so long after the Condition's `own_date` that its year may be wrong."""
    if stay.event_date - own_date <= _MAX_DATE_SPREAD:
        return False
    # An old diagnosis is also carried forward to later stays, but then it is resolved or on the problem list.
    is_old = condition.is_resolved or condition.is_problem or condition.abatement_date
    return not is_old or _exceeds_max_age(stay.event_date, birth_date)


def build_misdated_stay_evidence(source: str, stay_source: str, event_date: date) -> Diagnosis:
    """Return evidence that makes the history unknown from `event_date` until the stay's recorded start."""
    qualifier = f"its dates conflict with those of {stay_source}"
    return Diagnosis(event_date, event_date, source, "suspected_dka", stay_source, qualifier=qualifier)


def _exceeds_max_age(event_date: date, birth_date: date) -> bool:
    return birth_date != UNDATED and event_date - birth_date > _MAX_AGE
