"""The study's tree (rebuilt from its Tables 7 and 8) and its four clusters (Table 6), for a fully known child."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

RiskClass = Literal["low", "moderate", "high"]
RISK_CLASSES: tuple[RiskClass, ...] = ("low", "moderate", "high")
STUDY_PATIENT_COUNT = 79

#: A value for each predictor. The duration is in months.
PredictorValues = Mapping[str, bool | str | float]

DURATION_CUTS = (63, 89.5)


class PublishedGroup(NamedTuple):
    """A leaf of the tree or a cluster, numbered as in the study."""

    number: int
    path: tuple[str, ...]
    poor: int
    children: int

    @property
    def risk_class(self) -> RiskClass:
        return get_risk_class(self.poor, self.children)


def get_risk_class(poor: int, children: int) -> RiskClass:
    """Classify `poor / children` by thirds. A boundary value takes the higher class, as in the study."""
    return RISK_CLASSES[min(3 * poor // children, 2)]


_HIGH = "cholesterol 200 mg/dL or more"
_NORMAL = "cholesterol under 200 mg/dL"
_SHORT = (_HIGH, "diabetes for up to 63 months")
_NO_DKA = (_NORMAL, "no DKA after onset")
_HIGH_ONSET = (*_NO_DKA, "HbA1c 7.5% or more at onset")
_EARLY = (*_HIGH_ONSET, "diabetes for up to 89.5 months")
_LATE = (*_HIGH_ONSET, "diabetes for over 89.5 months")

LEAVES = {
    leaf.number: leaf
    for leaf in (
        PublishedGroup(6, (_HIGH, "diabetes for over 63 months"), 17, 17),
        PublishedGroup(10, (*_SHORT, "rural home"), 5, 5),
        PublishedGroup(9, (*_SHORT, "urban home"), 0, 3),
        PublishedGroup(4, (_NORMAL, "DKA after onset"), 6, 6),
        PublishedGroup(8, (*_NO_DKA, "HbA1c under 7.5% at onset"), 0, 8),
        PublishedGroup(14, (*_EARLY, "low income"), 8, 13),
        PublishedGroup(13, (*_EARLY, "average or high income"), 3, 18),
        PublishedGroup(15, (*_LATE, "urban home"), 6, 6),
        PublishedGroup(16, (*_LATE, "rural home"), 1, 3),
    )
}

_NOT_HIGHER = "mother without higher education"
_NEITHER = (_NOT_HIGHER, "no DKA after onset", "triglycerides under 150 mg/dL")

# The text gives the shares of clusters 1 and 4. Table 2 has 20 rural children with poor control, of whom 7 or 8 are in
# cluster 1; that leaves 13 or 12 for cluster 2, and only 12 of 19 is moderate, as the study calls it.
CLUSTERS = {
    cluster.number: cluster
    for cluster in (
        PublishedGroup(1, (_NOT_HIGHER, "DKA after onset or triglycerides 150 mg/dL or more"), 18, 19),
        PublishedGroup(2, (*_NEITHER, "rural home"), 12, 19),
        PublishedGroup(3, (*_NEITHER, "urban home"), 12, 28),
        PublishedGroup(4, ("mother with higher education", "urban home", "no DKA after onset"), 4, 13),
    )
}

TREE_PREDICTORS = ("cholesterol", "dka", "onset_hba1c", "duration", "income", "home_setting")
CLUSTER_PREDICTORS = ("maternal_education", "dka", "triglycerides", "home_setting", "income")


def find_leaf(values: PredictorValues) -> PublishedGroup:
    rural = values["home_setting"] == "rural"
    months = float(values["duration"])
    if values["cholesterol"]:
        return LEAVES[6 if months > DURATION_CUTS[0] else 10 if rural else 9]
    if values["dka"]:
        return LEAVES[4]
    if not values["onset_hba1c"]:
        return LEAVES[8]
    if months > DURATION_CUTS[1]:
        return LEAVES[16 if rural else 15]
    return LEAVES[14 if values["income"] == "low" else 13]


def find_cluster(values: PredictorValues) -> PublishedGroup | None:
    """Return None if `values` holds one that no patient of the nearest cluster had."""
    rural = values["home_setting"] == "rural"
    if values["maternal_education"] == "higher":
        return None if values["dka"] or rural or values["income"] == "low" else CLUSTERS[4]
    if values["income"] == "high":
        return None
    if values["dka"] or values["triglycerides"]:
        return CLUSTERS[1]
    return CLUSTERS[2 if rural else 3]
