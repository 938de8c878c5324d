"""The patient page in mmol/mol, with no model, and with the signals that need none."""

import pytest
from werkzeug import Response

from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from tests import fhir_builders
from tests.cds_service.web.smart.deployment import format_days_ago, get_visible_text, submit_form


def test_page_uses_mmol_per_mol_throughout(deployment, browser):
    # 71 mmol/mol is 8.6%, which converts back to 70.
    deployment.ehr.records.add(fhir_builders.build_hba1c("ifcc", format_days_ago(2), 71, "mmol/mol", patient="high"))
    page = deployment.start(hba1c_unit="mmol/mol").launch(browser)
    assert "Latest HbA1c 71 mmol/mol" in get_visible_text(page, "summary")
    assert "Target 53 mmol/mol" in get_visible_text(page, "hba1c")
    assert "%" not in get_visible_text(page, "hba1c")
    assert not any(percent in get_visible_text(page) for percent in ("8.6%", "11.6%", "7.5%", "7.0%"))


def test_what_if_reads_mmol_per_mol(deployment, browser):
    page = deployment.start(hba1c_unit="mmol/mol").launch(browser, "low")
    assert "HbA1c today (mmol/mol)" in get_visible_text(page, "what-if")
    what_if = get_visible_text(submit_form(browser, page, hba1c="71"), "what-if")
    assert "Recent HbA1c 71 mmol/mol (supplied)" in what_if
    refused = submit_form(browser, page, hba1c="9.5")
    assert refused.status_code == 422
    assert "from 20 to 250 mmol/mol" in get_visible_text(refused, "what-if")


@pytest.mark.parametrize("panel", ["what-if", "glycaemic"])
def test_empty_what_if_asks_for_a_value(deployment, browser, panel):
    page = deployment.start().launch(browser)
    assert "Enter at least one value" not in page.text
    submitted = submit_form(browser, page, panel=panel, hba1c=" ")
    assert submitted.text.count("Enter at least one value") == 1
    assert "Enter at least one value" in get_visible_text(submitted, panel)


def test_what_if_url_reveals_no_value_and_fits_no_other_patient(deployment, browser):
    high, low = deployment.start().launch(browser), deployment.launch(browser, "low")
    result = submit_form(browser, high, hba1c="7.137")
    assert result.request.method == "GET"
    assert "7.137" in result.text
    assert "7.137" not in result.url
    for query in (result.url.partition("?")[2], "state=é"):
        other = browser.get(f"{low.url}?{query}")
        assert other.ok
        assert "With your answers" not in other.text


def test_page_without_model_gives_registry_rate_and_risk_factors(deployment, browser):
    page = deployment.start(model=None).launch(browser)
    assert "Registry rate, not this child's probability 17.6 DKA admissions" in get_visible_text(page, "summary")
    assert "Source: Hammersen" in get_visible_text(page, "summary")
    assert "2 DKA admissions" in get_visible_text(page, "risk-factors")
    assert 'id="risk"' not in page.text


def test_page_shows_cgm_trend_and_care_flags(deployment, browser):
    for days_ago, percent in ((100, 72), (10, 31)):
        deployment.ehr.records.add(
            fhir_builders.build_observation(
                f"tir{days_ago}", format_days_ago(days_ago), "97510-2", percent, "%", patient="low"
            )
        )
    page = deployment.start().launch(browser, "low")
    assert "Time in range 31% on" in get_visible_text(page, "cgm")
    assert ", from 72% on" in get_visible_text(page, "cgm")
    assert "Time in range falling" in get_visible_text(page, "care-flags")
    assert "No CGM summary was found" in get_visible_text(deployment.launch(browser), "hba1c")


@pytest.mark.parametrize("is_scope_withheld", [True, False])
def test_page_says_that_appointments_were_not_read(deployment, browser, is_scope_withheld):
    assert "Not read" not in deployment.start().launch(browser).text
    deployment.register_client(withheld=["Appointment"] if is_scope_withheld else [])
    response = Response('{"resourceType": "Bundle", "type": "searchset"}', 200 if is_scope_withheld else 403)
    deployment.interceptors["GET /ehr/fhir/Appointment"] = lambda *_: response
    page = deployment.launch(browser)
    assert "Not read: appointments" in get_visible_text(page, "gaps")
    assert "Not read: appointments" in get_visible_text(page, "care-flags")


def test_page_shows_first_admission_rank_and_outreach_request(deployment, browser):
    components, fhir_url = deployment.start().components, deployment.ehr.fhir_url
    now, today = components.clock.now(), components.clock.today()
    metadata = RunMetadata(as_of=today, created_at=now, model="m", simulated=True)
    rows = [OutreachRow("low", "ranked", rank=5, first_admission_rank=2)]
    components.store.runs.save_run(fhir_url, today, metadata, rows, now=now)
    assert 'id="outreach"' not in deployment.launch(browser, "low").text
    components.store.outreach.add_request(fhir_url, "low", "Practitioner/demo", card="c", at=now)
    page = deployment.launch(browser, "low")
    assert "First-admission priority: number 2" in get_visible_text(page, "summary")
    assert "request" in get_visible_text(page, "outreach").lower()
