"""The categorical characteristics by which patients are described and performance is audited."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fhir_mapping.terminology.local_inputs import LocalSubgroup
from models.validation.suppression import MIN_CELL_SIZE, UNKNOWN, pool_categories

AGE, YEAR = "Age", "Year"
#: Their categories are pooled only with adjacent ones.
ORDINAL_CHARACTERISTICS = (AGE, "Last HbA1c", "Diabetes duration", YEAR)
EARLIER_DKA = "Earlier DKA"
_UNAUDITED_CHARACTERISTICS = ("Diabetes duration", "Last HbA1c", EARLIER_DKA, "Insulin pump", "Glucose monitor (CGM)")

_CATEGORY_LABELS = {
    "american_indian": "American Indian or Alaska Native",
    "pacific_islander": "Pacific Islander",
    "multiple": "More than one",
    "not_hispanic": "Not Hispanic",
    "self_pay": "Self-pay",
}


def _categorise_codes(codes: "pd.Series[str]") -> "pd.Categorical[str]":
    names = {code: _CATEGORY_LABELS.get(code, code.capitalize()) for code in sorted(codes.dropna().unique())}
    return pd.Categorical([names.get(code, UNKNOWN) for code in codes], [*names.values(), UNKNOWN])


def _categorise_values(values: "pd.Series[float]", cuts: list[float], names: list[str]) -> "pd.Series[Any]":
    bands = pd.cut(values, [-np.inf, *cuts, np.inf], labels=names, right=False)
    return bands.cat.add_categories(UNKNOWN).fillna(UNKNOWN)


def categorise_flags(flags: "pd.Series[bool]") -> "pd.Categorical[str]":
    return pd.Categorical(np.where(flags, "Yes", "No"), ["Yes", "No"])


def _categorise_local_groups(rows: pd.DataFrame, name: str) -> "pd.Categorical[str]":
    values = [
        by_date.get(as_of, {}).get(name) or UNKNOWN
        for by_date, as_of in zip(rows["local_subgroups"], rows["as_of"].dt.date, strict=True)
    ]
    return pd.Categorical(values, [*sorted(set(values) - {UNKNOWN}), UNKNOWN])


def list_audited_characteristics(groups: pd.DataFrame) -> list[str]:
    """Return the columns of `group_rows` that the fairness audit covers."""
    return [name for name in groups.columns if name not in _UNAUDITED_CHARACTERISTICS]


def group_rows(
    rows: pd.DataFrame, local_subgroups: Sequence[LocalSubgroup] = (), min_count: int = MIN_CELL_SIZE
) -> pd.DataFrame:
    """Return one categorical column per characteristic, with small audited categories pooled.

    Every table starts from this pooling and can only pool further, so no two tables differ by a small cell.
    """
    groups = pd.DataFrame(
        {
            "Sex": _categorise_codes(rows["sex"]),
            AGE: _categorise_values(rows["age"], [8, 13, 18], ["Under 8", "8–12", "13–17", "18 or over"]),
            "Race": _categorise_codes(rows["race"]),
            "Ethnicity": _categorise_codes(rows["ethnicity"]),
            "Insurance": _categorise_codes(rows["insurance"]),
            "Diabetes duration": _categorise_values(
                rows["duration"], [2, 5], ["Under 2 years", "2–4 years", "5 years or more"]
            ),
            "Last HbA1c": _categorise_values(rows["hba1c"], [7.5, 9], ["Under 7.5%", "7.5–8.9%", "9% or more"]),
            EARLIER_DKA: categorise_flags(rows["earlier_dka"] > 0),
            "Insulin pump": categorise_flags(rows["pump"]),
            "Glucose monitor (CGM)": categorise_flags(rows["cgm"]),
        },
        index=rows.index,
    )
    for subgroup in local_subgroups:
        is_taken = subgroup.label in (*groups.columns, YEAR)
        label = f"{subgroup.label} ({subgroup.name})" if is_taken else subgroup.label
        groups[label] = _categorise_local_groups(rows, subgroup.name)
    admitted = rows.groupby("patient")["label"].transform("any").to_numpy()
    for name in list_audited_characteristics(groups):
        ordered = name in ORDINAL_CHARACTERISTICS
        groups[name] = pool_categories(groups[name], rows["patient"], admitted, ordered=ordered, min_count=min_count)
    return groups
