"""Check a page with axe-core against WCAG 2.1 AA."""

from axe_playwright_python.sync_playwright import Axe

_WCAG_21_AA = {"runOnly": ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"], "resultTypes": ["violations"]}


def list_wcag_violations(page):
    """Return one line per violating element of a Playwright page or frame. Every <details> is opened first."""
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    violations = Axe().run(page, options=_WCAG_21_AA).response["violations"]
    return [f"{rule['id']}: {node['html']} {node['failureSummary']}" for rule in violations for node in rule["nodes"]]
