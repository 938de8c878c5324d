from collections import Counter

import pytest
from pydantic import ValidationError

from models.assessment.assess import assess_patient, assess_timelines
from models.assessment.care_flags import CareFlagThresholds
from models.assessment.options import AssessmentOptions
from models.features.attendance import is_recently_seen
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_regular_care,
    build_timeline,
    build_visit,
    format_days_ago,
)
from tests.models.signal_builders import (
    IN_RANGE,
    LOW,
    VERY_HIGH,
    VERY_LOW,
    WEAR,
    build_appointment,
    build_cgm_result,
    build_pump,
)


def get_flags(*resources, onset=1500, **thresholds):
    options = AssessmentOptions(care_flags=CareFlagThresholds(**thresholds))
    assessment = assess_patient(build_timeline(*resources, onset=onset), AS_OF, None, options)
    return {flag.code: flag.text for flag in assessment.care_flags}


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([build_cgm_result(10, WEAR, 98), build_cgm_result(10, IN_RANGE, 85), build_appointment(90, "noshow")], {}),
        ([build_cgm_result(10, WEAR, 8)], {"low_wear": "CGM wear 8% (report of 23 Dec)"}),
        ([build_cgm_result(10, WEAR, 70)], {}),
        ([build_cgm_result(150, WEAR, 8)], {}),
        (
            [build_cgm_result(100, IN_RANGE, 70), build_cgm_result(10, IN_RANGE, 55)],
            {"time_in_range_falling": "Time in range fell from 70% to 55% (report of 23 Dec)"},
        ),
        (
            [build_cgm_result(10, VERY_HIGH, 60)],
            {"time_very_high": "Glucose very high 60% of the time (report of 23 Dec)"},
        ),
        (
            [build_cgm_result(10, LOW, 9), build_cgm_result(10, VERY_LOW, 1)],
            {"time_low": "Glucose low 10% of the time (report of 23 Dec)"},
        ),
        ([build_hba1c(10, 9)], {"hba1c_high": "HbA1c 9.0% on 23 Dec"}),
        ([build_hba1c(20, 6.9), build_hba1c(10, 8.4)], {"hba1c_rising": "HbA1c rose from 6.9% to 8.4% on 23 Dec"}),
        ([build_pump("a", "inactive", 10)], {"pump_stopped": "Pump recorded as stopped on 23 Dec"}),
        ([build_pump("a", "inactive", 300)], {}),
        (
            [build_cgm_result(days, WEAR, 90) for days in (73, 59, 45)],
            {"cgm_stopped": "No CGM record since 18 Nov"},
        ),
        (
            [build_appointment(100, "noshow"), build_appointment(10, "noshow")],
            {"repeated_no_shows": "Missed 2 appointments in 12 months, most recently on 23 Dec"},
        ),
    ],
)
def test_flags_of_a_patient_in_regular_care(resources, expected):
    assert get_flags(build_regular_care(), *resources) == expected


@pytest.mark.parametrize(
    ("appointments", "expected_ending"),
    [
        ([], "bookings not read"),
        ([build_appointment(200, "fulfilled")], "none booked"),
        ([build_appointment(20, "booked")], "none booked"),
        ([build_appointment(-20, "cancelled")], "none booked"),
        ([build_appointment(-20, "booked", created=format_days_ago(-2))], "none booked"),
        ([build_appointment(-20, "booked")], None),
        ([build_appointment(20, "fulfilled")], None),
        ([build_visit(0)], None),
    ],
)
def test_overdue_visit(appointments, expected_ending):
    expected = expected_ending and f"No clinic visit since 16 Jun 2026; {expected_ending}"
    assert get_flags(build_visit(200), appointments).get("visit_overdue") == expected


@pytest.mark.parametrize(
    ("resources", "is_expected"),
    [([build_dka_stay(33)], True), ([build_dka_stay(32)], False), ([build_dka_stay(60), build_visit(5)], False)],
)
def test_follow_up_after_dka(resources, is_expected):
    assert ("dka_follow_up" in get_flags(build_visit(100), *resources)) is is_expected


def test_hba1c_at_onset_is_not_flagged():
    assert get_flags(build_hba1c(20, 13), onset=20) == {}


def test_thresholds_are_settable_and_flags_are_ordered():
    resources = [build_visit(100), build_dka_stay(50), build_hba1c(100, 9.5), build_cgm_result(10, WEAR, 60)]
    assert list(get_flags(*resources)) == ["dka_follow_up", "low_wear", "hba1c_high"]
    assert list(get_flags(*resources, wear_percent=50, disabled=["dka_follow_up"])) == ["hba1c_high"]
    with pytest.raises(ValidationError, match="found 'wear'"):
        CareFlagThresholds(disabled=["wear"])


def test_json_has_dated_flags_with_sources():
    result = assess_patient(
        build_timeline(build_regular_care(), build_pump("a", "inactive", 10)), AS_OF, None
    ).to_json()
    (flag,) = result["care_flags"]
    assert (flag["code"], flag["event_date"], flag["sources"]) == ("pump_stopped", "2026-12-23", ["Device/a"])
    assert result["unread_types"] == ["Appointment"]


def test_flags_are_rare_in_a_simulated_clinic(timelines):
    assessed = [item for item in assess_timelines(timelines, AS_OF, None) if item.status == "assessed"]
    assessed = [item for item in assessed if is_recently_seen(item.snapshot)]  # as on the outreach list
    counts = Counter(flag.code for assessment in assessed for flag in assessment.care_flags)
    del counts["hba1c_high"]  # 9% is the established threshold, however common
    assert len(counts) >= 7
    assert max(counts.values()) < 0.16 * len(assessed)
