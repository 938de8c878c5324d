"""Select the latest version of each resource, identified by its server, type and id."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime
from itertools import chain, product
from typing import TypeVar

from msgspec import structs

from fhir_mapping.mapping.record_columns import PatientIdentity, RecordColumns
from fhir_mapping.mapping.records import SHARED_OWNER, MappedRecord
from fhir_mapping.parsing.references import parse_owner

V = TypeVar("V", MappedRecord, PatientIdentity)

#: By owner key, the sources that a later version deleted or assigned to another owner.
Superseded = Mapping[str, set[str]]


def keep_latest_versions(chart: RecordColumns) -> RecordColumns:
    """`chart` holds one patient's records from one server."""
    if not (repeated := _find_repeated(chart.sources)):
        return chart
    copies, latest = chart.split("", repeated)
    for record in select_latest_records(copies):
        latest.add(record.source, record.version, record.updated, record.parts)
    return latest


def remove_superseded(charts: Mapping[str, RecordColumns]) -> dict[str, RecordColumns]:
    """Remove from each owner's chart the records that a version under another owner replaces."""
    repeated = _find_repeated(list(chain.from_iterable(set(chart.sources) for chart in charts.values())))
    copies = (record for key, chart in charts.items() if repeated for record in chart.split(key, repeated)[0])
    return drop_sources(charts, find_superseded(copies))


def drop_sources(charts: Mapping[str, RecordColumns], superseded: Superseded) -> dict[str, RecordColumns]:
    return {key: chart.split(key, superseded[key])[1] if key in superseded else chart for key, chart in charts.items()}


def _find_repeated(sources: Sequence[str]) -> set[str]:
    if len(set(sources)) == len(sources):
        return set()
    return {source for source, count in Counter(sources).items() if count > 1}


def find_superseded(records: Iterable[MappedRecord]) -> Superseded:
    copies: dict[str, dict[str, list[MappedRecord]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        # PatientIndex and MedicationIndex select the versions of these.
        if not record.source.startswith("Patient/") and parse_owner(record.owner).id != SHARED_OWNER:
            copies[record.source][record.owner].append(record)
    pairs_by_owners = defaultdict(list)
    for copies_by_owner in copies.values():
        latest = [_select_latest(owner_copies) for owner_copies in copies_by_owner.values()]
        # Only the newest copies are compared with the rest, since files may reuse one id for every patient.
        for newer, older in product(_select_newest_per_server(latest), latest):
            if _is_later_on_same_server(newer, older):
                pairs_by_owners[newer.owner, older.owner].append((newer, older))
    superseded: dict[str, set[str]] = defaultdict(set)
    for owner_keys, pairs in pairs_by_owners.items():
        # An empty owner is a deletion, or a subject that was added or removed. Between two patients, one pair of
        # different resources shows that their records are from different servers.
        has_empty_owner = not all(owner.id or owner.token for owner in map(parse_owner, owner_keys))
        if has_empty_owner or all(_may_be_reassigned(*pair) for pair in pairs):
            superseded[owner_keys[1]].update(older.source for _, older in pairs)
    return dict(superseded)


def _select_newest_per_server(copies: list[MappedRecord]) -> list[MappedRecord]:
    copies_by_server = defaultdict(list)
    for copy in copies:
        copies_by_server[parse_owner(copy.owner).source_server].append(copy)
    newest = [copy for server_copies in copies_by_server.values() for copy in select_newest(server_copies)]
    return [] if len(copies_by_server) == 1 and len(newest) == len(copies) else newest


def _is_later_on_same_server(newer: MappedRecord, older: MappedRecord) -> bool:
    servers = {parse_owner(record.owner).source_server for record in (newer, older)}
    return len(servers - {""}) <= 1 and older not in select_newest([newer, older])


def _may_be_reassigned(newer: MappedRecord, older: MappedRecord) -> bool:
    """Reassigning a record to another patient changes its version, and keeps its date and its code or class."""
    is_same_version = newer.version is not None and str(newer.version) == str(older.version)
    return not is_same_version and _get_signature(newer) == _get_signature(older)


def _get_signature(record: MappedRecord) -> list[object]:
    field_names = ("concept", "classification", "kind", "code")
    codes = (getattr(part, name, None) for part in record.parts[:1] for name in field_names)
    return [_get_first_date(record), *codes]


def _get_first_date(record: MappedRecord) -> date | None:
    values = (value for part in record.parts for value in structs.astuple(part))
    dates = (value[0] if isinstance(value, tuple) and value else value for value in values)
    return next((value for value in dates if isinstance(value, date)), None)


def select_latest_records(records: Iterable[MappedRecord]) -> list[MappedRecord]:
    copies_by_source = defaultdict(list)
    for record in records:
        copies_by_source[record.source].append(record)
    return [_select_latest(copies) for copies in copies_by_source.values()]


def _select_latest(copies: list[MappedRecord]) -> MappedRecord:
    if copies.count(copies[0]) == len(copies):
        return copies[0]
    # The content settles a tie, so that order never does, and there a withdrawn copy wins.
    return max(select_newest(copies), key=lambda copy: (is_withdrawn(copy), repr(copy)))


def select_newest(copies: Sequence[V]) -> list[V]:
    """Return the copies that tie for the latest version."""
    # A versionId is opaque, so its number leads only where every copy has one.
    numbers = [_parse_version(copy.version) for copy in copies]
    is_numbered = all(numbers)
    keys = [
        (is_numbered and number, _parse_timestamp(copy.updated), number)
        for copy, number in zip(copies, numbers, strict=True)
    ]
    max_key = max(keys)
    return [copy for copy, key in zip(copies, keys, strict=True) if key == max_key]


def _parse_version(version: str | int | None) -> int:
    text = str(version)
    return int(text) if text.isdecimal() and len(text) < 30 else 0


def _parse_timestamp(last_updated: str | None) -> float:
    try:
        timestamp = datetime.fromisoformat(last_updated or "")
    except ValueError:
        return float("-inf")
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def is_withdrawn(record: MappedRecord) -> bool:
    return all(getattr(part, "withdrawn", False) or getattr(part, "is_refuted", False) for part in record.parts)
