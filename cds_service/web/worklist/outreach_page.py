"""A child's outreach page, and the requests that append to the outreach log."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from flask import redirect, render_template, request
from werkzeug import Response
from werkzeug.datastructures import MultiDict

from cds_service.store.outreach import OutreachEvent
from cds_service.store.tables import encode_json
from cds_service.web.smart.errors import PageError, PageLink
from cds_service.web.smart.sessions import SmartSession
from cds_service.web.worklist import forms
from cds_service.web.worklist.access import CurrentPatient, get_withdrawal_reason
from cds_service.web.worklist.caseload import build_unlisted_row
from cds_service.web.worklist.handler import WorklistHandler
from cds_service.web.worklist.history import HistoryItem, PatientOutreach, load_patient_outreach
from cds_service.web.worklist.links import build_worklist_url
from cds_service.workflows import outreach_status


class OutreachPageHandler(WorklistHandler):
    def show_outreach_page(self, site: str, patient: str) -> str:
        session = self._require_session()
        [(outreach, current)] = self._load_children(session, [patient])
        values: MultiDict[str, str] = MultiDict()
        if "correct" in request.args:
            values = _build_form_values(_require_own_item(outreach, session.user, request.args["correct"]))
        return self._render_page(session, patient, outreach, current, values, {})

    def save_event(self, site: str, patient: str) -> Response | tuple[str, int]:
        session = self._require_session()
        [(outreach, current)] = self._load_children(session, [patient])
        form = forms.OutreachForm(request.form, self._clock.today(), session.ehr.outreach_users)
        fields = form.parse_fields()
        # The key includes the content, so that a form which is edited and sent again is not taken for a repeat.
        key = ("form", session.user, patient, encode_json(fields))
        fields["known_dka_date"] = outreach.dka_date or date.min
        if fields["kind"] == "retraction" or (fields["kind"] == "attempt" and "corrects" in request.form):
            original = _require_own_item(outreach, session.user, request.form["corrects"]).versions[0]
            fields |= {"corrects": original.id, "known_dka_date": original.known_dka_date}
            patient_id = original.patient  # a merge that is undone must not separate the versions of an entry
        else:
            patient_id = patient
        if form.errors:
            return self._render_page(session, patient, outreach, current, request.form, form.errors), 422
        return self._append_events(session, [patient_id], fields, key, anchor=patient)

    def assign_children(self, site: str) -> Response:
        session, patients = self._require_session(), list(dict.fromkeys(request.form.getlist("patient")))
        form = forms.OutreachForm(request.form, self._clock.today(), session.ehr.outreach_users)
        fields = form.parse_fields()
        if form.errors or not patients or fields["kind"] != "assignment":
            text = "Select at least one child, and a member of the outreach team."
            raise PageError(422, "Nothing was assigned", text, [PageLink("Outreach list", build_worklist_url())])
        self._load_children(session, patients)
        key = ("form", session.user, encode_json([patients, fields]))
        return self._append_events(session, patients, fields, key, anchor=patients[0])

    def _load_children(
        self, session: SmartSession, patients: Sequence[str]
    ) -> list[tuple[PatientOutreach, CurrentPatient]]:
        """Raise the same PageError for an unreadable child as for an unknown one."""
        error = PageError(404, "Not on your list", "Go back and reload the list.")
        if not all(patient.isprintable() for patient in patients):
            raise error
        items = [load_patient_outreach(self._store, session.ehr.fhir_server, patient) for patient in patients]
        if not all(outreach.row or outreach.items for outreach in items):
            raise error
        access = self._create_access(session)
        readable_rows = list(access.iter_readable(map(build_unlisted_row, patients)))
        if access.timed_out:
            raise PageError(504, "The EHR did not answer in time", "Access to every child could not be checked.")
        if len(readable_rows) < len(patients):
            raise error
        return [(outreach, access.patients[patient]) for patient, outreach in zip(patients, items, strict=True)]

    def _append_events(
        self, session: SmartSession, patients: Sequence[str], fields: Mapping[str, Any], key: Sequence[str], anchor: str
    ) -> Response:
        author: dict[str, Any] = {"ehr": session.ehr.fhir_server, "user": session.user, "at": self._clock.now()}
        self._store.outreach.add_events((OutreachEvent(patient=item, **author, **fields) for item in patients), key=key)
        return redirect(build_worklist_url(anchor, saved=fields["form_id"]), 303)

    def _render_page(
        self,
        session: SmartSession,
        patient: str,
        outreach: PatientOutreach,
        current: CurrentPatient,
        values: MultiDict[str, str],
        errors: Mapping[str, str],
    ) -> str:
        row = outreach.row or build_unlisted_row(patient)
        return render_template(
            "outreach/child.html",
            session=session,
            outreach=outreach,
            row=row,
            demographics=current.demographics,
            withdrawal_reason=get_withdrawal_reason(row, current),
            names=outreach.fetch_names(session, session.ehr.outreach_users),
            values=values,
            errors=errors,
            form_id=forms.create_form_id(),
            today=self._clock.today(),
            settings=self._settings,
            forms=forms,
            intervals=outreach_status,
        )


def _require_own_item(outreach: PatientOutreach, user: str, event_id: str) -> HistoryItem:
    for item in outreach.items:
        if str(item.versions[0].id) == event_id and item.event.kind == "attempt" and item.event.user == user:
            return item
    raise PageError(403, "Not your entry", "You can correct or withdraw only an attempt that you logged.")


def _build_form_values(item: HistoryItem) -> MultiDict[str, str]:
    event = item.event
    fields = {
        "kind": "attempt",
        "corrects": item.versions[0].id,
        "attempt_date": event.event_date,
        "method": event.method,
        "result": event.result,
        "note": event.note,
        "next_date": event.next_date,
    }
    pairs = [(name, str(value)) for name, value in fields.items() if value]
    return MultiDict([*pairs, *(("actions", action) for action in event.actions)])
