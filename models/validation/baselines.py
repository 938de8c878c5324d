"""Baseline models: logistic regression on the last HbA1c alone, and on HbA1c, earlier DKA and insurance."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from models.arrays import Floats, Integers

_COLUMN_COUNTS = {"hba1c_alone": 1, "logistic": 4}


def _build_design_matrix(rows: pd.DataFrame, median_hba1c: float) -> Floats:
    # HbA1c is missing if the patient's only result was taken during a DKA stay.
    insurance, hba1c = rows["insurance"], rows["hba1c"].fillna(median_hba1c)
    return np.column_stack(
        [hba1c - 8, rows["earlier_dka"] > 0, insurance.isin(["public", "self_pay"]), insurance.isna()]
    ).astype(float)


def predict_baselines(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Floats]:
    train_matrix, test_matrix = (_build_design_matrix(rows, train["hba1c"].median()) for rows in (train, test))
    return {
        name: LogisticRegression(C=100, solver="newton-cholesky")
        .fit(train_matrix[:, :width], train["label"])
        .predict_proba(test_matrix[:, :width])[:, 1]
        for name, width in _COLUMN_COUNTS.items()
    }


def cross_validate_baselines(rows: pd.DataFrame, fold: Integers) -> dict[str, Floats]:
    """Return each row's baseline risks, from models fitted without its fold."""
    risks = {name: np.empty(len(rows)) for name in _COLUMN_COUNTS}
    for fold_index in np.unique(fold):
        is_held_out = fold == fold_index
        for name, risk in predict_baselines(rows[~is_held_out], rows[is_held_out]).items():
            risks[name][is_held_out] = risk
    return dict(risks)
