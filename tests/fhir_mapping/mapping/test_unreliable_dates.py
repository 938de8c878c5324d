"""Records whose dates are absent, impossible or rewritten by a data migration."""

from datetime import date

import pytest

from tests.fhir_builders import (
    ICD10CM,
    build_concept,
    build_condition,
    build_dka_stay,
    build_encounter,
    build_observation,
    build_reference,
    build_snapshot,
    build_t1d_condition,
)

NEXT_YEAR = 2028
ONSET = [build_t1d_condition(), *build_dka_stay("onset", "2021-03-04", "2021-03-06")]
RESOLVED = {"clinicalStatus": {"coding": [{"code": "resolved"}]}}
PROBLEM = {"category": [{"coding": [{"code": "problem-list-item"}]}]}
FRACTURE = build_condition("f", "S52.501A", encounter_id="e")
MIGRATION = {"meta": {"lastUpdated": "2026-11-15T03:00:00Z"}}


@pytest.mark.parametrize(("year", "live"), [(2006, False), (NEXT_YEAR, True), (2052, False), (2206, False)])
@pytest.mark.parametrize("link", ["encounter", "dates", "reason"])
def test_stay_with_an_impossible_year_makes_the_history_unknown(year, live, link):
    start = f"{year}-03-01"
    stay = build_encounter("e", start, f"{year}-03-03", "IMP")
    condition = build_condition("c", "E10.10", onset=start, recorded=start)
    resources = {
        "encounter": [stay, condition | {"encounter": build_reference("Encounter/e")}],
        "dates": [stay, condition],
        "reason": [stay | {"reasonCode": [build_concept(ICD10CM, "E10.10")]}],
    }[link]
    assert build_snapshot(*ONSET, *resources, as_of="2026-06-01", live=live).dka_unknown_reason


def test_stay_after_a_past_as_of_date_is_not_misdated():
    snapshot = build_snapshot(*ONSET, *build_dka_stay("e", "2025-03-01", "2025-03-03"), as_of="2023-01-01")
    assert (snapshot.dka_unknown_reason, snapshot.excluded_records) == (None, [])


def test_live_snapshot_takes_the_as_of_date_as_today():
    stay = build_dka_stay("e", "2025-03-01", "2025-03-03")
    assert "in the future" in build_snapshot(*ONSET, *stay, as_of="2024-06-01", live=True).dka_unknown_reason


def test_chart_with_shifted_dates_is_not_misdated():
    visits = [build_encounter(f"v{month}", f"{NEXT_YEAR}-0{month}-01") for month in (2, 5)]
    stay = build_dka_stay("e", f"{NEXT_YEAR}-03-01", f"{NEXT_YEAR}-03-03")
    assert build_snapshot(*ONSET, *visits, *stay, as_of="2026-06-01", live=True).dka_unknown_reason is None


@pytest.mark.parametrize(
    ("fields", "others", "expected_counts"),
    [
        ({}, [], (1, 0)),
        (PROBLEM, [], (1, 0)),
        (PROBLEM, [FRACTURE], (0, 1)),
        (PROBLEM, [FRACTURE, build_observation("ph", "2026-03-01", "2746-6", 7.1, "[pH]")], (1, 0)),
    ],
)
def test_resolved_undated_dka_on_a_stay(fields, others, expected_counts):
    stay = build_encounter("e", "2026-03-01", "2026-03-03", "IMP")
    condition = build_condition("c", "E10.10", encounter_id="e", **RESOLVED, **fields)
    snapshot = build_snapshot(build_t1d_condition(), stay, condition, *others)
    assert (len(snapshot.dka_episodes), len(snapshot.possible_dka)) == expected_counts


@pytest.mark.parametrize(
    "record",
    [
        {
            "resourceType": "Device",
            "status": "inactive",
            "type": {"text": "Insulin pump"},
            "manufactureDate": "2026-01-01",
            "patient": build_reference("Patient/p1"),
        },
        {
            "resourceType": "MedicationRequest",
            "status": "stopped",
            "medicationCodeableConcept": {"text": "Omnipod 5 pods"},
            "authoredOn": "2026-01-01",
            "subject": build_reference("Patient/p1"),
        },
    ],
)
@pytest.mark.parametrize("is_migrated", [False, True])
def test_migration_date_is_no_stop_date(record, is_migrated):
    visits = [
        build_encounter(day, day, **MIGRATION if is_migrated else {"meta": {"lastUpdated": f"{day}T12:00:00Z"}})
        for day in ("2025-02-01", "2025-08-01", "2026-11-15")
    ]
    snapshot = build_snapshot(*visits, record | MIGRATION | {"id": "pump"})
    stop_dates = [stop.event_date for stop in snapshot.treatment_stops.get("pump", ())]
    assert stop_dates == ([] if is_migrated else [date(2026, 11, 15)])
    assert bool(snapshot.get_active_treatment("pump", date(2026, 10, 1))) != is_migrated
    assert [item.concept for item in snapshot.excluded_records] == (["pump"] if is_migrated else [])
