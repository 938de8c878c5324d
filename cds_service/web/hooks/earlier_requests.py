"""Find the outreach requests and HbA1c orders that were already made, so that a card does not suggest a duplicate."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from itertools import chain
from textwrap import shorten
from typing import Any, Literal

import msgspec

from cds_service.config.suggestions import SuggestionSettings, SuggestionsSection
from cds_service.store.feedback import Acceptance
from cds_service.web.admission_control import ServiceBusyError
from cds_service.web.hooks.cards import CardSuggestion, SuggestionKind
from cds_service.web.hooks.messages import HookCall
from cds_service.web.hooks.suggestions import HBA1C_CODE_TEXT, OUTREACH_CODE_TEXT, UNVERIFIED_HBA1C_LABEL
from cds_service.web.smart.scopes import find_ungranted_types
from cds_service.web.worklist.staff import read_staff_names
from fhir_mapping.client import paging, rest
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.search import read_prefetched_page
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.client.threads import start_fetches
from fhir_mapping.clinical.timeline import PatientSnapshot
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import Query
from fhir_mapping.mapping.dates import parse_start_date
from fhir_mapping.mapping.hba1c import AMBIGUOUS_SCALE, get_hba1c_scale
from fhir_mapping.parsing.references import get_target_id
from fhir_mapping.parsing.resources import CodeableConcept, Element, NamedReference, Reference
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.tables import OBSERVATIONS
from models import formatting

#: Optional searches. If the EHR refuses them, only this service's own accepted suggestions are known.
REQUEST_QUERIES = (Query("tasks", "Task"), Query("orders", "ServiceRequest"))
#: How long an accepted suggestion stands, unless the EHR shows it open or cancelled.
ACCEPTANCE_TTL = timedelta(days=90)
# A request that has been open for longer is taken as abandoned.
_OPEN_REQUEST_TTL = timedelta(days=365)
_MAX_NAME_LENGTH = 80

RequestState = Literal["open", "accepted", "cancelled"]
_STATES: dict[str | None, RequestState] = {
    **dict.fromkeys(
        ("draft", "requested", "received", "accepted", "ready", "in-progress", "on-hold", "active"), "open"
    ),
    **dict.fromkeys(("cancelled", "rejected", "failed", "revoked", "entered-in-error"), "cancelled"),
    "completed": "accepted",
}


class RequestView(Element):
    """The fields that are read of a Task or a ServiceRequest."""

    resource_type: str
    status: str | None = None
    code: CodeableConcept | None = None
    authored_on: str | None = None
    requester: NamedReference | None = None
    subject: Reference | None = None
    beneficiary: Reference | None = msgspec.field(default=None, name="for")
    do_not_perform: bool | None = None


class EarlierRequest(msgspec.Struct, frozen=True):
    kind: SuggestionKind
    state: RequestState
    authored_date: date | None
    requester: str | None  # a reference
    requester_name: str | None = None


@dataclass(frozen=True, slots=True)
class RequestClassifier:
    settings: SuggestionsSection
    terms: Terminology

    def classify_request(self, request: RequestView) -> SuggestionKind | None:
        if not (code := request.code) or request.do_not_perform:
            return None
        if code.text == OUTREACH_CODE_TEXT or _has_configured_code(code, self.settings.outreach):
            return "outreach"
        if code.text == HBA1C_CODE_TEXT or _has_configured_code(code, self.settings.hba1c):
            return "hba1c"
        concepts = self.terms.find_concepts(OBSERVATIONS, code)
        scale = get_hba1c_scale(concepts, code.get_names(), is_other_test=bool(concepts))
        return "hba1c" if request.resource_type == "ServiceRequest" and scale not in (None, AMBIGUOUS_SCALE) else None

    def read_acceptances(self, acceptances: Iterable[Acceptance]) -> list[EarlierRequest]:
        views = ((acceptance, parse_request(acceptance.resource)) for acceptance in acceptances)
        return [
            EarlierRequest(kind, "accepted", parse_start_date(view.authored_on), acceptance.user)
            for acceptance, view in views
            if (kind := self.classify_request(view))
        ]

    def read_requests(self, pages: Iterable[paging.SearchPage], patient_ids: Collection[str]) -> list[EarlierRequest]:
        """Skip other patients' requests, because a server may ignore the `patient` parameter."""
        requests = []
        for entry in (entry for page in pages if page.json for entry in rest.get_page_entries(page)):
            with suppress(FetchError):
                view = rest.decode_response(entry, RequestView)
                subject, requester = view.subject or view.beneficiary or Reference(), view.requester or NamedReference()
                kind, state = self.classify_request(view), _STATES.get(view.status)
                if kind and state and get_target_id(subject.reference, "Patient") in (None, *patient_ids):
                    authored_date = parse_start_date(view.authored_on)
                    requests.append(EarlierRequest(kind, state, authored_date, requester.reference, requester.display))
        return requests


class RequestSearch:
    """Reads one patient's requests from the prefetch, and at once starts the searches for those that it lacks."""

    def __init__(
        self,
        patient_id: str,
        queries: Iterable[Query],
        call: HookCall,
        client: FhirClient | None,
        timeout_seconds: float,
    ) -> None:
        self._client, self._timeout_seconds = client, timeout_seconds
        deadline = Deadline.after(timeout_seconds)
        self._pages: dict[str, list[paging.SearchPage]] = {}
        # If the call named a retired id, its prefetch has none of the surviving patient's requests.
        prefetch = {} if client and patient_id != call.context.patient_id else call.prefetch or {}
        jobs = {}
        for query in queries:
            try:
                first_page = read_prefetched_page(query, prefetch)
                self._pages[query.resource_type] = (
                    paging.follow_next_links(first_page, query.resource_type, None, deadline) if first_page else []
                )
            except SourceError:
                if client and not find_ungranted_types(call.granted_scope, [query.resource_type]):
                    url = query.build_url(escape_id(patient_id))
                    jobs[query.resource_type] = partial(paging.search_pages, client, url, deadline)
        self._wait_for_results = start_fetches(jobs, client, deadline) if client and jobs else None

    @property
    def uses_server(self) -> bool:
        return self._wait_for_results is not None

    def wait_for_pages(self) -> dict[str, list[paging.SearchPage]]:
        """Return the pages by resource type. A type that could not be read in full is omitted."""
        if self._wait_for_results:
            with suppress(ServiceBusyError):
                return self._pages | self._wait_for_results().results
        return self._pages

    def create_deadline(self) -> Deadline:
        """Return the end of the wait for pages and names together. The searches may have started much earlier."""
        return Deadline.after(self._timeout_seconds)

    def fetch_requester_names(self, references: set[str], deadline: Deadline) -> dict[str, str]:
        return read_staff_names(self._client, references, deadline) if self._client and references else {}


def parse_request(resource: Mapping[str, Any]) -> RequestView:
    return msgspec.convert(resource, RequestView)


def remove_duplicates(
    suggestions: Sequence[CardSuggestion],
    snapshot: PatientSnapshot,
    acceptances: Iterable[Acceptance],
    classifier: RequestClassifier,
    call: HookCall,
    search: RequestSearch,
) -> tuple[list[CardSuggestion], list[str]]:
    """Return the suggestions that duplicate no request, and a description of each request that replaced one."""
    deadline = search.create_deadline()
    pages_by_type = search.wait_for_pages()
    patient_ids = (snapshot.demographics.id, *snapshot.demographics.merged_ids)
    requests = [
        *classifier.read_requests(chain.from_iterable(pages_by_type.values()), patient_ids),
        *classifier.read_acceptances(acceptances),
    ]
    remaining, standing_requests = [], []
    for suggestion in suggestions:
        if request := _find_standing_request(suggestion.kind, requests, snapshot):
            standing_requests.append(request)
        elif suggestion.kind == "hba1c" and "ServiceRequest" not in pages_by_type:
            remaining.append(msgspec.structs.replace(suggestion, label=UNVERIFIED_HBA1C_LABEL))
        else:
            remaining.append(suggestion)
    unnamed = {request.requester for request in standing_requests if request.requester and not request.requester_name}
    unnamed.discard(call.context.user_id)
    names = search.fetch_requester_names(unnamed, deadline)
    names |= {call.context.user_id: "you"}
    return remaining, [_describe_request(request, names, snapshot.as_of) for request in standing_requests]


def _describe_request(request: EarlierRequest, names: Mapping[str, str], as_of: date) -> str:
    requester = names.get(request.requester or "") or request.requester_name or request.requester
    author = f" by {shorten(requester, _MAX_NAME_LENGTH, placeholder='…')}" if requester else ""
    timing = f" on {formatting.format_date(request.authored_date, as_of)}" if request.authored_date else ", undated"
    return f"{'outreach' if request.kind == 'outreach' else 'HbA1c'}{author}{timing}"


def _has_configured_code(code: CodeableConcept, settings: SuggestionSettings) -> bool:
    configured = {(coding.system, coding.code) for coding in settings.codes}
    return any((coding.system, coding.code) in configured for coding in code.coding or ())


def _find_standing_request(
    kind: SuggestionKind, requests: Sequence[EarlierRequest], snapshot: PatientSnapshot
) -> EarlierRequest | None:
    """Return the latest request of `kind` that a new one would duplicate. An open one takes precedence."""
    requests = [request for request in requests if request.kind == kind]
    # A new HbA1c result fulfils an order, and a new admission calls for new outreach.
    events = snapshot.hba1c if kind == "hba1c" else snapshot.dka_episodes
    event_date = events[-1].event_date if events else date.min
    cancelled_dates = {request.authored_date for request in requests if request.state == "cancelled"}

    def is_standing(request: EarlierRequest) -> bool:
        authored_date = request.authored_date or snapshot.as_of
        if kind == "hba1c" and authored_date <= event_date:
            return False
        if request.state == "open":
            return snapshot.as_of - authored_date <= _OPEN_REQUEST_TTL
        return (
            request.authored_date not in (None, *cancelled_dates)
            and request.state == "accepted"
            and authored_date >= event_date
            and snapshot.as_of - authored_date <= ACCEPTANCE_TTL
        )

    return max(
        filter(is_standing, requests),
        key=lambda request: (request.state == "open", request.authored_date or date.min),
        default=None,
    )
