"""URL routes of the SMART app."""

from flask import Blueprint, make_response, render_template
from werkzeug import Response

from cds_service.config.settings import Settings
from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.smart import oauth
from cds_service.web.smart.launch import LaunchHandler
from cds_service.web.smart.patient_page.views import PatientPageHandler
from cds_service.web.smart.security import PageGuard
from cds_service.web.smart.sessions import SessionManager
from cds_service.web.smart.write_back import WriteBackService


def create_blueprint(settings: Settings, gateway: EhrGateway, store: Store, clock: Clock) -> Blueprint:
    for ehr in settings.ehr:
        oauth.check_credentials(ehr)
    sessions = SessionManager(settings, gateway, store, clock)
    write_back = WriteBackService(settings, gateway, store, clock)
    launch = LaunchHandler(settings, gateway, store, clock, sessions, write_back)
    show_page = PatientPageHandler(settings, gateway, store, clock, sessions, write_back).show_patient_page

    def sign_out(**_view_args: str) -> Response:
        text = "The app is closed in every tab. Launch it again from the EHR when you need it."
        response = make_response(
            render_template("smart/message.html", title="Signed out", text=text, smart_session=None)
        )
        sessions.sign_out(response)
        return response

    blueprint = Blueprint("smart", __name__, url_prefix="/smart", static_folder="static", template_folder="templates")
    PageGuard(settings, sessions).protect_blueprint(blueprint)
    blueprint.add_url_rule("/launch", "launch_child", lambda: launch.start_launch("child"))
    blueprint.add_url_rule("/launch/clinic", "launch_clinic", lambda: launch.start_launch("clinic"))
    blueprint.add_url_rule("/callback", "callback", launch.finish_launch)
    # The patient page is served under a patient session, or under a worklist session.
    blueprint.add_url_rule("/<site>/children/<patient>", "child", show_page, methods=["GET", "POST"])
    blueprint.add_url_rule("/<site>/clinic/children/<patient>", "clinic_child", show_page, methods=["GET", "POST"])
    blueprint.add_url_rule("/<site>/children/<patient>/leave", "leave_child", sign_out, methods=["POST"])
    blueprint.add_url_rule("/<site>/clinic/leave", "leave_clinic", sign_out, methods=["POST"])
    return blueprint
