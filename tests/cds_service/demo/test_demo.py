"""End-to-end tests of the `demo` command in a browser."""

import os
import re
import signal
import socket
import subprocess
import sys
from datetime import date, timedelta

import pytest
import urllib3
from playwright.sync_api import expect
from sqlalchemy import NullPool, create_engine, text

from cds_service.demo.ehr.cds_client import call_patient_view
from cds_service.demo.ehr.summary import list_patients
from cds_service.demo.examples import select_demo_patients
from cds_service.demo.runner import run_demo
from cds_service.errors import ServiceError
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from tests.accessibility import list_wcag_violations

DEMO = [sys.executable, "-X", "importtime", "-m", "cds_service", "demo"]
TODAY = date.today()  # read once, because midnight may pass during the tests


@pytest.fixture(scope="module")
def demo():
    with run_demo(TODAY) as running:
        yield running


@pytest.fixture
def page(chromium, demo):
    page, console_errors = chromium.new_page(), []
    page.on("console", lambda message: console_errors.append(message.text) if message.type == "error" else None)
    page.goto(demo[0].origin)
    yield page
    page.close()
    assert not console_errors


def get_example_id(ehr, label):
    [patient] = (patient for patient, example in ehr.examples.items() if example.label == label)
    return patient


def get_example_cards(ehr, label):
    calls = call_patient_view(ehr, get_example_id(ehr, label))
    assert [call.failure for call in calls] == [None, None]
    assert not any(call.failed_prefetch_keys for call in calls)
    return [card for call in calls for card in call.cards]


def test_example_cards_match_labels(demo):
    ehr, _ = demo
    high, low = (get_example_cards(ehr, label)[0]["extension"]["t1d-cds"] for label in ("High risk", "Low risk"))

    assert (high["tier"], low["tier"]) == ("high", "low")
    assert min(high["risk"], high["lstm_risk"]) > 0.1 > 0.02 > max(low["risk"], low["lstm_risk"])
    newly_diagnosed = get_example_cards(ehr, "Newly diagnosed")[0]["detail"]
    assert re.search(r"diabetes for \d+ days", newly_diagnosed)
    assert not re.search(r"DKA admission \d+ days ago", newly_diagnosed)  # the admission at onset is not a recurrence
    assert "only one HbA1c" in get_example_cards(ehr, "Sparse data")[0]["detail"]
    assert re.search(r"HbA1c [89]\.\d%", get_example_cards(ehr, "mmol/mol units")[0]["detail"])
    assert get_example_cards(ehr, "No diabetes") == []


def test_example_rows_match_labels(demo):
    ehr, components = demo
    _, rows = components.store.runs.get_latest_run(ehr.fhir_url, RunMetadata, OutreachRow)
    first, possible, merged = (
        next(row for row in rows if row.patient == get_example_id(ehr, label))
        for label in ("First-admission risk", "Possible DKA", "Merged record")
    )

    assert first.first_admission_rank <= components.settings.outreach.first_admission_capacity
    assert (possible.dka_episodes, len(possible.possible_dka), merged.dka_episodes) == (0, 1, 1)
    assert "possible DKA" in get_example_cards(ehr, "Possible DKA")[0]["summary"]
    assert "DKA admission" in get_example_cards(ehr, "Merged record")[0]["detail"]
    assert len(rows) == len(list_patients(ehr))


def test_history_covers_a_year_and_both_users(demo):
    ehr, components = demo
    runs = components.store.runs.list_runs(ehr.fhir_url, RunMetadata)
    attempts = components.store.outreach.list_attempts(ehr.fhir_url)

    assert (runs[0].as_of, runs[-1].as_of) == (TODAY - timedelta(371), TODAY)
    assert {attempt.user for attempt in attempts} == {user.reference for user in ehr.users}
    assert attempts[0].event_date < TODAY - timedelta(360) < attempts[-1].event_date < TODAY


def test_model_switch_shows_cards_without_risk(page, demo):
    page.get_by_role("link", name="High risk").click()
    summary = page.get_by_role("article").first.get_by_role("heading")
    model_summary = summary.inner_text()
    page.get_by_role("button", name="No model").click()
    expect(summary).not_to_have_text(model_summary)
    assert get_example_cards(demo[0], "High risk")[0].get("extension", {}).get("t1d-cds", {}).get("risk") is None
    page.get_by_role("button", name="Simulated model").click()
    expect(summary).to_have_text(model_summary)


def test_chart_shows_evidence_behind_cards(page):
    page.get_by_role("link", name="Merged record").click()
    stays = page.get_by_role("region", name="Hospital stays")
    expect(stays.get_by_role("row").filter(has_text="merged record").first).to_be_visible()
    expect(stays).to_contain_text(re.compile("ketoacidosis.*First pH [67]", re.IGNORECASE))
    page.get_by_role("link", name="Possible DKA", exact=True).click()
    expect(stays).to_contain_text("ketoacidosis (provisional)")
    page.get_by_role("link", name="First-admission risk").click()
    expect(page.get_by_role("region", name="CGM summaries").get_by_role("row").first).to_contain_text("wear 34%")
    expect(page.get_by_role("region", name="Visits and appointments")).to_contain_text("Missed appointment")
    expect(page.get_by_role("region", name="Insurance")).to_contain_text(re.compile("Medicaid|Public insurance"))
    page.get_by_role("link", name="Low risk").click()
    expect(page.get_by_role("region", name="Devices")).to_contain_text("Insulin pump")


@pytest.mark.parametrize("label", [None, "Newly diagnosed"])
def test_page_meets_wcag_at_320_pixels(page, label):
    page.set_viewport_size({"width": 320, "height": 640})
    if label:
        page.get_by_role("link", name=label).click()
        expect(page.get_by_role("article").first).to_be_visible()
    assert list_wcag_violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_patient_selection_is_independent_of_date():
    def describe_selection(as_of):
        patients, examples = select_demo_patients(as_of)
        return examples, [(patient.id, patient.view(as_of), len(patient.build_chart())) for patient in patients]

    assert describe_selection(date(2028, 2, 29)) == describe_selection(date(2028, 2, 29) + timedelta(4567))


def test_service_rejects_invalid_jwt(demo):
    response = urllib3.request("GET", f"{demo[0].origin}/cds-services", headers={"Authorization": "Bearer made-up"})
    assert response.status == 401


def test_card_link_launches_smart_app(page, demo):
    page.get_by_role("link", name="High risk").click()
    name = page.get_by_role("heading", level=1).inner_text()
    card = page.get_by_role("article").first
    risk = re.search(r"risk (\d+%)", card.get_by_role("heading").inner_text())[1]
    expect(card).to_contain_text(re.compile("simulated", re.IGNORECASE))

    card.get_by_role("link", name="Open the full explanation").click()
    app = page.frame_locator("iframe")
    expect(app.get_by_role("heading", level=1)).to_have_text(name)
    expect(app.get_by_role("main")).to_contain_text(risk)

    app.get_by_role("button", name=re.compile("^Save")).click()
    expect(app.get_by_role("main")).to_contain_text("Saved")
    page.get_by_role("link", name="Back to the chart").click()
    expect(page.get_by_role("table", name="Added from decision support")).to_contain_text("RiskAssessment")


def test_feedback_is_stored(page, demo):
    page.get_by_role("link", name="High risk").click()
    page.get_by_role("button", name="Ask the diabetes team").click()
    expect(page.get_by_role("table", name="Added from decision support")).to_contain_text("Task")
    card = page.get_by_role("article").first
    card.get_by_text("Dismiss", exact=True).click()
    expect(card.get_by_label("Reason")).to_have_value("")
    card.get_by_label("Reason").select_option(label="Will address at this visit")
    card.get_by_role("button", name="Dismiss card").click()
    expect(card).to_contain_text("Dismissed: Will address at this visit")
    assert list_wcag_violations(page) == []
    card.get_by_role("button", name="Undo").click()
    expect(card.get_by_role("link", name="Open the full explanation")).to_be_visible()

    engine = create_engine(demo[1].settings.database_url, poolclass=NullPool)
    with engine.connect() as database:
        assert sorted(database.scalars(text("SELECT outcome FROM feedback"))) == ["accepted", "overridden"]


def test_clinic_link_opens_worklist(page):
    page.get_by_role("link", name="Open the outreach list").click()
    app = page.frame_locator("iframe")
    first = app.get_by_role("rowheader").get_by_role("link").first
    name = first.inner_text()
    assert app.get_by_role("row").count() > 5
    first.click()
    expect(app.get_by_role("heading", level=1)).to_have_text(name)


def test_command_prints_url_and_cleans_up_on_sigint(tmp_path):
    (temp_directory := tmp_path / "scratch").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")} | {
        "TMPDIR": str(temp_directory)
    }
    options = {"cwd": temp_directory, "env": env, "stdout": subprocess.PIPE, "text": True}
    # A background shell ignores SIGINT, and a child process would inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with (tmp_path / "log").open("w") as log, subprocess.Popen([*DEMO, "--port", "0"], stderr=log, **options) as demo:
        try:
            [address] = re.findall(r"http://127\.0\.0\.1:\d+/", demo.stdout.readline())
            chart = re.search(r"ehr/chart/[\w-]+", urllib3.request("GET", address).data.decode())[0]
            assert urllib3.request("GET", address + chart).data.count(b"<article") == 2
            assert list(temp_directory.iterdir())
            urllib3.request("POST", address + "cds-services/unknown")
            demo.send_signal(signal.SIGINT)
            assert (demo.wait(30), demo.stdout.read()) == (0, "")
        finally:
            demo.kill()
    lines = (tmp_path / "log").read_text().splitlines()

    assert not list(temp_directory.iterdir())  # onnxruntime's telemetry, were it on, would leave a file here too
    [log_line] = (line for line in lines if not line.startswith("import time:"))
    assert re.match("warning: request route=.* status=404 .*reason=.There is no such service", log_line)
    assert not {"torch", "shap", "sklearn", "matplotlib", "xgboost"} & {line.split()[-1] for line in lines}


def test_port_in_use_raises_service_error():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(ServiceError, match="try another --port"):
        run_demo(TODAY, listener.getsockname()[1]).__enter__()


def test_programme_report_answers_the_four_questions(page):
    page.goto(page.get_by_role("link", name="Programme report").first.evaluate("link => link.href"), timeout=120_000)

    expect(page.locator("#summary h2")).to_contain_text(["predict?", "help?", "fair?", "drifted?"])
    expect(page.get_by_role("img", name="DKA admissions per 100 patient-years")).to_be_visible()
    assert list_wcag_violations(page) == []
