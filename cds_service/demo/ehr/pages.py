"""The demo EHR's pages: the patient list, a chart with its cards, and a framed SMART app."""

from dataclasses import dataclass
from urllib.parse import urlencode

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from cds_service.demo.ehr import cds_client, summary
from cds_service.demo.ehr.accounts import EhrUser
from cds_service.demo.ehr.card_actions import CardAction, CardActionLog
from cds_service.demo.ehr.cds_client import HookResult, Json
from cds_service.demo.ehr.chart_sections import ChartReader
from cds_service.demo.ehr.records import FhirError
from cds_service.demo.ehr.state import DemoEhr
from cds_service.demo.ehr.token_store import TokenStore

_SESSION_TTL_SECONDS = 8 * 3600
_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'self'; base-uri 'none'"


@dataclass
class ChartSession:
    """The cards of one chart view. Its random key is in each form and serves as the CSRF token."""

    patient: str
    user: EhrUser
    uses_model: bool | None
    calls: list[HookResult]

    def find_card(self, card_uuid: str) -> tuple[HookResult, Json]:
        matches = ((call, card) for call in self.calls for card in call.cards if card.get("uuid") == card_uuid)
        return next(matches, None) or abort(404, "That card is not on this chart.")


def create_blueprint(ehr: DemoEhr) -> Blueprint:
    routes = Blueprint("pages", __name__)
    sessions: TokenStore[ChartSession] = TokenStore()
    action_log = CardActionLog(ehr)

    def get_banner(patient: str) -> summary.PatientBanner:
        if not ehr.user.can_read_patient(patient):
            abort(403, "You do not have access to this chart.")
        return summary.build_banner(ehr, ehr.records.read("Patient", patient))

    def get_posted_session() -> ChartSession:
        session = sessions.get(request.form.get("chart_session", ""))
        if session is None or (session.user, session.uses_model) != (ehr.user, ehr.uses_model):
            abort(410, "These cards are out of date, so nothing was changed. Open the chart again.")
        return session

    def get_own_action(action_id: str) -> CardAction:
        action = action_log.get_action(action_id) or abort(404, "There is no such action.")
        return action if action.user == ehr.user else abort(403, f"Only {action.user.name} can change this action.")

    @routes.before_request
    def redirect_to_origin() -> ResponseReturnValue | None:
        # An app lets only the registered origin frame it, and localhost is not 127.0.0.1.
        if request.host_url != f"{ehr.origin}/":
            return redirect(ehr.origin + request.full_path.rstrip("?"), 307)
        return None

    @routes.get("/")
    def show_home() -> str:
        return render_template("home.html", patients=summary.list_patients(ehr))

    @routes.post("/ehr/user")
    def switch_user() -> ResponseReturnValue:
        ehr.user = next((user for user in ehr.users if user.reference == request.form["user"]), None) or abort(400)
        return _redirect_to_return_path()

    @routes.post("/ehr/model")
    def switch_model() -> ResponseReturnValue:
        ehr.uses_model = request.form["model"] == "starter"
        return _redirect_to_return_path()

    @routes.get("/ehr/chart/<patient>")
    def show_chart(patient: str) -> str:
        """Call the services on every view, so that the cards are never older than the chart beside them."""
        banner = get_banner(patient)
        session = ChartSession(patient, ehr.user, ehr.uses_model, cds_client.call_patient_view(ehr, patient))
        return render_template(
            "chart.html",
            patient=banner,
            calls=session.calls,
            key=sessions.issue(session, _SESSION_TTL_SECONDS),
            sections=ChartReader(ehr.records, patient).build_sections(),
            action_log=action_log,
        )

    @routes.post("/ehr/cards/<card_uuid>/accept")
    def accept_suggestion(card_uuid: str) -> ResponseReturnValue:
        session = get_posted_session()
        call, card = session.find_card(card_uuid)
        matches = (item for item in card.get("suggestions", ()) if item["uuid"] == request.form["suggestion"])
        suggestion = next(matches, None) or abort(404, "That suggestion is not on this card.")
        action_log.accept_suggestion(session.patient, call, card, suggestion)
        return _redirect_to_chart(session.patient)

    @routes.post("/ehr/cards/<card_uuid>/override")
    def dismiss_card(card_uuid: str) -> ResponseReturnValue:
        session = get_posted_session()
        call, card = session.find_card(card_uuid)
        matches = (item for item in card.get("overrideReasons", ()) if item["code"] == request.form.get("reason"))
        reason = next(matches, None) or abort(400, "Choose a reason to dismiss the card.")
        action_log.dismiss_card(session.patient, call, card, reason, request.form.get("comment", "").strip())
        return _redirect_to_chart(session.patient)

    @routes.post("/ehr/actions/<action_id>/undo")
    def undo_action(action_id: str) -> ResponseReturnValue:
        action = get_own_action(action_id)
        action_log.undo_action(action)
        return _redirect_to_chart(action.patient)

    @routes.post("/ehr/actions/<action_id>/feedback")
    def resend_feedback(action_id: str) -> ResponseReturnValue:
        action = get_own_action(action_id)
        action_log.send_feedback(action)
        return _redirect_to_chart(action.patient)

    @routes.get("/ehr/report")
    def show_report() -> ResponseReturnValue:
        render_report = ehr.render_report or abort(404, "This EHR has no programme report.")
        return render_report(), {"Content-Security-Policy": _REPORT_POLICY}

    @routes.get("/ehr/app")
    def show_app() -> str:
        patient = request.args.get("patient")
        return render_template("app.html", patient=get_banner(patient) if patient else None, url=_get_launch_url(ehr))

    @routes.get("/ehr/launch")
    def launch_app() -> ResponseReturnValue:
        patient = request.args.get("patient")
        parameters = ehr.create_launch_parameters(get_banner(patient).id if patient else None)
        return redirect(f"{_get_launch_url(ehr)}?{urlencode(parameters)}")

    @routes.errorhandler(FhirError)
    def render_fhir_error(error: FhirError) -> ResponseReturnValue:
        return render_template("problem.html", text=f"The EHR could not do that: {error}."), error.status

    return routes


def _redirect_to_chart(patient: str) -> ResponseReturnValue:
    return redirect(url_for(".show_chart", patient=patient), 303)


def _redirect_to_return_path() -> ResponseReturnValue:
    path = request.form.get("return_path", "")
    return redirect(path if path.startswith("/ehr/") and path.isprintable() else url_for(".show_home"), 303)


def _get_launch_url(ehr: DemoEhr) -> str:
    url = request.args["url"]
    if not any(url in client.launch_urls for client in ehr.clients):
        abort(400, "That app is not registered with this EHR.")
    return url
