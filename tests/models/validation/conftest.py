import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture
def make_row_table():
    """A factory of row tables whose `xgboost` column is the true risk."""

    def build_table(patient_count=600, seed=0):
        rng = np.random.default_rng(seed)
        patient_index = np.repeat(np.arange(patient_count), 6)
        quarter = np.tile(np.arange(6), patient_count)

        def expand_to_rows(values):
            return np.asarray(values)[patient_index]

        hba1c = expand_to_rows(rng.normal(8.5, 1.5, patient_count)) + rng.normal(0, 0.4, len(patient_index))
        risk = expit(-2.8 + 0.7 * (hba1c - 8.5))
        return pd.DataFrame(
            {
                "patient": patient_index,
                "as_of": pd.Timestamp("2020-01-01") + pd.to_timedelta(90 * quarter, "D"),
                "label": rng.random(len(patient_index)) < risk,
                "sex": expand_to_rows(rng.choice(["female", "male"], patient_count)),
                "race": expand_to_rows(rng.choice(["white", "black"], patient_count, p=[0.7, 0.3])),
                "ethnicity": None,
                "insurance": expand_to_rows(rng.choice(["public", "private"], patient_count)),
                "age": expand_to_rows(rng.uniform(3, 19, patient_count)) + quarter / 4,
                "duration": expand_to_rows(rng.uniform(0, 7, patient_count)) + quarter / 4,
                "hba1c": hba1c,
                "earlier_dka": expand_to_rows(rng.poisson(0.3, patient_count)),
                "pump": expand_to_rows(rng.random(patient_count) < 0.5),
                "cgm": expand_to_rows(rng.random(patient_count) < 0.5),
                "last_seen": pd.Timestamp("2022-12-01"),
                "bucket": expand_to_rows(rng.integers(128, size=patient_count)),
                "xgboost": risk,
            }
        )

    return build_table
