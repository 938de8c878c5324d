"""HAPI's R4 validator on each kind of resource that we write."""

import json
from datetime import date

import pytest
import requests

from cds_service.demo.simulator import Clinic
from cds_service.web.components import get_components
from cds_service.web.smart import risk_assessment
from fhir_mapping.client import rest
from fhir_mapping.client.search import Deadline, FhirClient
from models.assessment.assess import assess_patient
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import build_high_risk_chart, build_hook_call

pytestmark = pytest.mark.hapi


@pytest.fixture(scope="module")
def list_errors(hapi):
    def list_errors(*resources):
        messages = []
        for resource in resources:
            outcome = requests.post(f"{hapi}/{resource['resourceType']}/$validate", json=resource, timeout=600).json()
            diagnostics = [
                issue["diagnostics"] for issue in outcome["issue"] if issue["severity"] in ("error", "fatal")
            ]
            messages += [f"{resource['resourceType']}/{resource.get('id')}: {text}" for text in diagnostics]
        return messages

    return list_errors


def get_structure(value, key=None):
    """Return a hashable form of `value` without its dates, numbers and ids."""
    if isinstance(value, dict):
        return frozenset((name, get_structure(inner, name)) for name, inner in value.items())
    if isinstance(value, list):
        return frozenset(get_structure(inner, key) for inner in value)
    return value if key in ("resourceType", "system", "code", "status", "url") else type(value)


def test_validator_rejects_invalid_resources(list_errors):
    assert not list_errors(fhir_builders.build_encounter("e", "2026-01-01", "2026-02-01"))
    assert list_errors(fhir_builders.build_encounter("e", "2026-01-01", "2026-02-01", status=None))
    assert list_errors(fhir_builders.build_encounter("e", "2026-02-01", "2026-01-01"))


def test_simulated_resources_are_valid(list_errors):
    clinic = Clinic(seed=2, end=date(2026, 12, 31), notes=True)
    samples = {
        get_structure(resource): resource for number in range(60) for resource in clinic.child(number).resources()
    }
    assert len({resource["resourceType"] for resource in samples.values()}) >= 10
    assert list_errors(*samples.values()) == []


def test_suggested_resources_are_valid(list_errors, get_cards):
    chart = build_high_risk_chart()
    (card,) = get_cards("p1", prefetch=build_hook_call(chart)["prefetch"])
    resources = [action["resource"] for suggestion in card["suggestions"] for action in suggestion["actions"]]
    assert {resource["resourceType"] for resource in resources} == {"Task", "ServiceRequest"}
    assert list_errors(*resources) == []


def test_risk_assessment_is_valid_and_created_once(list_errors, app, hapi, seeded):
    components, client = get_components(app), FhirClient(hapi)
    ehr, gateway = components.settings.find_ehr(hapi), components.gateway
    timelines = (
        gateway.get_site_config(ehr).mapper.build_timeline(
            gateway.fetch_chart(ehr, patient_id, None).resources, patient_id
        )
        for patient_id in seeded.charts
    )
    assessment = next(
        result
        for result in (assess_patient(timeline, components.clock.today(), gateway.pack) for timeline in timelines)
        if result.dka
    )
    user = {"resourceType": "Practitioner", "id": seeded.group, "meta": seeded.charts[assessment.patient][0]["meta"]}
    requests.put(f"{hapi}/Practitioner/{user['id']}", json=user, timeout=60).raise_for_status()
    body = risk_assessment.build_risk_assessment(assessment, hapi, f"Practitioner/{user['id']}", components.clock.now())
    assert list_errors(json.loads(body)) == []

    condition = f"identifier={risk_assessment.IDENTIFIER_SYSTEM}|{risk_assessment.build_identifier(assessment, hapi)}"
    saved = [
        rest.create_resource(client, "RiskAssessment", body, Deadline.after(60), if_none_exist=condition) for _ in "ab"
    ]
    assert [result.is_new for result in saved] == [True, False]
