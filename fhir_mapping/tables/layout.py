"""Match files, sheets and columns to the standard tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from fhir_mapping.errors import SourceError
from fhir_mapping.tables.reader import Table, TableSource, find_table, is_table, list_sources
from fhir_mapping.tables.schema import TABLES, fold_name
from fhir_mapping.tables.site import TableSettings
from fhir_mapping.tables.suggestions import SettingsSuggestions, quote_toml

_MIN_NAME_SIMILARITY = 0.8


@dataclass(frozen=True)
class BoundTable:
    name: str  # of the standard table
    table: Table
    positions: dict[str, int]  # by standard column

    def describe_column(self, column: str) -> str:
        return f"column {self.table.names[self.positions[column]] if column in self.positions else column!r}"

    def describe_cell(self, row: int, column: str) -> str:
        return f"{self.table.source}: row {row}, {self.describe_column(column)}"


def bind_tables(paths: Iterable[Path], settings: TableSettings) -> tuple[list[BoundTable], list[str]]:
    """Return the tables in import order, and notes on what is not read. Raise if a name needs a setting."""
    suggestions = SettingsSuggestions(settings)
    tables: list[BoundTable] = []
    notes: list[str] = []
    unmatched: list[TableSource] = []
    found_names = set()
    for source, is_only_sheet in _find_sources(paths):
        labels = [source.file_stem, source.path.name] if is_only_sheet else []
        labels = labels if source.sheet is None else [source.sheet, *labels]
        if (name := _match_table(labels, settings)) == "ignore":
            continue
        if name is None and (name := _guess_table(labels)):
            suggestions.problems.append(f"{source} is not a recognised table")
            suggestions.add_line(("files",), quote_toml(_get_label(source)), name, 'or "ignore"')
        if name is None:
            unmatched.append(source)
            continue
        found_names.add(name)
        if bound := _bind_columns(name, source, suggestions, notes):
            tables.append(bound)
    if missing_names := [name for name, spec in TABLES.items() if spec.required and name not in found_names]:
        suggestions.problems.append(f"found no file or sheet named {' or '.join(missing_names)}")
        for source in unmatched:
            name = _guess_table_by_columns(source, missing_names)
            suggestions.add_line(("files",), quote_toml(_get_label(source)), name, f"one of: {', '.join(TABLES)}")
    suggestions.raise_if_any()
    notes += [f"Not read: {source}. To read it, name its table under [tables.files]." for source in unmatched]
    return sorted(tables, key=lambda table: list(TABLES).index(table.name)), notes


def _find_sources(paths: Iterable[Path]) -> Iterator[tuple[TableSource, bool]]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise SourceError(f"{path} does not exist")
        # Excel's lock files start with "~$", and Spark's metadata with "_".
        candidates = sorted(path.glob("[!.~_]*")) if path.is_dir() else [path]
        if not (table_files := [file for file in candidates if is_table(file)]):
            raise SourceError(f"{path}: expected .csv, .tsv, .txt, .xlsx or .parquet files")
        for file in table_files:
            files.setdefault(file.resolve(), file)
    for file in files.values():
        sources = list_sources(file, applies_formats=True)
        filled = [source for source in sources if len(sources) == 1 or find_table(source, len)]
        yield from ((source, len(filled) == 1) for source in filled)


def _get_label(source: TableSource) -> str:
    return source.path.name if source.sheet is None else source.sheet


def _match_table(labels: Sequence[str], settings: TableSettings) -> str | None:
    for label in map(str.casefold, labels):
        for pattern, name in settings.files.items():
            if label == pattern.casefold() or fnmatchcase(label, pattern.casefold()):
                return name
    return next((key for key in map(fold_name, labels) if key in TABLES), None)


def _guess_table(labels: Sequence[str]) -> str | None:
    """Match a synonym, or else the longest table name within a label, as in "results_2024"."""
    synonyms = {fold_name(word): name for name, spec in TABLES.items() for word in spec.synonyms.split()}
    for key in map(fold_name, labels):
        if name := synonyms.get(key) or max((name for name in TABLES if name in key), key=len, default=None):
            return name
    return None


def _guess_table_by_columns(source: TableSource, names: Sequence[str]) -> str | None:
    for name in names:
        spec = TABLES[name]
        if table := _find_header(source, name, {}):
            keys = set(map(fold_name, table.names))
            if all(keys & _list_keys(name, column) for column in spec.columns if spec.columns[column].required):
                return name
    return None


def _list_keys(name: str, column: str) -> set[str]:
    return set(map(fold_name, (column, *TABLES[name].columns[column].synonyms.split())))


def _find_header(source: TableSource, name: str, mapped: dict[str, str]) -> Table | None:
    known = set(map(fold_name, mapped.values())).union(*(_list_keys(name, column) for column in TABLES[name].columns))
    return find_table(source, lambda cells: len(known.intersection(map(fold_name, filter(None, cells)))))


def _bind_columns(
    name: str, source: TableSource, suggestions: SettingsSuggestions, notes: list[str]
) -> BoundTable | None:
    spec, mapped = TABLES[name], suggestions.settings.columns.get(name, {})
    if (table := _find_header(source, name, mapped)) is None:
        if spec.required:
            raise SourceError(f"{source}: found no header of two or more columns")
        notes.append(f"Not read: {source}, which has no header of two or more columns.")
        return None
    keys = list(map(fold_name, table.names))
    mapped_keys = set(map(fold_name, mapped.values()))
    positions = {}
    for column in spec.columns:
        # A second file of the same table may use the standard name. Only the MRN can also serve as another column.
        candidates = [fold_name(mapped[column])] if column in mapped else []
        if mapped.get(column) != "" and (column == "mrn" or fold_name(column) not in mapped_keys):
            candidates.append(fold_name(column))
        if key := next((key for key in candidates if key and key in keys), None):
            if keys.count(key) > 1:
                raise SourceError(f"{source}: more than one column is named {table.names[keys.index(key)]!r}")
            positions[column] = keys.index(key)
    unused = {key: table.names[index] for index, key in enumerate(keys) if key and index not in positions.values()}
    _suggest_columns(BoundTable(name, table, positions), dict(unused), suggestions)
    if unused:
        notes.append(f"Columns not read in {source}: {', '.join(unused.values())}.")
    return BoundTable(name, table, positions)


def _suggest_columns(bound: BoundTable, unused: dict[str, str], suggestions: SettingsSuggestions) -> None:
    """An optional column is suggested too if its usual synonym is present, since omitting it would change results."""
    name, source, spec = bound.name, bound.table.source, TABLES[bound.name]
    mapped = suggestions.settings.columns.get(name, {})
    absent = [column for column in spec.columns if column not in bound.positions]
    guesses = {}
    for column in absent:
        synonyms = map(fold_name, spec.columns[column].synonyms.split())
        if mapped.get(column) != "" and (key := next((key for key in synonyms if key in unused), None)):
            guesses[column] = unused.pop(key)
    required = [column for column in absent if spec.columns[column].required or mapped.get(column)]
    if spec.one_of and {*bound.positions, *guesses}.isdisjoint(spec.one_of):
        required += spec.one_of
    for column in absent:
        if column in required:
            if column not in guesses and (
                keys := get_close_matches(fold_name(column), unused, 1, _MIN_NAME_SIMILARITY)
            ):
                guesses[column] = unused.pop(keys[0])
            suggestions.problems.append(f"{source} has no column {mapped.get(column) or column!r}")
            comment = "required" if column in guesses else f"one of: {', '.join(unused.values() or bound.table.names)}"
        elif column in guesses:
            suggestions.problems.append(f"{source}: column {guesses[column]!r} is not recognised, and may be {column}")
            comment = 'or "" to leave it out'
        else:
            continue
        suggestions.add_line(("columns", name), column, guesses.get(column), comment)
