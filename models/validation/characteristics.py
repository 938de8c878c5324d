"""Tables of patient characteristics: admitted against not admitted, and highest risk against the rest."""

import numpy as np
import pandas as pd
from msgspec import Struct

from models.arrays import Mask
from models.validation.groups import EARLIER_DKA, ORDINAL_CHARACTERISTICS, categorise_flags
from models.validation.performance import SERVED_MODEL, TOP_SHARE
from models.validation.suppression import MIN_CELL_SIZE, list_comparable_levels, pool_categories

_MEASURES = {
    "age": "Age, years",
    "duration": "Diabetes duration, years",
    "hba1c": "Last HbA1c, %",
}


class CharacteristicLevel(Struct, frozen=True):
    name: str
    counts: tuple[int, int]


class GroupComparison(Struct, frozen=True):
    """Each pair holds the selected group and then the rest."""

    totals: tuple[int, int]
    quartiles: dict[str, list[list[float]]]
    levels: dict[str, list[CharacteristicLevel]]  # empty if pooling leaves a single level


def compare_groups(
    rows: pd.DataFrame, groups: pd.DataFrame, selected: Mask, min_count: int = MIN_CELL_SIZE
) -> GroupComparison | None:
    """Compare the selected rows with the rest. Return None if either side is a small cell."""
    sides = (rows[selected], rows[~selected])
    if min(side["patient"].nunique() for side in sides) < max(min_count, 1):
        return None
    levels = {}
    for name in map(str, groups):
        group = pool_categories(
            groups[name],
            rows["patient"],
            selected,
            ordered=name in ORDINAL_CHARACTERISTICS,
            empty_sides=True,
            min_count=min_count,
        )
        levels[name] = [
            CharacteristicLevel(level, (int((group[selected] == level).sum()), int((group[~selected] == level).sum())))
            for level in list_comparable_levels(group)
        ]
    quartiles = {
        name: [[round(float(value), 1) for value in side[column].quantile([0.25, 0.5, 0.75])] for side in sides]
        for column, name in _MEASURES.items()
        if min(side["patient"][side[column].notna()].nunique() for side in sides) >= max(min_count, 1)
    }
    return GroupComparison((len(sides[0]), len(sides[1])), quartiles, levels)


def compare_admitted(
    rows: pd.DataFrame, groups: pd.DataFrame, min_count: int = MIN_CELL_SIZE
) -> GroupComparison | None:
    """Compare admitted patients with the rest, at each patient's latest assessment."""
    admitted = rows.groupby("patient")["label"].transform("any")
    latest = rows.groupby("patient")["as_of"].idxmax()
    # At the latest assessment, earlier DKA would duplicate the outcome.
    return compare_groups(
        rows.loc[latest], groups.loc[latest].drop(columns=EARLIER_DKA), admitted.loc[latest].to_numpy(), min_count
    )


def compare_top_risk(
    rows: pd.DataFrame, groups: pd.DataFrame, min_count: int = MIN_CELL_SIZE
) -> GroupComparison | None:
    risk = rows[SERVED_MODEL].to_numpy()
    top = np.asarray(risk >= np.quantile(risk, 1 - TOP_SHARE))
    return compare_groups(
        rows, groups.assign(**{"Admitted within 180 days": categorise_flags(rows["label"])}), top, min_count
    )
