"""Each table format gives the same sample as a clean CSV, and invalid input raises a specific error."""

import gzip
import re

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from models.errors import ModelError
from models.study.options import MAX_ROWS, Options
from models.study.sample import prepare_sample
from models.study.table_reader import read_table
from tests.models.study import sibiu

TABLE = sibiu.build_clinic_table()[["id", "home", "months", "BMI z", "DKA", "poor control"]]
CLEAN = TABLE.to_csv(index=False)


@pytest.fixture(scope="module")
def read_sample(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")

    def read_sample(content, name="table.csv", outcome="poor control", **options):
        path = directory / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return prepare_sample(read_table(path, outcome), Options(outcome, **options))

    return read_sample


def assert_samples_equal(actual, expected):
    pd.testing.assert_frame_equal(
        actual[0].variables.reset_index(drop=True), expected[0].variables.reset_index(drop=True)
    )
    assert actual[0].event.tolist() == expected[0].event.tolist()
    assert actual[1] == expected[1]


def replace_cell(column, row, value):
    table = TABLE.astype(str)
    table.loc[row - 2, column] = value
    return table.to_csv(index=False)


def test_clean_table(read_sample):
    sample, summary = read_sample(CLEAN)
    assert (summary.rows, summary.events, list(summary.left_out)) == (79, 46, ["id"])
    assert sample.variables["BMI z"].sum() == pytest.approx(TABLE["BMI z"].sum())


CSV_VARIANTS = {
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "all quoted, with semicolons": TABLE.to_csv(index=False, sep=";", quoting=1),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "Excel's UTF-8": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title rows": "Clinic audit, 2026\nOutcome:,poor control\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\nchild-9,", "\n\n,,,,,\nchild-9,") + "\n \n",
    "total row": CLEAN + "Total,,6000,,,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "mixed case": CLEAN.replace("Yes", "yes", 7).replace("No\n", "NO\n", 3).replace("Rural", "rural.", 2),
    "minus sign": CLEAN.replace(",-", ",−"),
    "columns reversed": TABLE.iloc[:, ::-1].to_csv(index=False),
    "rows reversed": TABLE[::-1].to_csv(index=False),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_equals_clean_table(read_sample, variant):
    assert_samples_equal(read_sample(CSV_VARIANTS[variant]), read_sample(CLEAN))


def test_gzipped(read_sample):
    assert_samples_equal(read_sample(gzip.compress(CLEAN.encode()), "table.csv.gz"), read_sample(CLEAN))


def test_workbook_with_notes_first_and_the_table_offset(read_sample):
    book = openpyxl.Workbook()
    book.active.append(["Notes on", "the audit"])
    sheet = book.create_sheet()
    for row in (["Clinic audit"], [], [None, *TABLE.columns], *([None, *row] for row in TABLE.to_numpy().tolist())):
        sheet.append(row)
    assert_samples_equal(read_sample(book, "table.XLSX"), read_sample(CLEAN))


INVALID_TABLES = {
    "row 5, column 'months': 'about 12' is not a plain number": replace_cell("months", 5, "about 12"),
    "row 5, column 'months': '1,400' could have decimals or thousands": replace_cell("months", 5, "1,400"),
    "row 2, column 'months': '132 mo'": TABLE.assign(months=TABLE.months.astype(str) + " mo").to_csv(index=False),
    "'Maybe' in row 7": replace_cell("poor control", 7, "Maybe"),
    "row 2 has more cells than the header": re.sub(r"(?<=\d)\.", ",", CLEAN),
    "line 10 has a quotation mark": CLEAN.replace("child-9,", '"child-9,'),
    "line 61 has a quotation mark": CLEAN.replace("child-60,", '"child-60,'),
    "no column is named 'poor control'; --outcome may be one of 'id', 'home'": CLEAN.replace("poor control", "outcome"),
    "more than one column is named 'home'": CLEAN.replace("DKA", "Home"),
    "is not UTF-8": CLEAN.replace("Rural", "Rurál").encode("cp1252"),
    "a header and no rows": CLEAN.splitlines()[0],
    "found no table": "",
    "needs 10 children with the outcome and 10 without": TABLE[:20].to_csv(index=False),
    "either could mean yes": CLEAN.replace("Yes\n", "2\n").replace("No\n", "1\n"),
    "say which is the outcome with --positive": CLEAN.replace("Yes\n", "Da\n").replace("No\n", "Nu\n"),
    "over 5,000 rows": "x,poor control\n" + "1,Yes\n" * (MAX_ROWS + 1),
    "the limit is 100": ",".join(map(str, range(100))) + ",poor control\n",
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_invalid_table_error_names_cause(read_sample, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        read_sample(INVALID_TABLES[message])


@pytest.mark.parametrize(("name", "message"), [("t.xlsx", "damaged"), ("t.csv.gz", "damaged"), ("t.xls", "save it as")])
def test_content_not_matching_extension_is_rejected(read_sample, name, message):
    with pytest.raises(ModelError, match=message):
        read_sample(CLEAN, name)


def test_incomplete_rows_are_counted(read_sample):
    table = TABLE.astype(str)
    table.loc[[0, 1, 2], "months"] = ["", "n/a", "#DIV/0!"]
    table.loc[[2, 3], "home"] = "?"
    table.loc[4, "poor control"] = ""
    table.loc[30:, "BMI z"] = ""
    _, summary = read_sample(table.to_csv(index=False))
    assert (summary.rows_read, summary.rows_without_outcome, summary.rows_with_gaps, summary.rows) == (79, [6], 4, 74)
    assert [(gap.variable, gap.missing, gap.only_gap) for gap in summary.gaps] == [("months", 3, 2), ("home", 2, 1)]
    assert summary.left_out["BMI z"] == "missing in 49 of 78 rows"


def test_unusable_columns_are_excluded(read_sample):
    table = TABLE.assign(
        seen=pd.date_range("2020-01-01", periods=79), site="Main", note=TABLE.id, grade=TABLE.months % 4
    )
    sample, summary = read_sample(table.to_csv(), ignore=["dka"], categorical=["grade"])
    assert set(summary.left_out) == {"(column 1)", "id", "seen", "site", "note", "DKA"}
    assert list(sample.variables["grade"].cat.categories) == ["0", "1", "2", "3"]


def test_outcome_from_a_cut_off_or_named_values(read_sample):
    assert read_sample(CLEAN, outcome="Months", cut_off=60)[1].events == (TABLE.months >= 60).sum()
    assert read_sample(CLEAN, outcome="home", positive=["rural"])[1].events == 27
    assert read_sample(CLEAN, positive=["n"])[1].events == 33
    with pytest.raises(ModelError, match="an absent value"):
        read_sample(CLEAN, positive=["Da"])


def test_separating_variable_and_repeated_ids_are_reported(read_sample):
    mean = (TABLE["poor control"] == "Yes") * 3 + 6 + TABLE.months / 1000
    text = TABLE.assign(mean=mean, id=TABLE.index // 2).to_csv(index=False)
    assert (read_sample(text)[1].giveaways, read_sample(text)[1].repeating) == (["mean"], "id")
    assert (read_sample(text, group="ID")[1].repeating, read_sample(text, group="ID")[1].children) == (None, 40)


@settings(max_examples=60)
@example(start=0, length=0, insert="")
@given(st.integers(0, len(CLEAN)), st.integers(0, 20), st.text('",;\n\r\x00 .-e19²é', max_size=6))
def test_corrupted_csv_yields_sample_or_model_error(read_sample, start, length, insert):
    try:
        sample, _ = read_sample(CLEAN[:start] + insert + CLEAN[start + length :])
    except ModelError as error:
        assert "\n" not in str(error)
        assert length or insert, "an unmodified table must be accepted"
    else:
        assert len(sample.event) >= 75
        assert sample.variables.notna().all(axis=None)


def test_oversized_line_is_rejected(read_sample):
    with pytest.raises(ModelError, match="1 MB per line"):
        read_sample(gzip.compress(b"outcome,age\n" + b"1," * 2**20), "table.csv.gz", "outcome")
