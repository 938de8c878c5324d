import pytest

from cds_service.demo.ehr import EhrUser, ResourceStore
from tests import fhir_builders
from tests.cds_service.store.samples import list_audit_records
from tests.cds_service.web.smart.deployment import (
    build_clinic_resources,
    format_days_ago,
    get_field_value,
    get_visible_text,
    submit_form,
)


@pytest.fixture
def site(deployment):
    """Patient/retired was merged into Patient/low, and holds the child's only DKA admission."""
    resources = build_clinic_resources()
    survivor = next(resource for resource in resources if resource["id"] == "low")
    survivor["link"] = [{"type": "replaces", "other": {"reference": "Patient/retired"}}]
    link = {"type": "replaced-by", "other": {"reference": "Patient/low"}}
    resources.append(
        fhir_builders.build_patient("retired", birth_date=survivor["birthDate"], active=False, link=[link])
    )
    resources += fhir_builders.build_dka_stay(
        "retired-stay", format_days_ago(100), format_days_ago(98), patient="retired"
    )
    deployment.ehr.records = ResourceStore(resources)
    return deployment.start()


def test_retired_id_shows_and_saves_surviving_patient_result(site, browser):
    retired, survivor = (site.launch(browser, patient) for patient in ("retired", "low"))
    assert "Bravo Testchild" in get_visible_text(retired)
    assert "Encounter/retired-stay" in get_visible_text(retired)
    assert "Patient/retired was merged into Patient/low" in get_visible_text(retired)
    assert get_field_value(retired, "save") == get_field_value(survivor, "save")
    for page in (retired, survivor):
        assert "Saved to the chart" in get_visible_text(submit_form(browser, page, save=get_field_value(page, "save")))
    assert (len(site.list_risk_assessments("low")), len(site.list_risk_assessments("retired"))) == (1, 0)
    assert {record.patient for record in list_audit_records(site.components.store)} == {"low"}


def test_merge_on_the_retired_patient_only_is_found_by_search(site, browser):
    records = site.ehr.records
    records.add({name: value for name, value in records.read("Patient", "low").items() if name != "link"})
    assert "Encounter/retired-stay" in get_visible_text(site.launch(browser, "low"))


def test_forbidden_linked_chart_gives_no_result(site, browser):
    site.ehr.user = EhrUser(patients={"retired"})
    page = site.launch(browser, "retired")
    assert page.status_code == 403
    assert "does not let you read all of this chart" in get_visible_text(page)
