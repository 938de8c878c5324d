"""Censoring, merges, rates and disclosure control, on hand-built histories."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest

from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS, FEATURES
from models.monitoring.accuracy import summarise_lists
from models.monitoring.activity import compute_contact_coverage
from models.monitoring.answers import build_answers
from models.monitoring.control_charts import measure_admission_trend, require_complete_admissions
from models.monitoring.histories import PatientHistory
from models.monitoring.programme import ContactAttempt, ProgrammeRecord, ServedList, ServedPrediction, join_programme
from models.monitoring.report import MonitoringReport
from models.monitoring.results import analyse_programme

START = date(2025, 1, 1)
HBA1C = FEATURE_COLUMNS["hba1c"]


def get_date(days):
    return START + timedelta(days)


def build_record(*lists, capacity=1, threshold=0.2):
    """Each list is its day and the risks by patient."""
    record = ProgrammeRecord(capacity, 0)
    for index, (day, risks) in enumerate(lists):
        record.lists.append(ServedList(get_date(day), get_date(day), "m"))
        record.predictions += [
            ServedPrediction(
                patient,
                get_date(day),
                "lists",
                "m",
                risk,
                None,
                risk >= threshold,
                rank <= capacity,
                False,
                index,
                rank,
            )
            for rank, (patient, risk) in enumerate(sorted(risks.items(), key=lambda item: -item[1]), 1)
        ]
    return record


def analyse_record(record, histories, end_day=400):
    return analyse_programme(
        join_programme(record, histories, get_date(end_day)),
        baseline_date=START,
        input_labels={HBA1C: "HbA1c"},
        subgroup_labels={"site": "Site"},
        seed=0,
        min_count=11,
    )


@pytest.mark.parametrize(
    ("fields", "end_day", "expected"),
    [
        ({}, 180, "not admitted"),
        ({}, 179, "less than 180 days of follow-up"),
        ({"admissions": [get_date(10)]}, 179, "less than 180 days of follow-up"),
        ({"admissions": [get_date(180)]}, 180, "admitted"),
        ({"admissions": [get_date(0), get_date(181)]}, 400, "not admitted"),
        ({"death_date": get_date(90)}, 400, "died"),
        ({"death_date": get_date(90), "admissions": [get_date(88)]}, 400, "admitted"),
        ({"departure_date": get_date(90)}, 400, "left the clinic"),
        ({"uncertain_intervals": [(get_date(50), get_date(52))]}, 400, "possible DKA or unknown history"),
        ({"uncertain_intervals": [(get_date(50), get_date(52))], "admissions": [get_date(99)]}, 400, "admitted"),
        ({"id": "other"}, 400, "not in the export"),
        ({"id": "survivor", "merged_ids": ["a"], "admissions": [get_date(9)]}, 400, "admitted"),
    ],
)
def test_outcome_of_a_prediction(fields, end_day, expected):
    history = PatientHistory(**{"id": "a", **fields})
    [row] = join_programme(build_record((0, {"a": 0.1})), [history], get_date(end_day)).rows.itertuples()

    assert (row.outcome, row.is_labelled) == (expected, expected in ("admitted", "not admitted"))


def test_admission_that_the_export_lost_is_censored():
    record = build_record((0, {"a": 0.1, "b": 0.1}))
    record.known_admissions = {("a", get_date(40)), ("b", get_date(40))}
    programme = join_programme(
        record, [PatientHistory("a"), PatientHistory("b", admissions=[get_date(39)])], get_date(400)
    )

    assert programme.rows["outcome"].tolist() == ["possible DKA or unknown history", "admitted"]
    assert programme.lost_admission_patient_count == 1


def test_lists_has_every_run_and_analysis_uses_the_last_of_a_date():
    record = build_record(
        (0, {"a": 0.5}), (0, {"a": 0.25, "old": 0.125, "absent": 0.0625}), (30, {}), (300, {"a": 0.5})
    )
    record.survivors = {"old": "a"}
    programme = join_programme(record, [PatientHistory("a", admissions=[get_date(9), get_date(310)])], get_date(400))

    assert [
        (item.patient_count, item.expected_count, item.observed_count, item.censored_count)
        for item in summarise_lists(programme)
    ] == [(1, 0.5, 1, 0), (3, 0.4375, 1, 1), (0, 0, 0, 0), (1, 0.5, None, None)]
    assert programme.served["risk"].tolist() == [0.25, 0.5, 0.0625]


def test_contact_coverage_counts_overlapping_contacts_once_and_stops_at_an_admission():
    record = build_record((0, {"a": 0.3, "b": 0.2, "c": 0.1}))
    contacts = (("a", 90, True), ("a", 100, True), ("b", -170, True), ("b", 30, True), ("c", 1, False))
    record.attempts = [ContactAttempt(name, get_date(day), "u", "phone", flag) for name, day, flag in contacts]
    histories = [PatientHistory("a"), PatientHistory("b", admissions=[get_date(20)]), PatientHistory("c")]
    programme = join_programme(record, histories, get_date(400))

    assert compute_contact_coverage(programme.rows, programme.attempts).tolist() == [0.5, 0.5, 0]


@pytest.fixture
def clinic():
    """Of 200 children, the top 60 are selected. Of those, 20 are admitted on day 100, and only site A is reached."""
    risks = {f"p{index:03}": 0.4 - index / 1000 if index < 60 else 0.01 for index in range(200)}
    record = build_record((0, risks), (60, risks), (390, dict.fromkeys(risks, 0.3)), capacity=60)
    features = np.full(len(FEATURES), np.nan)
    histories = [
        PatientHistory(
            patient,
            admissions=[get_date(100)] if index < 60 and index % 3 == 0 else [],
            attributes={"local:site": "<b>" if index % 2 else "A", "race": "asian" if index < 3 else "white"},
            features=(np.where(np.arange(len(FEATURES)) == HBA1C, 7 + index % 4, features), features),
        )
        for index, patient in enumerate(risks)
    ]
    record.attempts = [ContactAttempt(f"p{index:03}", get_date(4), "u", "phone", index % 2 == 0) for index in range(60)]
    return record, histories


def test_accuracy_and_contact_match_hand_calculation(clinic):
    results = analyse_record(*clinic)
    overall, first, repeat = results.accuracy[0].kinds

    assert overall.observed_over_expected.value == pytest.approx(20 / (60 * 0.3705 + 1.4), abs=1e-3)
    assert (overall.reach.value, overall.selected_share.value, overall.lead_days) == (1, 0.3, (100, 100, 100))
    assert overall.auroc.value == first.auroc.value == pytest.approx((140 + 21) / 180, abs=1e-3)
    assert (repeat.auroc, first.admitted_patient_count) == (None, None)
    activity = results.activity
    assert (activity.attempted_share.value, activity.reached_share.value, activity.days_to_reach) == (1, 0.5, (4, 4, 4))


def test_unequal_contact_and_recent_drift_are_reported_and_small_groups_are_not(clinic, tmp_path):
    results = analyse_record(*clinic)
    answers = build_answers(results)
    MonitoringReport(results, [], 11).write(tmp_path)
    page = (tmp_path / "report.html").read_text()

    assert answers["fair"].findings == ["Site, <b>: 0% of selected families were reached, against 100% of the others."]
    assert "Site, &lt;b&gt;" in page
    assert min(item.patient_count for item in results.subgroups) >= 11
    assert not [item for item in results.subgroups if item.characteristic == "Race"]
    assert "p000" not in page + (tmp_path / "report.json").read_text()
    assert [point.is_outside for point in results.alert_rate.points] == [False, False, True]
    assert (answers["drift"].tone, results.drift.shifts[0].is_absent) == ("concern", True)


def test_language_code_and_name_are_one_group(clinic):
    record, histories = clinic
    for index, history in enumerate(histories):
        history.attributes["language"] = ("en", "English", "es")[index % 3]
    subgroups = analyse_record(record, histories).subgroups

    assert {item.name for item in subgroups if item.characteristic == "Language"} == {"English", "Spanish"}


def test_over_prediction_advises_against_recalibration(clinic):
    record, histories = clinic
    record.predictions = [item._replace(risk=2 * item.risk) for item in record.predictions]

    assert "do not recalibrate" in " ".join(build_answers(analyse_record(record, histories))["predict"].findings)


def test_young_programme_is_too_early_to_tell(clinic):
    results = analyse_record(*clinic, end_day=179)

    assert build_answers(results)["predict"].verdict.startswith("Too early to tell")
    assert {item.observed_count for item in results.lists} == {None}


@pytest.mark.parametrize(("rule", "expected"), [(20, ("capacity", 20)), (45, ("alert", None)), (90, ("inferred", 90))])
def test_cutoff_follows_the_logged_attempts(rule, expected):
    risks = {f"p{index:03}": 0.2445 - index / 1000 for index in range(200)}
    record = build_record((0, risks), capacity=20)
    record.attempts = [ContactAttempt(patient, get_date(3), "u", "phone", True) for patient in list(risks)[:rule]]
    cutoff = analyse_record(record, list(map(PatientHistory, risks))).threshold_effect.cutoff

    assert (cutoff.kind, cutoff.rank) == expected


def build_steady_histories(step_since):
    """1,000 children at risk for 1,456 days, with one admission a day before `START` and fewer afterwards."""
    days = [*range(-727, 1), *range(step_since, 729, step_since)]
    at_risk = (get_date(-728), get_date(728))
    return [
        PatientHistory(str(index), admissions=[get_date(day) for day in days[index::1000]], at_risk=at_risk)
        for index in range(1000)
    ]


@pytest.mark.parametrize("step", [1, 2])
def test_control_chart_signals_only_a_changed_rate(step):
    trend = measure_admission_trend(build_steady_histories(step), START, get_date(728), 0, 11)

    assert trend.chart.centre == pytest.approx(36.525, abs=0.01)
    assert trend.rate_ratio.value == pytest.approx(1 / step)
    assert [point.is_outside for point in trend.chart.points] == [False] * 8 + [step == 2] * 8


def test_admissions_that_stop_early_are_refused():
    histories = [
        replace(history, admissions=[day for day in history.admissions if day < START])
        for history in build_steady_histories(1)
    ]
    with pytest.raises(ModelError, match="give --data-end"):
        require_complete_admissions(histories, get_date(728))
