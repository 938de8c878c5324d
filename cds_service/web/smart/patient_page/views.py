"""The patient page. The chart is fetched again for every view, what-if and write-back."""

from dataclasses import replace
from typing import Any

from flask import redirect, render_template, request, url_for
from werkzeug import Response

from cds_service.config.settings import Settings
from cds_service.store import Store
from cds_service.web.audit_records import build_audit_record
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.first_admission import describe_first_admission_priority
from cds_service.web.smart import risk_assessment, scopes
from cds_service.web.smart.errors import PageError
from cds_service.web.smart.patient_page import sections
from cds_service.web.smart.patient_page.form_state import FormState, decode_form_state, encode_form_state
from cds_service.web.smart.sessions import SessionManager, SmartSession
from cds_service.web.smart.write_back import WriteBackError, WriteBackService
from fhir_mapping.client import chart_warnings
from fhir_mapping.client.search import FetchedChart
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.inputs import BEST_EFFORT_TYPES
from models.assessment.assess import assess_patient
from models.assessment.results import Assessment
from models.features.supplied import QUESTIONS

# These keep the redirect's URL under the limits of servers and proxies.
_MAX_ANSWER_LENGTH, _MAX_ERROR_LENGTH = 24, 400


class PatientPageHandler:
    def __init__(
        self,
        settings: Settings,
        gateway: EhrGateway,
        store: Store,
        clock: Clock,
        sessions: SessionManager,
        write_back: WriteBackService,
    ) -> None:
        self._settings = settings
        self._gateway = gateway
        self._store = store
        self._clock = clock
        self._sessions = sessions
        self._write_back = write_back

    def show_patient_page(self, site: str, patient: str) -> Response | tuple[str, int]:
        session = self._sessions.get_current_session()
        if request.method == "POST":
            token = encode_form_state(self._handle_form(session, patient), session, patient)
            return redirect(_get_page_url(state=token), 303)
        timeline, assessment = self._assess_chart(session, patient)
        state = decode_form_state(request.args.get("state", ""), session, patient)
        return self._render_page(session, timeline, assessment, state)

    def _handle_form(self, session: SmartSession, patient: str) -> FormState:
        if "save" not in request.form:
            answers = {name: text for name in QUESTIONS if (text := request.form.get(name, "").strip())}
            return FormState(
                answers={name: text[:_MAX_ANSWER_LENGTH] for name, text in answers.items()},
                panel="glycaemic" if request.form.get("panel") == "glycaemic" else "what-if",
            )
        _, assessment = self._assess_chart(session, patient)
        try:
            self._save_to_chart(session, assessment, request.form["save"])
        except WriteBackError as error:
            return FormState(save_error=str(error)[:_MAX_ERROR_LENGTH], status=error.status)
        return FormState(is_after_save=True)

    def _assess_chart(self, session: SmartSession, patient: str) -> tuple[Timeline, Assessment]:
        chart = self._fetch_chart(session, patient)
        # A server may answer a search that it did not grant with an empty result.
        read_types = chart.searched_types.difference(scopes.find_ungranted_types(session.scope, chart.searched_types))
        mapper = self._gateway.get_site_config(session.ehr).mapper
        timeline = mapper.build_timeline(chart.resources, patient, read_types)
        options = self._settings.assessment_options
        assessment = _add_server_warnings(
            assess_patient(timeline, self._clock.today(), self._gateway.pack, options, live=True), chart
        )
        if assessment.patient != patient:
            merge_notice = f"Patient/{patient} was merged into Patient/{assessment.patient}, whose result this is"
            assessment = replace(assessment, flags=(merge_notice, *assessment.flags))
        self._write_audit_record(session, assessment, "smart-page")
        return timeline, assessment

    def _fetch_chart(self, session: SmartSession, patient: str) -> FetchedChart:
        if session.view == "clinic" and not session.can_view_worklist:
            raise PageError(403, "Not open to you", "Open this child from their chart in the EHR.")
        types = self._gateway.get_site_config(session.ehr).types
        session.require_scopes([name for name in types if name not in BEST_EFFORT_TYPES], "all of this chart")
        return self._gateway.fetch_chart(session.ehr, patient, session)

    def _save_to_chart(self, session: SmartSession, assessment: Assessment, save_token: str) -> None:
        """`save_token` is the identifier of the displayed result, then the id of any earlier save that it showed."""
        if reason := self._write_back.get_session_block_reason(session):
            raise WriteBackError(reason, 403)
        displayed_identifier, _, earlier_save_id = save_token.partition(" ")
        if not assessment.dka or displayed_identifier != risk_assessment.build_identifier(
            assessment, session.ehr.fhir_server
        ):
            raise WriteBackError("Nothing was saved: the result has changed since you saw it. Check it again.", 409)
        if self._write_back.save_assessment(session, assessment, earlier_save_id):
            self._write_audit_record(session, assessment, "write-back")

    def _render_page(
        self, session: SmartSession, timeline: Timeline, assessment: Assessment, state: FormState
    ) -> tuple[str, int]:
        page_context = sections.build_page_context(
            timeline, assessment, self._gateway.pack, self._settings.hba1c_target, state
        )
        write_back = self._get_write_back_state(session, assessment, state.is_after_save)
        # A reload keeps the URL of a failed save, which may have succeeded since.
        is_saved = write_back is not None and write_back["status"] == "saved"
        page_context |= {
            "first_admission_note": describe_first_admission_priority(
                assessment, session.ehr, self._settings, self._store
            ),
            "write_back": write_back,
            "save_error": None if is_saved else state.save_error,
            "page_url": _get_page_url(),
        }
        html = render_template("smart/patient.html", **page_context)
        is_invalid = "what_if" in page_context and page_context["what_if"].errors
        return html, 422 if is_invalid else 200 if is_saved else state.status

    def _get_write_back_state(
        self, session: SmartSession, assessment: Assessment, is_after_save: bool
    ) -> dict[str, Any] | None:
        if not assessment.dka:
            return None
        if block_reason := self._write_back.get_session_block_reason(session):
            return {"status": "blocked", "block_reason": block_reason}
        identifier = risk_assessment.build_identifier(assessment, session.ehr.fhir_server)
        status, save_id = self._write_back.check_save_status(session, assessment.patient, identifier)
        if status == "unconfirmed" and is_after_save:
            status = "saved"  # the EHR has just answered the create request
        return {"status": status, "token": " ".join(filter(None, [identifier, save_id]))}

    def _write_audit_record(self, session: SmartSession, assessment: Assessment, action: str) -> None:
        principal = {"ehr": session.ehr.fhir_server, "user": session.user}
        self._store.audit.add_record(
            build_audit_record(assessment, at=self._clock.now(), service=action, level=assessment.level, **principal)
        )


def _get_page_url(state: str | None = None) -> str:
    """Keep the `list` parameter, which holds the worklist's filters."""
    return url_for(str(request.endpoint), **(request.view_args or {}), list=request.args.get("list"), state=state)


def _add_server_warnings(assessment: Assessment, chart: FetchedChart) -> Assessment:
    """Append the FHIR server's warnings to `flags`, which are displayed and saved with the risk."""
    warnings = [f"the FHIR server warned “{text}”" for text in chart_warnings.filter_displayable_warnings(chart)]
    return replace(assessment, flags=(*assessment.flags, *warnings))
