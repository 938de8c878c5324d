import json
import math
import re
import sqlite3
import xml.etree.ElementTree as ET
from contextlib import closing
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from werkzeug import Response

from cds_service.web.audit_records import build_audit_record
from cds_service.web.smart.patient_page import plots, svg
from cds_service.web.smart.patient_page.waterfall import build_waterfall
from models import formatting
from models.assessment import details
from models.assessment.assess import assess_patient
from tests import fhir_builders
from tests.cds_service.web.smart.deployment import (
    build_patient_resources,
    build_sample_timeline,
    format_days_ago,
    get_visible_text,
    submit_form,
)


@pytest.fixture
def site(deployment):
    return deployment.start()


def assess_sample_patient(site, patient="high", **supplied):
    return assess_patient(
        build_sample_timeline(patient),
        date.today(),
        site.components.gateway.pack,
        live=True,
        supplied=supplied,
    )


def open_chart(site, browser, resources):
    for resource in resources:
        site.ehr.records.add(resource)
    page = site.launch(browser, resources[0]["id"])
    assert page.ok
    return page


def test_page_matches_assessment(site, browser):
    page, expected = site.launch(browser), assess_sample_patient(site)
    risk, dka = formatting.format_risk(expected.dka.risk), expected.dka
    assert f"180 days {risk}" in get_visible_text(page, "summary")
    assert f"“{dka.tier_name}” tier" in get_visible_text(page, "summary")
    assert formatting.format_risk_interval(dka.risk_interval) in get_visible_text(page, "summary")
    assert "11.6%" in get_visible_text(page, "summary")
    assert "2 admissions" in get_visible_text(page, "summary")
    assert get_visible_text(page, "drivers").endswith(f"This child {risk}")
    assert all(f"{driver.label} {driver.value}" in get_visible_text(page, "drivers") for driver in dka.drivers)
    assert get_visible_text(page, "sequence").endswith(f"This child {formatting.format_risk(dka.lstm_risk)}")
    assert f"180 days {formatting.format_risk(dka.lstm_risk)} 270 days" in get_visible_text(page, "sequence")
    assert "has already happened" in get_visible_text(page, "published-tier")
    assert site.components.gateway.pack.id in get_visible_text(page, "model")
    assert "Simulated model" in get_visible_text(page)


def test_past_quarters_use_as_of_snapshots(site, browser):
    table = get_visible_text(site.launch(browser), "quarters")
    as_of = date.fromisoformat(format_days_ago(180))
    earlier = assess_patient(build_sample_timeline("high"), as_of, site.components.gateway.pack)
    assert len(earlier.snapshot.dka_episodes) == 1
    assert f"{as_of.day} {as_of:%b %Y} {earlier.dka.tier_name} {formatting.format_risk(earlier.dka.risk)}" in table


def test_view_is_audited_and_what_if_is_not_stored(site, browser):
    page = submit_form(browser, site.launch(browser), hba1c="7.137", income="low")
    recorded, what_if_result = (
        assess_sample_patient(site).dka.risk,
        assess_sample_patient(site, hba1c=7.137, income="low").dka.risk,
    )
    assert formatting.format_risk(what_if_result) != formatting.format_risk(recorded)
    assert f"As recorded {formatting.format_risk(recorded)}" in get_visible_text(page, "what-if")
    assert f"With your answers {formatting.format_risk(what_if_result)}" in get_visible_text(page, "what-if")
    assert f"180 days {formatting.format_risk(recorded)}" in get_visible_text(page, "summary")
    assert "With your answers" not in get_visible_text(browser.get(page.url.partition("?")[0]))
    with closing(sqlite3.connect(site.directory / "t1d-cds.db")) as database:
        rows = database.execute("SELECT user_id, risk, detail FROM assessments").fetchall()
    assert [row[:2] for row in rows] == [("Practitioner/demo", recorded)] * 3
    assert not any("supplied" in row[2] for row in rows)


def test_server_warning_is_shown_with_risk(site, browser):
    issue = {"severity": "warning", "code": "processing", "diagnostics": "Some <b>stays</b> are hidden"}
    outcome = {"resource": {"resourceType": "OperationOutcome", "issue": [issue]}}

    def warn(request, forward):
        bundle = forward().json
        return Response(json.dumps(bundle | {"entry": [*bundle["entry"], outcome]}))

    site.interceptors["GET /ehr/fhir/Encounter"] = warn
    assert "the FHIR server warned “Some <b>stays</b> are hidden”" in get_visible_text(site.launch(browser), "summary")
    issue |= {"code": "suppressed", "diagnostics": "Client not authorized for Encounter - Outside Record."}
    page = site.launch(browser)
    assert page.status_code == 502
    assert "Encounter - Outside Record" in get_visible_text(page)


def test_ineligible_patient_results_are_not_recorded(site):
    site.advance_clock(days=10 * 365)
    adult = assess_patient(build_sample_timeline("high"), site.components.clock.today(), None)
    record = build_audit_record(
        adult, at=site.components.clock.now(), ehr="e", service="smart-page", user="u", level=None
    )
    assert adult.snapshot.hba1c and adult.snapshot.dka_episodes
    assert (record.result, record.last_episode) == ({"status": "not_eligible", "reason": adult.reason}, None)


@pytest.mark.parametrize("answer", [{"hba1c": "58"}, {"hba1c": "nan"}, {"hba1c": '"><b>'}, {"income": "rich"}])
def test_invalid_answer_shows_error_and_no_result(site, browser, answer):
    page = submit_form(browser, site.launch(browser), **answer)
    assert page.status_code == 422
    assert "must be" in get_visible_text(page)
    assert "With your answers" not in get_visible_text(page)
    assert "<b>" not in page.text


def test_supplied_answers_update_glycaemic_profile_without_model(deployment, browser):
    page = deployment.start(model=None).launch(browser, "low")
    assert "No model is in use" in get_visible_text(page, "summary")
    assert "under 2.2 years" in get_visible_text(page, "published-tier")
    assert "would settle it" in get_visible_text(page, "glycaemic")
    answers = {"income": "high", "home_setting": "urban", "maternal_education": "higher"}
    page = submit_form(browser, page, **answers, cholesterol="150", triglycerides="80")
    supplied = get_visible_text(page, "glycaemic").partition("With your answers")[2]
    assert "3 of 18" in supplied
    assert "would settle it" not in supplied


def test_missing_hba1c_can_be_supplied(site, browser):
    page = open_chart(
        site, browser, [item for item in build_patient_resources("new", "Charlie", [9]) if item["id"] != "new-a0"]
    )
    assert "No risk is given No usable HbA1c" in get_visible_text(page, "summary")
    assert re.search(r"With your answers <?\d+%", get_visible_text(submit_form(browser, page, hba1c="9"), "what-if"))


@pytest.mark.parametrize(
    ("added", "said"),
    [
        (
            fhir_builders.build_encounter("now", format_days_ago(1), None, "IMP", patient="new", status="in-progress"),
            "In hospital since",
        ),
        (fhir_builders.build_patient("new", birth_date=None), "No usable birth date"),
        (fhir_builders.build_patient("new", birth_date="1980-01-01"), "aged 22 or older"),
        (fhir_builders.build_patient("new", deceasedBoolean=True), "has died"),
    ],
)
def test_unassessed_patient_shows_reason_and_no_risk(site, browser, added, said):
    page = open_chart(site, browser, [*build_patient_resources("new", "Charlie", [11, 9]), added])
    assert said in get_visible_text(page)
    assert 'id="risk"' not in page.text
    assert 'name="save"' not in page.text


def test_single_day_chart_renders(site, browser):
    today = format_days_ago(0)
    resources = [
        fhir_builders.build_patient("p1"),
        fhir_builders.build_t1d_condition(onset=today),
        fhir_builders.build_hba1c("a", today, 12.0),
    ]
    assert "too new" in get_visible_text(open_chart(site, browser, resources), "quarters")


def test_excluded_records_are_listed_and_escaped(site, browser):
    malformed = fhir_builders.build_hba1c("<i>odd", format_days_ago(10), 8, "<b>g/dL", patient="new")
    page = open_chart(site, browser, [*build_patient_resources("new", "<script>x</script>", [11, 9]), malformed])
    assert "Observation/<i>odd" in get_visible_text(page, "gaps")
    assert "<script>x</script> Testchild" in get_visible_text(page)
    assert not re.search("<(script|b|i)>", page.text)


def test_page_size_is_bounded_with_many_visits(site, browser):
    visits = [
        fhir_builders.build_encounter(
            f"again{n}", format_days_ago(1 + n % 5), format_days_ago(1 + n % 5), patient="new"
        )
        for n in range(1000)
    ]
    page = open_chart(site, browser, [*build_patient_resources("new", "Busy", [11, 9]), *visits])
    assert "the latest 200 of 1,004" in get_visible_text(page, "hba1c")
    assert page.text.count("<title>Visit on") == 2 * 7  # each day, at both widths


@pytest.mark.parametrize(("status", "expected"), [(403, 403), (500, 502)])
def test_incomplete_chart_returns_error_page(site, browser, status, expected):
    site.interceptors["GET /ehr/fhir/Encounter"] = lambda *_: Response(status=status)
    page = site.launch(browser)
    assert page.status_code == expected
    assert "encounters" in get_visible_text(page)
    assert "Alpha" not in page.text


def test_ungranted_scope_returns_error_page(site, browser):
    site.register_client(withheld=["Condition"])
    site.interceptors["GET /ehr/fhir/Condition"] = lambda *_: Response(
        '{"resourceType": "Bundle", "type": "searchset"}'
    )
    assert "did not grant the whole of Condition" in get_visible_text(site.launch(browser))


def test_database_failure_returns_503(site, browser):
    page = site.launch(browser)
    with closing(sqlite3.connect(site.directory / "t1d-cds.db")) as database:
        database.execute("DROP TABLE assessments")
    assert browser.get(page.url).status_code == 503


@given(st.floats(-7, 0), st.lists(st.floats(-1.5, 1.5), max_size=26))
def test_waterfall_includes_all_contributions_and_ends_at_risk(baseline, values):
    waterfall = build_waterfall(baseline, [details.GroupContribution("", value) for value in values])
    assert sorted(contribution.shap for step in waterfall.steps for contribution in step.contributions) == sorted(
        values
    )
    assert [waterfall.start, *(step.end for step in waterfall.steps)] == [
        *(step.start for step in waterfall.steps),
        waterfall.end,
    ]
    assert all(0 <= step.left <= 100 and (step.end - step.start) * step.shap >= 0 for step in waterfall.steps)
    last = waterfall.steps[-1].risk if values else waterfall.baseline
    assert last == pytest.approx(1 / (1 + math.exp(-baseline - sum(values))))


@settings(max_examples=40)
@given(st.dictionaries(st.integers(0, 7000), st.integers(30, 250), min_size=1, max_size=8))
def test_hba1c_markers_match_y_axis(results):
    observations = [
        fhir_builders.build_hba1c(f"a{day}", format_days_ago(day), tenths / 10) for day, tenths in results.items()
    ]
    snapshot = fhir_builders.build_snapshot(
        fhir_builders.build_patient(birth_date="2005-01-01"), *observations, as_of=format_days_ago(0)
    )
    for layout in ET.fromstring(f"<figure>{plots.plot_hba1c(snapshot, 7.0)}</figure>"):
        labels = layout.findall(".//g[@class='tick y']//text")
        (y0, low), (y1, high) = sorted((float(item.get("y")), float(item.text[:-1])) for item in labels)[:2]
        dots = [float(dot.get("cy")) for dot in layout.findall(".//g[@class='main']//circle")]
        read = [low + (y - y0) * (high - low) / (y1 - y0) for y in dots]
        assert read == pytest.approx([result.value for result in snapshot.hba1c], abs=0.1)


def test_plot_line_has_gap_at_missing_value_and_labels_are_escaped():
    scale = svg.LinearScale(0, 4, {0: "<0"})
    plot = svg.SvgPlot('"A" & B', lambda _: scale, scale)
    plot.add_line("main", [(0, 0), (1, 1), (2, None), (3, 3), (4, 4)])
    plot.add_markers("callout", svg.render_callout, [(1, 1, "<b>")])
    layout, _ = ET.fromstring(f"<figure>{plot.render()}</figure>")
    assert re.findall("[ML]", layout.find(".//path").get("d")) == ["M", "L", "M", "L"]
    assert layout.get("aria-label") == '"A" & B'
    assert [text.text for text in layout.iter("text")] == ["<0", "<0", "<b>"]


def open_page(deployment, browser, resources):
    site = deployment.start()
    for resource in resources:
        site.ehr.records.add(resource)
    return site.launch(browser, resources[0]["id"])


def test_page_shows_both_risks_and_the_date_of_a_possible_dka(deployment, browser):
    possible = fhir_builders.build_condition(
        "possible", "E10.10", onset=format_days_ago(100), recorded=format_days_ago(100), patient="p9"
    )
    page = open_page(deployment, browser, [*build_patient_resources("p9", "Test", [10.5, 10.9, 11.0]), possible])
    assert 'id="risk-upper"' in page.text
    assert f'datetime="{format_days_ago(100)}"' in page.text
    assert "Possible DKA:" in get_visible_text(page, "summary")
    assert "None on record" not in get_visible_text(page, "summary")
    assert "no dka admission" not in get_visible_text(page).lower()


def test_page_lists_results_from_a_dka_stay_as_excluded(deployment, browser):
    stay_result = fhir_builders.build_hba1c("in-stay", format_days_ago(100), 16.4, patient="p9")
    page = open_page(deployment, browser, [*build_patient_resources("p9", "Test", [13.8, 14.1], [100]), stay_result])
    assert "No record was excluded" not in get_visible_text(page, "gaps")
    assert "HbA1c 16.4%" in get_visible_text(page, "gaps")
