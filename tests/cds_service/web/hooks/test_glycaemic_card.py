from datetime import date

from cds_service.config.settings import Settings
from cds_service.web.hooks.glycaemic_card import build_glycaemic_card
from models.assessment.assess import assess_patient
from tests import fhir_builders

CHART = [
    fhir_builders.build_patient(),
    fhir_builders.build_t1d_condition(onset="2020-01-10"),
    fhir_builders.build_hba1c("first", "2026-03-01", 9.0),
    fhir_builders.build_observation("cholesterol", "2026-06-01", "2093-3", 230, "mg/dL"),
]


def build_card(*resources, latest=10.4, **settings):
    timeline = fhir_builders.build_timeline(
        [*CHART, fhir_builders.build_hba1c("latest", "2026-11-02", latest), *resources]
    )
    return build_glycaemic_card(assess_patient(timeline, date(2027, 1, 2), None), Settings(**settings))


def test_card_starts_with_measurements():
    card = build_card()
    assert card.summary == "HbA1c 10.4% on 2 Nov 2026, above the 7.0% target; trend rising"
    assert card.detail.startswith("**Recent results:** 9.0% → 10.4% since 1 Mar 2026\n\n**Mean:** 9.7% over 2")
    assert "17 of 17 similar children in a study of 79" in card.detail
    assert card.indicator == "info"


def test_card_uses_site_target():
    assert "7.2% on 2 Nov 2026, below the 7.5% target" in build_card(latest=7.2, hba1c_target=7.5).summary


def test_topic_changes_as_control_worsens():
    assert len({build_card(latest=percent).topic for percent in (6.5, 7.2, 8.0)}) == 3


def test_inpatient_card_shows_only_measurements():
    card = build_card(fhir_builders.build_encounter("stay", "2027-01-01", kind="IMP", status="in-progress"))
    assert "10.4%" in card.summary
    assert "17 of 17" not in card.detail
    assert card.extension["poor_control_probability"] is None
