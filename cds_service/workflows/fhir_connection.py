"""Connect to the FHIR server that the `--fhir` option names."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from cds_service.config.settings import Settings
from cds_service.config.site import SiteConfig
from fhir_mapping.client.authorization import BackendTokens, load_signing_key
from fhir_mapping.client.http import BATCH_RETRY, FetchError, FhirClient
from fhir_mapping.client.operation_outcomes import AccessRefusedError
from fhir_mapping.client.search import Deadline, FetchedChart, fetch_complete_chart
from fhir_mapping.clinical.timeline import InMemoryCohort
from fhir_mapping.inputs import BEST_EFFORT_TYPES, add_referenced_types

TOKEN_VARIABLE = "T1D_CDS_FHIR_TOKEN"
_CHART_TIMEOUT_SECONDS = 120


def connect_to_server(
    url: str,
    settings: Settings,
    types: Collection[str],
    *,
    writing: bool = False,
    on_batch_retry: Callable[[FetchError, float], None] | None = None,
) -> FhirClient:
    """Return a client that uses the server's `[[ehr]]` key, else the token in the environment, else no token."""
    # More retries than the hook's client, since no clinician is waiting.
    client = FhirClient(url, max_attempts=5, initial_backoff_seconds=0.25)
    if on_batch_retry:  # before BackendTokens, so that token requests survive an outage too
        client = client.with_retry(BATCH_RETRY, on_batch_retry)
    ehr = settings.find_ehr(url)
    if ehr and ehr.private_key and not writing:
        key = load_signing_key(Path(ehr.private_key), ehr.key_id)
        return client.with_token(BackendTokens(client, ehr.client_id, key, add_referenced_types(types)))
    return client.with_token(os.environ.get(TOKEN_VARIABLE, "").strip() or None)


def fetch_patient_cohort(
    url: str, patient_id: str, settings: Settings, site: SiteConfig, *, on_warning: Callable[[str], None]
) -> InMemoryCohort:
    """Fetch one patient's chart as a cohort of one. `on_warning` receives each distinct server warning."""

    def fetch_chart(types: Collection[str]) -> FetchedChart:
        client, deadline = connect_to_server(url, settings, types), Deadline.after(_CHART_TIMEOUT_SECONDS)
        queries = [query for query in site.queries if query.resource_type in types]
        return fetch_complete_chart(patient_id, queries, site.mapper, deadline=deadline, client=client)

    try:
        chart = fetch_chart(site.types)
    except AccessRefusedError as error:
        if set(error.types).isdisjoint(BEST_EFFORT_TYPES):
            raise
        chart = fetch_chart([name for name in site.types if name not in BEST_EFFORT_TYPES])
    for text in dict.fromkeys(warning.text for warning in chart.warnings):
        on_warning(text)
    return InMemoryCohort([site.mapper.build_timeline(chart.resources, patient_id, chart.searched_types)])
