"""Simulate an outreach programme: periodic lists and contact attempts, written to a store."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time, timedelta
from random import Random

import msgspec

from cds_service.demo.simulator import Clinic
from cds_service.demo.simulator.chart.writer import Resource
from cds_service.store import Store
from cds_service.store.outreach import ContactAction, ContactMethod, ContactResult, OutreachEvent
from cds_service.workflows.rank.ranking import PreviousRun, RankingRun, rank_cohort
from cds_service.workflows.rank.rows import OutreachRow
from fhir_mapping.clinical.timeline import InMemoryCohort, Timeline
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from models.inference.pack import Pack

_MAX_ATTEMPTS = 3
_METHODS: tuple[ContactMethod, ...] = ("phone", "text", "video")
_METHOD_WEIGHTS = (8, 1, 1)
_FAILED_RESULTS: tuple[ContactResult, ...] = ("left_message", "no_answer")
_ACTION_NOTES: dict[ContactAction, str] = {
    "sick_day_plan": "Went through the sick-day plan with a parent.",
    "insulin_review": "Reviewed missed doses at school.",
    "device_help": "Helped the family to upload device data.",
    "supplies": "Arranged ketone strips.",
    "visit_booked": "Offered an earlier clinic visit.",
    "referral": "Referred to the team's psychologist.",
}


@dataclass(frozen=True, kw_only=True)
class ProgrammePlan:
    ehr: str  # the store's key for the EHR: its FHIR base URL
    list_dates: Sequence[date]  # ascending
    capacity: int | None = 25  # the top rows of each list are contacted; None selects those above the alert threshold
    first_admission_capacity: int = 0
    users: Sequence[str] = ("Practitioner/demo", "Practitioner/demo-2")
    reach_probability: float = 0.6  # of each attempt
    recontact_days: int = 90  # after a child's last attempt, before a list can select the child again


@dataclass
class ProgrammeSimulation:
    """An outreach team that works through each list. No contact is dated after `end`."""

    plan: ProgrammePlan
    pack: Pack | None
    store: Store
    end: date
    rng: Random
    _previous_run: PreviousRun | None = field(default=None, init=False)
    _assignees: dict[str, str] = field(default_factory=dict, init=False)
    _last_attempt_dates: dict[str, date] = field(default_factory=dict, init=False)

    def run_cycle(self, timelines: Iterable[Timeline], as_of: date) -> list[OutreachEvent]:
        """Save the list of `as_of`, then assign and contact its top children. Return the events that were logged."""
        run = self._save_list(timelines, as_of)
        events = [event for row in self._select_rows(run) for event in self._contact_child(row.patient, as_of)]
        self.store.outreach.add_events(events)
        return events

    def _save_list(self, timelines: Iterable[Timeline], as_of: date) -> RankingRun:
        # An export of that date would not have held the children who joined the clinic later.
        enrolled = [item for item in timelines if any(visit.event_date <= as_of for visit in item.encounters)]
        now = _build_timestamp(as_of, hour=0)
        run = rank_cohort(InMemoryCohort(enrolled), self.pack, as_of, now=now, previous_run=self._previous_run)
        merges = {item.demographics.id: item.demographics.merged_ids for item in enrolled}
        self.store.runs.save_run(self.plan.ehr, as_of, run.metadata, run.rows, now=now, merges=merges)
        self._previous_run = PreviousRun.from_rows(run.metadata, run.rows)
        return run

    def _select_rows(self, run: RankingRun) -> list[OutreachRow]:
        plan = self.plan
        cutoff_date = run.metadata.as_of - timedelta(plan.recontact_days)
        first_admission_ids = {row.patient for row in run.select_first_admission(plan.first_admission_capacity)}
        return [
            row
            for index, row in enumerate(run.get_group("ranked"))
            if (row.above_threshold if plan.capacity is None else index < plan.capacity)
            or row.patient in first_admission_ids
            if self._last_attempt_dates.get(row.patient, date.min) <= cutoff_date
        ]

    def _contact_child(self, patient: str, as_of: date) -> Iterator[OutreachEvent]:
        rng, attempt_date = self.rng, as_of + timedelta(self.rng.randint(1, 5))
        if attempt_date > self.end:
            return
        user = self._assignees.get(patient) or self.plan.users[len(self._assignees) % len(self.plan.users)]

        def build_event(event_date: date, hour: int) -> OutreachEvent:
            at = _build_timestamp(event_date, hour)
            return OutreachEvent(ehr=self.plan.ehr, patient=patient, user=user, at=at, kind="attempt")

        if patient not in self._assignees:
            self._assignees[patient] = user
            yield msgspec.structs.replace(build_event(as_of, 8), kind="assignment", assignee=user)
        for attempt_number in range(1, _MAX_ATTEMPTS + 1):
            is_reached = rng.random() < self.plan.reach_probability
            is_last = is_reached or attempt_number == _MAX_ATTEMPTS
            next_date = attempt_date + timedelta(self.plan.recontact_days if is_last else rng.randint(2, 4))
            action = rng.choice(list(_ACTION_NOTES))
            self._last_attempt_dates[patient] = attempt_date
            yield msgspec.structs.replace(
                build_event(attempt_date, rng.randint(9, 16)),
                method=rng.choices(_METHODS, _METHOD_WEIGHTS)[0] if is_reached else "phone",
                result="reached" if is_reached else rng.choice(_FAILED_RESULTS),
                actions=(action,) if is_reached else (),
                note=f"Simulated note. {_ACTION_NOTES[action]}" if is_reached else "",
                next_date=next_date,
            )
            if is_last or next_date > self.end:
                return
            attempt_date = next_date


def simulate_programme(
    clinic: Clinic, patient_count: int, pack: Pack | None, store: Store, plan: ProgrammePlan
) -> Clinic:
    """Run `plan` on the first `patient_count` children, and return `clinic` with the contacts that reached a family.

    Each such contact multiplies the hazard by `clinic.contact_factor`. The returned clinic's charts reflect that,
    as did each list, so `write_clinic` gives the export that follows the programme.
    """
    contacts = dict(clinic.contacts)
    clinic, mapper = replace(clinic, contacts=contacts), Mapper()
    children = {child.id: child for child in map(clinic.child, range(patient_count))}
    timelines = {child.id: map_resources(mapper, child.build_complete_chart())[0] for child in children.values()}
    simulation = ProgrammeSimulation(plan, pack, store, clinic.end, clinic.create_rng(0, "programme"))
    for as_of in plan.list_dates:
        for event in simulation.run_cycle(timelines.values(), as_of):
            if event.is_reached:
                previous = children[event.patient]
                contacts[previous.number] = (*contacts.get(previous.number, ()), event.event_date)
                child = children[event.patient] = clinic.child(previous.number)
                if child.trajectory.stays != previous.trajectory.stays:
                    [timelines[child.id]] = map_resources(mapper, child.build_complete_chart())
    return clinic


def map_resources(mapper: Mapper, resources: Iterable[Resource]) -> list[Timeline]:
    bundle = {"resourceType": "Bundle", "type": "collection", "entry": [{"resource": item} for item in resources]}
    return mapper.build_timelines(read_document(msgspec.json.encode(bundle)).resources)


def _build_timestamp(event_date: date, hour: int) -> datetime:
    """Return `hour` in the local time zone, in which the store derives an event's date."""
    return datetime.combine(event_date, time(hour)).astimezone(UTC)
