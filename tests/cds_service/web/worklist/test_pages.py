"""The list in Chromium: launched from the demo EHR, and as a file."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from playwright.sync_api import expect

from cds_service.config.settings import Settings
from cds_service.demo.ehr import EhrUser
from cds_service.demo.ehr.records import FhirError
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.rank.rows import PUBLISHED_MODEL_ID, RowCareFlag, sum_expected_admissions
from models.assessment.care_flags import CARE_FLAG_LABELS
from tests import fhir_builders
from tests.accessibility import list_wcag_violations
from tests.cds_service.clinic import FORMULA, MARKUP, TODAY, format_days_ago
from tests.cds_service.web.worklist.pages import (
    BY_RISK,
    COLLEAGUE,
    NURSE,
    OTHER_EHR,
    add_event,
    launch_in_frame,
    launch_worklist,
    locate_names,
    open_outreach_page,
    open_tab,
    post_form,
    save_rows,
)

NAMES = ["Aaron Young", "José Ávila", "Mia O’Brien", "Ben van Dyke", "Cleo Ørsted", "Dev Smith-Jones"]


def apply_filter(page, label, option):
    page.get_by_text("Filter and sort").click()
    page.get_by_role("combobox", name=label).select_option(option)
    page.get_by_role("button", name="Apply").click()


def test_filters_and_ranks_survive_opening_patient(page, site, run):
    app = launch_in_frame(page, site)
    expect(locate_names(app)).to_have_text(BY_RISK)
    expect(app.locator(".notice.simulated")).to_contain_text("trained on simulated children")
    expect(app.locator("#row-2 .rising")).to_contain_text(f"+{run.rows[1].change * 100:.1f}")
    expect(app.locator("#row-2 .change")).to_contain_text("new DKA admission")
    expect(app.locator("#row-1 .tier-name")).to_have_text(f"Tier: {run.rows[0].tier_name}")
    for tab, child in [("Not seen", "Long gone"), ("Not scored", "Never tested"), ("Not eligible", "No diabetes")]:
        open_tab(app, tab)
        expect(locate_names(app)).to_have_text([child])

    app.get_by_label("Name or MRN").fill("zoe <script>")
    app.get_by_label("Name or MRN").press("Enter")
    expect(locate_names(app)).to_have_text([MARKUP])
    risk = app.locator(".risk b").inner_text()
    locate_names(app).click()
    expect(app.locator("h1")).to_contain_text(MARKUP)
    expect(app.locator("main")).to_contain_text(risk)
    app.get_by_role("link", name="Outreach list").click()
    expect(locate_names(app)).to_have_text([MARKUP])
    expect(app.locator("td.rank")).to_have_text(["2"])


def test_search_and_sort_use_displayed_values(page, site):
    dka = {
        "aaron": {"dka_episodes": 1, "last_dka": TODAY},
        "mia": {"dka_episodes": 3, "last_dka": TODAY - timedelta(99)},
    }
    save_rows(site, NAMES, **dka)
    home = launch_worklist(page, site)
    expect(page.locator("#row-1 .child")).to_contain_text(re.compile("MRN 00-aaron7.*555-0100 · Spanish", re.DOTALL))
    for query, index in [("jose", 1), ("O'Brien", 2), ("Young, Aaron", 0), ("orsted", 4), ("00-dev7", 5)]:
        page.goto(f"{home}?group=not_eligible&search={query}")
        expect(locate_names(page)).to_have_text([NAMES[index]])
    page.goto(f"{home}?sort=name&rows=9")
    expect(locate_names(page)).to_have_text([NAMES[index] for index in (1, 2, 4, 5, 3, 0)])
    expect(page.locator("td.rank")).to_have_text(["2", "3", "5", "6", "4", "1"])
    page.get_by_role("link", name="DKA since onset").click()
    expect(page.locator("td.rank")).to_have_text(["3", "1", "2", "4", "5", "6"])


def test_views_follow_capacity_and_status(page, site):
    save_rows(site, NAMES, days_ago=8)
    save_rows(site, [NAMES[4], *NAMES[:4], NAMES[5]], dev={"first_admission_rank": 1})
    add_event(site, "aaron", "closure", days_ago=9, reason="No further need")
    add_event(site, "jos", result="reached", method="phone", days_ago=2)
    add_event(site, "jos", "assignment", assignee=NURSE, days_ago=2)
    add_event(site, "mia", "assignment", assignee=COLLEAGUE)
    site.store.outreach.add_request(site.ehr.fhir_url, "high", COLLEAGUE, card="c1", at=datetime.now(UTC))
    launch_worklist(page, site)
    _, jose, mia, ben, cleo, dev = NAMES
    for tab, expected_names in {
        "Due today 5": [cleo, mia, ben, dev, "Alpha Testchild"],
        "My children 1": [jose],
        "Unassigned 4": [cleo, ben, dev, "Alpha Testchild"],
        "First admission": [dev],
        "Snoozed or closed": [NAMES[0]],
        "New this week 2": [dev, "Alpha Testchild"],
    }.items():
        open_tab(page, tab)
        expect(locate_names(page)).to_have_text(expected_names)
    expect(page.locator("#row-2")).to_contain_text("Requested by Carl Colleague")


def test_list_without_model_has_reasons_and_flag_filter(page, site):
    code, label = next(iter(CARE_FLAG_LABELS.items()))
    flag = RowCareFlag(code, label, "CGM worn 8% of the time")
    fields = {"risk": None, "drivers": ("HbA1c 12%",)}
    save_rows(site, NAMES[:2], model=PUBLISHED_MODEL_ID, aaron=fields, jos=fields | {"care_flags": (flag,)})
    launch_worklist(page, site)
    expect(page.locator("main")).to_contain_text("published risk factors")
    expect(page.locator(".risk, .expected")).to_have_count(0)
    apply_filter(page, "Care flag", label)
    expect(locate_names(page)).to_have_text([NAMES[1]])
    expect(page.locator("tbody")).to_contain_text(re.compile("HbA1c 12%.*CGM worn 8%", re.DOTALL))


def test_unreadable_patients_are_not_disclosed(page, site, run):
    add_event(site, "often", "assignment", assignee=NURSE, note="secret")
    site.ehr.user = replace(site.ehr.user, patients={"007", "steady"})
    home = launch_worklist(page, site)
    expect(locate_names(page)).to_have_text([FORMULA, "Steady"])
    expect(page.locator("td.rank")).to_have_text(["1", "2"])
    expect(page.locator(".work-views b")).to_have_text(["2", "0", "0", "2"])
    assert not any(word in page.content() for word in ("Often", "often", "Zoë", "goes on past"))
    expect(page.locator(".expected")).to_contain_text("these 2 children")
    assert f"{sum_expected_admissions(run.rows):.1f} admitted" not in page.content()

    for patient in ("often", "nobody"):
        assert post_form(page, f"{home}/outreach/{patient}", kind="reopening").status == 404
        assert post_form(page, f"{home}/assign", kind="assignment", assignee=NURSE, patient=patient).status == 404
    assert post_form(page, f"{home}/outreach/steady", kind="reopening", csrf="stale").status == 403
    assert post_form(page, f"{home}/outreach/steady", kind="request").status == 422
    assert len(site.store.outreach.list_events()) == 1
    assert page.goto(f"{home}/outreach/often").status == 404
    page.goto(f"{home}?search=often")
    expect(page.locator(".empty")).to_be_visible()

    assert page.goto(f"{home}?rows=0").status == page.goto(f"{home}?sort=birth").status == 400
    page.goto(f"{home}?rows=1")
    expect(locate_names(page)).to_have_text([FORMULA])
    page.get_by_role("link", name="Show more").click()
    expect(locate_names(page)).to_have_count(2)
    expect(page.get_by_role("link", name="Show more")).to_have_count(0)


def test_missing_patient_scope_returns_error_page(page, site, run):
    site.register_client(withheld=["Patient"])
    launch_worklist(page, site)
    expect(page.locator("main")).to_contain_text("did not grant the whole of Patient")


def test_worklist_is_scoped_to_listed_users_and_ehr(page, site):
    site.save_run(OTHER_EHR)
    launch_worklist(page, site)
    expect(page.locator("main")).to_contain_text("No list has been saved yet")
    site.store.outreach.add_request(site.ehr.fhir_url, "high", NURSE, card="c1", at=datetime.now(UTC))
    page.reload()
    open_tab(page, "Due today")
    expect(locate_names(page)).to_have_text(["Alpha Testchild"])
    site.save_run()
    page.context.clear_cookies()
    assert page.reload().status == 401
    site.ehr.user = EhrUser("Practitioner/elsewhere")
    page.goto(f"{site.ehr.issuer}/launch?url={site.url}/smart/launch/clinic")
    expect(page.locator("main")).to_contain_text("named")
    assert "Often" not in page.content()


def test_current_patient_data_withdraws_saved_row(page, site, monkeypatch):
    site.save_run(as_of=TODAY - timedelta(days=20))
    site.ehr.records.add(fhir_builders.build_patient("often", birth_date=format_days_ago(5400), deceasedBoolean=True))
    site.ehr.records.add(
        fhir_builders.build_patient("once", birth_date=format_days_ago(900), name=[{"text": "Another child"}])
    )
    site.ehr.records.add(
        fhir_builders.build_patient(
            "steady", link=[{"type": "replaced-by", "other": fhir_builders.build_reference("Patient/new")}]
        )
    )
    launch_worklist(page, site)
    expect(page.locator(".notice.caution")).to_contain_text("20 days old")
    expect(page.locator("#row-1")).to_contain_text("has died")
    expect(page.locator("#row-2")).to_contain_text(re.compile("Another child.*another birth date", re.DOTALL))
    expect(page.locator("#row-4")).to_contain_text("merged into another")
    expect(page.locator(":is(#row-1, #row-2, #row-4) :is(.risk, .phone)")).to_have_count(0)
    open_tab(page, "Due today")
    expect(locate_names(page)).to_have_text(["Another child", FORMULA, "Steady"])

    with monkeypatch.context() as patch:
        patch.setattr("cds_service.web.worklist.access.SEARCH_TIMEOUT_SECONDS", 0)
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("could not be asked about every child")

    def raise_server_error(kind, id, read=site.ehr.records.read):
        if id == "007":
            raise FhirError(500, "exception", "broken")
        return read(kind, id)

    monkeypatch.setattr(site.ehr.records, "read", raise_server_error)
    assert page.reload().status == 502
    expect(locate_names(page)).to_have_count(0)


def test_print_view_opens_outside_frame_until_sign_out(page, site):
    save_rows(site, [f"Child{index} Family" for index in range(25)] + NAMES)
    app = launch_in_frame(page, site)
    app.get_by_label("Name or MRN").fill("family")
    app.get_by_label("Name or MRN").press("Enter")
    expect(app.locator("h2")).to_contain_text("family")
    with page.context.expect_page() as popup:
        app.get_by_role("button", name="Print").click()
    expect(locate_names(popup.value)).to_have_count(25)
    assert list_wcag_violations(popup.value) == []
    url, token = popup.value.url, app.locator("[name=token]").input_value()
    assert page.request.post(url, form={"token": "unknown"}).status == 401
    assert page.request.post(url, form={"token": token}).status == 200
    app.get_by_role("button", name="Sign out").click()
    expect(app.locator("h2")).to_have_text("Signed out")
    assert page.request.post(url, form={"token": token}).status == 401


def test_pages_are_accessible_and_fit_narrow_viewport(page, site, run):
    add_event(site, "often", result="no_answer", method="phone", note="x" * 200)
    launch_worklist(page, site)
    for width in (1140, 800, 320, 360):
        page.set_viewport_size({"width": width, "height": 640})
        assert page.locator("html").evaluate("box => box.scrollWidth <= box.clientWidth"), width
    expect(page.locator("#row-1 .risk")).to_be_in_viewport(ratio=1)
    page.get_by_role("checkbox", name="Often admitted").check()
    assert list_wcag_violations(page) == []
    open_outreach_page(page, "Often admitted")
    page.get_by_role("link", name="Correct").click()
    assert list_wcag_violations(page) == []
    assert page.locator("html").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_html_file_is_self_contained(page, files, tmp_path):
    out, fetched = tmp_path / "list.html", []
    rank_files([files], Settings(), now=datetime.now(UTC), model="starter", out=out, top=2)
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(out.as_uri())
    expect(locate_names(page)).to_have_text([*BY_RISK, "Long gone", "Never tested", "No diabetes"])
    expect(locate_names(page.locator("#ranked"))).to_have_text(BY_RISK[:2])
    expect(page.locator("#ranked .expected")).to_contain_text("these 2 children")
    expect(page.locator(".notice.simulated")).to_be_visible()
    expect(page.locator(".expected").first).to_have_css("font-weight", "600")
    expect(page.locator("script")).to_have_count(0)
    assert fetched == [out.as_uri()]
