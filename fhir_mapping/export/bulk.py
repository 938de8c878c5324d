"""Export a cohort through the FHIR Bulk Data API."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from fhir_mapping.client import server_urls
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.medications import fetch_medication, get_medication_ids
from fhir_mapping.client.operation_outcomes import describe_fetch_error
from fhir_mapping.client.rest import encode_ndjson
from fhir_mapping.client.threads import map_in_threads
from fhir_mapping.errors import SourceError
from fhir_mapping.export.bulk_files import BulkFiles, require_trust
from fhir_mapping.export.bulk_job import (
    REQUEST_TIMEOUT_SECONDS,
    BulkManifest,
    JobLostError,
    PartialExportError,
    await_manifest,
    delete_job,
    start_job,
)
from fhir_mapping.export.directory import MESSAGES_FILE_NAME, ExportDirectory
from fhir_mapping.export.patient_export import PatientExport
from fhir_mapping.export.record_index import read_records
from fhir_mapping.inputs import REQUIRED_TYPES, Query
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.mapping.patients import get_linked_patient_references
from fhir_mapping.parsing.references import get_target_id
from fhir_mapping.parsing.resources import Patient, Resource
from fhir_mapping.parsing.withheld import describe_failure, find_withheld
from fhir_mapping.progress import Progress

_EXPIRED_LINK_STATUSES = frozenset({400, 401, 403, 404, 410})  # file stores' responses to an expired link
_MEDICATIONS_PART = "medications"
_WAIT_STEP = "Waiting for the server to prepare the export"
_LONG_DELAY_SECONDS = 60


class _MissingTypesError(JobLostError):
    """The job reported success, but exported no records of a required type."""


@dataclass(slots=True)
class BulkExport:
    client: FhirClient
    directory: ExportDirectory
    queries: Sequence[Query]
    mapper: Mapper
    workers: int
    max_poll_interval: float | None
    progress: Progress
    _deleted_keys: set[tuple[str, str]] = field(default_factory=set)  # as the last manifest lists them

    def __post_init__(self) -> None:
        # Epic's jobs and files lie beside its FHIR base, not under it.
        self.client = self.client.with_trusted_urls([server_urls.get_origin(self.client.base_url)])

    def run(self) -> None:
        types = self._run_job()
        patient_ids = self._read_ids(types, "Patient")
        self._add_omitted_types(types, patient_ids)
        self._add_medications(types)
        patient_ids |= self._add_linked_patients(types, patient_ids)
        self.directory.finish(_build_file_names(types), len(patient_ids))
        delete_job(self.client, self._get_status_url())

    def fetch_changes(self, since: str, member_ids: Collection[str]) -> tuple[list[str], set[tuple[str, str]]]:
        """Return the parts with the records changed after `since`, and the type and id of each deleted record.

        The parts hold every record of the types that the job omits, since those are fetched by search.
        """
        types = self._download_files(self._start_job(since))
        self._discard_job()
        self._add_omitted_types(types, set(member_ids))
        self._add_medications(types)
        return list(types), self._deleted_keys

    def fetch_member_ids(self) -> set[str]:
        """List the cohort with a job for Patients alone, for a client that may not read the Group."""
        uses_filters = self.directory.draft.uses_filters
        job = replace(self, queries=[query for query in self.queries if query.resource_type == "Patient"])
        member_ids = self._read_ids(job._download_files(job._start_job()), "Patient")
        self._discard_job()
        self.directory.draft.uses_filters = uses_filters
        return member_ids

    def delete_abandoned_job(self) -> None:
        """Delete a discarded draft's job: a server that runs one job per client answers 429 while it exists."""
        if not (status_url := self.directory.abandoned_status_url):
            return
        if error := delete_job(self.client, status_url, REQUEST_TIMEOUT_SECONDS):
            self.progress(f"The previous export job could not be deleted: {describe_fetch_error(error)}", 0, None)
        else:
            self.directory.clear_abandoned_job()

    def _run_job(self) -> dict[str, str]:
        """Return the type of each downloaded part."""
        try:
            types = self._download_files(self._resume_job() or self._start_job())
            self._check_absent_types(types)
        except JobLostError as error:
            self._discard_job()
            # SMART's reference server accepts a `_typeFilter` that it cannot evaluate, and truncates the export there.
            if not (isinstance(error, _MissingTypesError) and self.directory.draft.uses_filters):
                raise
            self.directory.draft.uses_filters = False
            self.directory.save()
            self.progress("Retrying without _typeFilter, because the export lacks required types", 0, None)
            return self._run_job()
        return types

    def _discard_job(self) -> None:
        delete_job(self.client, self._get_status_url())
        self.directory.draft.status_url = None
        self.directory.save()

    def _resume_job(self) -> BulkManifest | None:
        try:
            return self._await_manifest() if self.directory.draft.status_url else None
        except JobLostError:
            self._discard_job()
            return None

    def _start_job(self, since: str | None = None) -> BulkManifest:
        draft = self.directory.draft
        job = start_job(self.client, draft.request.group, self.queries, use_filters=draft.uses_filters, since=since)
        self.directory.reset_draft()
        draft = self.directory.draft
        draft.status_url, draft.omitted_types, draft.uses_filters = job.status_url, job.omitted_types, job.uses_filters
        self.directory.save()
        return self._await_manifest()

    def _get_status_url(self) -> str:
        return self.directory.draft.status_url or ""

    def _await_manifest(self) -> BulkManifest:
        require_trust(self.client, self._get_status_url())
        self.progress(_WAIT_STEP, 0, None)
        return await_manifest(self.client, self._get_status_url(), self.max_poll_interval, self._report_wait)

    def _report_wait(self, delay: float) -> None:
        self.directory.record_poll()
        if delay > _LONG_DELAY_SECONDS:
            self.progress(f"{_WAIT_STEP} (Retry-After {delay:,.0f} s)", 0, None)

    def _get_job_types(self) -> list[str]:
        types = dict.fromkeys(query.resource_type for query in self.queries)
        return [name for name in types if name not in self.directory.draft.omitted_types]

    def _download_files(self, manifest: BulkManifest) -> dict[str, str]:
        """Return the type of each part. Expired links are renewed as long as each renewal downloads more files."""
        previous_missing_count = None
        while True:
            self.directory.draft.server_time = manifest.transaction_time
            files = BulkFiles(self.client, manifest, self._get_job_types())
            try:
                return self._save_files(files)
            except FetchError as error:
                missing_count = sum(not self.directory.get_part_path(name).exists() for name in files.get_parts())
                if error.status not in _EXPIRED_LINK_STATUSES or (
                    previous_missing_count is not None and missing_count >= previous_missing_count
                ):
                    error_type = JobLostError if error.status in (404, 410) else SourceError
                    raise error_type(
                        f"a file of the export cannot be downloaded: {describe_fetch_error(error)}"
                    ) from None
                previous_missing_count, manifest = missing_count, self._await_manifest()

    def _save_files(self, files: BulkFiles) -> dict[str, str]:
        messages = files.fetch_issues()
        self.directory.replace_messages(f"{item.severity} {item.code} {item.text!r}" for item in messages)
        job_types, accepted = self._get_job_types(), self.client.accepted_withheld
        if failures := [issue for issue in messages if describe_failure([issue], job_types, accepted)]:
            is_withheld = find_withheld(failures, job_types, accepted)
            reason = describe_failure(failures, job_types, accepted) if is_withheld else ""
            message = f"the server's export is partial: {reason or repr(failures[0].text[:300])}"
            named_types = [[name for name in job_types if re.search(rf"\b{name}\b", item.text)] for item in failures]
            raise PartialExportError(
                f"{message}; see its errors ({len(failures):,}) in {self.directory.path / MESSAGES_FILE_NAME}",
                sorted(set(chain(*named_types))) if all(named_types) else (),
            )
        deleted, parts = files.fetch_deletions(), files.get_parts()
        self._deleted_keys = deleted
        missing_parts = [name for name in parts if not self.directory.get_part_path(name).exists()]
        saved = map_in_threads(
            lambda name: files.save_part(parts[name], self.directory, name, deleted), missing_parts, self.workers
        )
        for done_count, _ in enumerate(saved, len(parts) - len(missing_parts) + 1):
            self.progress("Downloading", done_count, len(parts))
        return {name: file.type for name, file in parts.items()}

    def _check_absent_types(self, types: dict[str, str]) -> None:
        """Raise if a required type is absent, and report others: a server may silently omit a forbidden type."""
        absent_types = [name for name in self._get_job_types() if next(self._read_resources(types, name), None) is None]
        if required_types := [name for name in absent_types if name in REQUIRED_TYPES]:
            raise _MissingTypesError(
                f"the server's export holds no {' or '.join(required_types)}, even without _typeFilter;"
                " check the Group's members and the client's scopes"
            )
        if absent_types:
            self.directory.add_message(
                f"No records of {', '.join(absent_types)}: the server holds none, or does not permit them"
            )

    def _read_resources(self, types: dict[str, str], resource_type: str) -> Iterator[Resource]:
        paths = (self.directory.get_part_path(name) for name in types if types[name] == resource_type)
        return (record.resource for record in read_records(paths) if record.resource)

    def _read_ids(self, types: dict[str, str], resource_type: str) -> set[str]:
        return {str(item.id) for item in self._read_resources(types, resource_type)}

    def _add_omitted_types(self, types: dict[str, str], patient_ids: set[str]) -> None:
        """Search, patient by patient, for the types that the server refused in `_type`."""
        queries = [query for query in self.queries if query.resource_type in self.directory.draft.omitted_types]
        patient_export = PatientExport(self.client, self.directory, queries, self.mapper, self.workers, self.progress)
        for query in queries:
            types |= dict.fromkeys(patient_export.save_searches(query, sorted(patient_ids)), query.resource_type)

    def _add_linked_patients(self, types: dict[str, str], patient_ids: set[str]) -> set[str]:
        """Fetch the charts of Patients that `Patient.link` names and the job did not export; return their ids."""
        patients = (resource for resource in self._read_resources(types, "Patient") if isinstance(resource, Patient))
        references = (reference for patient in patients for reference in get_linked_patient_references(patient))
        local_references = (
            reference for reference in references if self.client.owns_url(self.client.resolve_url(reference))
        )
        linked_ids = {linked_id for reference in local_references if (linked_id := get_target_id(reference, "Patient"))}
        patient_export = PatientExport(
            self.client, self.directory, self.queries, self.mapper, self.workers, self.progress, (404, 410)
        )
        names = patient_export.save_charts(f"linked-{len(self.queries)}", sorted(linked_ids - patient_ids))
        types |= dict.fromkeys(names, "linked")
        fetched_ids = patient_export.read_patient_ids(names)
        if missing_ids := linked_ids - patient_ids - fetched_ids:
            self.directory.add_message(f"Linked Patients not found: {len(missing_ids):,}")
        return fetched_ids

    def _add_medications(self, types: dict[str, str]) -> None:
        requests = self._read_resources(types, "MedicationRequest")
        references = {
            reference for request in requests for reference in self.mapper.find_missing_medications([request])
        }
        exported = self._read_ids(types, "Medication")
        if not (missing_ids := sorted(get_medication_ids(self.client, references) - exported)):
            return
        with self.directory.open_part(_MEDICATIONS_PART) as part:
            for done_count, ndjson in enumerate(
                map_in_threads(self._fetch_medication, missing_ids, self.workers * 4), 1
            ):
                part.write(ndjson)
                self.progress("Reading medications", done_count, len(missing_ids))
        types[_MEDICATIONS_PART] = "Medication"
        if absent_count := len(set(missing_ids) - self._read_ids(types, "Medication")):
            self.directory.add_message(
                f"Medications not found: {absent_count:,}. Prescriptions that rely on them are excluded"
            )

    def _fetch_medication(self, medication_id: str) -> bytes:
        try:
            return encode_ndjson(fetch_medication(self.client, medication_id, Deadline.after(REQUEST_TIMEOUT_SECONDS)))
        except FetchError as error:
            raise SourceError(
                f"a Medication that a prescription names cannot be read: {describe_fetch_error(error)}"
            ) from None


def _build_file_names(types: dict[str, str]) -> dict[str, str]:
    counts: Counter[str] = Counter()
    names = {}
    for part, resource_type in types.items():
        counts[resource_type] += 1
        names[part] = f"{resource_type}.{counts[resource_type]:03}.ndjson"
    return names
