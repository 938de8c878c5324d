"""Every sign of DKA is counted, explained, possible, or makes the history unknown."""

from datetime import date, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fhir_mapping.clinical.facts import ExclusionReason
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
    build_quantity,
    build_reference,
    build_snapshot,
    build_t1d_condition,
)

START, END = "2026-08-14", "2026-08-17"
STAY = build_encounter("e", START, END, "IMP")
ICD10GM = "http://fhir.de/CodeSystem/bfarm/icd-10-gm"
PROBLEM = {"category": [build_concept("s", "problem-list-item")]}
RESOLVED = {"clinicalStatus": build_concept("s", "resolved")}
COUNTED, POSSIBLE, ABSENT = ([START], []), ([], [START]), ([], [])


def get_dka_dates(*resources, **options):
    """Return the counted and the possible dates, or "unknown"."""
    snapshot = build_snapshot(build_t1d_condition(), *resources, **options)
    if snapshot.dka_unknown_reason:
        return "unknown"
    return tuple(
        [str(record.event_date) for record in episodes] for episodes in (snapshot.dka_episodes, snapshot.possible_dka)
    )


def build_coded_visit(event_date):
    return build_dka_stay(f"visit-{event_date}", event_date, event_date, "AMB")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *(({"coding": [{"code": code}]}, COUNTED) for code in ("420270002", "E1010", "250.13", "DKA")),
        *(
            (build_concept(ICD10CM, code), COUNTED)
            for code in ("ICD10:E10.10", "E10.10*", "E10,10", "E10.10\u200b", "DE101")
        ),
        (build_concept(ICD10GM, "E10.11 G"), COUNTED),
        (build_concept(ICD10GM, "E10.11V"), POSSIBLE),
        (build_concept(ICD10GM, "E10.11A"), ABSENT),
        (build_concept("urn:local", "E101", "Eczema"), POSSIBLE),
        (build_concept(ICD10CM, "E10.65") | {"text": "DKA"}, POSSIBLE),
        (build_concept(ICD10CM, "E10.10") | {"text": "DKA ruled out"}, POSSIBLE),
        (build_concept(ICD10CM, "E10.10") | {"text": "History of DKA"}, POSSIBLE),
        (build_concept(ICD10CM, "E10.10") | {"text": "DKA, likely due to pump failure"}, COUNTED),
        (build_concept(ICD10CM, "E10.10") | {"text": "Principal diagnosis"}, COUNTED),
        (build_concept(SNOMED, "420270002") | {"text": "Admission"}, COUNTED),
        (build_concept(SNOMED, "783231000000106"), POSSIBLE),
        ({"text": "Type 1 diabetes mellitus with ketoacidosis without coma (HCC)"}, COUNTED),
        ({"text": "Diabetische Ketoazidose"}, COUNTED),
        ({"text": "E10.10"}, COUNTED),
        *(({"text": text}, POSSIBLE) for text in ("r/o DKA", "?DKA", "Suspected diabetic ketoacidosis")),
        *(({"text": text}, ABSENT) for text in ("Hyperglycemia, not in DKA", "At risk for DKA", "Vodka ingestion")),
        ({"text": "Cetoacidosis diabética grave"}, "unknown"),
    ],
)
def test_code_or_name_in_stay(code, expected):
    assert get_dka_dates(STAY, build_condition("c", "", encounter_id="e", code=code)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"verificationStatus": build_concept("s", "provisional")},
        {"verificationStatus": build_concept("s", "differential")},
        {"modifierExtension": [{"url": "urn:negated", "valueBoolean": True}]},
    ],
)
def test_unverified_diagnosis_is_possible_dka(fields):
    snapshot = build_snapshot(build_t1d_condition(), STAY, build_condition("c", "E10.10", encounter_id="e", **fields))
    assert snapshot.dka_episodes == []
    assert [episode.sources for episode in snapshot.possible_dka] == [("Encounter/e", "Condition/c")]
    assert [record.category for record in snapshot.excluded_records] == [ExclusionReason.DKA_POSSIBLE]
    assert [
        (str(record.event_date), str(record.end_date)) for record in snapshot.include_possible_dka().dka_episodes
    ] == [(START, END)]


@pytest.mark.parametrize(
    ("later", "possible_dates"),
    [
        (build_coded_visit("2025-03-01"), []),
        ([*build_coded_visit("2025-06-01"), *build_coded_visit("2025-10-01"), *build_coded_visit("2026-02-01")], []),
        ([build_condition("c", "E10.10", recorded="2025-03-10", **PROBLEM)], []),
        ([build_condition("c", "E10.10", onset="2025-02-04", recorded="2026-11-07", **PROBLEM)], []),
        ([build_condition("c", "E10.10", onset="2025", recorded="2026-11-07")], []),
        ([build_condition("c", "E10.10")], []),
        ([build_condition("c", "", recorded="2026-11-07", code={"text": "History of DKA"})], []),
        ([STAY, build_condition("c", "E10.10", encounter_id="e", onset="2025-02-05", **RESOLVED)], []),
        ([STAY, build_condition("c", "E10.10", encounter_id="e", abatementDateTime="2025-02-07")], []),
        ([STAY, build_condition("c", "E10.10", encounter_id="e", onset="2025-02-05")], [START]),
        ([build_condition("c", "E10.10", onset="2025-04-01", **PROBLEM)], ["2025-04-01"]),
        ([*build_coded_visit("2026-02-01"), *build_coded_visit("2026-05-01")], ["2026-02-01"]),
        (
            [
                build_encounter("f", "2025-03-20", "2025-03-22", "IMP"),
                build_condition("c", "E10.10", recorded="2025-03-25"),
            ],
            ["2025-03-20"],
        ),
    ],
)
def test_evidence_after_counted_episode(later, possible_dates):
    assert get_dka_dates(*build_dka_stay("first", "2025-02-05", "2025-02-07"), *later) == (
        ["2025-02-05"],
        possible_dates,
    )


def test_dka_at_onset_without_stay_is_explained():
    snapshot = build_snapshot(
        build_t1d_condition(), build_condition("c", "E10.10", onset="2021-03-04"), *build_coded_visit("2021-05-01")
    )
    assert (snapshot.onset_dka, snapshot.dka_episodes, snapshot.possible_dka) == (True, [], [])
    assert not any(record.may_change_result for record in snapshot.excluded_records)


def test_dka_onset_does_not_confirm_diabetes_onset():
    snapshot = build_snapshot(STAY, build_condition("c", "E10.10", encounter_id="e", onset="2026-08-12"))
    assert (snapshot.onset.confirmed, len(snapshot.dka_episodes)) == (False, 1)


@pytest.mark.parametrize("recorded", [None, START])
def test_current_dka_stay(recorded):
    resources = [
        build_encounter("e", START, None, "IMP", status="in-progress"),
        build_condition("c", "E10.10", encounter_id="e", recorded=recorded),
    ]
    assert (
        str(build_snapshot(build_t1d_condition(), *resources, as_of="2026-08-20").current_dka_stay.event_date) == START
    )
    assert build_snapshot(build_t1d_condition(), resources[0], as_of="2026-08-20").current_dka_stay is None


@pytest.mark.parametrize(("system", "code"), [(ICD10, "E10.01"), (ICD10GM, "E10.01"), (ICD9, "250.33")])
@pytest.mark.parametrize(
    ("comparator", "ph", "expected"),
    [
        (None, 6.9, COUNTED),
        ("<", 7.3, COUNTED),
        ("<", 7.4, POSSIBLE),
        (">", 7.0, POSSIBLE),
        (">", 7.3, ABSENT),
        (None, 7.4, ABSENT),
    ],
)
def test_coma_code_uses_ph_comparator(system, code, comparator, ph, expected):
    result = build_observation(
        "o", START, "2746-6", ph, None, valueQuantity=build_quantity(ph, None) | {"comparator": comparator}
    )
    assert get_dka_dates(STAY, build_condition("c", code, system=system, encounter_id="e"), result) == expected


CODE_FORMS = [
    build_concept(ICD10CM, "E10.10"),
    build_concept("urn:oid:2.16.840.1.113883.6.90", "e1010"),
    build_concept("urn:local", "ICD-10 E10.10"),
    build_concept(ICD10GM, "E10.11"),
    build_concept(ICD9, "250.13"),
    {"coding": [{"code": "420270002"}]},
    build_concept("urn:local", "77", "Diabetic ketoacidosis"),
    {"text": "DKA, type 1"},
]


@st.composite
def generate_equivalent_admission(draw, name, start):
    """Return the resources of one DKA admission that begins on the evening of `start`, in any FHIR form."""
    code, end = draw(st.sampled_from(CODE_FORMS)), start + timedelta(3)
    start_time = draw(st.sampled_from([f"{start}", f"{start}T21:30:00-04:00", f"{start + timedelta(1)}T01:30:00Z"]))
    stay = draw(
        st.sampled_from(
            [
                build_encounter(name, start_time, str(end), "IMP"),
                build_encounter(name, start_time, str(end), "AMB", type=[{"text": "Hospital admission"}]),
                build_encounter(name, start_time, str(end), {"system": "urn:local", "code": "1"}),
                build_encounter(name, start_time, None, "IMP"),
                build_encounter(name, start_time, None, "IMP", status="in-progress"),
                build_encounter(name, start_time, None, "IMP", length=build_quantity(3, "d")),
            ]
        )
    )
    dates = draw(st.sampled_from([{}, {"onset": str(start)}, {"recorded": str(end)}]))
    diagnosis = build_condition(f"{name}-c", "", code=code, **dates)
    reference = build_reference(draw(st.sampled_from(["", "https://ehr.example.org/"])) + f"Condition/{name}-c")
    ward = build_encounter(f"{name}-ward", str(start + timedelta(1)), partOf=build_reference(f"Encounter/{name}"))
    forms = [
        [stay, diagnosis | {"encounter": build_reference(f"Encounter/{name}")}],
        [stay, ward, diagnosis | {"encounter": build_reference(f"Encounter/{name}-ward")}],
        [stay | {"diagnosis": [{"condition": reference}]}, diagnosis],
        [stay | {"reasonReference": [reference]}, diagnosis],
        [stay | {"reasonReference": [build_reference(f"#{name}-c")], "contained": [diagnosis]}],
        [stay | {"diagnosis": [{"condition": reference | {"display": "Diabetic ketoacidosis"}}]}],
        [stay | {"reasonCode": [code]}],
        [stay, build_condition(f"{name}-c", "", code=code, onset=str(start))],
    ]
    return draw(st.sampled_from(forms))


@given(st.sets(st.integers(0, 9), min_size=1, max_size=3), st.data())
def test_equivalent_forms_give_same_episodes(indexes, data):
    starts = [date(2024, 1, 10) + timedelta(60 * index) for index in sorted(indexes)]
    resources = [record for start in starts for record in data.draw(generate_equivalent_admission(f"e{start}", start))]
    snapshot = build_snapshot(build_t1d_condition(), *resources)
    assert (snapshot.possible_dka, snapshot.dka_unknown_reason, snapshot.visits) == ([], None, [])
    # A UTC start with no other date and no `time_zone` is one day late.
    assert all(
        (record.event_date - start).days in (0, 1) for record, start in zip(snapshot.dka_episodes, starts, strict=True)
    )
    localized = build_snapshot(build_t1d_condition(), *resources, time_zone="America/New_York")
    assert [episode.event_date for episode in localized.dka_episodes] == starts
