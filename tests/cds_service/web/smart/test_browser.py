"""Chromium, the production server with two workers, and the EHR on another site."""

import socket
import subprocess
import sys
import time
from urllib.parse import urlencode

import pytest
import requests
from playwright.sync_api import expect

from tests.accessibility import list_wcag_violations
from tests.cds_service.web.smart.deployment import Deployment


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Deployment(tmp_path_factory.mktemp("deployment")) as deployment,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        port = listener.getsockname()[1]
        listener.close()
        deployment.url = f"http://127.0.0.1:{port}"
        deployment.register_client()
        config = deployment.directory / "settings.toml"
        config.write_text("deadline_seconds = 60")
        options = [
            "--sandbox",
            "--config",
            config,
            "--fhir",
            deployment.ehr.fhir_url,
            "--port",
            str(port),
            "--workers",
            "2",
        ]
        with subprocess.Popen([sys.executable, "-m", "cds_service", "serve", *options]) as server:
            try:
                wait_until_ready(server, deployment.url)
                yield deployment
            finally:
                server.terminate()


def wait_until_ready(server, url):
    while server.poll() is None:
        try:
            return requests.get(f"{url}/readyz", timeout=60)
        except requests.ConnectionError:
            time.sleep(0.1)
    pytest.fail("the server did not start")


@pytest.fixture
def window(chromium):
    """A breach of the content security policy shows as an error on the console."""
    with chromium.new_context() as window:
        errors = []
        window.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield window
        assert not [error for error in errors if "status of 401" not in error]


def open_tab(window, site, patient, path):
    tab = window.new_page()
    tab.goto(f"{site.ehr.origin}/ehr/{path}?{urlencode({'url': f'{site.url}/smart/launch', 'patient': patient})}")
    return tab


def test_cross_site_frames_keep_separate_patients(site, window):
    high, low = (open_tab(window, site, item, "app").frame_locator("iframe") for item in ("high", "low"))
    expect(low.locator("h1")).to_have_text("Bravo Testchild")
    assert {cookie.get("partitionKey") for cookie in window.cookies()} == {"http://localhost"}

    high.get_by_label("HbA1c today").fill("7")
    high.get_by_role("button", name="Compare").click()
    expect(high.locator("#what-if")).to_contain_text("With your answers")
    expect(high.locator("h1")).to_have_text("Alpha Testchild")
    high.get_by_role("button", name="Save").dblclick()
    expect(high.get_by_text("Saved to the chart")).to_be_visible()
    assert (len(site.list_risk_assessments("high")), len(site.list_risk_assessments("low"))) == (1, 0)

    site.ehr.access_tokens.clear()
    low.get_by_text("The published profile in full").click()
    low.get_by_label("Family income").select_option("low")
    low.get_by_role("button", name="Apply").click()
    expect(low.locator("#glycaemic")).to_contain_text("With your answers")
    expect(low.locator("h1")).to_have_text("Bravo Testchild")


def test_page_supports_keyboard_narrow_viewport_and_print(site, window):
    tab = open_tab(window, site, "high", "launch")
    tab.set_viewport_size({"width": 360, "height": 700})
    record = tab.locator("#drivers").get_by_text("Encounter/high-stay141")
    expect(record).to_be_hidden()
    for _ in range(30):
        tab.keyboard.press("Tab")
        if tab.locator("summary:focus", has_text="Earlier DKA").count():
            break
    tab.keyboard.press("Enter")
    expect(record).to_be_visible()

    tab.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    expect(tab.get_by_role("img")).to_have_count(3)
    expect(tab.locator("section:has(figure) details table")).to_have_count(3)

    tab.emulate_media(media="print")
    expect(tab.get_by_role("button")).to_have_count(0)
    expect(tab.get_by_text("Simulated model.")).to_be_visible()


@pytest.mark.parametrize("width", [360, 1280])
def test_page_meets_wcag_in_a_cross_site_frame(site, window, width):
    tab = open_tab(window, site, "high", "app")
    tab.set_viewport_size({"width": width, "height": 800})
    frame = tab.frame_locator("iframe")
    frame.get_by_role("button", name="Compare").click()
    expect(frame.get_by_text("Enter at least one value")).to_be_visible()
    frame.get_by_label("HbA1c today").fill("7")
    frame.get_by_role("button", name="Compare").click()
    expect(frame.locator("#what-if")).to_contain_text("With your answers")
    assert list_wcag_violations(tab.frames[1]) == []


def test_back_after_what_if_shows_the_earlier_result(site, window):
    tab = open_tab(window, site, "low", "launch")
    for value in ("8.5", "12.5"):
        tab.get_by_label("HbA1c today").fill(value)
        tab.get_by_role("button", name="Compare").click()
        expect(tab.locator("#what-if")).to_contain_text(f"HbA1c today: {value}%")
    tab.go_back()
    expect(tab.locator("#what-if")).to_contain_text("HbA1c today: 8.5%")


def test_sign_out_from_earlier_view_ends_all_frames(site, window):
    frames = []
    for patient in ("high", "low", "high"):
        frames.append(open_tab(window, site, patient, "app").frame_locator("iframe"))
        expect(frames[-1].locator("h1")).to_contain_text("Testchild")
    first, other, _ = frames
    first.get_by_label("HbA1c today").fill("7")
    first.get_by_role("button", name="Compare").click()
    expect(first.locator("#what-if")).to_contain_text("With your answers")
    first.get_by_role("button", name="Sign out").click()
    expect(first.get_by_text("Signed out")).to_be_visible()

    expect(open_tab(window, site, "high", "app").frame_locator("iframe").locator("h1")).to_contain_text("Alpha")
    other.get_by_role("button", name="Save").click()
    expect(other.get_by_text("This session has ended")).to_be_visible()
    assert not site.list_risk_assessments("low")
