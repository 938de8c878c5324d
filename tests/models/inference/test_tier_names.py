import pytest

from models.assessment.assess import assess_patient
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.pack import load_pack
from models.inference.tier_names import format_tier_name
from models.inference.tiers import SplitCondition, TierRule
from tests.models.inference.test_pack import FORMAT_1
from tests.models.patient_builders import AS_OF, build_high_risk_timeline


def build_rule(*conditions):
    return TierRule("high", tuple(SplitCondition(FEATURE_COLUMNS[name], *rest, "") for name, *rest in conditions))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([("dka_count", 0.5, True), ("dka_count", 1.5, True)], "repeated DKA"),
        ([("days_since_dka", 1440.5, False)], "DKA in the past 4 years"),
        ([("days_since_dka", 1440.5, True), ("hba1c", 8.55, True)], "higher HbA1c"),
        ([("dka_count", 0.5, False)], "no DKA recorded after onset"),
        (
            [("hba1c", 8, True), ("hba1c", 10, False), ("not_private", 0.5, True)],
            "intermediate HbA1c, public or no insurance",
        ),
    ],
)
def test_name_follows_from_the_rule(conditions, expected):
    assert format_tier_name(build_rule(*conditions)) == expected


def test_name_omits_an_imputed_condition():
    rule = build_rule(("hba1c", 8, True), ("not_private", 0.5, True))
    assert format_tier_name(rule, (FEATURE_COLUMNS["not_private"],)) == "higher HbA1c"


def test_format_1_pack_gives_a_tier_name_and_an_interval():
    dka = assess_patient(build_high_risk_timeline(), AS_OF, load_pack(FORMAT_1)).dka
    assert "DKA" in dka.tier_name
    assert 0 < dka.risk_interval[0] < dka.risk < dka.risk_interval[1] < 1
