"""Logging, correcting and scheduling outreach in Chromium."""

import re
from datetime import timedelta

from playwright.sync_api import expect

from cds_service.store import StoreError
from tests.cds_service.clinic import MARKUP, TODAY, format_days_ago
from tests.cds_service.web.worklist.pages import (
    COLLEAGUE,
    NURSE,
    add_event,
    launch_worklist,
    locate_names,
    open_outreach_page,
    open_tab,
    post_form,
    save_rows,
)

NAMES = ["Ada One", "Bo Two", "Cy Three"]
NOTE = f"Spoke to mother {MARKUP}"


def fill_attempt(page, result="Reached"):
    page.get_by_role("radio", name=result).check()
    page.locator("#attempt").get_by_label("Note").fill(NOTE)


def test_saved_rows_keep_their_positions_until_refresh(page, site):
    save_rows(site, NAMES)
    launch_worklist(page, site)
    open_tab(page, "Due today")
    for name in NAMES[:2]:
        open_outreach_page(page, name)
        fill_attempt(page)
        page.get_by_label("Booked a visit").check()
        page.get_by_label("Next date").fill(format_days_ago(-7))
        page.get_by_role("button", name="Save attempt").click()
        expect(page.get_by_role("status")).to_contain_text(f"Saved: attempt for {name}")
        expect(locate_names(page)).to_have_text(NAMES)
    expect(page.locator("#row-1 .contact")).to_contain_text(re.compile(r"Next.*Reached \(phone\).*by you", re.DOTALL))
    page.get_by_role("link", name="Refresh this view").click()
    expect(locate_names(page)).to_have_text(NAMES[2:])
    attempt = site.store.outreach.list_attempts(site.ehr.fhir_url)[0]
    assert (attempt.user, attempt.event_date, attempt.actions, attempt.note, attempt.next_date) == (
        NURSE, TODAY, ("visit_booked",), NOTE, TODAY + timedelta(7),
    )  # fmt: skip


def test_assign_snooze_close_and_reopen(page, site):
    save_rows(site, NAMES)
    launch_worklist(page, site)
    for name in NAMES[:2]:
        page.get_by_role("checkbox", name=name).check()
    page.get_by_label("Assign the selected children to").select_option("Carl Colleague")
    page.get_by_role("button", name="Assign").click()
    expect(page.get_by_role("status")).to_contain_text("assignment for 2 children")
    expect(page.locator(".assignee")).to_have_text([*["Assigned to Carl Colleague"] * 2, "Unassigned"])

    open_outreach_page(page, NAMES[0])
    page.locator("#snooze summary").click()
    page.get_by_label("Until").fill(format_days_ago(-5))
    page.locator("#snooze").get_by_label("Reason").select_option("Family is away")
    page.get_by_role("button", name="Save snooze").click()
    for name in NAMES[1:]:
        open_outreach_page(page, name)
        page.locator("#close summary").click()
        page.locator("#close").get_by_label("Reason").select_option("No further need")
        page.get_by_role("button", name="Close outreach").click()
    expect(page.locator(".state")).to_contain_text(["Snoozed to", "Closed", "Closed"])
    open_outreach_page(page, NAMES[2])
    page.get_by_role("button", name="Reopen").click()
    expect(page.get_by_role("status")).to_contain_text("reopening")

    # The admission precedes the closure, but reaches the list after it.
    save_rows(site, NAMES, bo={"dka_episodes": 1, "last_dka": TODAY - timedelta(2)})
    open_tab(page, "Due today")
    expect(locate_names(page)).to_have_text(NAMES[1:])
    expect(page.locator("#row-1")).to_contain_text("Reopened: new admission")


def test_only_author_corrects_entry_and_history_keeps_both(page, site, run):
    add_event(site, "often", result="no_answer", method="phone", user=COLLEAGUE, days_ago=2)
    add_event(site, "often", result="left_message", method="phone", note="first version", days_ago=1)
    home = launch_worklist(page, site)
    assert post_form(page, f"{home}/outreach/often", kind="retraction", corrects="1").status == 403
    assert post_form(page, f"{home}/outreach/steady", kind="retraction", corrects="2").status == 403
    open_outreach_page(page, "Often admitted")
    page.get_by_role("link", name="Correct").click()
    expect(page.locator("#attempt").get_by_label("Note")).to_have_value("first version")
    fill_attempt(page)
    page.get_by_role("button", name="Save correction").click()
    page.get_by_role("link", name="Often admitted", exact=True).click()
    for text in (NOTE, "Corrected by Nora Nurse", "first version", "Carl Colleague", "No answer"):
        expect(page.locator("#outreach")).to_contain_text(text)

    page.get_by_role("link", name="Log outreach").click()
    page.get_by_role("link", name="Correct").click()
    page.get_by_text("Entered in error?").click()
    page.get_by_role("button", name="Withdraw this entry").click()
    expect(page.locator("#row-1 .contact")).to_contain_text(re.compile("No answer.*by Carl Colleague", re.DOTALL))
    assert len(site.store.outreach.list_events()) == 4


def test_failed_save_keeps_note_and_retry_saves_once(page, site, monkeypatch):
    save_rows(site, NAMES)
    launch_worklist(page, site)
    open_outreach_page(page, NAMES[0])
    fill_attempt(page)
    page.get_by_label("Next date").fill(format_days_ago(1))
    page.get_by_role("button", name="Save attempt").click()
    expect(page.get_by_role("alert")).to_contain_text("Not saved. The next date")
    expect(page.locator("#attempt").get_by_label("Note")).to_have_value(NOTE)
    page.get_by_label("Next date").fill("")

    def commit_and_fail(events, key, add_events=site.store.outreach.add_events):
        add_events(events, key=key)
        raise StoreError("the connection was lost")

    with monkeypatch.context() as patch:
        patch.setattr(site.store.outreach, "add_events", commit_and_fail)
        page.get_by_role("button", name="Save attempt").click()
        expect(page.get_by_label("Your note")).to_have_value(NOTE)
    page.get_by_role("button", name="Save again").click()
    expect(page.get_by_role("status")).to_contain_text("Saved")
    assert [event.note for event in site.store.outreach.list_events()] == [NOTE]

    open_outreach_page(page, NAMES[1])
    fill_attempt(page)
    site.advance_clock(days=1)
    page.get_by_role("button", name="Save attempt").click()
    expect(page.locator("main")).to_contain_text(re.compile("session has ended.*Not saved", re.DOTALL))
    expect(page.get_by_label("Your note")).to_have_value(NOTE)


def test_history_follows_merged_id_and_names_fall_back(page, site):
    add_event(site, "retired", result="reached", method="text", note="before the merge")
    save_rows(site, NAMES, merges={"bo": ["retired"]})
    site.register_client(withheld=["Practitioner"])
    launch_worklist(page, site)
    expect(locate_names(page)).to_have_text(NAMES)
    expect(page.locator("#row-2 .contact")).to_contain_text("Reached (text message)")
    open_outreach_page(page, NAMES[1])
    expect(page.locator("#history")).to_contain_text(re.compile("Staff member nurse.*before the merge", re.DOTALL))
