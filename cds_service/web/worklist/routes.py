"""URL routes of the worklist, and the template functions that the patient page shares."""

from flask import Blueprint

from cds_service.config.settings import Settings
from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.smart.security import PageGuard
from cds_service.web.smart.sessions import SessionManager, SmartSession
from cds_service.web.worklist import labels, links
from cds_service.web.worklist.history import PatientOutreach, load_patient_outreach
from cds_service.web.worklist.list_page import ListPageHandler
from cds_service.web.worklist.outreach_page import OutreachPageHandler
from cds_service.workflows.rank import formatting
from fhir_mapping.clinical.facts import Demographics
from models.formatting import format_hba1c_level


def create_blueprint(settings: Settings, gateway: EhrGateway, store: Store, clock: Clock) -> Blueprint:
    sessions = SessionManager(settings, gateway, store, clock)
    list_page = ListPageHandler(settings, gateway, store, clock, sessions)
    outreach_page = OutreachPageHandler(settings, gateway, store, clock, sessions)

    def load_outreach(session: SmartSession, demographics: Demographics) -> PatientOutreach:
        return load_patient_outreach(store, session.ehr.fhir_server, demographics.id, demographics.merged_ids)

    blueprint = Blueprint(
        "outreach", __name__, template_folder="templates", static_folder="static", static_url_path="/smart/outreach"
    )
    template_globals = {
        "load_outreach": load_outreach,
        "get_today": clock.today,
        "build_worklist_url": links.build_worklist_url,
        "build_outreach_url": links.build_outreach_url,
        "format_hba1c_level": format_hba1c_level,
        "outreach_labels": labels,
        "outreach_text": formatting,
    }
    blueprint.record_once(lambda state: state.app.jinja_env.globals.update(template_globals))
    PageGuard(settings, sessions).protect_blueprint(blueprint)
    blueprint.add_url_rule("/smart/<site>/clinic", "clinic", list_page.show_list)
    blueprint.add_url_rule("/smart/<site>/clinic/print", "print", list_page.show_print_view, methods=["POST"])
    blueprint.add_url_rule("/smart/<site>/clinic/assign", "assign", outreach_page.assign_children, methods=["POST"])
    child_path = "/smart/<site>/clinic/outreach/<patient>"
    blueprint.add_url_rule(child_path, "child", outreach_page.show_outreach_page)
    blueprint.add_url_rule(child_path, "save", outreach_page.save_event, methods=["POST"])
    return blueprint
