import pytest

from tests.fhir_builders import (
    ICD9,
    ICD10,
    ICD10CM,
    SNOMED,
    build_concept,
    build_condition,
    build_dka_stay,
    build_encounter,
    build_observation,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
    build_timeline,
)

START, END = "2026-08-14", "2026-08-17"
LOCAL = "urn:oid:1.2.840.114350.1.72"


def get_dka_dates(*resources, **options):
    return [
        str(episode.event_date) for episode in build_snapshot(build_t1d_condition(), *resources, **options).dka_episodes
    ]


def build_stay(**fields):
    return build_encounter("e", START, END, "IMP", **fields)


@pytest.mark.parametrize(
    "resources",
    [
        [build_stay(), build_condition("c", "E10.10", encounter_id="e")],
        [build_stay(), build_condition("c", "E10.10", encounter_id="e", onset="2026-08-12")],
        [build_stay(diagnosis=[{"condition": build_reference("Condition/c")}]), build_condition("c", "E10.10")],
        [
            build_stay(diagnosis=[{"condition": build_reference("Condition/c")}]),
            build_condition("c", "E10.10", recorded="2026-09-20"),
        ],
        [
            build_stay(reasonReference=[build_reference("https://ehr.example.org/Condition/c/_history/2")]),
            build_condition("c", "E10.10"),
        ],
        [build_stay(reasonCode=[build_concept(ICD10CM, "E10.10")])],
        [build_stay(), build_condition("c", "E10.10", onset="2026-08-16")],
        [build_stay(), build_condition("c", "E10.10", recorded=END)],
        [build_stay(reasonReference=[build_reference("#c")], contained=[build_condition("c", "E10.10")])],
    ],
)
def test_dka_code_linked_to_stay_is_counted(resources):
    chart = build_snapshot(build_t1d_condition(), *resources)
    assert [(str(episode.event_date), episode.sources) for episode in chart.dka_episodes] == [(START, ("Encounter/e",))]
    assert not chart.excluded_records


@pytest.mark.parametrize(
    ("system", "code", "is_dka"),
    [
        (ICD10CM, "e1011", True),
        (ICD10CM, "E11.10", True),
        ("urn:oid:2.16.840.1.113883.6.90", "E13.10", True),
        (ICD10, "E14.1", True),
        (ICD10, "E10.15", True),
        (ICD9, "250.12", True),
        (ICD9, "249.10", True),
        (SNOMED, "420422005", True),
        (ICD10, "E10.13", False),
        (ICD10CM, "E10.65", False),
        (ICD10CM, "E87.20", False),
        (ICD9, "250.23", False),
        (SNOMED, "735537007", False),
        (SNOMED, "783231000000106", False),
        (SNOMED, "E10.10", True),
    ],
)
def test_dka_codes_by_system(system, code, is_dka):
    assert get_dka_dates(build_stay(), build_condition("c", code, system=system, encounter_id="e")) == (
        [START] if is_dka else []
    )


@pytest.mark.parametrize(("ph", "expected"), [(7.1, [START]), (7.4, [])])
def test_unspecified_coma_requires_acidosis(ph, expected):
    coma = build_condition("c", "250.33", system=ICD9, encounter_id="e")
    assert get_dka_dates(build_stay(), coma, build_observation("o", START, "2746-6", ph, None)) == expected


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (START, [START]),
        ("2026-08-19", [START]),
        ("2026-08-20", [START, "2026-08-20"]),
    ],
)
def test_stays_within_two_days_are_one_episode(second, expected):
    assert get_dka_dates(*build_dka_stay("a", START, END), *build_dka_stay("b", second, second, "EMER")) == expected


@pytest.mark.parametrize(
    ("resources", "reason"),
    [
        (build_dka_stay("e", START, START, "AMB"), "at a visit"),
        ([build_condition("c", "E10.10", onset=START)], "not tied"),
        ([build_stay(), build_condition("c", "E10.10", onset="2026-08-19")], "not tied"),
        ([build_stay(), build_condition("c", "E10.10", onset="2026-08")], "not tied"),
        (build_dka_stay("e", START, END, status="entered-in-error"), "not tied"),
        (
            [
                build_stay(),
                build_condition("c", "E10.10", encounter_id="e", verificationStatus=build_concept("s", "provisional")),
            ],
            "provisional",
        ),
        ([build_condition("c", "x", onset=START, code={"text": "Diabetic ketoacidosis"})], "not tied"),
        (
            [
                build_stay(
                    reasonReference=[build_reference("#c")],
                    contained=[build_condition("c", "E10.10", verificationStatus=build_concept("s", "provisional"))],
                )
            ],
            "provisional",
        ),
    ],
)
def test_uncounted_evidence_is_possible_dka(resources, reason):
    chart = build_snapshot(build_t1d_condition(), *resources)
    assert (chart.dka_episodes, len(chart.possible_dka), chart.dka_unknown_reason) == ([], 1, None)
    assert [reason in record.reason for record in chart.excluded_records] == [True]


@pytest.mark.parametrize("status", ["refuted", "entered-in-error"])
def test_withdrawn_diagnosis_is_ignored(status):
    chart = build_snapshot(
        build_t1d_condition(),
        build_stay(),
        build_condition("c", "E10.10", encounter_id="e", verificationStatus=build_concept("s", status)),
    )
    assert (chart.dka_episodes, chart.excluded_records) == ([], [])


@pytest.mark.parametrize(
    ("kind", "end", "fields", "outcome"),
    [
        ("OBSENC", START, {}, "episode"),
        ({"system": "http://terminology.hl7.org/CodeSystem/v2-0004", "code": "E"}, START, {}, "episode"),
        ({"code": "IMP"}, START, {}, "episode"),
        ({"system": LOCAL, "code": "1", "display": "Inpatient"}, START, {}, "episode"),
        ({"system": LOCAL, "code": "1"}, START, {"type": [build_concept(SNOMED, "32485007")]}, "episode"),
        ({"system": LOCAL, "code": "1"}, START, {"type": [{"text": "ED visit"}]}, "episode"),
        ({"system": LOCAL, "code": "1"}, START, {"hospitalization": {"admitSource": {"text": "home"}}}, "episode"),
        ({"system": LOCAL, "code": "1"}, END, {}, "episode"),
        (None, END, {}, "episode"),
        ({"system": LOCAL, "code": "1", "display": "Office visit"}, START, {}, "none"),
        ({"system": LOCAL, "code": "1", "display": "Hospital Encounter"}, START, {}, "unknown"),
        ({"system": LOCAL, "code": "1", "display": "Clinic visit after admission"}, START, {}, "unknown"),
        (None, START, {"type": [{"text": "ED follow-up"}]}, "unknown"),
        (None, START, {"type": [{"text": "Diabetes Ed"}]}, "unknown"),
        (None, START, {}, "unknown"),
    ],
)
def test_encounter_class_in_unknown_system(kind, end, fields, outcome):
    chart = build_snapshot(build_t1d_condition(), *build_dka_stay("e", START, end, kind, **fields))
    assert (bool(chart.dka_episodes), bool(chart.dka_unknown_reason)) == (outcome == "episode", outcome == "unknown")


def test_site_mapping_classifies_encounter_class():
    resources = build_dka_stay("e", START, START, {"system": LOCAL, "code": "1"})
    assert get_dka_dates(*resources, encounter_classes={f"{LOCAL}|1": "inpatient"}) == [START]


@pytest.mark.parametrize(
    "resources",
    [
        [build_condition("c", "E10.10", encounter_id="gone")],
        [build_condition("c", "E10.10", encounter={"identifier": {"value": "7"}})],
        build_dka_stay("e", None, None),
        [build_encounter("e", None, None, "IMP", reasonCode=[build_concept(ICD10CM, "E10.10")])],
        build_dka_stay("e", START, END, period="August"),
        build_dka_stay("e", START, END, [build_concept("s", "IMP")]),
        [build_stay(reasonCode=build_concept(ICD10CM, "E10.10"))],
        [build_stay(), build_condition("c", "E10.10", encounter_id="e", recordedDate=20260817)],
        [build_stay(), build_condition("c", "x", encounter_id="e", code={"text": "DKA protocol discussed"})],
        [build_stay(), build_condition("c", "25011", system=LOCAL, encounter_id="e")],
        [build_stay(diagnosis=[{"condition": build_reference("Condition/gone")}])],
        [build_stay(diagnosis=[{"condition": build_reference("Condition/gone") | {"display": "Primary diagnosis"}}])],
        [build_stay(diagnosis=[{"condition": {"identifier": {"value": "7"}}}])],
        build_dka_stay("e", START, END, modifierExtension=[{"url": "urn:x"}]),
        build_dka_stay("e", START, START, "AMB", partOf=build_reference("Encounter/gone")),
        build_dka_stay("e", START, START, type=[{"text": "Office visit"}]),
        [build_condition("c", "E10.10")],
        [build_stay(), build_condition("c", "x", encounter_id="e", code="Diabetic ketoacidosis")],
        [build_stay(period=[START], reasonReference=[build_reference("Condition/c")]), build_condition("c", "E10.10")],
        [
            *build_dka_stay("e", START, END),
            build_encounter("f", "2026-10-01", kind=None, reasonReference=[build_reference("Condition/e-dka")]),
        ],
        build_dka_stay("e", START, END, status="noshow"),
        [build_stay(), build_condition("c", "E10.10", encounter_id="e", resourceType="CONDITION")],
        [build_stay(patient="another"), build_condition("c", "E10.10", encounter_id="e")],
    ],
)
def test_unresolved_evidence_makes_history_unknown(resources):
    chart = build_snapshot(build_t1d_condition(), *resources)
    assert chart.dka_unknown_reason
    assert chart.excluded_records


@pytest.mark.parametrize(
    ("recorded", "as_of", "is_counted"),
    [(None, "2026-08-16", False), (None, END, True), (START, "2026-08-16", True), ("2026-09-20", "2026-09-19", False)],
)
def test_diagnosis_is_available_at_discharge_or_recorded_date(recorded, as_of, is_counted):
    resources = [build_stay(), build_condition("c", "E10.10", encounter_id="e", recorded=recorded)]
    assert get_dka_dates(*resources, as_of=as_of) == ([START] if is_counted else [])
    assert [
        str(episode.event_date)
        for episode in build_timeline([build_patient(), build_t1d_condition(), *resources]).get_outcome_episodes()
    ] == [START]


@pytest.mark.parametrize(
    ("end", "status", "as_of", "in_hospital"),
    [
        (END, "finished", "2026-08-13", False),
        (END, "finished", "2026-08-16", True),
        (END, "finished", END, False),
        (None, "finished", "2026-08-15", False),
        (None, "in-progress", "2026-09-12", True),
        (None, "in-progress", "2026-09-13", False),
        (None, "planned", "2026-08-15", False),
    ],
)
def test_ongoing_stay_is_current_stay(end, status, as_of, in_hospital):
    assert (
        bool(build_snapshot(build_encounter("e", START, end, "IMP", status=status), as_of=as_of).current_stay)
        == in_hospital
    )


@pytest.mark.parametrize(
    ("event_date", "kind", "status", "counts"),
    [
        ("2027-01-01", "AMB", "finished", True),
        ("2027-01-01", "VR", "finished", True),
        ("2027-01-02", "AMB", "arrived", False),
        ("2027-01-01", "AMB", "cancelled", False),
        ("2027-01-01", "AMB", "planned", False),
        ("2027-01-01", "AMB", "noshow", False),
        ("2027-01-01", "EMER", "finished", False),
        ("2027-01-01", "PRENC", "finished", False),
    ],
)
def test_visits_are_attended_encounters_before_as_of(event_date, kind, status, counts):
    assert (
        bool(build_snapshot(build_encounter("e", event_date, event_date, kind, status=status), live=True).visits)
        == counts
    )


def test_referring_visit_does_not_hide_stay():
    referral = build_encounter("v", START, reasonReference=[build_reference("Condition/c")])
    assert get_dka_dates(build_stay(), referral, build_condition("c", "E10.10", onset=START)) == [START]


@pytest.mark.parametrize(
    "resources",
    [
        [build_stay(reasonCode=[{"text": "Diabetes without ketoacidosis"}, {"text": "History of DKA"}])],
        build_dka_stay("e", START, END, reasonCode=[{"text": "DKA"}]),
    ],
)
def test_diagnosis_text_that_keeps_history_known(resources):
    assert build_snapshot(build_t1d_condition(), *resources).dka_unknown_reason is None


def test_long_encounter_in_local_class_is_not_stay():
    assert (
        build_snapshot(build_encounter("e", "2026-12-20", "2027-01-20", {"system": LOCAL, "code": "9"})).current_stay
        is None
    )


def test_malformed_record_applies_from_its_date():
    assert (
        build_snapshot(
            build_t1d_condition(), build_stay(reasonCode=build_concept(ICD10CM, "E10.10")), as_of="2026-06-01"
        ).dka_unknown_reason
        is None
    )
