"""Training rows and out-of-fold predictions as DataFrames for analysts. They hold patient data and are never saved."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from models.features.catalogue import FEATURE_COLUMNS
from models.inference.manifest import TIERS
from models.training.predictions import Predictions
from models.training.rows import TrainingRows
from models.validation.tables import build_row_table


def build_feature_frame(rows: TrainingRows, local_names: Sequence[str]) -> pd.DataFrame:
    """Return one row per patient and landmark. `local_names` are those of the site's `[[features]]`, in order."""
    features = {name: rows.current[:, index] for name, index in _name_columns(local_names).items()}
    return pd.concat([_build_outcome_frame(rows), pd.DataFrame(features)], axis=1)


def build_prediction_frame(rows: TrainingRows, held_out: Predictions, local_names: Sequence[str]) -> pd.DataFrame:
    """Return the rows of `build_feature_frame`, with predictions and SHAP values after the features."""
    predictions = {
        "risk": held_out.risk,
        "lstm_risk": np.nan if held_out.lstm_risk is None else held_out.lstm_risk,
        "tier": pd.Categorical.from_codes(held_out.tier, pd.Index(TIERS), ordered=True),
        **{f"shap_{name}": held_out.shap[:, index] for name, index in _name_columns(local_names).items()},
    }
    return pd.concat([build_feature_frame(rows, local_names), pd.DataFrame(predictions)], axis=1)


def _name_columns(local_names: Sequence[str]) -> dict[str, int]:
    """Return the catalogue's column indices by name, without the local columns that the site has not declared."""
    standard = {name: index for name, index in FEATURE_COLUMNS.items() if not name.startswith("local_")}
    return standard | {f"local_{name}": FEATURE_COLUMNS[f"local_{i}"] for i, name in enumerate(local_names, 1)}


def _build_outcome_frame(rows: TrainingRows) -> pd.DataFrame:
    table = build_row_table(rows)
    local_groups = [
        groups.get(as_of, {}) for groups, as_of in zip(table["local_subgroups"], rows.as_of.tolist(), strict=True)
    ]
    outcomes = pd.DataFrame(
        {
            "patient": np.array(rows.patient_ids)[rows.patient_index],
            "as_of": rows.as_of,
            "label": pd.arrays.BooleanArray(rows.label, mask=~rows.labelled),
            "follow_up_days": rows.follow_up_days,
            "event": rows.event,
        }
    )
    standard_groups = table[["sex", "race", "ethnicity", "insurance"]].add_prefix("subgroup_")
    return pd.concat([outcomes, standard_groups, pd.DataFrame(local_groups).add_prefix("subgroup_local_")], axis=1)
