"""Links between the worklist and a child's pages. The `list` query parameter carries the list's state."""

from typing import Any

from flask import request, url_for

from cds_service.web.worklist.list_view import ListView


def build_worklist_url(patient: str | None = None, **parameters: str) -> str:
    """Return the URL of the list that the current page was opened from, at the row of `patient`."""
    view_args, view = request.view_args or {}, ListView.decode_state(request.args.get("list", ""))
    patient = patient or view_args.get("patient")
    query: dict[str, Any] = view.build_query() | parameters
    return url_for("outreach.clinic", site=view_args["site"], _anchor=patient and f"child-{patient}", **query)


def build_outreach_url(patient: str, correct: int | None = None) -> str:
    site = (request.view_args or {})["site"]
    return url_for("outreach.child", site=site, patient=patient, list=request.args.get("list"), correct=correct)
