"""Serve the CDS service and the demo EHR, configured for each other, from one origin."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta
from functools import partial
from operator import attrgetter
from pathlib import Path
from random import Random
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask

from cds_service.config.settings import STARTER, build_sandbox_settings
from cds_service.demo.ehr import DEMO_USERS, DemoEhr, RegisteredClient, ResourceStore, create_ehr_app
from cds_service.demo.ehr.records import Resource
from cds_service.demo.examples import SEED, build_demo_resources, select_demo_patients
from cds_service.demo.loopback_server import get_listener_origin, open_listener, serve_on_listener
from cds_service.demo.programme import ProgrammePlan, ProgrammeSimulation, map_resources
from cds_service.store.outreach import EventKind, OutreachEvent
from cds_service.web.app import create_app
from cds_service.web.components import Components, get_components
from fhir_mapping.clinical.timeline import InMemoryCohort, Timeline
from fhir_mapping.temp_directory import create_temp_directory

# Four-weekly for a year, so that the programme report has lists with 180 days of follow-up.
_LIST_DAYS_AGO = (*range(371, 0, -28), 0)
_OUTREACH_SETTINGS = {"capacity": 12, "first_admission_capacity": 5}
# The simulated team works below capacity, which leaves children for a visitor to assign.
_CONTACT_CAPACITY, _FIRST_ADMISSION_CONTACT_CAPACITY = 8, 3


@contextmanager
def run_demo(today: date, port: int = 0) -> Iterator[tuple[DemoEhr, Components]]:
    """Serve both at `ehr.origin` until the context exits, then delete the temporary databases.

    Two services run, each with its own database: one with the starter model and a year of outreach, whose components
    are yielded, and one with no model on its first day. `ehr.uses_model` selects the one that answers.
    """
    with ExitStack() as stack:
        listener = stack.enter_context(open_listener(port))
        patients, examples = select_demo_patients(today)
        resources = build_demo_resources(patients, examples)
        ehr = _create_ehr(get_listener_origin(listener), resources)
        ehr.examples = examples
        model_app, no_model_app = (
            stack.enter_context(_open_service(ehr, stack.enter_context(create_temp_directory()), model))
            for model in (STARTER, None)
        )
        components = get_components(model_app)
        timelines = map_resources(components.gateway.get_site_config().mapper, resources)
        _save_history(components, ehr, timelines, today, _LIST_DAYS_AGO)
        _save_history(get_components(no_model_app), ehr, timelines, today, (0,))
        ehr.render_report = partial(_render_report, components, ehr, timelines, today)
        ehr_app = create_ehr_app(ehr)

        def dispatch_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            path = environ["PATH_INFO"]
            service_app = model_app if ehr.uses_model else no_model_app
            return (ehr_app if path == "/" or path.startswith("/ehr/") else service_app)(environ, start_response)

        stack.enter_context(serve_on_listener(listener, dispatch_request))
        yield ehr, components


def _create_ehr(origin: str, resources: list[Resource]) -> DemoEhr:
    clinic_url = f"{origin}/smart/launch/clinic"
    client = RegisteredClient(
        redirect_uri=f"{origin}/smart/callback", launch_urls=[f"{origin}/smart/launch", clinic_url]
    )
    return DemoEhr(
        origin=origin,
        user=DEMO_USERS[0],
        users=DEMO_USERS,
        records=ResourceStore(resources),
        clients=[client],
        cds_url=origin,
        clinic_url=clinic_url,
        uses_model=True,
    )


@contextmanager
def _open_service(ehr: DemoEhr, directory: Path, model: str | None) -> Iterator[Flask]:
    ehr_config = {
        "fhir_server": ehr.fhir_url,
        "issuer": ehr.issuer,
        "jwks": ehr.jwks_url,
        "client_id": ehr.clients[0].id,
        "outreach_users": [user.reference for user in ehr.users],
        "write_back": True,
    }
    app = create_app(
        build_sandbox_settings(
            ehr.origin, [], directory, model=model, ehr=[ehr_config], browser_origins=[], outreach=_OUTREACH_SETTINGS
        )
    )
    try:
        yield app
    finally:
        get_components(app).close()


def _save_history(
    components: Components, ehr: DemoEhr, timelines: list[Timeline], today: date, list_days_ago: Iterable[int]
) -> None:
    """Save past lists and contacts, with one closure and one snooze. The contacts have no effect on the charts."""
    plan = ProgrammePlan(
        ehr=ehr.fhir_url,
        list_dates=[today - timedelta(days) for days in list_days_ago],
        capacity=_CONTACT_CAPACITY,
        first_admission_capacity=_FIRST_ADMISSION_CONTACT_CAPACITY,
        users=[user.reference for user in ehr.users],
    )
    # Contacts end yesterday, so that none is later than a visitor's.
    simulation = ProgrammeSimulation(
        plan, components.gateway.pack, components.store, today - timedelta(1), Random(SEED)
    )
    events = [event for as_of in plan.list_dates for event in simulation.run_cycle(timelines, as_of)]
    last_events = {event.patient: event for event in events if event.patient not in ehr.examples}
    contacts = sorted((event for event in last_events.values() if event.is_reached), key=attrgetter("at"))
    if contacts:
        components.store.outreach.add_events(
            [
                _build_status_event(contacts[0], "closure", "Followed by another team", None),
                _build_status_event(contacts[-1], "snooze", "Family is away", today + timedelta(14)),
            ]
        )


def _render_report(components: Components, ehr: DemoEhr, timelines: list[Timeline], today: date) -> str:
    """Build the report on each request, so that it includes a visitor's cards and contacts."""
    from cds_service.workflows.monitor import build_monitoring_report, load_programme  # too slow for start-up

    pack, settings = components.gateway.pack, components.settings
    record = load_programme(components.store, ehr.fhir_url, pack, settings)
    cohort = InMemoryCohort(timelines)
    return build_monitoring_report(record, cohort, pack, settings, end=today, min_cell_size=1).render_page()


def _build_status_event(contact: OutreachEvent, kind: EventKind, reason: str, next_date: date | None) -> OutreachEvent:
    return OutreachEvent(
        ehr=contact.ehr,
        patient=contact.patient,
        user=contact.user,
        at=contact.at + timedelta(minutes=5),
        kind=kind,
        reason=reason,
        next_date=next_date,
    )
