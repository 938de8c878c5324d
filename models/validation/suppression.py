"""Small-cell suppression.

A blanked cell can be recovered by subtraction from its total, so small groups are pooled with others instead.
Missing values are not a category to pool with: where they are too few to show, a second group is withheld with them.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import pandas as pd

from models.arrays import Mask

#: The minimum patient count of a cell, as in the policy of the US Centers for Medicare & Medicaid Services.
MIN_CELL_SIZE = 11
UNKNOWN = "Not recorded"
_MAX_POOLED_NAME_COUNT = 4


def pool_small_groups(
    names: Iterable[str], get_size: Callable[[list[str]], int], *, ordered: bool = False, min_count: int = MIN_CELL_SIZE
) -> list[list[str]]:
    """Merge the smallest group with the next smallest (adjacent, if `ordered`) until none is small or one is left."""
    groups = [[name] for name in names]
    sizes = [get_size(group) for group in groups]
    while len(groups) > 1 and min(sizes) < min_count:
        smallest = sizes.index(min(sizes))
        others = [i for i in range(len(groups)) if i != smallest and (not ordered or abs(i - smallest) == 1)]
        first, second = sorted((smallest, min(others, key=sizes.__getitem__)))
        groups[first] += groups.pop(second)
        del sizes[second]
        sizes[first] = get_size(groups[first])
    return groups


def pool_categories(
    group: "pd.Series[str]",
    patient_index: "pd.Series[int]",
    split: Mask,
    *,
    ordered: bool,
    empty_sides: bool = False,
    min_count: int = MIN_CELL_SIZE,
) -> "pd.Series[Any]":
    """Recode a categorical column so that each category has `min_count` patients on both sides of `split`.

    Withheld rows are NaN, in `group` and in the result. With `empty_sides`, a category may lie wholly on one side,
    because a zero count discloses no patient. A `min_count` of 0 pools and withholds nothing.
    """
    cells = pd.DataFrame({"group": group, "patient": patient_index, "split": split}).drop_duplicates()

    def count_sides(selected: "pd.Series[bool]") -> list[int]:
        return cells[selected].groupby("split")["patient"].nunique().tolist()

    def count_patients(names: list[str]) -> int:
        sides = count_sides(cells["group"].isin(names))
        return min(sides) if len(sides) == 2 or empty_sides else 0

    categories = list(group.cat.remove_unused_categories().cat.categories)
    recorded = [name for name in categories if name != UNKNOWN]
    pools = pool_small_groups(recorded, count_patients, ordered=ordered, min_count=min_count)
    pools = [pool for pool in pools + [[UNKNOWN]] * (UNKNOWN in categories) if count_patients(pool) >= min_count]
    # Complementary suppression takes the largest group, because the total approximates that one best.
    while pools and min(count_sides(~cells["group"].isin(chain(*pools))), default=min_count) < min_count:
        pools.remove(max(pools, key=lambda pool: cells["group"].isin(pool).sum()))
    names = {name: _format_pool_name(pool, ordered) for pool in pools for name in pool}
    return group.astype(object).map(names).astype(pd.CategoricalDtype(list(dict.fromkeys(names.values()))))


def _format_pool_name(names: list[str], ordered: bool) -> str:
    if ordered or len(names) <= _MAX_POOLED_NAME_COUNT:
        return " / ".join(names)
    return f"{names[0]} / {names[1]} / {len(names) - 2} others"


def list_comparable_levels(group: "pd.Series[Any]") -> list[str]:
    """Return the categories of a result of `pool_categories`, or nothing if they allow no comparison."""
    levels = list(group.cat.categories)
    return levels if len(levels) > 1 or (levels != [UNKNOWN] and group.isna().any()) else []


def suppress_small_count(patient_count: int) -> int | None:
    return None if 0 < patient_count < MIN_CELL_SIZE else patient_count


def pool_counts(counts: Mapping[str, int]) -> dict[str, int | None]:
    """Pool small counts by reason. A count that is still small becomes None."""
    pools_of_names = pool_small_groups(
        [name for name, count in counts.items() if count], lambda names: sum(counts[name] for name in names)
    )
    totals = {"; or ".join(pool): sum(counts[name] for name in pool) for pool in pools_of_names}
    return {name: total if total >= MIN_CELL_SIZE else None for name, total in totals.items()}
