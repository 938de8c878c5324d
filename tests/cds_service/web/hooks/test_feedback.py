import re
from datetime import timedelta

import pytest

from cds_service.web.components import get_components
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    GLYCAEMIC_PATH,
    MockCdsClient,
    build_high_risk_chart,
    build_hook_call,
    build_low_risk_chart,
    build_override_feedback,
    format_days_ago,
    get_diagnostics,
)

FEEDBACK = f"{DKA_PATH}/feedback"
CHART = build_high_risk_chart()
OVERRIDE_REASON = {"reason": {"code": "will-address", "system": "urn:site"}, "userComment": "Seen today"}


@pytest.fixture
def client(start_app, site_pack):
    return start_app(model=site_pack)


@pytest.mark.parametrize("spelling", ["overrideReason", "overrideReasons"])
def test_feedback_is_stored_once_in_either_spelling(client, ehr, read_table, spelling):
    feedback = build_override_feedback(ehr.fetch_card(client, CHART), **{spelling: OVERRIDE_REASON})
    assert [ehr.post(client, FEEDBACK, feedback).status_code for _ in range(2)] == [200, 200]
    (row,) = read_table("feedback")
    assert (row["detail"]["reason"], row["detail"]["comment"]) == ("will-address", "Seen today")


def test_accepted_suggestion_is_stored_and_keeps_the_warning(client, ehr, read_table):
    card = ehr.fetch_card(client, CHART)
    suggestion_id = card["suggestions"][0]["uuid"]
    ehr.post(
        client, FEEDBACK, build_override_feedback(card, outcome="accepted", acceptedSuggestions=[{"id": suggestion_id}])
    )
    assert read_table("feedback")[0]["detail"]["suggestions"] == [suggestion_id]
    assert ehr.fetch_card(client, CHART)["indicator"] == "warning"


@pytest.mark.parametrize(
    "change", [{"outcome": "ignored"}, {"outcome": "accepted"}, {"outcomeTimestamp": "today"}, {"card": None}]
)
def test_malformed_item_rejects_the_batch(client, ehr, read_table, change):
    card = ehr.fetch_card(client, CHART)
    batch = {
        "feedback": build_override_feedback(card)["feedback"] + build_override_feedback(card, **change)["feedback"]
    }
    assert "feedback[1]" in get_diagnostics(ehr.post(client, FEEDBACK, batch), 400)
    assert not read_table("feedback")


def test_override_applies_to_one_patient_user_and_ehr(start_app, site_pack, ehr, tmp_path):
    south = MockCdsClient(tmp_path, "south")
    client = start_app(model=site_pack, ehr=[ehr.build_table(), south.build_table()])
    before = ehr.fetch_card(client, CHART)
    ehr.post(client, FEEDBACK, build_override_feedback(before))
    after = ehr.fetch_card(client, CHART)
    assert (before["indicator"], after["indicator"]) == ("warning", "info")
    assert (after["summary"], after["source"]) == (before["summary"], before["source"])
    assert "you overrode" in after["detail"]
    assert ehr.fetch_card(client, CHART, user="Practitioner/8")["indicator"] == "warning"
    assert ehr.fetch_card(client, build_high_risk_chart("p2"))["indicator"] == "warning"
    assert south.fetch_card(client, CHART)["indicator"] == "warning"


def test_feedback_from_another_ehr_or_service_is_ignored(start_app, site_pack, ehr, tmp_path, read_table):
    south = MockCdsClient(tmp_path, "south")
    client = start_app(model=site_pack, ehr=[ehr.build_table(), south.build_table()])
    feedback = build_override_feedback(ehr.fetch_card(client, CHART))
    south.post(client, FEEDBACK, feedback)
    ehr.post(client, f"{GLYCAEMIC_PATH}/feedback", feedback)
    assert not read_table("feedback")


def test_new_episode_ends_an_override(client, ehr):
    before = ehr.fetch_card(client, CHART)
    ehr.post(client, FEEDBACK, build_override_feedback(before))
    after = ehr.fetch_card(client, CHART + fhir_builders.build_dka_stay("new", format_days_ago(9), format_days_ago(7)))
    assert after["indicator"] == "warning"
    assert after["source"]["topic"]["code"] != before["source"]["topic"]["code"]


def test_info_override_does_not_suppress_a_later_warning(client, ehr):
    before = ehr.fetch_card(client, [resource for resource in CHART if resource["resourceType"] != "Observation"])
    ehr.post(client, FEEDBACK, build_override_feedback(before))
    after = ehr.fetch_card(client, CHART)
    assert (before["indicator"], after["indicator"]) == ("info", "warning")
    assert after["source"]["topic"]["code"] != before["source"]["topic"]["code"]


def test_overriding_a_downgraded_card_does_not_extend_the_override(start_app, site_pack, ehr):
    client = start_app(model=site_pack, override_days=7)
    clock = get_components(client.application).clock
    start_time, indicators = clock.now(), []
    for days in (0, 6, 8):
        now = start_time + timedelta(days=days)
        clock.now = lambda now=now: now
        expires = int(now.timestamp()) + 300
        (card,) = client.post(
            DKA_PATH, json=build_hook_call(CHART), headers=ehr.build_headers(DKA_PATH, exp=expires)
        ).json["cards"]
        dismissal = build_override_feedback(card, outcomeTimestamp=now.isoformat())
        assert (
            client.post(FEEDBACK, json=dismissal, headers=ehr.build_headers(FEEDBACK, exp=expires)).status_code == 200
        )
        indicators.append(card["indicator"])
    assert indicators == ["warning", "info", "warning"]


@pytest.mark.parametrize(("days", "indicator"), [(6, "info"), (8, "warning")])
def test_override_expires_after_override_days(start_app, site_pack, ehr, days, indicator):
    client = start_app(model=site_pack, override_days=7)
    ehr.post(client, FEEDBACK, build_override_feedback(ehr.fetch_card(client, CHART)))
    clock = get_components(client.application).clock
    later = clock.now() + timedelta(days=days)
    clock.now = lambda: later
    headers = ehr.build_headers(DKA_PATH, exp=int(later.timestamp()) + 300)
    assert (
        client.post(DKA_PATH, json=build_hook_call(CHART), headers=headers).json["cards"][0]["indicator"] == indicator
    )


def test_audit_record_holds_the_card_and_inputs(client, ehr, read_table):
    card = ehr.fetch_card(client, CHART)
    (row,) = read_table("assessments")
    assert (row["ehr"], row["patient"], row["user_id"]) == (ehr.fhir_server, "p1", "Practitioner/7")
    assert row["risk"] == row["detail"]["result"]["dka"]["risk"] == card["extension"]["t1d-cds"]["risk"]
    assert row["detail"]["cards"] == [card]
    assert 13.4 in row["detail"]["inputs"].values()


def test_ineligible_patient_results_are_not_stored(client, ehr, read_table):
    ehr.post(
        client,
        DKA_PATH,
        build_hook_call([resource for resource in build_low_risk_chart() if resource["resourceType"] != "Condition"]),
    )
    (row,) = read_table("assessments")
    assert row["status"] == "not_eligible"
    assert "timeline" not in row["detail"]["result"]


def test_silent_mode_records_but_returns_no_cards(start_app, site_pack, ehr, read_table):
    client = start_app(model=site_pack, silent=True)
    assert [ehr.post(client, path, build_hook_call(CHART)).json for path in (DKA_PATH, GLYCAEMIC_PATH)] == [
        {"cards": []}
    ] * 2
    rows = read_table("assessments")
    assert [(row["service"], row["shown"]) for row in rows] == [("dka-risk", 0), ("glycaemic-control", 0)]
    assert rows[0]["detail"]["cards"][0]["indicator"] == "warning"


def build_possible_dka(days_ago):
    return {
        "resourceType": "Condition",
        "id": f"possible-{days_ago}",
        "subject": {"reference": "Patient/p1"},
        "category": [{"coding": [{"code": "problem-list-item"}]}],
        "code": {"coding": [{"system": "http://hl7.org/fhir/sid/icd-10-cm", "code": "E10.10"}]},
        "onsetDateTime": format_days_ago(days_ago),
        "recordedDate": format_days_ago(days_ago),
    }


def override_warning(ehr, client, chart):
    card = ehr.fetch_card(client, chart)
    assert card["indicator"] == "warning"
    assert ehr.post(client, f"{DKA_PATH}/feedback", build_override_feedback(card)).status_code == 200
    assert ehr.fetch_card(client, chart)["indicator"] == "info"


@pytest.mark.parametrize("days_ago", [5, 600], ids=["recent", "before the last admission"])
def test_new_possible_dka_ends_an_override(start_app, ehr, site_pack, days_ago):
    client = start_app(model=site_pack)
    override_warning(ehr, client, CHART)
    override_warning(ehr, client, [*CHART, build_possible_dka(days_ago)])


def test_override_and_audit_follow_a_merge(start_app, ehr, site_pack, read_table, httpserver):
    ehr.fhir_server = httpserver.url_for("/fhir")
    client = start_app(model=site_pack)
    override_warning(ehr, client, CHART)

    retired = CHART[0] | {"link": [{"other": {"reference": "Patient/p2"}, "type": "replaced-by"}]}
    survivor = CHART[0] | {"id": "p2", "link": [{"other": {"reference": "Patient/p1"}, "type": "replaces"}]}
    httpserver.expect_request("/fhir/Patient/p2").respond_with_json(survivor)
    httpserver.expect_request(re.compile(r"/fhir/\w+$")).respond_with_json(fhir_builders.build_bundle([], "searchset"))
    card = ehr.fetch_card(client, [retired, *CHART[1:]], fhirServer=ehr.fhir_server)
    assert card["indicator"] == "info"
    assert card["suggestions"][0]["actions"][0]["resource"]["for"] == {"reference": "Patient/p2"}
    assert [row["patient"] for row in read_table("assessments")] == ["p1", "p1", "p2"]
