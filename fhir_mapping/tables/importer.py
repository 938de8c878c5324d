"""Convert warehouse tables to an export directory, one batch of rows at a time."""

import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date, tzinfo
from graphlib import CycleError, TopologicalSorter
from itertools import compress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from fhir_mapping.atomic_writes import sync_to_disk
from fhir_mapping.errors import SourceError
from fhir_mapping.export.directory import ExportRequest, open_export_directory
from fhir_mapping.progress import Progress, ignore_progress
from fhir_mapping.tables.batches import EncodedColumn, ParsedBatch, ParsedCell, build_cell, join_columns
from fhir_mapping.tables.cells import CellParser
from fhir_mapping.tables.digest_index import DigestIndex, Digests
from fhir_mapping.tables.layout import BoundTable, bind_tables
from fhir_mapping.tables.reader_process import read_text_batches
from fhir_mapping.tables.resources import ResourceEncoder, build_fhir_id
from fhir_mapping.tables.schema import TABLES
from fhir_mapping.tables.site import TableSettings
from fhir_mapping.tables.suggestions import SettingsSuggestions
from fhir_mapping.temp_directory import create_temp_directory

# The same request for every import, so that an import replaces an earlier one but never a server's export.
_REQUEST = ExportRequest("tables", None, (), ())
_KEY_COLUMNS = {"patients": "patient_id", "encounters": "encounter_id"}
# pandas writes an integer column with missing values as floats, so that the id 203 becomes "203.0".
_FLOAT_ID = re.compile(r"(\d+)[.,]0")


@dataclass(frozen=True)
class ImportResult:
    row_counts: dict[str, int]  # by table, without duplicate rows
    notes: tuple[str, ...]  # what was not read, for the operator


def convert_tables(
    paths: Iterable[Path],
    out: Path,
    settings: TableSettings,
    *,
    today: date,
    zone: tzinfo | None = None,
    progress: Progress = ignore_progress,
) -> ImportResult:
    """Write NDJSON to `out`, which is new or an earlier import. After an error `out` is unchanged."""
    tables, notes = bind_tables(paths, settings)
    parent = out.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        with open_export_directory(out, _REQUEST, today=today):
            pass  # raises before the conversion if `out` cannot be replaced
    with create_temp_directory(out if out.exists() else parent, hidden=True) as temp_directory:
        converter = _TableConverter(temp_directory, SettingsSuggestions(settings), today, zone, progress)
        with _suspend_garbage_collection():
            for table in tables:
                converter.convert_table(table)
        converter.suggestions.raise_if_any()
        converter.check_merges()
        for table in tables:
            # A failed extract would otherwise read as a clinic with no DKA.
            if TABLES[table.name].required and not converter.row_counts[table.name]:
                raise SourceError(
                    f"{table.table.source} has a header and no rows, and the {table.name} table needs some"
                )
        with open_export_directory(out, _REQUEST, today=today, restart=True) as directory:
            names = {}
            for path in temp_directory.iterdir():
                sync_to_disk(path)
                path.replace(directory.get_part_path(path.name))
                names[path.name] = path.name
            directory.finish(names, converter.row_counts["patients"])
    row_counts = {table.name: converter.row_counts[table.name] for table in tables}
    return ImportResult(row_counts, (*notes, *converter.list_notes()))


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Rows form no cycles, and the collector would traverse each batch many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _TableConverter:
    def __init__(
        self, directory: Path, suggestions: SettingsSuggestions, today: date, zone: tzinfo | None, progress: Progress
    ) -> None:
        self._directory, self._today, self._zone, self._progress = directory, today, zone, progress
        self.suggestions = suggestions
        self.row_counts: Counter[str] = Counter()
        self._duplicate_counts: Counter[str] = Counter()
        self._absent_encounter_count = 0
        self._patient_ids: set[str] = set()
        self._merges: dict[str, tuple[str, str]] = {}  # by retired id, the surviving id and the cell's location
        self._row_digests: defaultdict[str, DigestIndex] = defaultdict(DigestIndex)  # by table, then row key

    def list_notes(self) -> list[str]:
        notes = [f"Duplicate rows skipped in {name}: {count:,}." for name, count in (+self._duplicate_counts).items()]
        if self._absent_encounter_count:
            notes.append(f"Diagnoses whose encounter_id is not in encounters: {self._absent_encounter_count:,}.")
        return notes

    def convert_table(self, table: BoundTable) -> None:
        parser = CellParser(table, self.suggestions, self._zone, self._today)
        encoder = ResourceEncoder(self._today, "end" in table.positions)
        with closing(read_text_batches(table)) as text_batches:
            for batch in parser.parse_batches(text_batches):
                # After an unrecognised value, parsing continues only to collect the other ones.
                if not self.suggestions.problems:
                    if table.name == "patients":
                        self._add_patients(batch)
                    else:
                        self._require_patients(batch)
                    if table.name == "diagnoses" and "encounter_id" in batch.columns:
                        self._resolve_encounters(batch)
                    self._append_resources(*encoder.encode_batch(*self._select_new_rows(batch)))
                self._progress("Importing rows", self.row_counts.total(), None)
        parser.reject_fractions()

    def check_merges(self) -> None:
        """Raise SourceError unless each chain of `merged_into` ends at a patient. Call this after the last table."""
        for survivor_id, location in self._merges.values():
            if survivor_id not in self._patient_ids:
                raise _build_absent_patient_error(location, survivor_id)
        try:
            TopologicalSorter({key: [survivor_id] for key, (survivor_id, _) in self._merges.items()}).prepare()
        except CycleError as error:
            survivor_id, location = self._merges[retired_id := error.args[1][0]]
            raise SourceError(
                f"{location}: the merge of patient {retired_id[:64]!r} into {survivor_id[:64]!r} is part of a cycle;"
                " leave the cell empty for the surviving record"
            ) from None

    def _add_patients(self, batch: ParsedBatch) -> None:
        """Record the ids and merges, and restore the integer ids in `merged_into` that were saved as floats."""
        self._patient_ids.update(patient_ids := batch.get_values("patient_id").to_list())
        survivors = batch.get_column("merged_into").to_list()
        for row, patient_id in enumerate(patient_ids):
            if patient_id.isdigit():
                survivors[row] = _restore_integer_id(survivors[row])
            if survivors[row].value not in (None, patient_id):
                self._merges[patient_id] = survivors[row].value, batch.describe_cell(row, "merged_into")
        batch.columns["merged_into"] = EncodedColumn(survivors, np.arange(len(survivors)))

    def _require_patients(self, batch: ParsedBatch) -> None:
        patient_ids = batch.get_values("patient_id")
        for index, patient_id in enumerate(patient_ids.dictionary):
            if patient_id not in self._patient_ids:
                location = batch.describe_cell(patient_ids.find_first_row(index), "patient_id")
                raise _build_absent_patient_error(location, patient_id)

    def _resolve_encounters(self, batch: ParsedBatch) -> None:
        """Count the absent encounters, after restoring the integer ids that were saved as floats."""

        def find_absent() -> list[int]:
            is_present, _ = self._row_digests["encounters"].find_values(_compute_digests(cell.json for cell in cells))
            return [index for index in np.flatnonzero(~is_present).tolist() if cells[index].value]

        column = batch.columns["encounter_id"]
        cells = list(column.dictionary)
        for index in find_absent():
            cells[index] = _restore_integer_id(cells[index])
        batch.columns["encounter_id"] = EncodedColumn(cells, column.indices)
        self._absent_encounter_count += int(np.isin(column.indices, find_absent()).sum())

    def _select_new_rows(self, batch: ParsedBatch) -> tuple[ParsedBatch, list[str]]:
        """Return the rows that repeat no earlier row, and their resource ids."""
        name = batch.table.name
        key_column = _KEY_COLUMNS.get(name, "row_id")
        # A row with no id is identified by its parsed values, so its id depends on neither position nor file format.
        keys = digests = _compute_row_digests(batch)
        ids = digests.astype(">u8").tobytes().hex(" ", 8).split()
        key_values = batch.get_values(key_column)
        if any(key_values.dictionary):
            local_ids = key_values.to_list()
            id_digests = _compute_digests(batch.get_json(key_column).dictionary)[key_values.indices]
            keys = np.where(list(map(bool, local_ids)), id_digests, digests)
            # The results and cgm tables both give Observations, and may both number their rows from 1.
            prefix = "cgm." if name == "cgm" else ""
            ids = [
                build_fhir_id(prefix + local_id) if local_id else digest_id
                for local_id, digest_id in zip(local_ids, ids, strict=True)
            ]
        is_new, first_digests = self._row_digests[name].add_entries(keys, digests)
        if conflicts := np.flatnonzero(first_digests != digests).tolist():
            location = batch.describe_cell(conflicts[0], key_column)
            raise SourceError(f"{location}: {local_ids[conflicts[0]]!r} is also the id of an earlier, different row")
        self.row_counts[name] += (new_count := int(is_new.sum()))
        self._duplicate_counts[name] += len(ids) - new_count
        return batch.take_rows(np.flatnonzero(is_new)), list(compress(ids, is_new.tolist()))

    def _append_resources(self, resource_type: str, lines: memoryview) -> None:
        if lines:
            path = self._directory / f"{resource_type}.ndjson"
            path.touch(mode=0o600)
            with path.open("ab") as file:
                file.write(lines)


def _build_absent_patient_error(location: str, patient_id: str) -> SourceError:
    return SourceError(f"{location}: patient {patient_id[:64]!r} is not in the patients table")


def _compute_row_digests(batch: ParsedBatch) -> Digests:
    """Hash each row as a JSON array of its table's standard columns."""
    columns = map(batch.get_json, TABLES[batch.table.name].columns)
    parts: list[bytes | EncodedColumn[bytes]] = [part for column in columns for part in (b",", column)]
    return _compute_digests(join_columns([b"[", *parts[1:], b"]"]).to_pylist())


def _restore_integer_id(cell: ParsedCell) -> ParsedCell:
    return build_cell(match[1]) if (match := _FLOAT_ID.fullmatch(cell.value or "")) else cell


def _compute_digests(texts: Iterable[bytes]) -> Digests:
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64)
