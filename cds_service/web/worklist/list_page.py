"""The worklist and its print view. Counts and ranks cover only the patients whom the user may read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, lru_cache, partial
from itertools import islice
from typing import Any

import msgspec
from flask import abort, render_template, request, url_for

from cds_service.store.merges import read_survivors
from cds_service.store.outreach import OutreachEvent
from cds_service.store.runs import SavedRun
from cds_service.web.smart.errors import PageError
from cds_service.web.smart.sessions import SmartSession
from cds_service.web.worklist.access import PatientAccess, get_withdrawal_reason
from cds_service.web.worklist.caseload import MAX_COMPUTED_RANK, NEW_PERIOD, Caseload
from cds_service.web.worklist.changes import describe_change
from cds_service.web.worklist.forms import create_form_id
from cds_service.web.worklist.handler import WorklistHandler
from cds_service.web.worklist.list_view import LIST_GROUPS, MAX_ROWS, NO_FILTERS, WORK_VIEWS, ListView
from cds_service.web.worklist.search import SearchQuery
from cds_service.web.worklist.staff import fetch_staff_names
from cds_service.workflows.outreach_status import OutreachStatus
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from fhir_mapping.clinical.facts import Demographics
from models.assessment.care_flags import CARE_FLAG_LABELS

STALE_DAYS = 14
#: A list that was pinned longer ago than this is selected again.
_PIN_TTL = timedelta(hours=8)


@dataclass(frozen=True)
class WorklistEntry:
    row: OutreachRow
    demographics: Demographics  # as the EHR gives them to this user now
    status: OutreachStatus
    rank: int | None
    withdrawal_reason: str | None
    change_text: str
    is_unlisted: bool  # absent from the run
    has_left_view: bool  # shown only because the list is pinned


class ListPageHandler(WorklistHandler):
    @cached_property
    def _load_rows(self) -> Callable[[str], Sequence[OutreachRow]]:
        """Return the rows of a run by its id. A saved run never changes, and each EHR's pages read two."""
        return lru_cache(maxsize=2 * len(self._settings.ehr))(partial(self._store.runs.get_rows, row_type=OutreachRow))

    def show_list(self, site: str) -> str:
        return render_template("outreach/clinic.html", **self._build_context(is_print=False))

    def show_print_view(self, site: str) -> str:
        return render_template("outreach/print.html", **self._build_context(is_print=True), smart_session=None)

    def _build_context(self, *, is_print: bool) -> dict[str, Any]:
        session, view = self._require_session(), _parse_list_view()
        ehr, now, today = session.ehr.fhir_server, self._clock.now(), self._clock.today()
        run, histories = self._store.runs.find_latest_run(ehr, RunMetadata), self._store.outreach.get_histories(ehr)
        if not (run or histories):
            raise PageError(404, "No list has been saved yet", "It appears here once a ranking is saved for this EHR.")
        rows, access = self._load_rows(run.id) if run else [], self._create_access(session)
        build_caseload = partial(Caseload, histories=histories, access=access, settings=self._settings.outreach)
        current = build_caseload(rows)
        earlier = build_caseload(self._load_earlier_rows(ehr, today), cutoff=now - NEW_PERIOD)
        pin_time = datetime.fromtimestamp(view.pinned or 0, UTC)
        if now - pin_time > _PIN_TTL:
            pin_time, pinned = now, current
        else:
            pinned = build_caseload(rows, cutoff=pin_time)

        query = SearchQuery(view.search)

        def select_rows(caseload: Caseload) -> list[OutreachRow]:
            if view.is_search:
                group_rows = _select_search_candidates(caseload, query)
            else:
                group_rows = caseload.select_group(view.group, session, today, earlier)
            return [row for row in group_rows if view.matches_filters(row, caseload.get_status(row.patient), today)]

        selected_rows = select_rows(pinned)
        current_ids = {row.patient for row in (selected_rows if pinned is current else select_rows(current))}
        row_limit = self._get_row_limit(view, is_print=is_print)
        readable_rows = access.iter_readable(view.sort_rows(selected_rows, pinned.get_status))
        if view.is_search:
            readable_rows = (row for row in readable_rows if _matches_current_patient(row, query, access))
        page_rows = list(islice(readable_rows, row_limit + 1))
        has_more, page_rows, is_incomplete = len(page_rows) > row_limit, page_rows[:row_limit], access.timed_out

        is_first_admission = view.group == "first_admission" and not view.is_search
        ranks = current.compute_ranks(page_rows, is_first_admission=is_first_admission)
        counts = {
            group: len(list(access.iter_readable(current.select_group(group, session, today, earlier))))
            for group in WORK_VIEWS
        }
        previous_rows = self._load_compared_rows(run, page_rows)
        entries = [
            WorklistEntry(
                row,
                access.patients[row.patient].demographics,
                current.get_status(row.patient),
                ranks.get(row.patient),
                get_withdrawal_reason(row, access.patients[row.patient]),
                describe_change(row, previous_rows.get(row.patient), self._settings.hba1c_unit),
                is_unlisted=row.patient in current.unlisted_ids,
                has_left_view=row.patient not in current_ids,
            )
            for row in page_rows
        ]
        about = run.metadata if run else None
        age_days = (today - (about.data_end or about.as_of)).days if about else 0
        return {
            "session": session,
            "about": about,
            "view": view,
            "entries": entries,
            "names": _fetch_entry_names(session, entries),
            "counts": {} if access.timed_out else counts,
            "saved_events": _find_saved_events(current, histories, access),
            "row_limit": row_limit,
            "has_more": has_more,
            "is_incomplete": is_incomplete,
            "has_timed_out": access.timed_out,
            "stale_days": age_days if age_days > STALE_DAYS else None,
            "tier_names": build_tier_labels(rows),
            "flag_labels": CARE_FLAG_LABELS,
            "form_id": create_form_id(),
            "pin_time": pin_time.timestamp(),
            "now": now,
            "today": today,
            "build_url": partial(_build_list_url, session.site, view),
            "settings": self._settings,
            "work_views": WORK_VIEWS,
            "list_groups": LIST_GROUPS,
            "no_filters": NO_FILTERS,
            "max_rows": MAX_ROWS,
            "max_computed_rank": MAX_COMPUTED_RANK,
        }

    def _get_row_limit(self, view: ListView, *, is_print: bool) -> int:
        """A ranking stops at its capacity. Work views are complete, as is any other selection in print."""
        is_ranking = view.group in ("ranked", "first_admission") and not view.is_filtered
        if (is_print and not is_ranking) or (view.group in WORK_VIEWS and not (view.rows or view.is_search)):
            return MAX_ROWS
        outreach = self._settings.outreach
        capacity = outreach.first_admission_capacity if is_ranking and view.group != "ranked" else outreach.capacity
        return view.rows or min(capacity, MAX_ROWS)

    def _load_earlier_rows(self, ehr: str, today: date) -> list[OutreachRow]:
        """Return the rows of the run that was in use a week ago, under their surviving ids."""
        before = today - NEW_PERIOD + timedelta(days=1)
        if not (run := self._store.runs.find_latest_run(ehr, RunMetadata, before=before)):
            return []
        survivors = read_survivors(self._store.database, ehr)
        return [
            msgspec.structs.replace(row, patient=survivors[row.patient]) if row.patient in survivors else row
            for row in self._load_rows(run.id)
        ]

    def _load_compared_rows(
        self, run: SavedRun[RunMetadata] | None, rows: Sequence[OutreachRow]
    ) -> dict[str, OutreachRow]:
        """The result is empty if the run was compared with a CSV file instead of a saved run."""
        if not (run and (compared_with := run.metadata.compared_with)):
            return {}
        previous = self._store.runs.find_latest_run(run.ehr, RunMetadata, before=compared_with + timedelta(days=1))
        if not (previous and previous.as_of == compared_with):
            return {}
        patient_ids = [row.patient for row in rows]
        return {row.patient: row for row in self._store.runs.get_rows(previous.id, OutreachRow, patient_ids)}


def build_tier_labels(rows: Sequence[OutreachRow]) -> dict[str, str]:
    """Join the names within each tier: they differ by rule and by missing inputs, and the filter selects them all."""
    names_by_tier: dict[str, set[str]] = {}
    for row in rows:
        if row.tier:
            names_by_tier.setdefault(row.tier, set()).add(row.tier_name or row.tier)
    return {tier: " / ".join(sorted(names)) for tier, names in names_by_tier.items()}


def _select_search_candidates(caseload: Caseload, query: SearchQuery) -> list[OutreachRow]:
    """Saved values select the Patients to read. Those of the caseload are read in any case."""
    read_ids = caseload.member_ids | caseload.unlisted_ids
    return [row for row in caseload.rows if row.patient in read_ids or query.matches(row.patient, row.name, row.mrn)]


def _matches_current_patient(row: OutreachRow, query: SearchQuery, access: PatientAccess) -> bool:
    """An MRN matches only if the EHR shows it to this user."""
    demographics = access.patients[row.patient].demographics
    return query.matches(row.patient, row.name, demographics.name, demographics.mrn)


def _find_saved_events(
    caseload: Caseload, histories: Mapping[str, Sequence[OutreachEvent]], access: PatientAccess
) -> dict[str, tuple[Demographics, OutreachEvent]]:
    """Return the stored events of the form that the `saved` parameter names, by patient id."""
    form_id = request.args.get("saved", "")
    events = {patient: event for patient, items in histories.items() for event in items if event.form_id == form_id}
    rows = access.iter_readable(row for row in caseload.rows if row.patient in events)
    return {row.patient: (access.patients[row.patient].demographics, events[row.patient]) for row in rows}


def _fetch_entry_names(session: SmartSession, entries: Sequence[WorklistEntry]) -> dict[str, str]:
    events = (event for entry in entries for event in (entry.status.last_attempt, entry.status.request) if event)
    assignees = (entry.status.assignee for entry in entries)
    return fetch_staff_names(session, [*session.ehr.outreach_users, *assignees, *(event.user for event in events)])


def _parse_list_view() -> ListView:
    try:
        return ListView.parse_query(request.args.to_dict())
    except msgspec.ValidationError:
        abort(400, "The address asks for a filter or an order that the list does not have.")


def _build_list_url(site: str, view: ListView, **changes: object) -> str:
    return url_for("outreach.clinic", site=site, **view.build_query(**{"pinned": None, **changes}))
