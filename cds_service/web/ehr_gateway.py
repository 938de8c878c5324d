"""Access to the configured EHRs: the site config, FHIR client and patient charts of each."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial

from cds_service.config.settings import EhrConfig, Settings
from cds_service.config.site import SiteConfig, load_site_config, resolve_site_config
from cds_service.web.admission_control import (
    ByteBudget,
    Reservation,
    ServiceBusyError,
    WaitingCalls,
    get_max_fhir_connections,
)
from cds_service.web.metrics import Metrics
from fhir_mapping.client.http import Deadline, FhirClient, TokenSource
from fhir_mapping.client.search import FetchedChart, IncompleteChartError, Prefetch, fetch_complete_chart


class EhrGateway:
    """Thread-safe. An `ehr` of None stands for an unconfigured sandbox caller, whose server is never called."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        default_site = load_site_config(settings)
        self.pack = default_site.pack
        self._sites = {frozenset[str](): default_site}
        for ehr in settings.ehr:
            if (unavailable_types := frozenset(ehr.unavailable_types)) not in self._sites:
                self._sites[unavailable_types] = resolve_site_config(settings, self.pack, ehr)
        self._get_cached_client = lru_cache(maxsize=len(settings.ehr) + 16)(self._create_client)
        self._waiting_calls = WaitingCalls()
        self._byte_budgets = {key: ByteBudget() for key in map(self._get_ehr_key, (None, *settings.ehr))}

    def get_site_config(self, ehr: EhrConfig | None = None) -> SiteConfig:
        return self._sites[frozenset(ehr.unavailable_types if ehr else ())]

    def get_client(self, ehr: EhrConfig, token: str | TokenSource | None = None) -> FhirClient:
        return self._get_cached_client(ehr.fhir_server).with_token(token)

    def open_reservation(self, ehr: EhrConfig | None) -> AbstractContextManager[Reservation]:
        """Each EHR has its own byte budget, so that calls waiting on one cannot delay another's."""
        return self._byte_budgets[self._get_ehr_key(ehr)].open_reservation()

    def fetch_chart(
        self,
        ehr: EhrConfig | None,
        patient_id: str,
        token: str | TokenSource | None = None,
        prefetch: Prefetch | None = None,
        *,
        may_call: bool = True,
        reservation: Reservation | None = None,
        best_effort_seconds: float | None = None,
        before_wait: Callable[[FetchedChart], None] = lambda partial_chart: None,
    ) -> FetchedChart:
        """Return one patient's complete chart, or raise IncompleteChartError or ServiceBusyError.

        Only `ehr.fhir_server` is called. Fetched pages are added to `reservation`, or to one that lasts for the fetch.
        """
        site = self.get_site_config(ehr)
        fetch = partial(fetch_complete_chart, patient_id, site.queries, site.mapper, prefetch=prefetch)
        if ehr is None or not may_call:
            return fetch(deadline=Deadline.after(self._settings.deadline_seconds))
        with (
            nullcontext(reservation) if reservation else self.open_reservation(ehr) as reservation,
            self._admit_call(self._get_ehr_key(ehr)) as deadline,
        ):
            # This wait ends first, so that a full budget is not reported as the server's timeout.
            add_bytes = partial(reservation.add_bytes, deadline=Deadline.after(0.9 * deadline.remaining_seconds))
            client = self.get_client(ehr, token).with_byte_counter(add_bytes)
            return fetch(
                deadline=deadline, client=client, best_effort_seconds=best_effort_seconds, before_wait=before_wait
            )

    @contextmanager
    def _admit_call(self, ehr_key: str) -> Iterator[Deadline]:
        """A call past the limit gets an expired deadline, so it succeeds only if everything was prefetched."""
        with self._waiting_calls.try_admit(ehr_key) as is_admitted:
            if is_admitted:
                with self._metrics.waiting_calls.labels(ehr_key).track_inprogress():
                    yield Deadline.after(self._settings.deadline_seconds)
                return
            try:
                yield Deadline.after(0)
            except IncompleteChartError:
                raise ServiceBusyError("too many calls are already waiting for the FHIR server") from None

    def _get_ehr_key(self, ehr: EhrConfig | None) -> str:
        """Return the configured FHIR base. In the sandbox, `ehr.fhir_server` may also hold launcher options."""
        configured = self._settings.find_ehr(ehr.fhir_server) if ehr else None
        return configured.fhir_server if configured else ""

    def _create_client(self, fhir_server: str) -> FhirClient:
        observer = partial(self._metrics.observe_fhir_request, self._get_ehr_key(self._settings.find_ehr(fhir_server)))
        max_connections = get_max_fhir_connections(len(self._settings.ehr))
        return FhirClient(fhir_server, observer=observer, max_connections=max_connections)
