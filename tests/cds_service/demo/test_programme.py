"""The simulated outreach programme: its lists, its contacts and their known effect."""

from contextlib import closing
from dataclasses import replace
from datetime import date, timedelta

import pytest

from cds_service.demo.programme import ProgrammePlan, map_resources, simulate_programme
from cds_service.demo.simulator import Clinic
from cds_service.errors import ServiceError
from cds_service.store import open_store
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from fhir_mapping.mapping.mapper import Mapper

END = date(2026, 12, 31)
LIST_DATES = [END - timedelta(days) for days in range(720, -1, -90)]
PLAN = ProgrammePlan(ehr="https://ehr.example/fhir", list_dates=LIST_DATES, capacity=6)
PATIENT_COUNT = 30


def compute_constant_hazard(view):
    return 1.0


CLINIC = Clinic(seed=21, end=END, hazard=compute_constant_hazard, leavers=False, contact_factor=0)


@pytest.fixture(scope="module")
def programme(tmp_path_factory):
    with closing(open_store(f"sqlite:///{tmp_path_factory.mktemp('programme')}/store.sqlite")) as store:
        yield simulate_programme(CLINIC, PATIENT_COUNT, None, store, PLAN), store


def test_top_children_are_contacted_after_each_list(programme):
    clinic, store = programme
    runs, attempts = store.runs.list_runs(PLAN.ehr, RunMetadata), store.outreach.list_attempts(PLAN.ehr)
    first_attempts = [attempt for attempt in attempts if attempt.event_date < LIST_DATES[1]]

    assert [run.as_of for run in runs] == LIST_DATES
    assert {attempt.patient for attempt in first_attempts} == {
        row.patient for row in store.runs.get_rows(runs[0].id, OutreachRow)[: PLAN.capacity]
    }
    assert {attempt.user for attempt in attempts} == set(PLAN.users)
    assert LIST_DATES[0] < attempts[0].event_date < attempts[-1].event_date <= END
    assert {(attempt.patient, attempt.event_date) for attempt in attempts if attempt.is_reached} == {
        (clinic.child(number).id, contact_date) for number, dates in clinic.contacts.items() for contact_date in dates
    }


def test_lists_agree_with_final_charts(programme):
    clinic, store = programme
    children = [clinic.child(number) for number in range(PATIENT_COUNT)]
    timelines = {child.id: map_resources(Mapper(), child.resources())[0] for child in children}

    assert any(child.admissions != CLINIC.child(child.number).admissions for child in children)
    for run in store.runs.list_runs(PLAN.ehr, RunMetadata):
        rows = store.runs.get_rows(run.id, OutreachRow)
        assert {row.patient for row in rows} == {
            child.id for child in children if child.trajectory.arrival <= run.as_of.toordinal()
        }
        for row in (row for row in rows if row.rank):
            assert row.dka_episodes == len(timelines[row.patient].get_snapshot(run.as_of).dka_episodes)


@pytest.mark.parametrize("factor", [0, 0.5, 1])
def test_contact_multiplies_admissions_by_factor_for_180_days(factor):
    contact_date, numbers = END - timedelta(360), range(700)
    clinic = replace(CLINIC, contacts=dict.fromkeys(numbers, (contact_date,)), contact_factor=factor)

    def list_admission_days(clinic):
        return [(start - contact_date).days for number in numbers for start in clinic.child(number).admissions]

    actual, untreated = list_admission_days(clinic), list_admission_days(CLINIC)
    assert [days for days in actual if days <= 0] == [days for days in untreated if days <= 0]
    for first_day, expected_ratio in ((1, factor), (181, 1)):
        counts = [sum(first_day <= days < first_day + 180 for days in sample) for sample in (actual, untreated)]
        assert counts[0] / counts[1] == pytest.approx(expected_ratio, rel=0.15)


def test_contact_factor_above_one_is_rejected():
    with pytest.raises(ServiceError, match="contact_factor must be from 0 to 1"):
        replace(CLINIC, contact_factor=1.2)
