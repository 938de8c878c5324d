"""Update a complete export with the changes since it was made, so that it equals a full export."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import BinaryIO

from fhir_mapping.errors import SourceError
from fhir_mapping.export.bulk import BulkExport
from fhir_mapping.export.change_search import ChangeSearch, IncrementalUnsupportedError, read_server_time
from fhir_mapping.export.directory import ExportCheckpoint, ExportDirectory
from fhir_mapping.export.patient_export import PatientExport, PatientListUnavailableError
from fhir_mapping.export.record_index import ExportRecord, RecordCatalogue, RecordIndex, read_records
from fhir_mapping.inputs import BEST_EFFORT_TYPES


@dataclass(slots=True)
class IncrementalExport:
    """A chart that is new to the export, or is known to differ from the server's, is fetched whole by search."""

    directory: ExportDirectory
    bulk: BulkExport
    patient_export: PatientExport
    checkpoint: ExportCheckpoint

    def run(self) -> None:
        self.directory.start_incremental_draft(self.checkpoint)
        self.directory.replace_messages(())
        self.patient_export.progress("Finding changes", 0, None)
        if self.checkpoint.method == "bulk":
            self._update_by_bulk_data()
        else:
            self._update_by_search()

    def _update_by_search(self) -> None:
        member_ids = set(self.patient_export.list_cohort())
        self.directory.draft.server_time = read_server_time(self.patient_export.client, min(member_ids))
        current = RecordCatalogue()
        index = RecordIndex(current.read_records(self.directory.files), self.patient_export.queries)
        held_ids = index.find_connected(member_ids) & index.links.keys()
        search = self._start_search(index, held_ids & member_ids)
        stale_ids = search.find_updated(held_ids, self.checkpoint.server_time)
        stale_ids |= search.find_miscounted(held_ids - stale_ids)
        self._publish_export(current, index, member_ids, stale_ids | (member_ids - held_ids))

    def _update_by_bulk_data(self) -> None:
        member_ids = self._list_bulk_members()
        parts, deleted_keys = self.bulk.fetch_changes(self.checkpoint.server_time, member_ids)
        paths = [self.directory.get_part_path(name) for name in parts]
        changed_keys = {record.key for record in read_records(paths)}
        outdated_keys, searched_types = changed_keys | deleted_keys, self.directory.draft.omitted_types
        exported_ids: set[str] = set()
        exported_types: set[str] = set()

        def is_current(record: ExportRecord) -> bool:
            exported_types.add(record.key[0])
            if record.key[0] == "Patient" and record.key not in deleted_keys:
                exported_ids.add(record.key[1])
            return record.key not in outdated_keys and record.key[0] not in searched_types

        current = RecordCatalogue()
        records = chain(current.read_records(self.directory.files, is_current), current.read_records(paths))
        index = RecordIndex(records, self.patient_export.queries)
        # A type that was withheld until now would have only its latest records.
        if new_types := {name for name, _ in changed_keys if name in BEST_EFFORT_TYPES} - exported_types:
            raise IncrementalUnsupportedError(f"the server has begun to export {', '.join(sorted(new_types))}")
        held_ids = member_ids & exported_ids
        # The job covers only members, so the Patients that they link to are fetched again.
        stale_ids = self._select_cohort(index, member_ids) - held_ids
        # A server need not list deletions. Counting them one patient at a time would cost more than a full job.
        if (search := self._start_search(index, held_ids)).supports_id_lists:
            stale_ids |= search.find_miscounted(held_ids)
        self._publish_export(current, index, member_ids, stale_ids)

    def _list_bulk_members(self) -> set[str]:
        with suppress(PatientListUnavailableError):
            return set(self.patient_export.list_cohort())
        return self.bulk.fetch_member_ids()

    def _start_search(self, index: RecordIndex, patient_ids: Collection[str]) -> ChangeSearch:
        export = self.patient_export
        return ChangeSearch(export.client, export.queries, index, patient_ids, export.workers)

    def _select_cohort(self, index: RecordIndex, member_ids: set[str]) -> set[str]:
        """Return the ids whose records a full export by the same method would hold."""
        if self.checkpoint.method == "crawl":
            return index.find_connected(member_ids)
        linked_ids = {linked_id for member_id in member_ids for linked_id in index.links.get(member_id, ())}
        return member_ids | index.find_connected(linked_ids - member_ids)

    def _publish_export(
        self, current: RecordCatalogue, index: RecordIndex, member_ids: set[str], stale_ids: set[str]
    ) -> None:
        """Publish the current records of the cohort, with the charts of `stale_ids` fetched again."""
        linked_export = replace(self.patient_export, deleted_statuses=(404, 410))
        parts = self.patient_export.save_charts("changed", sorted(stale_ids & member_ids))
        parts += linked_export.save_charts("changed-linked", sorted(stale_ids - member_ids))
        paths = [self.directory.get_part_path(name) for name in parts]
        for patient_id in stale_ids:
            index.links.pop(patient_id, None)
        fetched, fetched_keys = RecordCatalogue(), set()
        for record in fetched.read_records(paths):
            fetched_keys.add(record.key)
            index.add_links(record)
        # A chart includes those of its linked Patients.
        fetched_ids = stale_ids | {resource_id for name, resource_id in fetched_keys if name == "Patient"}
        cohort_ids = self._select_cohort(index, member_ids)
        lines = chain(
            current.select_lines(cohort_ids - fetched_ids, fetched_keys), fetched.select_lines(cohort_ids, ())
        )
        if not (patient_count := len(cohort_ids & index.links.keys())):
            raise SourceError("every one of the patients has been deleted")
        self.directory.finish(self._write_parts(lines), patient_count)

    def _write_parts(self, lines: Iterable[tuple[str, bytes]]) -> dict[str, str]:
        """Write one part per resource type; return the file name of each part."""
        files: dict[str, BinaryIO] = {}
        with ExitStack() as stack:
            for resource_type, line in lines:
                # The type comes from the server and becomes part of a file name.
                name = resource_type if resource_type.isascii() and resource_type.isalpha() else "other"
                if name not in files:
                    files[name] = stack.enter_context(self.directory.open_part(f"merged-{name}"))
                files[name].write(line)
        return {f"merged-{name}": f"{name}.001.ndjson" for name in files}
