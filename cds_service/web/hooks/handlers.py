"""Handle authenticated calls: fetch the chart, assess it, apply overrides and write the audit record."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from cds_service.config.settings import EhrConfig, Settings
from cds_service.config.site import SiteConfig
from cds_service.config.suggestions import SuggestionsSection
from cds_service.store import AuditRecord, Feedback, Store
from cds_service.web.admission_control import Reservation
from cds_service.web.audit_records import build_audit_record
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.first_admission import describe_first_admission_priority
from cds_service.web.hooks import cards, markdown
from cds_service.web.hooks.cards import Card, CardLink
from cds_service.web.hooks.catalogue import DKA_RISK, HookDefinition
from cds_service.web.hooks.dka_card import build_dka_card
from cds_service.web.hooks.earlier_requests import (
    ACCEPTANCE_TTL,
    REQUEST_QUERIES,
    RequestClassifier,
    RequestSearch,
    parse_request,
    remove_duplicates,
)
from cds_service.web.hooks.glycaemic_card import build_glycaemic_card
from cds_service.web.hooks.messages import FeedbackCall, HookCall, HookContext
from cds_service.web.hooks.suggestions import build_suggestions
from cds_service.web.metrics import Metrics
from cds_service.web.scheduling import FifoScheduler
from cds_service.web.smart.scopes import find_ungranted_types
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from fhir_mapping.client import chart_warnings
from fhir_mapping.client.http import Deadline
from fhir_mapping.client.search import FetchedChart, IncompleteChartError
from fhir_mapping.clinical.timeline import PatientSnapshot
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import BEST_EFFORT_TYPES
from models.assessment.assess import assess_patient
from models.assessment.results import Assessment

# The shares of `deadline_seconds` for which a card waits for best-effort chart searches, and for earlier requests.
_BEST_EFFORT_DEADLINE_SHARE, _REQUEST_SEARCH_DEADLINE_SHARE = 0.3, 0.2


class HookHandler:
    """In each method, `caller` is the authenticated EHR, or None in the sandbox."""

    def __init__(
        self,
        settings: Settings,
        gateway: EhrGateway,
        store: Store,
        clock: Clock,
        metrics: Metrics,
        scheduler: FifoScheduler,
    ) -> None:
        self._settings, self._public_url = settings, settings.get_public_url()
        self._gateway, self._store, self._clock, self._metrics = gateway, store, clock, metrics
        self._scheduler = scheduler

    def handle_call(
        self, caller: EhrConfig | None, hook: HookDefinition, call: HookCall, reservation: Reservation
    ) -> Sequence[Mapping[str, Any]]:
        """Return the serialized cards to show."""
        if not call.context.is_practitioner:
            return []
        ehr = caller or self._settings.find_ehr(call.fhir_server or "")
        site = self._gateway.get_site_config(ehr)
        start_search = cache(partial(self._start_request_search, ehr, call, reservation))

        def start_early_search(partial_chart: FetchedChart) -> None:
            """Searches that overlap those for the chart add no round trip."""
            if hook is DKA_RISK and self._should_search_early(site, call, partial_chart):
                start_search(call.context.patient_id)

        chart = self._fetch_chart(ehr, call, reservation, start_early_search)
        with self._scheduler.enter_section() as leave_section:

            def get_request_search(patient_id: str) -> RequestSearch:
                search = start_search(patient_id)
                if search.uses_server:
                    leave_section()
                return search

            read_types = chart.searched_types.difference(_find_ungranted_optional_types(site, call))
            timeline = site.mapper.build_timeline(chart.resources, call.context.patient_id, read_types)
            pack = self._gateway.pack if hook is DKA_RISK else None
            assessment = assess_patient(
                timeline, self._clock.today(), pack, self._settings.assessment_options, live=True
            )
            card, warnings = None, chart_warnings.filter_displayable_warnings(chart)
            if assessment.status != "not_eligible":
                card = (
                    self._build_dka_card(caller, ehr, call, assessment, warnings, get_request_search)
                    if hook is DKA_RISK
                    else build_glycaemic_card(assessment, self._settings, warnings=warnings)
                )
            return self._record_card(caller, ehr, hook, call, assessment, card)

    def store_feedback(self, caller: EhrConfig | None, hook: HookDefinition, call: FeedbackCall) -> int:
        """Return the number of items that refer to no card shown to `caller`."""
        items = [
            Feedback(
                card=item.card,
                outcome=item.outcome,
                at=item.outcome_timestamp,
                suggestions=tuple(accepted.id for accepted in item.accepted_suggestions or ()),
                reason=item.override_details.reason.code if item.override_details.reason else None,
                comment=item.override_details.user_comment,
            )
            for item in call.feedback
        ]
        unknown_card_count = self._store.feedback.add_items(_get_store_key(caller), hook.id, items, self._clock.now())
        if hook is DKA_RISK and (card_ids := [item.card for item in items if item.outcome == "accepted"]):
            self._add_outreach_requests(caller, card_ids)
        for item in items:
            self._metrics.feedback.labels(hook.id, item.outcome).inc()
        return unknown_card_count

    def _record_card(
        self,
        caller: EhrConfig | None,
        ehr: EhrConfig | None,
        hook: HookDefinition,
        call: HookCall,
        assessment: Assessment,
        card: Card | None,
    ) -> Sequence[Mapping[str, Any]]:
        """Apply overrides to `card`, write the audit record, and return the serialized cards to show."""
        now, silent = self._clock.now(), self._settings.silent
        level, user = card.indicator if card else None, call.context.user_id
        record = build_audit_record(
            assessment, at=now, ehr=_get_store_key(caller), service=hook.id, user=user, level=level
        )
        if card:
            is_overridden = card.indicator == "warning" and self._is_overridden(record, assessment.snapshot)
            links = self._build_links(ehr, call.context)
            card_json = cards.serialize_card(
                _downgrade_card(card) if is_overridden else card, hook.title, self._public_url, links
            )
            record = replace(record, cards=[card_json], lowered=is_overridden)
        # Recorded first: a card that could not be explained later is never shown.
        self._store.audit.add_record(replace(record, shown=not silent))
        self._metrics.assessments.labels(hook.id, assessment.status).inc()
        if card:
            shown = "silent" if silent else "lowered" if record.lowered else card.indicator
            self._metrics.cards.labels(hook.id, shown).inc()
        return [] if silent else record.cards

    def _fetch_chart(
        self,
        ehr: EhrConfig | None,
        call: HookCall,
        reservation: Reservation,
        before_wait: Callable[[FetchedChart], None],
    ) -> FetchedChart:
        server = self._resolve_server(ehr, call)
        try:
            return self._gateway.fetch_chart(
                server or ehr,
                call.context.patient_id,
                call.access_token,
                call.prefetch,
                may_call=server is not None,
                reservation=reservation,
                best_effort_seconds=_BEST_EFFORT_DEADLINE_SHARE * self._settings.deadline_seconds,
                before_wait=before_wait,
            )
        except IncompleteChartError as error:
            if call.fhir_server and server is None:
                raise SourceError(f"{error}; the call's fhirServer is not one that the settings allow") from None
            raise

    def _resolve_server(self, ehr: EhrConfig | None, call: HookCall) -> EhrConfig | None:
        """Return the config with which to call `call.fhir_server`, or None if the settings do not allow that."""
        if ehr is None or not call.fhir_server or self._settings.find_ehr(call.fhir_server) is not ehr:
            return None
        # The SMART launcher's links to further pages keep the options that are in its base.
        return ehr.model_copy(update={"fhir_server": call.fhir_server.rstrip("/")}) if self._settings.sandbox else ehr

    def _should_search_early(self, site: SiteConfig, call: HookCall, partial_chart: FetchedChart) -> bool:
        """Return whether the requests need a search, and the Patient and Conditions of `partial_chart` are eligible.

        Most opened charts are those of ineligible patients, whose requests are not read.
        """
        if all(query.key in (call.prefetch or {}) for query in REQUEST_QUERIES):
            return False
        try:
            timeline = site.mapper.build_timeline(partial_chart.resources, call.context.patient_id)
        except SourceError:
            return False
        return assess_patient(timeline, self._clock.today(), None, live=True).status != "not_eligible"

    def _start_request_search(
        self, ehr: EhrConfig | None, call: HookCall, reservation: Reservation, patient_id: str
    ) -> RequestSearch:
        timeout_seconds = _REQUEST_SEARCH_DEADLINE_SHARE * self._settings.deadline_seconds
        server = self._resolve_server(ehr, call)
        add_bytes = partial(reservation.add_bytes, deadline=Deadline.after(timeout_seconds))
        client = self._gateway.get_client(server, call.access_token).with_byte_counter(add_bytes) if server else None
        queries = REQUEST_QUERIES if ehr is None or ehr.suggestions.read_requests else ()
        return RequestSearch(patient_id, queries, call, client, timeout_seconds)

    def _build_dka_card(
        self,
        caller: EhrConfig | None,
        ehr: EhrConfig | None,
        call: HookCall,
        assessment: Assessment,
        warnings: Sequence[str],
        get_request_search: Callable[[str], RequestSearch],
    ) -> Card:
        classifier = self._create_classifier(ehr)
        note = describe_first_admission_priority(assessment, ehr, self._settings, self._store)
        suggestions = build_suggestions(
            assessment,
            call.context.user_id,
            classifier.settings,
            self._settings.hba1c_overdue_days,
            is_first_admission_priority=note is not None,
        )
        earlier_requests: list[str] = []
        if suggestions:
            snapshot = assessment.snapshot
            acceptances = self._store.feedback.list_patient_acceptances(
                _get_store_key(caller),
                (assessment.patient, *snapshot.demographics.merged_ids),
                since=self._clock.now() - ACCEPTANCE_TTL,
            )
            suggestions, earlier_requests = remove_duplicates(
                suggestions, snapshot, acceptances, classifier, call, get_request_search(snapshot.demographics.id)
            )
        return build_dka_card(
            assessment,
            warnings=warnings,
            suggestions=suggestions,
            earlier_requests=earlier_requests,
            first_admission_note=note,
        )

    def _create_classifier(self, ehr: EhrConfig | None) -> RequestClassifier:
        terms = self._gateway.get_site_config(ehr).mapper.terms
        return RequestClassifier(ehr.suggestions if ehr else SuggestionsSection(), terms)

    def _add_outreach_requests(self, caller: EhrConfig | None, card_ids: Sequence[str]) -> None:
        """Put the accepted outreach suggestions of `card_ids` on the worklist."""
        classifier = self._create_classifier(caller)
        for accepted in self._store.feedback.list_card_acceptances(_get_store_key(caller), card_ids):
            if classifier.classify_request(parse_request(accepted.resource)) != "outreach":
                continue
            # Feedback names no FHIR server, so in the sandbox the request goes to each one that lists the patient.
            servers = (
                [caller] if caller else [ehr for ehr in self._settings.ehr if self._is_listed(ehr, accepted.patient)]
            )
            for ehr in servers:
                self._store.outreach.add_request(
                    ehr.fhir_server, accepted.patient, accepted.user, card=accepted.card, at=accepted.at
                )

    def _is_listed(self, ehr: EhrConfig, patient_id: str) -> bool:
        return self._store.runs.get_latest_row(ehr.fhir_server, patient_id, RunMetadata, OutreachRow) is not None

    def _is_overridden(self, record: AuditRecord, snapshot: PatientSnapshot) -> bool:
        """Return whether the user overrode the warning within `override_days`, with no new or possible DKA since."""
        since = record.at - timedelta(days=self._settings.override_days)
        possible_dka_dates = {episode.event_date for episode in snapshot.possible_dka}
        return any(
            override.level == "warning"
            and (override.last_episode or date.min) >= (record.last_episode or date.min)
            and override.possible_dka_dates >= possible_dka_dates
            # An override from before a merge is stored under the id that has since been retired.
            for patient_id in (record.patient, *snapshot.demographics.merged_ids)
            for override in self._store.feedback.list_overrides(
                record.ehr, record.service, patient_id, record.user, since=since
            )
        )

    def _build_links(self, ehr: EhrConfig | None, context: HookContext) -> list[CardLink]:
        links = [CardLink("Open the full explanation", f"{self._public_url}/smart/launch")]
        if ehr and context.user_id in ehr.outreach_users:
            links.append(CardLink("Open the clinic's outreach list", f"{self._public_url}/smart/launch/clinic"))
        return links


def _find_ungranted_optional_types(site: SiteConfig, call: HookCall) -> list[str]:
    """A server may answer a search that it did not grant with an empty result. Prefetched types need no grant."""
    queries = (query for query in site.queries if query.key not in (call.prefetch or {}))
    types = [query.resource_type for query in queries if query.resource_type in BEST_EFFORT_TYPES]
    return find_ungranted_types(call.granted_scope, types)


def _get_store_key(caller: EhrConfig | None) -> str:
    return caller.fhir_server if caller else "sandbox"


def _downgrade_card(card: Card) -> Card:
    note = "Shown as information, because you overrode this warning and no new admission or possible DKA is recorded."
    return replace(card, indicator="info", detail=markdown.join_paragraphs(card.detail, note))
