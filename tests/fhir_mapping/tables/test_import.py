"""Tables as people save them import to the same resources as clean ones, and unreadable input names its cause."""

import csv
import io
import json
import re
import subprocess
import sys
import tomllib
from datetime import date, datetime
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import psutil
import pytest
from fhir.resources.R4B import get_fhir_model_class

from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import DEFAULT_TYPES
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.tables import batches, cells, reader_process
from fhir_mapping.tables.digest_index import DigestIndex
from fhir_mapping.tables.importer import convert_tables
from fhir_mapping.tables.site import TableSettings
from fhir_mapping.tables.suggestions import UnrecognizedNamesError
from fhir_mapping.terminology.site import SiteMapping

TODAY = date(2026, 12, 31)
CLEAN = {
    "patients": 'patient_id,birth_date,sex,name\n007,2012-04-23,female,"Doe, Ann"\n7,2013-02-03,male,\n',
    "encounters": (
        "encounter_id,patient_id,start,class,end\n"
        "01,007,2024-01-15,clinic,\n02,007,2026-03-04,inpatient,2026-03-06\n03,007,2026-11-20,clinic,\n"
    ),
    "diagnoses": (
        "patient_id,date,code,encounter_id,onset_date\n007,2024-01-15,E10.9,01,2020-05-17\n007,2026-03-06,E10.10,02,\n"
    ),
    "results": (
        "patient_id,date,code,name,value,unit\n"
        "007,2024-01-15,4548-4,,8.1,%\n007,2026-03-04,2746-6,pH,7.125,\n007,2026-11-20,,HbA1c,>14,%\n"
    ),
    "insurance": "patient_id,type,payer,start\n007,public,,2020-01-31\n7,,Aetna PPO,\n",
}
OPTIONAL = {
    "medications": "patient_id,start,name,end\n007,2026-06-01,Insulin glargine,2027-06-01\n",
    "devices": "patient_id,start,type,name,end\n007,2024-01-15,pump,,2026-10-01\n007,2025-01-01,cgm,Omnipod sensor,\n",
    "appointments": "patient_id,start,status\n007,2026-09-01 10:00,No Show\n007,2027-02-01,Scheduled\n",
    "cgm": (
        "patient_id,start,end,time_in_range,time_low,time_active,mean_glucose\n"
        "007,2026-11-07,2026-11-20,41%,0,88,11.2\n"
    ),
    "procedures": "patient_id,date,code\n007,2026-11-20,95251\n",
}


@pytest.fixture
def import_files(tmp_path):
    """Import CLEAN with some files replaced (None removes one), and return the resources by type."""
    directories = (tmp_path / f"tables-{number}" for number in range(100))

    def import_files(files=None, settings="", zone=None):
        (directory := next(directories)).mkdir()
        for name, content in (CLEAN | (files or {})).items():
            if callable(content):
                content(directory / name)
            elif content is not None:
                (directory / f"{name}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        table_settings = TableSettings.model_validate(tomllib.loads(settings).get("tables", {}))
        convert_tables([directory], tmp_path / "out", table_settings, today=TODAY, zone=zone)
        paths = (tmp_path / "out").glob("*.ndjson")
        return {path.stem: [json.loads(line) for line in path.read_text().splitlines()] for path in paths}

    return import_files


def read_snapshots(directory):
    with read_cohort([directory], Mapper(SiteMapping(), DEFAULT_TYPES)) as cohort:
        return {item.demographics.id: item.get_snapshot(TODAY) for batch in cohort.map(list) for item in batch}


def replace_text(table, old, new):
    assert old in (CLEAN | OPTIONAL)[table]
    return {table: (CLEAN | OPTIONAL)[table].replace(old, new)}


def rewrite_cells(text, transform, **options):
    output = io.StringIO()
    csv.writer(output, **options).writerows([map(transform, row) for row in csv.reader(io.StringIO(text))])
    return output.getvalue()


def reformat_dates(date_format):
    return lambda text: re.sub(
        r"\d{4}-\d\d-\d\d", lambda match: date.fromisoformat(match[0]).strftime(date_format), text
    )


def test_chart_rules_apply_to_imported_tables(import_files, tmp_path):
    import_files(OPTIONAL)
    snapshots = read_snapshots(tmp_path / "out")
    snapshot = snapshots["007"]
    assert set(snapshots) == {"007", "7"}
    assert (snapshot.demographics.name, snapshot.demographics.family_name) == ("Ann Doe", "Doe")
    assert snapshot.onset.event_date == date(2020, 5, 17)
    assert [episode.event_date for episode in snapshot.dka_episodes] == [date(2026, 3, 4)]
    assert [(result.value, result.bound) for result in snapshot.hba1c] == [(8.1, None), (14, ">")]
    measurements = ("ph", "time_in_range", "time_low", "cgm_glucose")
    values = [snapshot.get_latest_measurement(name).value for name in measurements]
    assert values == pytest.approx([7.125, 41, 0, 11.2 * 18.016])
    assert [item.status for item in snapshot.appointments] == ["missed", "booked"]
    assert snapshot.get_active_treatment("insulin_long", TODAY)
    assert snapshot.get_active_treatment("pump", date(2026, 10, 1))
    assert not snapshot.get_active_treatment("pump", date(2026, 10, 2))
    assert not snapshot.excluded_records


def test_resources_are_valid_fhir(import_files):
    patients = (
        "patient_id,birth_date,sex,mrn,phone,language,race,ethnicity,death_date,merged_into\n"
        "007,2012-04,F,0042,555-0100,ES,White; Black,Hispanic,2026-12-01,\n7,,,,,Spanish,Declined,,,007\n"
    )
    for resource_type, resources in import_files(OPTIONAL | {"patients": patients}).items():
        for resource in resources:
            get_fhir_model_class(resource_type).model_validate(resource)


@pytest.mark.parametrize("text", ['a "b"', "a\\", '","id":"x', "}\n{", "Zoë 李 😀", "a\x01\x1b\u2028b"])
def test_cell_text_stays_text(import_files, text):
    cell = '"' + text.replace('"', '""') + '"'
    [resource] = import_files({"medications": f"patient_id,start,name,row_id\n007,2026-06-01,{cell},{cell}\n"})[
        "MedicationRequest"
    ]
    get_fhir_model_class("MedicationRequest").model_validate(resource)
    expected = {"}\n{": "} {", "a\x01\x1b\u2028b": "a b"}.get(text, text)
    assert resource["medicationCodeableConcept"] == {"text": expected}


VARIANTS = {
    "semicolons and decimal commas": lambda text: rewrite_cells(
        text, lambda cell: re.sub(r"^(\d+)\.", r"\1,", cell), delimiter=";"
    ),
    "tabs": lambda text: rewrite_cells(text, str, delimiter="\t"),
    "pipes and padding": lambda text: rewrite_cells(text, lambda cell: f"{cell}\xa0 ", delimiter="|"),
    "full-width digits": lambda text: text.replace("8.1", "８．１").replace("2024", "２０２４"),
    "byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "header case and spaces": lambda text: re.sub(r"\A.*", lambda match: match[0].upper().replace("_", " "), text),
    "value case": lambda text: re.sub("female|male|clinic|inpatient|public", lambda match: match[0].upper(), text),
    "title": lambda text: "Diabetes extract\nRun by:,J. Smith\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "NULL": lambda text: rewrite_cells(text, lambda cell: cell or "NULL"),
    "SQL client": lambda text: text.replace("\n", "\n-----,---,----\n", 1) + "\n(3 rows affected)\n",
    "protected ids": lambda text: rewrite_cells(text, lambda cell: f'="{cell}"' if cell.startswith("0") else cell),
    "duplicate rows": lambda text: text + text.partition("\n")[2],
    "US dates": reformat_dates("%-m/%-d/%Y 12:00:00 AM"),
    "US dates with two-digit years": reformat_dates("%-m/%-d/%y"),
    "European dates": reformat_dates("%d.%m.%Y"),
    "Oracle dates": reformat_dates("%d-%b-%y"),
    "SAS dates": reformat_dates("%d%b%Y:00:00:00"),
    "month names": reformat_dates('"%B %-d, %Y"'),
    "compact dates": reformat_dates("%Y%m%d"),
    "padded dates": reformat_dates("%Y-%m-%d 00:00:00.000"),
    "Excel serial dates": lambda text: re.sub(
        r"\d{4}-\d\d-\d\d", lambda match: str((date.fromisoformat(match[0]) - date(1899, 12, 30)).days), text
    ),
    "placeholder dates": lambda text: text.replace("clinic,\n", "clinic,9999-12-31\n").replace(
        "02,\n", "02,1900-01-01\n"
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk_row_count", [2, 1000])
def test_variant_equals_clean_tables(import_files, monkeypatch, variant, chunk_row_count):
    expected = import_files()
    monkeypatch.setattr(cells, "_SCAN_ROW_COUNT", chunk_row_count)
    monkeypatch.setattr(batches, "_READ_ROW_COUNT", chunk_row_count)
    monkeypatch.setattr(batches, "_READS_PER_BATCH", 1)
    assert import_files({name: VARIANTS[variant](text) for name, text in CLEAN.items()}) == expected


def test_workbook_equals_clean_tables(import_files):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Extract for", "the diabetes clinic"])
    for name, text in CLEAN.items():
        sheet = workbook.create_sheet(name.title())
        for row_number, row in enumerate(csv.reader(io.StringIO(text)), 3):
            for column_number, value in enumerate(row, 2):
                cell = sheet.cell(row_number, column_number, value or None)
                if re.fullmatch(r"\d{4}-\d\d-\d\d", value):
                    cell.value = datetime.fromisoformat(value)
                elif value.isdigit():
                    cell.value, cell.number_format = int(value), "0" * len(value)
                elif value == "8.1":
                    cell.value, cell.number_format = 0.081, "0.0%"
                elif value == "7.125":
                    cell.value = 7.125
    typed = import_files(dict.fromkeys(CLEAN) | {"extract.xlsx": workbook.save})
    expected = import_files()
    typed["Observation"][0]["id"] = expected["Observation"][0]["id"]  # the cell is 8.1%, not 8.1
    assert typed == expected


def test_parquet_keeps_typed_values(import_files):
    frame = pd.DataFrame(
        {
            "Patient_ID": [7.0, 7.0],
            "date": pd.to_datetime(["2026-03-04", "2026-03-05"]),
            "code": ["4548-4", "2746-6"],
            "value": np.array([8.1, 7.125], np.float32),
            "unit": ["%", None],
        }
    )
    text = "patient_id,date,code,value,unit\n7,2026-03-04,4548-4,8.1,%\n7,2026-03-05,2746-6,7.125,\n"
    assert import_files({"results": None, "results.parquet": frame.to_parquet}) == import_files({"results": text})


@pytest.mark.parametrize(
    ("cells", "separator", "settings", "expected"),
    [
        (["1,234", "8,1"], ";", "", [1.234, 8.1]),
        (["1.234", "8,1"], ";", "", [1234, 8.1]),
        (["1,234", "8.1", "1,234.5"], "\t", "", [1234, 8.1, 1234.5]),
        (["1.234", "1 234", "−2", "1e-3"], ",", "", [1.234, 1234, -2, 0.001]),
        (["1.234"], ";", 'tables.decimal_mark = "."', [1.234]),
    ],
)
def test_decimal_mark_follows_the_column(import_files, cells, separator, settings, expected):
    rows = [
        ["patient_id", "date", "name", "value"],
        *(["7", "2026-01-02", f"Test {cell}x".replace(",", ""), cell] for cell in cells),
    ]
    resources = import_files({"results": "\n".join(map(separator.join, rows))}, settings)
    assert [item["valueQuantity"]["value"] for item in resources["Observation"]] == expected


def test_date_order_setting_resolves_ambiguous_column(import_files):
    files = {"results": "patient_id,date,code,value\n7,03/04/2026,4548-4,8\n"}
    for settings, expected in (('date_order = "mdy"', "2026-03-04"), ('date_orders.results = "dmy"', "2026-04-03")):
        assert import_files(files, f"[tables]\n{settings}")["Observation"][0]["effectiveDateTime"] == expected


def test_time_is_kept_only_with_a_zone(import_files):
    files = replace_text("encounters", "2026-03-04", "3/14/2025 11:30 PM")
    assert import_files(files)["Encounter"][1]["period"]["start"] == "2025-03-14"
    period = import_files(files, zone=ZoneInfo("America/Chicago"))["Encounter"][1]["period"]
    assert period["start"] == "2025-03-14T23:30:00-05:00"


INVALID_FILES = {
    "results.csv: row 2, column 'date': '03/04/2026' is ambiguous: the day or the month could come first; under "
    "[tables] in the settings, set date_order": {"results": "patient_id,date,code,value\n7,03/04/2026,4548-4,8\n"},
    "row 3, column 'date': '13/01/2026' is not a valid date with the month first": {
        "results": "patient_id,date,code,value\n7,01/13/2026,4548-4,8\n7,13/01/2026,4548-4,8\n"
    },
    "row 2, column 'value': '1,234' is ambiguous": {"results": 'patient_id,date,name,value\n7,2026-01-02,x,"1,234"\n'},
    "row 3, column 'start': '2026-02-30' is not a valid date": replace_text("encounters", "2026-03-04", "2026-02-30"),
    "row 3, column 'start': 'NULL' is not a value": replace_text("encounters", "2026-03-04", "NULL"),
    "row 3, column 'end': 2026-03-01 is before the start": replace_text("encounters", "2026-03-06", "2026-03-01"),
    "row 4, column 'encounter_id': '02' is also the id of an earlier": replace_text("encounters", "03,", "02,"),
    "row 3, column 'patient_id': '007' is also the id": replace_text("patients", "\n7,", "\n007,"),
    "row 3, column 'birth_date': 2031-02-03 is in the future": replace_text("patients", "2013", "2031"),
    "diagnoses.csv: row 3, column 'patient_id': patient '07' is not in": replace_text(
        "diagnoses", "007,2026", "07,2026"
    ),
    "'1.23457E+11' is an id that a spreadsheet has rounded": replace_text("patients", "\n7,", "\n1.23457E+11,"),
    "'Apr-48' is a code that a spreadsheet has turned into a date": replace_text("results", "4548-4", "Apr-48"),
    "'#REF!' is a spreadsheet error": replace_text("results", "8.1", "#REF!"),
    "row 2, column 'code': expected a code or a name": replace_text("results", "4548-4", ""),
    "row 3 has more cells than the header": replace_text("results", "7.125", "7,125"),
    "line 3 has a quotation mark": replace_text("results", "pH", '"pH'),
    "column 'time_in_range' holds fractions": replace_text("cgm", "41%", "0.41"),
    "row 3, column 'time_in_range': the row holds fractions": {
        "cgm": OPTIONAL["cgm"] + "007,2026-10-07,2026-10-20,0.55,0.02,0.93,9\n"
    },
    "row 2, column 'time_in_range': the row holds fractions": {
        "cgm": "patient_id,end,time_very_low,time_low,time_in_range,time_high,time_very_high\n"
        "007,2026-10-20,0,0.02,0.55,0.3,0.13\n007,2026-11-20,0,2,55,30,13\n"
    },
    "'141' is not a percentage": replace_text("cgm", "41%", "141"),
    "more than one column is named 'date'": replace_text("results", "unit", "DATE"),
    "patients.csv is not UTF-8": {"patients": CLEAN["patients"].replace("Ann", "Zoë").encode("cp1252")},
    "row 4, column 'birth_date': expected a birth date": {"patients": CLEAN["patients"] + "Confidential\n"},
    "row 3, column 'merged_into': patient '77' is not in the patients table": {
        "patients": "patient_id,birth_date,sex,merged_into\n7,,F,\n007,,F,77\n"
    },
    "row 2, column 'merged_into': the merge of patient '7' into '007' is part of a cycle": {
        "patients": "patient_id,birth_date,sex,merged_into\n7,,F,007\n007,,F,7\n"
    },
    "found no file or sheet named diagnoses": {"diagnoses": None},
    **{
        f"{name}.csv has a header and no rows": {name: CLEAN[name].splitlines()[0]}
        for name in ("encounters", "diagnoses", "results")
    },
    "results.parquet is damaged": {"results.parquet": lambda path: path.write_text("x")},
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_error_names_cause_and_keeps_previous_import(import_files, tmp_path, message):
    def read_output():
        return {path.name: path.is_file() and path.read_bytes() for path in tmp_path.glob("out/*")}

    import_files()
    expected = read_output()
    with pytest.raises(SourceError, match=re.escape(message)):
        import_files(INVALID_FILES[message])
    assert read_output() == expected


def test_failed_first_import_creates_nothing(import_files, tmp_path):
    with pytest.raises(SourceError):
        import_files(replace_text("results", "2026-11-20", "soon"))
    assert [path.name for path in tmp_path.iterdir()] == ["tables-0"]


def test_unrelated_directory_is_not_replaced(import_files, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("keep")
    with pytest.raises(SourceError, match="already exists"):
        import_files()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]


def test_pasted_suggestions_give_the_clean_result(import_files):
    files = {
        "patients": CLEAN["patients"].replace("patient_id,birth_date,sex", "PAT_ID,DOB,Gender"),
        "encounters": CLEAN["encounters"].replace("end", "Discharge Date").replace("inpatient", "Ward 'A'\\1"),
        "results": None,
        "Labs": CLEAN["results"].replace("unit", "units"),
    }
    settings = ""
    for _ in range(2):  # tables and columns, then values
        with pytest.raises(UnrecognizedNamesError) as raised:
            import_files(files, settings)
        settings += raised.value.settings_text + "\n"
        tomllib.loads(settings)
    assert "inpatient, observation, emergency" in settings
    settings = re.sub(r'# (".*") = ""', r'\1 = "inpatient"', settings)
    assert import_files(files, settings) == import_files()


def test_table_split_over_files_is_never_partly_read(import_files):
    header, first_row, *other_rows = CLEAN["results"].splitlines(keepends=True)
    files = {"results": header + first_row, "results_2026": header + "".join(other_rows)}
    with pytest.raises(UnrecognizedNamesError, match=r"results_2026\.csv"):
        import_files(files)
    assert import_files(files, '[tables.files]\n"results_*" = "results"') == import_files()


def test_merged_patient_and_ids_that_fhir_forbids(import_files, tmp_path):
    files = {name: text.replace("007", "A/0_7") for name, text in CLEAN.items()}
    files["patients"] = "patient_id,birth_date,sex,merged_into\nA/0_7,2012-04-23,F,A_0/7\nA_0/7,2012-04-23,F,\n7,,,7\n"
    import_files(files)
    [survivor] = [snapshot for key, snapshot in read_snapshots(tmp_path / "out").items() if key != "7"]
    assert (survivor.demographics.mrn, len(survivor.dka_episodes)) == ("A_0/7", 1)
    assert re.fullmatch(r"A-0-7-[0-9a-f]{16}", survivor.demographics.id)


def test_merge_chain_may_end_in_a_later_file(import_files):
    files = {
        "patients": "patient_id,birth_date,sex,merged_into\n007,,,7\n7,,,8\n",
        "patients_2": "patient_id,birth_date,sex\n8,2012-04-23,F\n",
    }
    patients = import_files(files, '[tables.files]\n"patients_*" = "patients"')["Patient"]
    links = [link["other"]["reference"] for patient in patients for link in patient.get("link", ())]
    assert links == ["Patient/7", "Patient/8"]


def test_one_small_cgm_percentage_is_not_a_fraction(import_files):
    resources = import_files({"cgm": OPTIONAL["cgm"] + "007,2026-10-07,2026-10-20,0.5,0,93,20\n"})
    assert 0.5 in [
        part["valueQuantity"]["value"] for item in resources["Observation"] for part in item.get("component", ())
    ]


@pytest.fixture
def import_large_results(import_files, monkeypatch):
    """Import a results file of two batches, which alone is large enough for a reader process."""
    monkeypatch.setattr(reader_process, "_MIN_FILE_BYTES", 10_000)
    rows = "".join(f"007,2024-01-15,2345-7,,{value},mg/dL\n" for value in range(1, 26_000))
    return lambda first_row="", last_row="": import_files({"results": CLEAN["results"] + first_row + rows + last_row})


def test_reader_process_gives_the_same_resources(import_large_results, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])  # scripts often append a Path
    actual = import_large_results()
    monkeypatch.setattr(reader_process, "_MIN_FILE_BYTES", 10**9)
    assert len(actual["Observation"]) == 26_002
    assert actual == import_large_results()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"first_row": "007,soon,2345-7,,1,\n"}, "row 5, column 'date'"),
        ({"last_row": '007,"2024\n'}, "line 26004 has a quotation mark"),
    ],
)
def test_error_stops_the_reader_process(import_large_results, rows, message):
    children = set(psutil.Process().children())
    with pytest.raises(SourceError, match=message):
        import_large_results(**rows)
    assert set(psutil.Process().children()) <= children


def test_killed_reader_process_fails_the_import(import_large_results, monkeypatch):
    class KilledProcess(subprocess.Popen):
        def __enter__(self):
            self.kill()
            return self

    monkeypatch.setattr(subprocess, "Popen", KilledProcess)
    with pytest.raises(SourceError, match=r"results\.csv died"):
        import_large_results()


def test_row_ids_equal_those_of_earlier_releases(import_files):
    expected = ["45aa1993e2848caa", "d395b5a783c4636f", "4f3b6b97a084bc33"]
    assert [item["id"] for item in import_files()["Observation"]] == expected


def test_row_error_names_its_row_after_duplicate_rows(import_files):
    rows = ["007,2026-01-01,x,2026-02-01"] * 3 + ["7,2026-01-01,x,2026-02-01"] + ["7,2026-01-01,x,2025-01-01"] * 2
    with pytest.raises(SourceError, match="row 6, column 'end'"):
        import_files({"medications": "\n".join(["patient_id,start,name,end", *rows])})


@pytest.mark.parametrize(("status", "episode_count"), [("", 1), ("Ruled out", 0), ("Deleted", 0)])
def test_diagnosis_status_and_code_lists(import_files, tmp_path, status, episode_count):
    rows = f'007,2024-01-15,E10.9,01,\n007,2026-03-06,"R11.10, e1010",02,{status}\n'
    import_files({"diagnoses": "patient_id,date,code,encounter_id,status\n" + rows})
    assert len(read_snapshots(tmp_path / "out")["007"].dka_episodes) == episode_count


def test_digest_index_agrees_with_a_dict():
    rng, index, expected = np.random.default_rng(1), DigestIndex(), {}
    for size in (0, 50, 3, 200, 1, 40, 40, 40):
        keys, values = rng.integers(0, 300, size, np.uint64), rng.integers(0, 2**64, size, np.uint64)
        is_added, stored_values = index.add_entries(keys, values)
        assert is_added.tolist() == [
            expected.setdefault(key, value) == value for key, value in zip(keys, values, strict=True)
        ]
        assert index.find_values(keys)[1].tolist() == stored_values.tolist() == [expected[key] for key in keys]


@pytest.mark.parametrize("null", ["NA", "None"])
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("results", "patient_id,date,code,value,unit\n007,2026-11-20,4548-4,12.5,{}\n"),
        ("diagnoses", "patient_id,date,code,encounter_id,description\n007,2026-03-06,E10.10,02,{}\n"),
    ],
)
def test_null_text_imports_as_an_empty_cell(import_files, name, template, null):
    assert import_files({name: template.format(null)}) == import_files({name: template.format("")})


def test_integer_references_saved_as_floats_resolve(import_files):
    files = {
        "patients": "patient_id,birth_date,sex,merged_into\n007,2012-04-23,female,\n8,,,7{0}\n7,2013-02-03,male,\n",
        "encounters": "encounter_id,patient_id,start,class\n203,7,2026-03-04,inpatient\n5.0,7,2026-05-04,clinic\n",
        "diagnoses": "patient_id,date,code,encounter_id\n7,2026-03-04,E10.10,203{0}\n7,2026-05-04,E10.9,5.0\n",
    }
    actual, expected = (
        import_files({name: text.format(suffix) for name, text in files.items()}) for suffix in (".0", "")
    )
    assert actual == expected
    assert [item["encounter"]["reference"] for item in actual["Condition"]] == ["Encounter/203", "Encounter/5.0"]
