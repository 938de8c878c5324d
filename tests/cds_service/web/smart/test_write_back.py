import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
import requests
from fhir.resources.R4B.riskassessment import RiskAssessment
from msgspec.structs import replace
from werkzeug import Response

from cds_service.web.smart import risk_assessment
from models.assessment.assess import assess_patient
from models.inference.pack import load_pack, write_pack
from tests import fhir_builders
from tests.cds_service.web.smart.deployment import (
    build_clinic_resources,
    build_sample_timeline,
    format_days_ago,
    get_field_value,
    get_visible_text,
    submit_form,
)

WRITE, SEARCH = "POST /ehr/fhir/RiskAssessment", "GET /ehr/fhir/RiskAssessment"


@pytest.fixture
def site(deployment):
    return deployment.start()


def assess_sample_patient(site, **supplied):
    return assess_patient(
        build_sample_timeline("high"),
        date.today(),
        site.components.gateway.pack,
        supplied=supplied,
    )


def submit_save(browser, page, **fields):
    return submit_form(browser, page, save=get_field_value(page, "save"), **fields)


def test_save_creates_valid_risk_assessment_with_basis_and_model(site, browser):
    page = submit_save(browser, site.launch(browser))
    assert "Saved to the chart" in get_visible_text(page)
    (saved,) = site.list_risk_assessments()
    RiskAssessment.model_validate(saved)
    (prediction,) = saved["prediction"]
    assert prediction["probabilityDecimal"] == pytest.approx(100 * assess_sample_patient(site).dka.risk, abs=0.005)
    assert prediction["whenPeriod"] == {"start": format_days_ago(0), "end": format_days_ago(-180)}
    assert saved["performer"] == {"reference": "Practitioner/demo"}
    assert site.components.gateway.pack.id in saved["method"]["text"]
    assert "simulated" in saved["method"]["text"]
    basis = {item["reference"] for item in saved["basis"]}
    assert {"Observation/high-a11", "Encounter/high-stay141"} <= basis
    assert basis <= {
        f"{item['resourceType']}/{item['id']}" for item in build_clinic_resources() if item["id"].startswith("high")
    }


def test_site_model_is_saved_without_simulated_tag(deployment, browser, tmp_path):
    starter = load_pack("starter")
    (tmp_path / "pack").mkdir()
    write_pack(tmp_path / "pack", replace(starter.manifest, trained_on="site", lstm_served=False), starter.model)
    page = submit_save(browser, deployment.start(sandbox=False, model="pack").launch(browser))
    assert "Simulated" not in page.text
    assert "No sequence model is served" in get_visible_text(page, "model")
    (saved,) = deployment.list_risk_assessments()
    assert "meta" not in saved
    assert "this site's records" in saved["method"]["text"]


def test_concurrent_saves_write_once_without_conditional_create(site, browser):
    site.interceptors[SEARCH] = lambda *_: Response(status=400)
    page = site.launch(browser)
    form = {"csrf": get_field_value(page, "csrf"), "save": get_field_value(page, "save")}
    with ThreadPoolExecutor(4) as pool:
        pages = list(pool.map(lambda _: requests.post(page.url, form, cookies=browser.cookies), range(6)))
    assert all("Saved to the chart" in get_visible_text(item) for item in pages)
    assert len(site.find_requests(WRITE)) == 1


def test_slow_appointment_search_does_not_change_the_result_to_save(site, browser):
    """The page and the save must read the same types, however long an optional search takes within the deadline."""
    page = site.launch(browser)
    delays = iter([1.6])
    site.interceptors["GET /ehr/fhir/Appointment"] = lambda _, forward: time.sleep(next(delays, 0)) or forward()
    assert "Saved to the chart" in get_visible_text(submit_save(browser, page))


def test_saved_is_claimed_only_while_the_server_holds_the_record(site, browser):
    site.interceptors[WRITE] = lambda *_: Response(status=201)
    lost = submit_save(browser, site.launch(browser))
    assert "Saved to the chart" not in get_visible_text(lost)
    assert "the chart does not show it" in get_visible_text(lost)
    site.interceptors.clear()
    assert "Saved to the chart" in get_visible_text(submit_save(browser, lost))
    (saved,) = site.list_risk_assessments()

    site.interceptors[SEARCH] = lambda *_: Response(status=400)
    assert "would not confirm" in get_visible_text(site.launch(browser))
    site.interceptors.clear()
    site.ehr.records.add(saved | {"status": "entered-in-error"})
    assert "Saved to the chart" not in get_visible_text(site.launch(browser))


def test_write_with_lost_response_is_not_repeated(site, browser):
    site.interceptors[WRITE] = lambda _, forward: forward() and Response(status=504)
    page = site.launch(browser)
    assert "not known whether" in get_visible_text(submit_save(browser, page))
    site.interceptors[SEARCH] = lambda *_: Response(status=400)
    assert "may have been saved" in get_visible_text(submit_save(browser, page))
    site.interceptors.clear()
    assert "Saved to the chart" in get_visible_text(submit_save(browser, page))
    assert len(site.find_requests(WRITE)) == 1


@pytest.mark.parametrize("status", [422, 503])
def test_failed_write_can_be_retried(site, browser, status):
    site.interceptors[WRITE] = lambda *_: Response(status=status)
    failed = submit_save(browser, site.launch(browser))
    assert failed.status_code == 502
    site.interceptors.clear()
    assert "Saved to the chart" in get_visible_text(submit_save(browser, failed))
    assert len(site.list_risk_assessments()) == 1


def test_save_requires_csrf_token(site, browser):
    high, low = site.launch(browser, "high"), site.launch(browser, "low")
    for token in ({}, {"csrf": "é"}, {"csrf": get_field_value(low, "csrf")}):
        assert browser.post(high.url, {"save": get_field_value(high, "save")} | token).status_code == 403
    assert not site.list_risk_assessments()


def test_changed_result_is_not_saved(site, browser):
    page = site.launch(browser)
    site.ehr.records.add(fhir_builders.build_hba1c("newer", format_days_ago(1), 7.0, patient="high"))
    changed = submit_save(browser, page)
    assert changed.status_code == 409
    assert not site.list_risk_assessments()
    assert submit_save(browser, changed).ok


def test_what_if_is_not_saved(site, browser):
    submit_save(browser, submit_form(browser, site.launch(browser), hba1c="6"), hba1c="6")
    (saved,) = site.list_risk_assessments()
    assert saved["prediction"][0]["probabilityDecimal"] == pytest.approx(
        100 * assess_sample_patient(site).dka.risk, abs=0.005
    )
    with pytest.raises(ValueError, match="recorded chart"):
        risk_assessment.build_risk_assessment(
            assess_sample_patient(site, hba1c=6), site.ehr.fhir_url, "Practitioner/demo", site.components.clock.now()
        )


@pytest.mark.parametrize(
    ("settings", "withheld", "said"),
    [
        ({"sandbox": False}, [], "never saved to a real chart"),
        ({"ehr": {"write_back": False}}, [], "not switched on"),
        ({}, ["RiskAssessment"], "does not let you save"),
    ],
)
def test_disabled_write_back_has_no_button_and_no_write(deployment, browser, settings, withheld, said):
    deployment.register_client(withheld=withheld)
    page = deployment.start(**settings).launch(browser)
    assert said in get_visible_text(page, "summary")
    assert 'name="save"' not in page.text
    identifier = risk_assessment.build_identifier(assess_sample_patient(deployment), deployment.ehr.fhir_url)
    assert submit_form(browser, page, save=identifier).status_code == 403
    assert not deployment.find_requests(WRITE)
    assert ("RiskAssessment" in deployment.find_requests("GET /ehr/auth/authorize")[0].args["scope"]) == bool(withheld)
