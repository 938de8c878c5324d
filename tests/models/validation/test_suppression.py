"""No small cell is reported or can be recovered by subtraction."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.validation import characteristics, drift, subgroups
from models.validation.groups import group_rows
from models.validation.splits import measure_temporal_splits, measure_without_lost_patients
from models.validation.suppression import MIN_CELL_SIZE, pool_counts, pool_small_groups


@given(st.dictionaries(st.sampled_from("abcdefg"), st.integers(1, 30), min_size=1), st.booleans())
def test_pooling_keeps_all_groups_and_leaves_no_small_cell(sizes, ordered):
    def get_size(names):
        return sum(sizes[name] for name in names)

    pooled_names = pool_small_groups(sizes, get_size, ordered=ordered)
    joined = [name for pool in pooled_names for name in pool]
    assert joined == list(sizes) if ordered else sorted(joined) == sorted(sizes)
    assert len(pooled_names) == 1 or min(map(get_size, pooled_names)) >= MIN_CELL_SIZE


@pytest.mark.parametrize(
    ("counts", "shown"),
    [
        ({"A": 50, "B": 11, "C": 0}, {"A": 50, "B": 11}),
        ({"A": 50, "B": 20, "C": 2}, {"A": 50, "B; or C": 22}),
        ({"A": 3, "B": 2}, {"A; or B": None}),
        ({}, {}),
    ],
)
def test_small_exclusion_counts_are_pooled(counts, shown):
    assert pool_counts(counts) == shown


def test_rare_race_is_pooled_in_every_table(make_row_table):
    rows = make_row_table()
    rows.loc[rows["patient"] < 4, "race"] = "pacific_islander"
    rows.loc[rows["patient"] >= 597, "duration"] = np.nan
    groups = group_rows(rows)

    audited = subgroups.audit_subgroups(rows, groups, 0.2, seed=0)["Race"]
    assert [group.name for group in audited] == ["Black / Pacific Islander", "White"]
    assert sum(group.counts.rows for group in audited) == len(rows)
    for table in (
        characteristics.compare_admitted(rows, groups),
        characteristics.compare_groups(rows, groups, rows["xgboost"].to_numpy() > 0.15),
    ):
        assert [level.name for level in table.levels["Race"]] == ["Black / Pacific Islander", "White"]
        for levels in filter(None, table.levels.values()):
            withheld = table.totals - np.sum([level.counts for level in levels], axis=0)
            counts = [*withheld, *(count for level in levels for count in level.counts)]
            assert not any(0 < count < MIN_CELL_SIZE for count in counts)


@pytest.mark.parametrize(
    ("unknown_count", "expected"), [(4, ["Black"]), (150, ["Black", "White", "Not recorded"])], ids=["few", "many"]
)
def test_missing_values_are_never_pooled_or_recoverable(make_row_table, unknown_count, expected):
    rows = make_row_table()
    rows.loc[rows["patient"] < unknown_count, "race"] = None
    assert [group.name for group in subgroups.audit_subgroups(rows, group_rows(rows), 0.2, 0)["Race"]] == expected
    unpooled = subgroups.audit_subgroups(rows, group_rows(rows, min_count=0), 0.2, 0, min_count=0)["Race"]
    assert (unpooled[-1].name, unpooled[-1].counts.children) == ("Not recorded", unknown_count)


def test_single_pooled_category_is_not_reported(make_row_table):
    rows = make_row_table()
    rows["ethnicity"] = np.where(rows["patient"] < 5, "hispanic", "not_hispanic")
    groups = group_rows(rows)
    assert subgroups.audit_subgroups(rows, groups, 0.2, seed=0)["Ethnicity"] == []
    assert characteristics.compare_admitted(rows, groups).levels["Ethnicity"] == []


def test_temporal_parts_are_withheld_together(make_row_table):
    rows = make_row_table()
    splits = measure_temporal_splits(rows, (rows["patient"] >= 8).to_numpy(), rows["as_of"].min().date(), seed=0)
    assert [bool(split.models) for split in splits.values()] == [True, False, False]


@pytest.mark.parametrize(("leavers", "children"), [(3, None), (150, 450)])
def test_small_lost_patient_count_is_not_disclosed(make_row_table, leavers, children):
    rows = make_row_table()
    rows.loc[rows["patient"] < leavers, "last_seen"] = pd.Timestamp("2020-06-01")
    split = measure_without_lost_patients(rows, pd.Timestamp("2022-12-31").date(), seed=0)
    assert split.models["xgboost"].auroc
    assert (split.counts and split.counts.children) == children
    # Precision and recall are ratios of the hidden counts, to four figures.
    assert bool(split.models["xgboost"].precision_at_k) == bool(split.models["xgboost"].net_benefit) == bool(children)


def test_quartiles_of_rare_values_are_suppressed(make_row_table):
    rows = make_row_table()
    rows.loc[rows["patient"] >= 20, "duration"] = np.nan
    table = characteristics.compare_admitted(rows, group_rows(rows))
    assert list(table.quartiles) == ["Age, years", "Last HbA1c, %"]


def test_drift_reference_suppresses_rare_flag():
    patient_index = np.repeat(np.arange(100), 5)
    assert drift.compute_distribution((patient_index < 3).astype(float), patient_index) == drift.compute_distribution(
        np.zeros(500), patient_index
    )
    assert drift.compute_distribution((patient_index < 30).astype(float), patient_index).shares == [0.7, 0.3, 0]
