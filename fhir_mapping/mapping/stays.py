"""Resolve one patient's Encounters against each other: `partOf`, and stays with no end date."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta

from fhir_mapping.clinical.facts import STAY_KINDS, UNATTENDED_KINDS, EncounterEvent
from fhir_mapping.mapping.records import EncounterRecord

# In days after the start, for a stay with no end: the assumed end, and the latest end if finished and if open.
_ASSUMED_DAYS = {"emergency": (0, 1, 1), "observation": (1, 3, 3)}
_ASSUMED_INPATIENT_DAYS = (2, 7, 29)


def resolve_encounters(records: Sequence[EncounterRecord], birth_date: date) -> dict[str, EncounterEvent]:
    """Map the source of each dated Encounter to its fact. A sub-encounter of a stay maps to that stay.

    `records` must be sorted by start date.
    """
    by_source = {record.source: record for record in records}
    active = [record for record in records if not record.withdrawn]
    parents = {
        record.source: stay for record in active if record.parent and (stay := _find_parent_stay(record, by_source))
    }
    encounters = {}
    for record in active:
        start = record.start
        if start is None or start < birth_date or (record.source in parents and record.kind not in STAY_KINDS):
            continue
        end, latest_end = record.end or start, None
        if record.end is None and _may_be_stay(record):
            later_dates = (
                other.start - timedelta(1)
                for other in active
                if other.start and other.start > start and _is_attended(other) and not other.is_bedside
                if parents.get(other.source) != record.source
            )
            latest_end = min(_get_latest_end(record, start), next(later_dates, date.max))
            end = min(start + timedelta(_ASSUMED_DAYS.get(record.kind, _ASSUMED_INPATIENT_DAYS)[0]), latest_end)
        parent = by_source.get(record.parent or "")
        encounters[record.source] = EncounterEvent(
            start,
            start,
            record.source,
            record.kind,
            end,
            record.admitted,
            latest_end,
            is_open=latest_end is not None and not record.is_finished,
            may_start_earlier=record.may_start_earlier,
            has_unknown_parent=bool(record.parent) and (parent is None or parent.kind == "unknown"),
        )
    return {source: encounters[stay] for source, stay in parents.items() if stay in encounters} | encounters


def _find_parent_stay(record: EncounterRecord, by_source: Mapping[str, EncounterRecord]) -> str | None:
    """Return the outermost `partOf` ancestor that is a stay during which `contact` starts."""
    stay, ancestor, visited = None, record, {record.source}
    while ancestor.parent and ancestor.parent in by_source and ancestor.parent not in visited:
        ancestor = by_source[ancestor.parent]
        visited.add(ancestor.source)
        if ancestor.start and _may_be_stay(ancestor):
            end = ancestor.end or _get_latest_end(ancestor, ancestor.start)
            if record.start is None or ancestor.start <= record.start <= end:
                stay = ancestor.source
    return stay


def _get_latest_end(record: EncounterRecord, start: date) -> date:
    _, finished_days, open_days = _ASSUMED_DAYS.get(record.kind, _ASSUMED_INPATIENT_DAYS)
    return start + timedelta(finished_days if record.is_finished else open_days)


def _may_be_stay(record: EncounterRecord) -> bool:
    return record.admitted or record.kind in STAY_KINDS


def _is_attended(record: EncounterRecord) -> bool:
    return record.kind not in UNATTENDED_KINDS and record.kind != "unknown"
