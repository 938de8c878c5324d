"""Landmark selection, labelling, and agreement between training rows and serving."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cds_service.config.settings import build_sandbox_settings
from cds_service.demo.simulator import Clinic
from cds_service.web.app import create_app
from cds_service.workflows.train import build_clinic_rows
from fhir_mapping.clinical.timeline import InMemoryCohort
from fhir_mapping.progress import ignore_progress
from models.assessment.assess import assess_patient
from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.manifest import TIERS
from models.training.landmarks import find_departure_date, list_landmark_snapshots
from models.training.predictions import predict_rows
from models.training.rows import build_rows
from models.training.sample_size import (
    assess_sufficiency,
    collect_follow_ups,
    find_data_end,
    require_sufficient_outcomes,
)
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import DKA_PATH, build_hook_call
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_regular_care,
    build_timeline,
    build_visit,
    format_days_ago,
)


def build_rows_for(*timelines, end=AS_OF):
    return build_rows(InMemoryCohort(list(timelines)), end)


def list_days_before_end(rows, mask=slice(None)):
    return [(AS_OF - cutoff).days for cutoff in rows.as_of[mask].tolist()]


@pytest.mark.parametrize(
    ("admitted", "positive"), [(180, [360, 270]), (179, [270, 180]), (181, [360, 270]), (0, [180])]
)
def test_label_requires_full_180_day_horizon(admitted, positive):
    rows = build_rows_for(build_timeline(build_regular_care(quarters=12), build_dka_stay(admitted, nights=0)))
    assert list_days_before_end(rows, rows.label & rows.labelled) == positive
    assert list_days_before_end(rows, ~rows.labelled) == [90]


def test_possible_dka_marks_preceding_rows_uncertain():
    rows = build_rows_for(
        build_timeline(
            build_regular_care(quarters=12),
            build_dka_stay(400),
            fhir_builders.build_condition("c", "E10.10", recorded=format_days_ago(200), encounter_id="lost"),
        )
    )
    assert list_days_before_end(rows, rows.has_uncertain_dka) == [360, 270]
    assert (
        rows.uncertain_patient_count,
        build_rows_for(build_timeline(build_regular_care(), build_dka_stay(400))).uncertain_patient_count,
    ) == (1, 0)


def build_visits(*days):
    return [resource for day in days for resource in (build_visit(day), build_hba1c(day, 9))]


def test_departure_censors_follow_up():
    rows = build_rows_for(build_timeline(build_visits(1500, 1200, 900, 700)))
    assert list_days_before_end(rows) == list(range(1440, 719, -90))
    assert list_days_before_end(rows, rows.labelled) == list(range(1440, 899, -90))
    assert rows.follow_up_days[-1] == 720 - 700 + 45


def test_absent_patient_who_returns_is_not_censored():
    rows = build_rows_for(build_timeline(build_visits(1500, 1200, 700, 200)))
    assert list_days_before_end(rows, rows.labelled) == list(range(1440, 179, -90))


@pytest.mark.parametrize("old_visits", [(), (1450,)], ids=["export starts", "one older encounter"])
def test_rows_start_after_a_year_of_visible_history(old_visits):
    rows = build_rows_for(build_timeline(build_visits(*old_visits), build_regular_care(quarters=8)))
    assert [days for days in list_days_before_end(rows) if days < 660] == [270, 180, 90]


def test_rows_start_at_once_after_a_confirmed_onset(rows):
    assert (rows.get_column("onset_confirmed")[rows.get_column("duration") < 1] == 1).all()
    assert (rows.get_column("duration") < 0.25).any()


@pytest.mark.parametrize("patient_count", [5, 30, 100])
def test_check_and_train_agree_on_sufficiency(timelines, patient_count):
    rows, refusal = build_rows_for(*timelines[:patient_count]), None
    try:
        require_sufficient_outcomes(rows)
    except ModelError as error:
        refusal = str(error)
    assert assess_sufficiency(collect_follow_ups(InMemoryCohort(timelines[:patient_count]), AS_OF), AS_OF) == (
        rows.population,
        refusal,
    )
    assert (refusal is None) == (patient_count == 100)


def test_inpatient_date_is_not_a_landmark():
    assert list_days_before_end(
        build_rows_for(build_timeline(build_regular_care(quarters=9), build_dka_stay(271, nights=3)))
    ) == [360, 180, 90]


def test_follow_up_is_censored_at_death_and_data_end():
    died = build_rows_for(
        build_timeline(build_visit(800), build_visit(400), build_hba1c(400, 9), deceasedDateTime=format_days_ago(200))
    )
    assert (died.follow_up_days.tolist(), died.event.any()) == ([160, 70], False)
    later = build_rows_for(build_timeline(build_regular_care(quarters=7), build_dka_stay(-20)))
    assert (later.follow_up_days.tolist(), later.event.any()) == ([180, 90], False)


def test_censor_at_matches_rows_built_to_that_date(timelines):
    cutoff = AS_OF - timedelta(720)
    staying = [timeline for timeline in timelines[:50] if find_departure_date(timeline, AS_OF) is None]
    censored, built = build_rows_for(*staying).censor_at(cutoff), build_rows_for(*staying, end=cutoff)
    for name in ("as_of", "follow_up_days", "event", "labelled", "current"):
        np.testing.assert_array_equal(getattr(censored, name), getattr(built, name))


def test_rows_are_independent_of_patient_order(timelines):
    forward, backward = build_rows_for(*timelines[:20]), build_rows_for(*timelines[19::-1])
    assert (forward.patient_ids, forward.tokens, (forward.steps != backward.steps).nnz) == (
        backward.patient_ids,
        backward.tokens,
        0,
    )
    np.testing.assert_array_equal(forward.current, backward.current)
    assert all((np.diff(columns) > 0).all() for columns in np.split(forward.steps.indices, forward.steps.indptr))


def test_every_patient_is_included_or_counted_as_excluded(rows, timelines):
    assert len(rows.patient_ids) + sum(rows.exclusion_counts.values()) == len(timelines)
    with pytest.raises(ModelError, match="No usable HbA1c: 1"):
        build_rows_for(build_timeline(build_visit(300)))


def test_inputs_list_only_present_resource_types():
    rows = build_rows_for(build_timeline(build_regular_care(), fhir_builders.build_coverage("c", "2")))
    assert (rows.inputs, rows.simulated) == (("Patient", "Observation", "Encounter", "Condition", "Coverage"), False)


def test_outlying_record_does_not_move_data_end():
    clinic = [build_timeline(build_visit(700 + n)) for n in range(40)]
    assert find_data_end(InMemoryCohort([*clinic, build_timeline(build_visit(5))]), AS_OF) == AS_OF - timedelta(700)
    assert find_data_end(InMemoryCohort(clinic), AS_OF - timedelta(900)) == AS_OF - timedelta(900)


def test_truncated_admission_records_are_rejected(timelines):
    def truncate_dka_codes(timeline, cutoff):
        codes = [code for code in timeline.diagnoses.get("dka", ()) if code.event_date <= cutoff]
        return replace(timeline, diagnoses={**timeline.diagnoses, "dka": codes})

    cutoff = AS_OF - timedelta(500)
    cohort = InMemoryCohort([truncate_dka_codes(timeline, cutoff) for timeline in timelines])
    with pytest.raises(ModelError, match=r"no DKA admission is recorded after 2025-0[678].*--data-end 2025-0[678]"):
        build_clinic_rows(cohort, AS_OF, None, progress=ignore_progress)
    assert build_clinic_rows(cohort, AS_OF, cutoff, progress=ignore_progress).end == cutoff


def assert_rows_match_assessment(timeline, pack, end=AS_OF):
    rows = build_rows(InMemoryCohort([timeline]), end, inputs=pack.inputs)
    predicted = predict_rows(pack.model, rows)
    for row, cutoff in enumerate(rows.as_of.tolist()):
        if served := assess_patient(timeline, cutoff, pack).dka:
            trained = rows.current[row, [FEATURE_COLUMNS[name] for name in served.features]]
            np.testing.assert_array_equal(trained, np.array(list(served.features.values()), np.float32))
            assert served.tier == TIERS[predicted.tier[row]]
            assert (served.risk, served.lstm_risk) == pytest.approx(
                (predicted.risk[row], predicted.lstm_risk[row]), 1e-5
            )
    return predicted


DAYS = st.integers(-20, 900)
RECORDS = st.lists(
    st.builds(
        lambda days, value, lag: build_hba1c(days, value, issued=format_days_ago(days - lag)),
        DAYS,
        st.integers(5, 15),
        DAYS,
    )
    | st.builds(build_visit, DAYS, kind=st.sampled_from(["AMB", "EMER", "VR"]))
    | st.builds(build_dka_stay, DAYS, st.integers(0, 5))
    | st.builds(
        lambda days, code: fhir_builders.build_condition(f"c{days}", code, recorded=format_days_ago(days)),
        DAYS,
        st.just("F32.9"),
    )
    | st.builds(
        lambda days, kind: fhir_builders.build_coverage(f"i{days}", kind, format_days_ago(days)),
        DAYS,
        st.sampled_from("25"),
    ),
    max_size=12,
)


@settings(max_examples=40)
@given(RECORDS)
def test_rows_match_assessment(starter, records):
    assert_rows_match_assessment(
        build_timeline(build_visit(1400), build_visit(950), build_hba1c(950, 8), build_visit(1), *records), starter
    )


def test_rows_match_assessment_with_notes_and_answers(changed_pack, fitted, rows, timelines):
    pack = changed_pack({"optional_lstm": fitted.model.lstm}, inputs=rows.inputs)
    for timeline in (timeline for timeline in timelines[:8] if timeline.demographics.id in rows.patient_ids):
        assert_rows_match_assessment(timeline, pack)


def test_rows_match_hook_response(starter, tmp_path):
    app, today = create_app(build_sandbox_settings("http://127.0.0.1:8000", [], tmp_path)), date.today()
    clinic, compared = Clinic(seed=12, end=today - timedelta(5)), 0
    for child in map(clinic.child, range(12)):
        resources = child.resources()
        timeline = fhir_builders.build_timeline(resources, child.id)
        served = assess_patient(timeline, today, starter)
        if not served.dka or any("not seen" in flag for flag in served.flags):
            continue
        if today not in [snapshot.as_of for snapshot in list_landmark_snapshots(timeline, today + timedelta(90))]:
            continue
        trained = assert_rows_match_assessment(timeline, starter, today + timedelta(90))
        request = build_hook_call(resources)
        request["prefetch"]["medications"]["entry"] += [
            {"resource": resource} for resource in resources if resource["resourceType"] == "Medication"
        ]
        (card,) = app.test_client().post(DKA_PATH, json=request).json["cards"]
        shown = card["extension"]["t1d-cds"]
        assert (shown["risk"], shown["lstm_risk"]) == pytest.approx((trained.risk[-1], trained.lstm_risk[-1]), 1e-5)
        compared += 1
    app.extensions["t1d-cds"].close()
    assert compared >= 5
