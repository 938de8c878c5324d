"""Tables rebuilt from the counts published in doi:10.3390/math11204388. They contain no real patient's row."""

import numpy as np
import pandas as pd

# Table 8: each leaf's children by cluster, with the two of cluster 4 that it omits from leaf 6.
LEAVES_BY_CLUSTER = {
    1: {4: 6, 6: 9, 10: 2, 15: 1, 14: 1},
    2: {6: 4, 10: 3, 14: 5, 16: 3, 13: 2, 8: 2},
    3: {6: 2, 15: 4, 14: 7, 13: 9, 8: 5, 9: 1},
    4: {6: 2, 15: 1, 13: 7, 8: 1, 9: 2},
}


def repeat_values(**counts):
    return [value for value, count in counts.items() for _ in range(count)]


def build_table_6(seed=0):
    """Return rows with Table 6's marginal counts per cluster; `seed` determines the joint distribution."""
    rng = np.random.default_rng(seed)
    margins = {
        1: (
            repeat_values(No=19),
            repeat_values(Rural=8, Urban=11),
            repeat_values(Low=9, Average=10),
            repeat_values(Yes=15, No=4),
            repeat_values(No=7, Yes=12),
        ),
        2: (
            repeat_values(No=19),
            repeat_values(Rural=19),
            repeat_values(Low=11, Average=8),
            repeat_values(No=19),
            repeat_values(No=19),
        ),
        3: (
            repeat_values(No=28),
            repeat_values(Urban=28),
            repeat_values(Low=9, Average=19),
            repeat_values(No=28),
            repeat_values(No=28),
        ),
        4: (
            repeat_values(Yes=13),
            repeat_values(Urban=13),
            repeat_values(Average=3, High=10),
            repeat_values(No=13),
            repeat_values(No=12, Yes=1),
        ),
    }
    poor = {1: 18, 2: 12, 3: 12, 4: 4}
    parts = [
        pd.DataFrame(
            {
                "cluster": cluster,
                "maternal education": education,
                "home": rng.permutation(home),
                "income": rng.permutation(income),
                "DKA": dka,
                "high triglycerides": triglycerides,
                "poor control": repeat_values(Yes=poor[cluster], No=len(dka) - poor[cluster]),
            }
        )
        for cluster, (education, home, income, dka, triglycerides) in margins.items()
    ]
    table = pd.concat(parts, ignore_index=True)
    later = table.index[table.cluster > 1]
    for _, rows in table.loc[later].groupby("cluster"):
        table.loc[rows.index, "poor control"] = rng.permutation(rows["poor control"])
    return table


def build_clinic_table(seed=0):
    """Return the rows of Table 6 with synthetic values for further variables."""
    rng = np.random.default_rng(seed)
    table = build_table_6(seed).drop(columns="cluster")
    poor = (table["poor control"] == "Yes").to_numpy()
    table.insert(0, "id", [f"child-{number}" for number in range(1, 80)])
    table["sex"] = rng.choice(["Male", "Female"], 79)
    table["high cholesterol"] = np.where(rng.random(79) < np.where(poor, 0.48, 0.09), "Yes", "No")
    table["months"] = (6 + rng.gamma(2, np.where(poor, 45, 28))).round().astype(int)
    table["BMI z"] = rng.normal(np.where(poor, -0.32, -1.32), 1.6).round(2)
    table["platelet volume"] = rng.normal(10.6, 1.1, 79).round(1)
    return table
