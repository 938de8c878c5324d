"""Is it fair? Selection, contact and the reach of admissions by subgroup, with one row per child."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd
from msgspec import Struct
from scipy.stats import fisher_exact

from fhir_mapping.terminology.local_inputs import LANGUAGE
from models.formatting import LANGUAGES
from models.monitoring.activity import find_first_selections
from models.monitoring.programme import JoinedProgramme
from models.validation.groups import ORDINAL_CHARACTERISTICS, group_rows, list_audited_characteristics
from models.validation.resampling import Estimate, Resamples
from models.validation.suppression import UNKNOWN, list_comparable_levels, pool_categories

Measure = Literal["selected", "contacted", "reach"]
_SIGNIFICANCE_LEVEL = 0.05


class SubgroupShare(Struct):
    measure: Measure
    characteristic: str
    name: str
    patient_count: int  # the denominator
    share: Estimate | None
    other_share: float  # among the other children
    is_lower: bool = False  # than `other_share`, beyond chance after Bonferroni correction


def audit_fairness(
    programme: JoinedProgramme, subgroup_labels: Mapping[str, str], seed: int, min_count: int
) -> list[SubgroupShare]:
    """`subgroup_labels` gives the label of each `[[subgroups]]` table by its name."""
    rows = programme.served if programme.listed.empty else programme.listed
    groups = _group_patients(programme, rows.drop_duplicates("patient"), subgroup_labels)
    admitted = rows[rows["days_to_admission"].notna()]
    outcomes: dict[Measure, pd.Series[bool]] = {
        "selected": rows.groupby("patient")["is_selected"].any(),
        "contacted": find_first_selections(programme)["days_to_reach"].notna(),
        "reach": admitted.groupby("patient")["is_selected"].any(),
    }
    shares, tests = [], []
    for measure, outcome in outcomes.items():
        outcome = outcome[outcome.index.isin(groups.index)]
        if not outcome.any():
            continue
        values, patients = outcome.to_numpy(), outcome.index.to_series()
        resamples = Resamples(patients.to_numpy(), seed)
        # A count times a share gives the numerator, which for "selected" is the denominator of "contacted".
        split = values if measure == "selected" else np.ones(len(values), bool)
        for name in groups.columns:
            group = pool_categories(
                groups.loc[outcome.index, name],
                patients,
                split,
                ordered=name in ORDINAL_CHARACTERISTICS,
                empty_sides=True,
                min_count=min_count,
            )
            for level in list_comparable_levels(group):
                is_member = (group == level).to_numpy()
                if is_member.all():
                    continue
                share, other_share = resamples.estimate_share(values, is_member), float(values[~is_member].mean())
                shares.append(SubgroupShare(measure, name, level, int(is_member.sum()), share, round(other_share, 3)))
                if measure != "selected":  # groups differ in risk, so selection is expected to differ
                    table = [[(values & side).sum(), (~values & side).sum()] for side in (is_member, ~is_member)]
                    tests.append((shares[-1], fisher_exact(table, alternative="less").pvalue))
    for subgroup, p_value in tests:
        subgroup.is_lower = bool(p_value < _SIGNIFICANCE_LEVEL / len(tests))
    return shares


def _group_patients(
    programme: JoinedProgramme, first_rows: pd.DataFrame, subgroup_labels: Mapping[str, str]
) -> pd.DataFrame:
    """Return the categories of the validation report by patient, with language and the site's own subgroups."""
    histories = [programme.histories[index] for index in first_rows["patient"]]
    attributes = pd.DataFrame([history.attributes or {} for history in histories], index=first_rows["patient"])
    ages = [
        (as_of - history.birth_date).days / 365.25 if history.birth_date else np.nan
        for as_of, history in zip(first_rows["as_of"].dt.date, histories, strict=True)
    ]
    codes = attributes.reindex(columns=["sex", "race", "ethnicity", "insurance"]).astype(object)
    # The characteristics that are not audited stay blank.
    blank = dict.fromkeys(("duration", "hba1c", "earlier_dka", "pump", "cgm"), 0)
    frame = codes.assign(age=ages, patient=codes.index, label=False, **blank).rename_axis(None)
    groups = group_rows(frame, min_count=0)
    groups = groups[list_audited_characteristics(groups)]
    labels = {f"local:{name}": label for name, label in subgroup_labels.items()}
    for column, label in (labels if LANGUAGE in subgroup_labels else {LANGUAGE: "Language"} | labels).items():
        values = attributes.reindex(columns=[column])[column].astype(object).fillna(UNKNOWN).tolist()
        if column.removeprefix("local:") == LANGUAGE:  # an EHR may give a code for one child and a name for another
            values = [LANGUAGES.get(value, value) for value in values]
        unique_label = f"{label} ({column.removeprefix('local:')})" if label in groups else label
        groups[unique_label] = pd.Categorical(values, [*sorted(set(values) - {UNKNOWN}), UNKNOWN])
    return groups
