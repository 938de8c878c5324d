"""Training rows as pandas tables for validation."""

import numpy as np
import pandas as pd

from models.arrays import Mask
from models.features.catalogue import FeatureSpec
from models.training.predictions import Predictions
from models.training.rows import TrainingRows
from models.validation.patient_description import STUDY_FEATURES, PatientDescription
from models.validation.performance import SERVED_MODEL


def build_row_table(data: TrainingRows) -> pd.DataFrame:
    """Return each row's patient description, characteristics and label."""
    patients, patient_index = np.unique(data.patient_index, return_inverse=True)
    descriptions = pd.DataFrame(
        [data.descriptions[data.patient_ids[index]] for index in patients], columns=PatientDescription._fields
    )
    descriptions["last_seen"] = pd.to_datetime(descriptions["last_seen"])
    not_private = data.get_column("not_private")
    insurance_codes = np.select([data.get_column("self_pay") == 1, not_private == 1, not_private == 0], [0, 1, 2], -1)
    return (
        descriptions.iloc[patient_index]
        .reset_index(drop=True)
        .assign(
            patient=data.patient_index.astype(np.int64),
            as_of=data.as_of,
            label=data.label.astype(bool),
            insurance=pd.Categorical.from_codes(insurance_codes, pd.Index(["self_pay", "public", "private"])),
            earlier_dka=data.get_column("dka_count"),
            pump=data.get_column("pump") == 1,
            cgm=data.get_column("cgm") == 1,
            **{name: data.get_column(name).astype(float) for name in ("age", "duration", "hba1c")},
        )
    )


def add_predictions(rows: pd.DataFrame, predictions: Predictions, *, lstm: bool = True) -> pd.DataFrame:
    lstm_column = {"lstm": predictions.lstm_risk} if lstm and predictions.lstm_risk is not None else {}
    return rows.assign(tier=predictions.tier, **{SERVED_MODEL: predictions.risk}, **lstm_column)


def build_study_table(rows: pd.DataFrame) -> tuple[pd.DataFrame, Mask]:
    """Return the XGBoost study's features and label, one row per eligible patient."""
    patients = rows.drop_duplicates("patient").dropna(subset="study_features")
    features = pd.DataFrame(patients["study_features"].tolist(), columns=list(STUDY_FEATURES), dtype=float)
    return features, patients["ever_admitted"].to_numpy(bool)


def format_feature_title(feature: FeatureSpec) -> str:
    return f"{feature.label} ({feature.unit})" if feature.unit not in ("", "admissions", "visits") else feature.label
