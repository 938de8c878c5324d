import html
import re
from datetime import date

import pytest
from fhir.resources.R4B import get_fhir_model_class
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from cds_service.web.hooks import markdown
from fhir_mapping.inputs import DEFAULT_TYPES
from models.assessment.assess import assess_patient
from models.formatting import format_risk
from models.inference.pack import load_pack
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    build_high_risk_chart,
    build_hook_call,
    build_low_risk_chart,
    format_card_date,
    format_days_ago,
)

RENDERER = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"])


def fetch_card(client, chart):
    (card,) = client.post(DKA_PATH, json=build_hook_call(chart)).json["cards"]
    return card


def assess_chart(chart, pack="starter"):
    timeline = fhir_builders.build_timeline(chart, searched_types=DEFAULT_TYPES)
    return assess_patient(timeline, date.today(), load_pack(pack), live=True)


def test_card_matches_assessment(start_app, site_pack, ehr):
    card, dka = (
        ehr.fetch_card(start_app(model=site_pack), build_high_risk_chart()),
        assess_chart(build_high_risk_chart(), site_pack).dka,
    )
    assert card["indicator"] == "warning"
    assert card["summary"] == (
        f"DKA admission risk {format_risk(dka.risk)} in 180 days"
        f" (clinic average {format_risk(dka.clinic_average)}), “{dka.tier_name}” tier"
    )
    extension = card["extension"]["t1d-cds"]
    assert (extension["risk"], extension["lstm_risk"], extension["tier"]) == (dka.risk, dka.lstm_risk, dka.tier)
    assert card["detail"].startswith(f"**Raising it:** {markdown.escape_markdown(dka.drivers[0].phrase)}")
    for text in (format_card_date(41), "13.4%", "**Next:** ask for outreach", "not causes"):
        assert text in card["detail"]


def test_starter_card_is_labelled_simulated_and_never_warns(sandbox):
    card = fetch_card(sandbox, build_high_risk_chart())
    assert assess_chart(build_high_risk_chart()).dka.above_threshold
    assert card["indicator"] == "info"
    assert "simulated" in card["summary"].lower()
    assert card["extension"]["t1d-cds"]["model"]["trained_on"] == "simulated"
    assert "simulated" in card["suggestions"][0]["actions"][0]["resource"]["reasonCode"]["text"]


def test_summary_lists_chart_facts_without_a_model(start_app, ehr):
    card = ehr.fetch_card(start_app(), build_high_risk_chart())
    assert "13.4%" in card["summary"]
    assert format_card_date(41) in card["summary"]
    assert "tier" not in card["summary"]
    assert "180" not in card["summary"]
    assert "risk" not in card["extension"]["t1d-cds"]


@pytest.mark.parametrize(
    ("chart", "status", "text"),
    [
        (
            [
                *build_high_risk_chart(),
                fhir_builders.build_encounter("now", format_days_ago(1), kind="IMP", status="in-progress"),
            ],
            "in_hospital",
            "13.4%",
        ),
        (
            [resource for resource in build_high_risk_chart() if resource["resourceType"] != "Observation"],
            "insufficient_data",
            "HbA1c",
        ),
    ],
)
def test_card_without_risk_gives_facts_and_reason(sandbox, chart, status, text):
    card = fetch_card(sandbox, chart)
    assert card["extension"]["t1d-cds"] == {"status": status}
    assert card["detail"].startswith("**No risk is given:**")
    assert text in card["summary"]
    assert format_card_date(41) in card["summary"]


def test_unconfirmed_onset_is_flagged(sandbox):
    chart = build_low_risk_chart()
    assert "history is seen from" not in fetch_card(sandbox, chart)["detail"]
    chart[1] = fhir_builders.build_t1d_condition(onset=None, recorded=format_days_ago(1500))
    assert "history is seen from" in fetch_card(sandbox, chart)["detail"]


@pytest.mark.parametrize(
    ("chart", "types"),
    [
        (build_low_risk_chart(), []),
        (build_high_risk_chart(), ["Task", "ServiceRequest"]),
        ([*build_high_risk_chart(), fhir_builders.build_hba1c("fresh", format_days_ago(3), 13)], ["Task"]),
        (build_low_risk_chart()[:2], ["ServiceRequest"]),
    ],
)
def test_suggestions_are_valid_drafts_for_the_patient(sandbox, chart, types):
    actions = [
        action for suggestion in fetch_card(sandbox, chart).get("suggestions", []) for action in suggestion["actions"]
    ]
    assert [action["resource"]["resourceType"] for action in actions] == types
    for resource in (action["resource"] for action in actions):
        get_fhir_model_class(resource["resourceType"]).model_validate(resource)
        assert (resource.get("subject") or resource["for"]) == {"reference": "Patient/p1"}
        assert (resource["status"], resource["intent"]) == ("draft", "proposal")


def test_worklist_link_requires_outreach_user(start_app, ehr):
    client = start_app(ehr=[ehr.build_table(outreach_users=["Practitioner/7"])])
    links = [ehr.fetch_card(client, build_low_risk_chart(), user=f"Practitioner/{index}")["links"] for index in (7, 8)]
    assert [[link["url"].partition(".org")[2] for link in card_links] for card_links in links] == [
        ["/smart/launch", "/smart/launch/clinic"],
        ["/smart/launch"],
    ]


def test_chart_text_is_escaped(sandbox):
    issue = {"severity": "warning", "code": "processing", "diagnostics": "[x](y) <b>*x*</b>"}
    call = build_hook_call(build_low_risk_chart())
    call["prefetch"]["devices"] = fhir_builders.build_bundle([{"resourceType": "OperationOutcome", "issue": [issue]}])
    page = RENDERER.render(sandbox.post(DKA_PATH, json=call).json["cards"][0]["detail"])
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong"}
    assert "[x](y)" in page


@given(st.text(" \\n\\`*_[]()<>&#!|~-+=.:/1aw;", min_size=1).filter(str.strip))
@example("1. a")
@example("<img src=x> &amp; ![a](b)")
def test_escaped_text_renders_unchanged(text):
    rendered = re.fullmatch(r"<p>([^<]*)</p>\n", RENDERER.render(markdown.escape_markdown(text)))
    assert html.unescape(rendered[1]).replace("\u2060", "") == " ".join(text.split())


def test_urls_are_not_autolinked():
    assert not re.search(
        r"://|www\.|@\w", markdown.escape_markdown("https://example.org www.example.org a@example.org")
    )
