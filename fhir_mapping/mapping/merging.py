"""Combine the records held under a patient's ids, identifiers and servers into one timeline."""

import logging
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, structs

from fhir_mapping.clinical.facts import (
    DKA_CONCEPTS,
    STAY_KINDS,
    UNDATED,
    Demographics,
    Diagnosis,
    ExcludedRecord,
    ExclusionReason,
    Fact,
)
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.assembly import assemble_timeline, index_medications
from fhir_mapping.mapping.patient_index import PatientIndex
from fhir_mapping.mapping.patients import decode_list
from fhir_mapping.mapping.record_columns import PatientIdentity, RecordColumns
from fhir_mapping.mapping.records import (
    SHARED_OWNER,
    CodeClassification,
    ConditionRecord,
    EncounterRecord,
    MappedRecord,
)
from fhir_mapping.mapping.versions import is_withdrawn, keep_latest_versions, select_latest_records
from fhir_mapping.parsing.references import IDENTIFIER_QUERY, list_tokens, parse_owner
from fhir_mapping.parsing.resources import Identifier

_MAX_LISTED_SOURCES = 3

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PatientGroup:
    """One patient, and the owner keys under which their records are held."""

    id: str
    survivor: PatientIdentity
    merged_ids: tuple[str, ...]
    owner_keys: list[str]
    is_survivor_absent: bool = False


@dataclass(frozen=True, slots=True)
class Ownership:
    groups: dict[str, PatientGroup]  # by patient id, sorted
    unowned_keys: list[str]  # owner keys that name no one patient
    absent_patient_ids: set[str]  # patients who have records and no Patient resource
    absent_keys: list[str]  # their owner keys


def group_owners(index: PatientIndex, owner_keys: Iterable[str]) -> Ownership:
    groups = {
        patient_id: PatientGroup(
            patient_id, survivor, index.merges.get(patient_id, ()), [], index.is_survivor_absent(patient_id)
        )
        for patient_id, survivor in sorted(index.survivors.items())
    }
    ownership = Ownership(groups, [], set(), [])
    for key in sorted(owner_keys):
        if (owner := parse_owner(key)).id == SHARED_OWNER:
            continue
        if (patient_id := index.resolve_owner(owner)) is None:
            ownership.unowned_keys.append(key)
        elif patient_id in groups:
            groups[patient_id].owner_keys.append(key)
        else:
            ownership.absent_patient_ids.add(patient_id)
            ownership.absent_keys.append(key)
    return ownership


def log_omitted_patients(index: PatientIndex, ownership: Ownership) -> None:
    if absent_ids := ownership.absent_patient_ids:
        _log.warning("Left out: the records of %d patients whose Patient is not in the files", len(absent_ids))
    if survivor_ids := set(index.missing_survivors.values()):
        _log.warning("No risk: %d patients merged into a Patient that is not in the files", len(survivor_ids))


def check_absent_subjects(
    ownership: Ownership, read_charts: Callable[[list[str]], Iterable[tuple[str, RecordColumns]]]
) -> None:
    """Raise SourceError for a DKA Condition whose subject is absent and whose Encounter is a listed patient's."""
    conditions = {
        (parse_owner(key).server, part.encounter): part.source
        for key, chart in read_charts(ownership.absent_keys)
        for record in select_latest_records(chart.to_records(key))
        for part in record.parts
        if type(part) is ConditionRecord and part.encounter and part.encounter not in chart.sources
        if not part.is_refuted and not DKA_CONCEPTS.isdisjoint(part.classification.diagnoses)
    }
    if not conditions:
        return
    for key, chart in read_charts([key for group in ownership.groups.values() for key in group.owner_keys]):
        server = parse_owner(key).server
        for source in chart.sources:
            if (condition := conditions.get((server, source))) and condition not in chart.sources:
                raise SourceError(
                    f"{condition} is a DKA diagnosis of {source}, but its `subject` is another Patient, who is not"
                    " among the records; correct the `subject`, or add that Patient and its `link`"
                )


def exclude_unowned(charts: Iterable[RecordColumns]) -> RecordColumns:
    """Return the records as excluded ones. Raise SourceError for a stay or diagnosis, which any patient may lack."""
    excluded, blocking_sources = RecordColumns(), set()
    for chart in charts:
        for record in select_latest_records(chart.to_records("")):
            if is_withdrawn(record):
                continue
            if _is_stay_or_diagnosis(record):
                blocking_sources.add(record.source)
            first = record.parts[0]
            event_date, available_date = (
                (first.event_date, first.available_date) if isinstance(first, Fact) else (UNDATED, UNDATED)
            )
            part = ExcludedRecord(
                event_date, available_date, record.source, "it names no patient", ExclusionReason.UNOWNED
            )
            excluded.add(record.source, None, None, [part])
    if blocking_sources:
        raise SourceError(
            f"{len(blocking_sources):,} stay or diagnosis record(s) belong to no patient"
            f" ({', '.join(sorted(blocking_sources)[:_MAX_LISTED_SOURCES])}): `subject` is missing, or does not match"
            " exactly one Patient; add the Patient with that identifier, or correct or remove the records"
        )
    return excluded


def _is_stay_or_diagnosis(record: MappedRecord) -> bool:
    if not record.source.startswith("Encounter/"):
        return record.source.startswith("Condition/")
    return any(
        not isinstance(part, EncounterRecord)
        or part.kind in STAY_KINDS
        or part.admitted
        or any(reason.diagnoses for reason in part.reasons)
        for part in record.parts
    )


class MedicationIndex:
    """Medications are shared between patients, but not between servers."""

    def __init__(self, records: Iterable[MappedRecord]) -> None:
        records_by_server = defaultdict(list)
        for record in records:
            records_by_server[parse_owner(record.owner).server].append(record)
        serverless = records_by_server.get("", [])
        self._by_server = {
            server: index_medications(select_latest_records([*server_records, *serverless]))
            for server, server_records in sorted(records_by_server.items())
        }

    def get_medications(self, servers: Iterable[str]) -> Mapping[str, CodeClassification]:
        tables = [self._by_server[server] for server in servers if server in self._by_server]
        return ChainMap(*(tables or self._by_server.values()))


def build_timeline(
    group: PatientGroup,
    charts: Mapping[str, RecordColumns],
    medications: MedicationIndex,
    excluded: RecordColumns | None = None,
) -> Timeline:
    """`charts` holds each of `group.owner_keys`."""
    charts_by_server: dict[str, RecordColumns] = defaultdict(RecordColumns)
    owners = {key: parse_owner(key) for key in group.owner_keys}
    default_server = group.survivor.server or max(owner.source_server for owner in owners.values())
    for key, owner in owners.items():
        charts_by_server[owner.source_server or default_server].extend(charts[key])
    servers = sorted(charts_by_server, key=lambda server: (server != default_server, server))
    chart = _join_servers({server: keep_latest_versions(charts_by_server[server]) for server in servers})
    _resolve_logical_references(chart)
    if len(owners) > 1 or group.merged_ids or group.id != group.survivor.id:
        _set_demographics(chart, group)
    if group.is_survivor_absent:
        source, qualifier = f"Patient/{group.survivor.id}", f"it was merged into {group.id}, who is not in the files"
        chart.parts.append(Diagnosis(UNDATED, UNDATED, source, "missing_diagnosis", qualifier=qualifier))
    if excluded:
        chart.extend(excluded)
    timeline = assemble_timeline(chart, medications.get_medications(servers))
    assert timeline
    return timeline


def _join_servers(charts_by_server: Mapping[str, RecordColumns]) -> RecordColumns:
    """Where a later server uses an id for a different record, prefix that source with the server."""
    (_, joined), *others = charts_by_server.items()
    for server, chart in others:
        parts_by_source = {record.source: record.parts for record in joined.to_records("")}
        repeated, _ = chart.split("", parts_by_source)
        duplicates = {record.source: record.parts for record in repeated}
        renamed: dict[str, str] = {}
        # A record that refers to a renamed one is no duplicate either.
        while differing := [
            source
            for source, parts in duplicates.items()
            if _replace_strings(parts, renamed) != parts_by_source[source]
        ]:
            for source in differing:
                renamed[source] = f"{server}/{source}"
                del duplicates[source]
        _, distinct = chart.split("", duplicates)
        distinct.sources = _replace_strings(distinct.sources, renamed)
        distinct.parts = _replace_strings(distinct.parts, renamed)
        distinct.identifiers = _replace_strings(distinct.identifiers, renamed)
        joined.extend(distinct)
    return joined


def _resolve_logical_references(chart: RecordColumns) -> None:
    if not chart.has_logical_references:
        return
    sources_by_reference, present_sources = defaultdict(set), set(chart.sources)
    for source, identifiers in chart.identifiers:
        if source in present_sources:
            resource_type = source.rsplit("/", 2)[-2]
            for token in list_tokens(decode_list(identifiers, Identifier)):
                sources_by_reference[f"{resource_type}{IDENTIFIER_QUERY}{token}"].add(source)
    resolved = {reference: min(sources) for reference, sources in sources_by_reference.items() if len(sources) == 1}
    chart.parts = _replace_strings(chart.parts, resolved)


def _replace_strings(value: Any, replacements: Mapping[str, str]) -> Any:
    """Replace at any depth, so that every reference field of every part type is covered."""
    if type(value) is str:
        return replacements.get(value, value)
    if type(value) in (list, tuple):
        return type(value)(_replace_strings(item, replacements) for item in value)
    if isinstance(value, Struct):
        return type(value)(*_replace_strings(structs.astuple(value), replacements))
    return value


def _set_demographics(chart: RecordColumns, group: PatientGroup) -> None:
    """Use the survivor's demographics, and fill missing fields from the merged Patients."""
    indexes = [index for index, part in enumerate(chart.parts) if type(part) is Demographics]
    patients: list[Any] = [chart.parts[index] for index in indexes]
    patients.sort(key=lambda patient: patient.id != group.survivor.id)
    fields: Sequence[Any] = [
        next((value for value in values if value is not None), None)
        for values in zip(*map(structs.astuple, patients), strict=True)
    ]
    merged = structs.replace(Demographics(*fields), id=group.id, merged_ids=group.merged_ids)
    for index in indexes:
        chart.parts[index] = merged
