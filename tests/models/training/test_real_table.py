"""The boosting, SHAP and tier code on real hospital stays.

Clore, Cios, DeShazo and Strack (2014), Diabetes 130-US Hospitals for Years 1999-2008, doi:10.24432/C5230J, CC BY 4.0.
The table has no dates, so this tests ranking and the fitting code, and not a 180-day risk.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from models.statistics import assign_grouped_folds
from models.training.boosting import fit_boosted_trees
from models.training.clustering import fit_tiers
from models.validation.metrics import RankedList
from models.validation.resampling import Resamples, compute_estimate
from tests.models.training.test_trees import build_offset

DIED_OR_HOSPICE = [11, 13, 14, 19, 20, 21]


@pytest.fixture(scope="module")
def stays(shared_data):
    """Children's stays with type 1 diabetes: features, whether the child's next stay is for DKA, and the child."""
    table = pd.read_csv(shared_data / "uci-diabetes-130" / "diabetic_data.csv.gz", dtype=str, keep_default_na=False)
    table["young"] = table["age"].isin(["[0-10)", "[10-20)"])
    table = table[table.groupby("patient_nbr")["young"].transform("any")]
    table = table.sort_values("encounter_id", key=lambda ids: ids.astype(int))

    def has_code(pattern):
        return table.filter(like="diag_").apply(lambda codes: codes.str.fullmatch(pattern)).any(axis=1)

    dka, patient_index = has_code(r"250\.1\d?"), table["patient_nbr"].astype(int)
    features = pd.DataFrame(
        {
            "DKA now": dka,
            "Earlier DKA": dka.groupby(patient_index).cumsum() - dka,
            "Stays in the past year": table["number_inpatient"],
            "Emergency visits in the past year": table["number_emergency"],
            "Female": table["gender"] == "Female",
            "Ten or older": table["age"] == "[10-20)",
            "HbA1c band": table["A1Cresult"].map({"Norm": 0, ">7": 1, ">8": 2}),
            "Medicaid": table["payer_code"] == "MD",
        }
    ).astype(float)
    label = dka.groupby(patient_index).shift(-1, fill_value=False)
    kept = (
        table["young"] & has_code(r"250\.\d[13]") & ~table["discharge_disposition_id"].astype(int).isin(DIED_OR_HOSPICE)
    )
    return features[kept], label[kept].to_numpy(bool), patient_index[kept].to_numpy()


def test_held_out_patients_are_ranked_and_tiered(stays):
    features, label, patient_index = stays
    assert (len(label), len(set(patient_index)), label.sum()) == (671, 558, 82)
    matrix, aurocs, rates = features.to_numpy(), [], []
    for seed in range(3):
        fold, score, tier = (
            assign_grouped_folds(patient_index, label, 5, seed),
            np.empty(len(label)),
            np.empty(len(label)),
        )
        for held_out in (fold == index for index in range(5)):
            training_label, training_index = label[~held_out], patient_index[~held_out]
            offset = build_offset(training_label)._replace(
                fold=assign_grouped_folds(training_index, training_label, 3, seed)
            )
            trees, _ = fit_boosted_trees(matrix[~held_out], training_label, offset, seed=seed)
            shap, filled = trees.explain(matrix), trees.impute_missing(matrix)
            risk = expit(offset.centre + shap[~held_out].sum(axis=1))
            tiers, _ = fit_tiers(
                filled[~held_out],
                shap[~held_out],
                training_label,
                list(features),
                patient_index=training_index,
                risk=risk,
                seed=seed,
            )
            score[held_out], tier[held_out] = (
                trees.baseline + shap[held_out].sum(axis=1),
                tiers.assign_tiers(filled[held_out]),
            )
        aurocs.append(compute_estimate(RankedList(score, label, Resamples(patient_index, seed)).compute_auroc()))
        rates.append([label[tier == index].mean() for index in (0, 2)])

    assert np.mean([auroc.value for auroc in aurocs]) == pytest.approx(0.77, abs=0.03)
    assert all(auroc.low > 0.6 for auroc in aurocs)
    assert all(high > 3 * low for low, high in rates)
