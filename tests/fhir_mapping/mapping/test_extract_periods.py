"""A signal that the files hold for a shorter period than the visits is missing outside that period, never zero."""

import json
from datetime import UTC, date, datetime, timedelta

import pytest

from cds_service.api import Assessor, load_settings, rank_files
from fhir_mapping.cohort import reader
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from models.assessment.care_flags import CareFlagThresholds, list_care_flags
from models.assessment.risk_factor_score import get_history_start
from models.features.catalogue import compute_current_features
from models.features.periods import MISSED_APPOINTMENTS, build_periods
from models.training.landmarks import has_look_back
from tests.fhir_builders import (
    build_bundle,
    build_condition,
    build_encounter,
    build_observation,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
)
from tests.fhir_mapping.mapping.test_identity import write_ndjson

END = date(2026, 12, 1)
PATIENT_COUNT = 30
ALL_AGES = range(-1000, 2000)


def format_age(days):
    return (END - timedelta(days)).isoformat()


def build_appointment(patient, age_days, status):
    return {
        "resourceType": "Appointment",
        "id": f"{patient}-a{age_days}",
        "status": status,
        "start": f"{format_age(age_days)}T09:00:00Z",
        "participant": [{"actor": build_reference(f"Patient/{patient}")}],
    }


def build_clinic(appointment_ages=ALL_AGES, cgm_ages=(), prescription_ages=()):
    """Return four years of quarterly visits, with each signal at the ages in days given. p0 stops attending."""
    resources = []
    for index in range(PATIENT_COUNT):
        patient = f"p{index}"
        resources += [build_patient(patient), build_t1d_condition(f"{patient}-t1d", patient=patient)]
        for age in range(3 * index - 90 if index else 270, 1460, 90):
            if age in appointment_ages:
                resources.append(build_appointment(patient, age, "booked" if age < 0 else "fulfilled"))
            if age < 0:
                continue
            day = format_age(age)
            resources.append(build_encounter(f"{patient}-v{age}", day, day, patient=patient))
            if age in cgm_ages:
                resources.append(build_observation(f"{patient}-t{age}", day, "97510-2", 60, "%", patient=patient))
            if age in prescription_ages:
                order = {
                    "resourceType": "MedicationRequest",
                    "id": f"{patient}-m{age}",
                    "status": "active",
                    "subject": build_reference(f"Patient/{patient}"),
                    "medicationCodeableConcept": {"text": "insulin lispro"},
                    "authoredOn": day,
                }
                resources.append(order)
    return resources


def read_snapshot(resources, patient="p1", age_days=0):
    timelines = Mapper().build_timelines(read_document(json.dumps(build_bundle(resources)).encode()).resources)
    timeline = next(item for item in timelines if item.demographics.id == patient)
    return timeline.get_snapshot(END - timedelta(age_days))


def get_flag_texts(snapshot):
    return {flag.code: flag.text for flag in list_care_flags(snapshot, CareFlagThresholds())}


def test_complete_extract_has_no_periods(caplog):
    snapshot = read_snapshot(build_clinic(ALL_AGES, ALL_AGES, ALL_AGES), "p0")
    assert (snapshot.scope.extract_periods, snapshot.unread_types, caplog.messages) == ({}, (), [])
    assert get_flag_texts(snapshot)["visit_overdue"].endswith("none booked")
    assert "cgm_stopped" in get_flag_texts(snapshot)


@pytest.mark.parametrize(
    ("appointment_ages", "age_days", "expected_count"),
    [
        (range(-90, 500), 0, 0),
        (range(-90, 500), 300, None),
        (range(-90, 500), 800, None),
        ([*range(-90, 500), 1353], 800, None),  # one mistyped date does not extend the period
        (range(-90, 0), 0, None),
        (range(400, 2000), 0, None),
        (range(400, 2000), 500, 0),
        (range(400, 1000), 500, 0),
        (range(400, 1000), 900, None),
    ],
)
def test_appointment_counts_are_missing_outside_the_extract(appointment_ages, age_days, expected_count):
    snapshot = read_snapshot(build_clinic(appointment_ages), age_days=age_days)
    features = compute_current_features(snapshot)
    assert (features.get("missed_past_year"), features.get("cancelled_past_year")) == (expected_count, expected_count)
    assert ("Appointment" in snapshot.unread_types) == (expected_count is None)


@pytest.mark.parametrize("status", ["noshow", "fulfilled"])
@pytest.mark.parametrize("age_days", [0, 700])
def test_single_appointment_does_not_mark_the_type_as_read(status, age_days):
    snapshot = read_snapshot([*build_clinic(()), build_appointment("p2", 200, status)], age_days=age_days)
    assert "missed_past_year" not in compute_current_features(snapshot)


def test_patient_omitted_from_the_appointment_extract_is_unread():
    resources = [item for item in build_clinic() if not item["id"].startswith("p1-a")]
    assert [read_snapshot(resources, patient).unread_types for patient in ("p1", "p2")] == [("Appointment",), ()]


def test_no_shows_in_a_partly_read_year_are_counted():
    snapshot = read_snapshot([*build_clinic(range(-90, 200)), build_appointment("p1", 40, "noshow")])
    assert compute_current_features(snapshot)["missed_past_year"] == 1
    assert [period.get(MISSED_APPOINTMENTS) for period in build_periods(snapshot)] == [None] * 5 + [0, 1]


@pytest.mark.parametrize(
    ("appointment_ages", "expected_text"), [(range(2000), "bookings not read"), (range(-90, 0), "none booked")]
)
def test_none_booked_needs_future_appointments_in_the_files(appointment_ages, expected_text):
    assert get_flag_texts(read_snapshot(build_clinic(appointment_ages), "p0"))["visit_overdue"].endswith(expected_text)


def test_cgm_use_is_missing_before_the_extract():
    resources = build_clinic(cgm_ages=range(400))
    assert [compute_current_features(read_snapshot(resources, age_days=age)).get("cgm") for age in (0, 600)] == [
        1,
        None,
    ]


def test_end_of_the_extract_is_no_interruption_of_treatment(caplog):
    snapshot = read_snapshot(build_clinic(cgm_ages=range(250, 2000), prescription_ages=range(700, 2000)))
    assert get_flag_texts(snapshot) == {}
    assert {"cgm_stopped", "insulin_lapsed"}.isdisjoint(compute_current_features(snapshot))
    assert f"The files hold almost no CGM summaries after {format_age(252)}, so these count as not read" in caplog.text


@pytest.mark.parametrize(("max_age_days", "expected_start_age"), [(1450, None), (600, 590)])
def test_years_before_the_first_dka_diagnosis_are_not_free_of_dka(max_age_days, expected_start_age):
    resources = [item for item in build_clinic() if item["id"] != "p1-t1d"]
    resources.append(build_t1d_condition("p1-t1d", format_age(1450), patient="p1"))
    for index, age in enumerate(range(10, max_age_days, 20)):
        patient, day = f"p{index % 20 + 2}", format_age(age)
        resources.append(build_encounter(f"s{age}", day, day, "EMER", patient=patient))
        resources.append(build_condition(f"d{age}", "E10.10", recorded=day, encounter_id=f"s{age}", patient=patient))
    expected_start = expected_start_age and END - timedelta(expected_start_age)
    assert get_history_start(read_snapshot(resources)) == expected_start
    assert has_look_back(read_snapshot(resources, age_days=800)) == (expected_start is None)


@pytest.mark.parametrize(
    "appointments",
    [
        [(-30, "booked")],
        [(40, "noshow"), (60, "cancelled"), (100, "noshow")],
        [(813, "fulfilled")],
    ],
)
@pytest.mark.parametrize("patient_count", [1, 5, 19])
def test_small_cohort_is_read_as_the_hook_reads_it(appointments, patient_count, caplog):
    patients = {f"p{index + 1}" for index in range(patient_count)}
    resources = [item for item in build_clinic(()) if item["id"].partition("-")[0] in patients]
    resources += [build_appointment("p1", age, status) for age, status in appointments]
    document = read_document(json.dumps(build_bundle(resources)).encode())
    for timeline in Mapper().build_timelines(document.resources):
        hook_timeline = Mapper().build_timeline(document.resources, timeline.demographics.id, ["Appointment"])
        assert timeline.get_snapshot(END) == hook_timeline.get_snapshot(END)
    assert caplog.messages == []


def test_patient_with_only_old_appointments_is_in_the_extract():
    recent_ids = {f"p1-a{age}" for age in range(-90, 500)}
    assert read_snapshot([item for item in build_clinic() if item["id"] not in recent_ids]).unread_types == ()


def test_few_attended_appointments_do_not_make_other_patients_unread():
    resources = build_clinic(())
    resources += [build_appointment(f"p{age % 5 + 2}", age, "cancelled") for age in range(0, 1460, 21)]
    resources += [build_appointment("p2", 6, "fulfilled")]
    assert read_snapshot(resources).unread_types == ()


def test_gradual_cgm_adoption_is_no_extract(caplog):
    resources = build_clinic()
    for index in range(14):
        for age in range(index, 700 - 50 * index, 14):
            patient = f"p{index}"
            resources.append(
                build_observation(f"{patient}-t{age}", format_age(age), "97510-2", 60, "%", patient=patient)
            )
    assert (read_snapshot(resources).scope.extract_periods, caplog.messages) == ({}, [])


@pytest.mark.parametrize("entry_point", ["bundle", "files", "rank"])
def test_records_after_the_as_of_date_do_not_change_the_scope(tmp_path, entry_point, caplog):
    resources, as_of = build_clinic(cgm_ages=range(400)), END - timedelta(600)
    write_ndjson(tmp_path / "clinic.ndjson", resources)
    if entry_point == "rank":
        rank_files([tmp_path], load_settings(None), as_of=as_of, now=datetime(2027, 1, 1, tzinfo=UTC))
    else:
        source = build_bundle(resources) if entry_point == "bundle" else [tmp_path]
        assert compute_current_features(getattr(Assessor(), entry_point)(source, as_of)[0].snapshot)["cgm"] == 0
    assert "almost no" not in caplog.text


def test_appointments_are_unread_as_of_a_date_before_their_extract():
    assessment = Assessor().bundle(build_bundle(build_clinic(range(-90, 300))), END - timedelta(800))[1]
    assert assessment.snapshot.unread_types == ("Appointment",)


def test_no_show_before_an_unread_year_stays_in_its_period():
    snapshot = read_snapshot([*build_clinic(range(400, 2000)), build_appointment("p1", 500, "noshow")])
    assert sum(period.get(MISSED_APPOINTMENTS, 0) for period in build_periods(snapshot)) == 1


@pytest.mark.parametrize("in_memory_bytes", [0, reader.IN_MEMORY_BYTES])
def test_files_give_the_same_periods_as_a_bundle(tmp_path, monkeypatch, in_memory_bytes):
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", in_memory_bytes)
    resources = build_clinic(range(500))
    write_ndjson(tmp_path / "clinic.ndjson", resources)
    scope = Assessor().files([tmp_path], END)[0].snapshot.scope
    assert scope.extract_periods == read_snapshot(resources).scope.extract_periods != {}


def test_planned_encounter_does_not_move_the_data_end(tmp_path):
    planned = [build_encounter(f"e{index}", format_age(-20), status="planned", patient=f"p{index}") for index in (1, 2)]
    write_ndjson(tmp_path / "clinic.ndjson", [*build_clinic(), *planned])
    with reader.read_cohort([tmp_path], Mapper()) as cohort:
        assert cohort.get_data_end(END + timedelta(30)) == END - timedelta(3)


@pytest.mark.parametrize(
    ("fields", "is_overdue"),
    [
        ({}, False),
        ({"kind": "VR"}, False),
        ({"kind": "IMP"}, True),
        ({"type": [{"text": "Telephone"}]}, True),
        ({"status": "cancelled"}, True),
        ({"start": "2026-12-01"}, True),
    ],
)
def test_planned_visit_is_a_booking(fields, is_overdue):
    planned = build_encounter("next", **{"start": "2027-02-01", "status": "planned"} | fields)
    snapshot = build_snapshot(build_t1d_condition(), build_encounter("last", "2026-01-05"), planned)
    assert ("visit_overdue" in get_flag_texts(snapshot)) == is_overdue
    assert snapshot.last_visit.source == "Encounter/last"
