"""Helpers that drive the worklist's pages."""

import re
from datetime import UTC, datetime, timedelta

from cds_service.store.outreach import OutreachEvent
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from tests import fhir_builders
from tests.cds_service.clinic import FORMULA, MARKUP, TODAY

NURSE, COLLEAGUE, OTHER_EHR = "Practitioner/nurse", "Practitioner/colleague", "https://other.example.org/fhir"
BY_RISK = ["Often admitted", MARKUP, FORMULA, "Steady"]


def launch_worklist(page, site):
    page.goto(f"{site.ehr.issuer}/launch?url={site.url}/smart/launch/clinic")
    page.wait_for_url(re.compile(r"/smart/\w+/clinic$"))
    page.wait_for_load_state()
    return page.url


def launch_in_frame(page, site):
    page.goto(f"{site.ehr.issuer}/app?url={site.url}/smart/launch/clinic")
    return page.frame_locator("[name=app]")


def locate_names(page):
    return page.locator("tbody th > :first-child")


def open_tab(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def open_outreach_page(page, name):
    page.get_by_role("link", name=f"Log outreach: {name}").click()


def post_form(page, url, **fields):
    """Submit `fields` with the page's CSRF token and cookies, and return the response."""
    form = {"csrf": page.locator("[name=csrf]").first.input_value(), "form_id": "f1"} | fields
    cookies = "; ".join(f"{cookie['name']}={cookie['value']}" for cookie in page.context.cookies())
    return page.request.post(url, form=form, headers={"Cookie": cookies}, max_redirects=0)


def add_event(site, patient, kind="attempt", *, days_ago=0, user=NURSE, **fields):
    at = datetime.now(UTC) - timedelta(days=days_ago)
    site.store.outreach.add_events(
        [OutreachEvent(ehr=site.ehr.fhir_url, patient=patient, user=user, at=at, kind=kind, **fields)]
    )


def save_rows(site, names, *, days_ago=0, model="m1", merges=None, **fields_by_id):
    """Save a run that ranks `names`, each a "Given Family" whose id is the given name, and add the Patients."""
    rows = []
    for rank, name in enumerate(names, 1):
        given, family = name.split(" ", 1)
        patient_id = given.encode("ascii", "ignore").decode().lower()
        fields = {
            "rank": rank,
            "risk": 0.5 / rank,
            "dka_episodes": 0,
            "mrn": f"00-{patient_id}7",
            "family_name": family,
        }
        rows.append(OutreachRow(patient_id, "ranked", name, **fields | fields_by_id.get(patient_id, {})))
        mrn_type = {"coding": [{"system": "http://terminology.hl7.org/CodeSystem/v2-0203", "code": "MR"}]}
        patient = fhir_builders.build_patient(
            patient_id,
            name=[{"given": [given], "family": family}],
            identifier=[{"type": mrn_type, "system": "urn:example:mrn", "value": fields["mrn"]}],
            telecom=[{"system": "phone", "value": "555-0100"}],
            communication=[{"language": {"coding": [{"system": "urn:ietf:bcp:47", "code": "es"}]}}],
        )
        site.ehr.records.add(patient)
    as_of, now = TODAY - timedelta(days=days_ago), datetime.now(UTC)
    metadata = RunMetadata(as_of=as_of, created_at=now, model=model, simulated=False)
    site.store.runs.save_run(site.ehr.fhir_url, as_of, metadata, rows, now=now, merges=merges)
