"""Export a cohort patient by patient, with the same searches as the hook."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from fhir_mapping.client import rest
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.operation_outcomes import REFUSAL_STATUSES, AccessRefusedError, describe_fetch_error
from fhir_mapping.client.paging import WithheldError, search_pages
from fhir_mapping.client.search import IncompleteChartError, fetch_complete_chart
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.client.threads import map_in_threads
from fhir_mapping.errors import SourceError
from fhir_mapping.export.change_search import read_server_time
from fhir_mapping.export.directory import ExportDirectory
from fhir_mapping.inputs import BEST_EFFORT_TYPES, Query
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from fhir_mapping.parsing.references import get_target_id
from fhir_mapping.progress import Progress

CHARTS_PER_PART = 25  # an interruption loses at most one part
CHART_TIMEOUT_SECONDS = 900
_LIST_TIMEOUT_SECONDS = 3600


class PatientListUnavailableError(SourceError):
    """The server cannot list the cohort's patients."""


class _MemberReference(msgspec.Struct):
    reference: str = ""


class _GroupMember(msgspec.Struct):
    entity: _MemberReference
    inactive: bool = False


def get_input_name(query: Query) -> str:
    """Return the name under which a refusal of `query` is reported: its type, or its key if the type is still read."""
    return query.key if query.is_best_effort and query.resource_type not in BEST_EFFORT_TYPES else query.resource_type


@dataclass(slots=True)
class PatientExport:
    client: FhirClient
    directory: ExportDirectory
    queries: Sequence[Query]
    mapper: Mapper
    workers: int
    progress: Progress
    deleted_statuses: tuple[int, ...] = (410,)  # of a Patient read, for which the patient is skipped
    records_server_time: bool = False  # costs one request, and lets the next export be incremental

    def run(self) -> None:
        patient_ids = self.directory.draft.patients or self._start_export()
        names = self.save_charts("charts", patient_ids)
        if not (exported_ids := self.read_patient_ids(names)):
            raise SourceError("every one of the patients has been deleted")
        deleted_count = len(set(patient_ids) - exported_ids)
        messages = [f"{deleted_count:,} of the listed patients have been deleted"] if deleted_count else []
        self.directory.replace_messages(messages)
        self.directory.finish({name: name for name in names}, len(exported_ids))

    def save_charts(self, prefix: str, patient_ids: Sequence[str]) -> list[str]:
        """Fetch `self.queries` for each patient into draft parts, skipping those that exist; return their names."""
        return self._save_parts(prefix, patient_ids, self._fetch_chart)

    def save_searches(self, query: Query, patient_ids: Sequence[str]) -> list[str]:
        """Like `save_charts`, for one search and without following `Patient.link`."""
        return self._save_parts(query.key, patient_ids, partial(self._run_search, query))

    def _run_search(self, query: Query, patient_id: str) -> bytes:
        try:
            pages = search_pages(
                self.client, query.build_url(escape_id(patient_id)), Deadline.after(CHART_TIMEOUT_SECONDS)
            )
        except FetchError as error:
            raise self._build_chart_error(patient_id, {query.key: error}) from None
        return rest.encode_ndjson(pages)

    def _save_parts(self, prefix: str, patient_ids: Sequence[str], fetch: Callable[[str], bytes]) -> list[str]:
        names: list[str] = []
        for start in range(0, len(patient_ids), CHARTS_PER_PART):
            names.append(name := f"{prefix}.{len(names) + 1:05}.ndjson")
            if self.directory.get_part_path(name).exists():
                continue
            charts = map_in_threads(fetch, patient_ids[start : start + CHARTS_PER_PART], self.workers)
            with self.directory.open_part(name) as part:
                for done_count, chart in enumerate(charts, start + 1):
                    part.write(chart)
                    self.progress("Reading charts", done_count, len(patient_ids))
        return names

    def read_patient_ids(self, part_names: Sequence[str]) -> set[str]:
        patient_ids: set[str] = set()
        for name in part_names:
            with self.directory.get_part_path(name).open("rb") as lines:
                documents = (read_document(line) for line in lines if b'"Patient"' in line)
                resources = (document.resources[0] for document in documents if document.resource_type == "Patient")
                patient_ids.update(str(resource.id) for resource in resources)
        return patient_ids

    def list_cohort(self) -> list[str]:
        """Return the ids of the request's patients, sorted."""
        request = self.directory.draft.request
        try:
            patient_ids = request.patients or (
                self._list_group_members(request.group) if request.group else self._list_all_patients()
            )
        except FetchError as error:
            advice = "" if request.group else "; name them with --group or --patients"
            raise PatientListUnavailableError(
                f"the patients cannot be listed: {describe_fetch_error(error)}{advice}"
            ) from None
        if not patient_ids:
            raise PatientListUnavailableError("the server lists no patients to export")
        return sorted(set(patient_ids))

    def _start_export(self) -> list[str]:
        self.progress("Listing the patients", 0, None)
        patient_ids = self.list_cohort()
        self.directory.reset_draft()
        self.directory.draft.patients = patient_ids
        if self.records_server_time:
            self.directory.draft.server_time = read_server_time(self.client, patient_ids[0])
        self.directory.save()
        return patient_ids

    def _list_all_patients(self) -> list[str]:
        pages = search_pages(self.client, "Patient?_elements=id", Deadline.after(_LIST_TIMEOUT_SECONDS))
        return [str(item.id) for page in pages for item in page.document.resources if item.resource_type == "Patient"]

    def _list_group_members(self, group_id: str) -> list[str]:
        group = rest.read_resource(self.client, "Group", group_id, Deadline.after(_LIST_TIMEOUT_SECONDS))
        patient_ids = []
        for member in _parse_active_members(group):
            patient_id = get_target_id(member.entity.reference, "Patient")
            if not patient_id or not self.client.owns_url(self.client.resolve_url(member.entity.reference)):
                raise FetchError("a member of the Group is not a Patient of this server")
            patient_ids.append(patient_id)
        return patient_ids

    def _fetch_chart(self, patient_id: str) -> bytes:
        # If only some charts had a best-effort search, the others would seem to have no such records.
        queries = [replace(query, is_best_effort=False) for query in self.queries]
        try:
            deadline = Deadline.after(CHART_TIMEOUT_SECONDS)
            chart = fetch_complete_chart(patient_id, queries, self.mapper, deadline=deadline, client=self.client)
        except IncompleteChartError as error:
            if (patient_error := error.missing.get("patient")) and patient_error.status in self.deleted_statuses:
                return b""
            raise self._build_chart_error(patient_id, error.missing) from None
        return rest.encode_ndjson(chart.pages)

    def _build_chart_error(self, patient_id: str, missing: Mapping[str, FetchError]) -> SourceError:
        key, reason = next(iter(missing.items()))
        message = f"the chart of {patient_id!r} is incomplete; {key}: {describe_fetch_error(reason)}"
        types = [get_input_name(query) for query in self.queries if {query.key, f"linked {query.key}"} & missing.keys()]
        is_refused = all(
            error.status in REFUSAL_STATUSES or isinstance(error, WithheldError) for error in missing.values()
        )
        return AccessRefusedError(message, types) if types and is_refused else SourceError(message)


def _parse_active_members(group: dict[str, Any]) -> list[_GroupMember]:
    try:
        return [
            member for member in msgspec.convert(group.get("member", []), list[_GroupMember]) if not member.inactive
        ]
    except msgspec.ValidationError:
        raise FetchError("the Group's members cannot be read") from None
