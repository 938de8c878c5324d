"""A client that was registered before Appointments were read can still launch the app."""

from urllib.parse import urlencode

from werkzeug.utils import redirect

AUTHORIZE = "GET /ehr/auth/authorize"


def refuse_scope(deployment, text):
    def authorize(request, forward):
        if text not in request.args["scope"]:
            return forward()
        query = urlencode({"error": "invalid_scope", "state": request.args["state"]})
        return redirect(f"{request.args['redirect_uri']}?{query}")

    deployment.interceptors[AUTHORIZE] = authorize


def test_launch_is_repeated_without_a_refused_appointment_scope(deployment, browser):
    refuse_scope(deployment.start(), "Appointment")
    page = deployment.launch(browser)
    assert (page.status_code, len(deployment.find_requests(AUTHORIZE))) == (200, 2)
    assert "Alpha" in page.text


def test_refused_required_scope_ends_the_launch(deployment, browser):
    refuse_scope(deployment.start(), "Condition")
    assert (deployment.launch(browser).status_code, len(deployment.find_requests(AUTHORIZE))) == (400, 2)


def test_page_opens_when_the_grant_omits_appointments(deployment, browser):
    def remove_scope(tokens):
        return tokens | {"scope": " ".join(name for name in tokens["scope"].split() if "Appointment" not in name)}

    deployment.start().intercept_tokens(remove_scope)
    assert deployment.launch(browser).status_code == 200
