"""Encounter kinds, stays with no end, and diagnosis dates."""

from datetime import date

import pytest
from pydantic import ValidationError

from fhir_mapping.clinical.facts import ExclusionReason
from fhir_mapping.terminology.site import SiteMapping
from tests.fhir_builders import (
    SNOMED,
    build_concept,
    build_condition,
    build_dka_stay,
    build_encounter,
    build_hba1c,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
    build_timeline,
)

LOCAL_CLASS = {"system": "urn:local", "code": "13", "display": "Support OP Encounter"}


@pytest.mark.parametrize(
    ("encounter_class", "type_name", "expected"),
    [
        ("AMB", "Telephone", "telephone"),
        ("VR", "Phone follow-up", "telephone"),
        ("AMB", "No Show", "no_show"),
        ("AMB", "Refill", "other"),
        ("AMB", "Office visit for refill", "clinic"),
        ("AMB", "Emergency room admission", "inpatient"),
        ("AMB", "Hospitalization follow-up", "clinic"),
        (LOCAL_CLASS, "Telemedicine", "video"),
        (LOCAL_CLASS, "Refill", "other"),
    ],
)
@pytest.mark.parametrize("class_mapping", [{}, {"urn:local|13": "clinic"}])
def test_type_refines_class(encounter_class, type_name, expected, class_mapping):
    visit = build_encounter("e", "2026-06-01", "2026-06-01", encounter_class, type=[{"text": type_name}])
    assert build_snapshot(visit, encounter_classes=class_mapping).encounters[0].kind == expected


@pytest.mark.parametrize("key", ["urn:types|7", "nurse CONTACT"])
def test_encounter_type_mapping_overrides_class(key):
    visit = build_encounter("e", "2026-06-01", type=[build_concept("urn:types", "7", "Nurse contact")])
    assert build_snapshot(visit, encounter_types={key: "telephone"}).encounters[0].kind == "telephone"


@pytest.mark.parametrize(
    ("start", "end", "episode_count"),
    [("2026-06-01", "2026-06-03", 1), ("2026-06-01T23:30:00Z", "2026-06-02T00:30:00Z", 0)],
)
def test_overnight_ambulatory_encounter_with_dka_is_stay(start, end, episode_count):
    assert (
        len(build_snapshot(build_t1d_condition(), *build_dka_stay("e", start, end, "AMB")).dka_episodes)
        == episode_count
    )


@pytest.mark.parametrize(
    ("later_fields", "is_in_hospital"),
    [({}, False), ({"type": [{"text": "Telephone"}]}, True), ({"partOf": build_reference("Encounter/e")}, True)],
)
def test_later_attended_encounter_ends_open_stay(later_fields, is_in_hospital):
    stay = build_dka_stay("e", "2026-12-20", None, status="in-progress")
    snapshot = build_snapshot(build_t1d_condition(), *stay, build_encounter("v", "2026-12-22", **later_fields))
    assert bool(snapshot.current_stay) == is_in_hospital
    assert is_in_hospital or snapshot.dka_episodes[0].end_date < date(2026, 12, 22)


@pytest.mark.parametrize(("kind", "status"), [("EMER", "in-progress"), ("IMP", "finished")])
def test_stay_without_end_is_not_ongoing(kind, status):
    assert build_snapshot(build_encounter("e", "2026-12-30", None, kind, status=status)).current_stay is None


def test_finished_stay_without_end_includes_later_diagnosis():
    resources = [build_encounter("e", "2026-06-01", None, "IMP"), build_condition("c", "E10.10", recorded="2026-06-05")]
    assert [str(episode.event_date) for episode in build_snapshot(build_t1d_condition(), *resources).dka_episodes] == [
        "2026-06-01"
    ]


def test_time_zone_converts_utc_times_except_midnight():
    results = [build_hba1c("a", "2026-06-02T01:30:00Z", 9), build_hba1c("b", "2026-07-02T00:00:00Z", 8)]
    snapshot = build_snapshot(*results, time_zone="America/Chicago")
    assert [str(result.event_date) for result in snapshot.hba1c] == ["2026-06-01", "2026-07-02"]
    with pytest.raises(ValidationError, match="America/Chicago"):
        SiteMapping(time_zone="America/Chicgo")


@pytest.mark.parametrize("fields", [{"onset": "2013-05-20"}, {"onset": None, "onsetAge": {"value": 0, "code": "a"}}])
def test_onset_at_birth_is_placeholder(fields):
    onset = build_snapshot(build_t1d_condition(recorded="2021-03-04", **fields)).onset
    assert (str(onset.event_date), onset.confirmed) == ("2021-03-04", False)


@pytest.mark.parametrize(
    ("code", "is_type1"),
    [
        (build_concept(SNOMED, "367991000119101"), True),
        (build_concept(SNOMED, "1", "Retinopathy due to type 1 diabetes mellitus"), True),
        ({"coding": [{"code": "E10.9"}]}, True),
        *(({"text": text}, True) for text in ("Type 1 diabetes mellitus without complications", "T1DM", "DM type I")),
        *(
            ({"text": text}, False)
            for text in ("Family history of type 1 diabetes", "Possible T1D", "Type II diabetes", "MODY type 1")
        ),
    ],
)
def test_type1_by_code_or_name(code, is_type1):
    assert (build_snapshot(build_t1d_condition(code=code)).not_t1d_reason is None) == is_type1


def test_partial_date_is_not_known_before_its_date():
    diagnosis = build_condition("c", "F32.9", onset="2026")
    assert build_snapshot(build_t1d_condition(), diagnosis, as_of="2026-03-01") == build_snapshot(
        build_t1d_condition(), as_of="2026-03-01"
    )
    assert build_snapshot(build_t1d_condition(onset="2026"), as_of="2026-03-01").coded_events == []


def test_later_encounter_does_not_date_undated_condition():
    resources = [build_t1d_condition(), build_condition("c", "F32.9")]
    later = build_encounter("e", "2026-06-01", reasonReference=[build_reference("Condition/c")])
    assert build_snapshot(*resources, later, as_of="2025-01-01") == build_snapshot(*resources, as_of="2025-01-01")


def test_modifier_extension_excludes_observation():
    snapshot = build_snapshot(build_hba1c("a", "2026-06-01", 9, modifierExtension=[{"url": "urn:x"}]))
    assert not snapshot.hba1c
    assert [(record.category, record.concept) for record in snapshot.excluded_records] == [
        (ExclusionReason.MODIFIER_EXTENSION, "hba1c")
    ]


def test_last_day_ignores_future_records():
    resources = [build_patient(), build_hba1c("a", "2026-06-01", 9), build_hba1c("b", "2052-06-01", 9)]
    assert build_timeline(resources).get_last_record_date(date(2027, 1, 2)) == date(2026, 6, 1)
