"""Diagnose the connection to each configured EHR. Every request is a read, apart from token requests."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Literal

from cds_service.config.sections import Secret
from cds_service.config.settings import EhrConfig, Settings
from cds_service.config.site import SiteConfig, load_site_config, resolve_site_config
from cds_service.errors import ServiceError
from cds_service.web.hooks.keys import KeyCache
from cds_service.web.hooks.publications import JWKS_PATH, build_key_set
from cds_service.web.hooks.registration import list_backend_types
from cds_service.web.smart.id_token import fetch_jwks
from cds_service.workflows.fhir_connection import TOKEN_VARIABLE
from fhir_mapping.client.authorization import (
    BackendTokens,
    SmartConfiguration,
    discover_smart_configuration,
    load_signing_key,
)
from fhir_mapping.client.chart_warnings import filter_displayable_warnings
from fhir_mapping.client.http import Deadline, FetchError, FhirClient, TokenSource
from fhir_mapping.client.operation_outcomes import REFUSAL_STATUSES, AccessRefusedError, describe_fetch_error
from fhir_mapping.client.paging import WithheldError
from fhir_mapping.client.scopes import format_read_scopes
from fhir_mapping.client.search import FetchedChart, IncompleteChartError, Prefetch, fetch_complete_chart
from fhir_mapping.client.server_urls import get_origin
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import BEST_EFFORT_TYPES, OPTIONAL_TYPES, Query
from fhir_mapping.parsing.documents import Document
from models.errors import ModelError

#: The maximum `deadline_seconds`, so that a slow query is timed and not merely reported as a timeout.
_BEST_EFFORT_REMEDY = "Results are given without these records. Grant access to include them."
_QUERY_TIMEOUT_SECONDS = 60
_DISCOVERY_TIMEOUT_SECONDS = 10
#: Queries that return records for every patient who can be assessed.
_ESSENTIAL_QUERY_KEYS = ("hba1c", "observations", "encounters", "conditions")
_NETWORK_REMEDIES = {
    "connection": "Check fhir_server, DNS, the firewall and HTTPS_PROXY.",
    "timeout": "Check the firewall, HTTPS_PROXY and the server's load.",
    "tls": "Set SSL_CERT_FILE to a bundle that includes the server's certificate authority.",
    "proxy": "Check HTTPS_PROXY and NO_PROXY.",
}

DiagnosticStatus = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class DiagnosticResult:
    name: str
    status: DiagnosticStatus
    detail: str
    remedy: str = ""
    seconds: float | None = None


def check_settings(settings: Settings) -> Iterator[DiagnosticResult]:
    """Check the settings that apply to every EHR."""
    if not settings.ehr:
        yield DiagnosticResult("EHRs", "failed", "the settings have no [[ehr]] table", "Add one, with its fhir_server.")
    if settings.public_url is None:
        yield DiagnosticResult("Public URL", "warning", "public_url is not set", "Set it before you run serve.")
    yield _run_check("Model", partial(_describe_model, settings), "Correct `model` or [mapping] in the settings.")
    if any(ehr.private_key for ehr in settings.ehr):
        yield _run_check("JWK Set", partial(_describe_key_set, settings), "Correct private_key or key_id.")


def check_ehr(
    settings: Settings, ehr: EhrConfig, patient_id: str | None, access_token: str | None
) -> Iterator[DiagnosticResult]:
    """Yield each result as it completes. `access_token` is used only if no backend services token is obtained."""
    try:
        site = load_site_config(settings, None, ehr)
    except (ServiceError, ModelError) as error:
        yield DiagnosticResult(
            "Resource types", "failed", str(error), "The default resource types are checked instead."
        )
        site = resolve_site_config(settings, None, ehr)
    # One attempt, so that the times are those of single requests and no error is hidden by a retry.
    client = FhirClient(ehr.fhir_server, max_attempts=1)
    has_signing_key = yield from _check_keys(ehr)
    configuration = yield from _check_discovery(client, ehr)
    token: str | TokenSource | None = access_token
    if has_signing_key and configuration:
        types = list_backend_types(settings, site, ehr)
        token = (yield from _check_backend_token(client, ehr, site, types, configuration)) or access_token
    elif ehr.private_key:
        yield DiagnosticResult("Token", "skipped", "needs the private key and SMART discovery")
    else:
        credential = f"the token in {TOKEN_VARIABLE}" if access_token else "no token"
        yield DiagnosticResult(
            "Token", "skipped", f"no private_key, so scopes are not checked and queries use {credential}"
        )
    if patient_id is None:
        yield DiagnosticResult(
            "Queries", "skipped", "no patient", "Pass --patient ID, of a patient with type 1 diabetes."
        )
    elif ehr.private_key and token is None:
        yield DiagnosticResult("Queries", "skipped", "no access token")
    else:
        yield from _check_queries(client.with_token(token), site, patient_id, settings.deadline_seconds)


def _run_check(name: str, describe: Callable[[], str], remedy: str) -> DiagnosticResult:
    """Time `describe`, which returns the detail of a success or raises."""
    start_time = monotonic()
    try:
        result = DiagnosticResult(name, "ok", describe())
    except (ServiceError, SourceError, ModelError, OSError) as error:
        result = _build_failure(name, error, remedy)
    return replace(result, seconds=monotonic() - start_time)


def _build_failure(name: str, error: Exception, remedy: str, start_time: float | None = None) -> DiagnosticResult:
    seconds = None if start_time is None else monotonic() - start_time
    if isinstance(error, FetchError):
        return DiagnosticResult(
            name, "failed", describe_fetch_error(error), _NETWORK_REMEDIES.get(error.kind, remedy), seconds
        )
    return DiagnosticResult(name, "failed", str(error), remedy, seconds)


def _describe_model(settings: Settings) -> str:
    if (pack := load_site_config(settings).pack) is None:
        return "none, so cards give no risk"
    return pack.manifest.id + (" (simulated: not for clinical use)" if pack.simulated else "")


def _describe_key_set(settings: Settings) -> str:
    key_ids = ", ".join(key["kid"] for key in build_key_set(settings)["keys"])
    return f"serve publishes kid {key_ids} at {settings.public_url or ''}{JWKS_PATH}"


def _check_keys(ehr: EhrConfig) -> Generator[DiagnosticResult, None, bool]:
    """Return whether `ehr.private_key` is usable."""
    if ehr.jwks:
        remedy = "Set jwks to the URL or file of the JWK Set that signs the EHR's CDS Hooks calls."
        yield _run_check("CDS Hooks keys", partial(_describe_public_keys, ehr.jwks), remedy)
    else:
        yield DiagnosticResult("CDS Hooks keys", "skipped", "no issuer and jwks, so this EHR cannot call the hooks")
    if ehr.client_secret:
        remedy = "Set the environment variable that client_secret names."
        yield _run_check("Client secret", partial(_describe_secret, ehr.client_secret), remedy)
    if not ehr.private_key:
        return False
    remedy = "Set private_key to a readable PEM or JWK file with an unencrypted RSA or P-384 private key."
    result = _run_check("Private key", partial(_describe_private_key, Path(ehr.private_key), ehr.key_id), remedy)
    yield result
    return result.status == "ok"


def _describe_public_keys(source: str) -> str:
    if not (keys := KeyCache(source).read_keys()):
        raise ServiceError(f"{source} holds no RSA or EC signing key with a kid")
    return f"kid {', '.join(keys)}"


def _describe_secret(secret: Secret) -> str:
    secret.get_value()
    return "set; only a SMART launch can verify it"


def _describe_private_key(path: Path, key_id: str | None) -> str:
    signing_key = load_signing_key(path, key_id)
    return f"{signing_key.key.key_type}, kid {signing_key.key_id}"


def _check_discovery(
    client: FhirClient, ehr: EhrConfig
) -> Generator[DiagnosticResult, None, SmartConfiguration | None]:
    start_time = monotonic()
    try:
        configuration = discover_smart_configuration(client, Deadline.after(_DISCOVERY_TIMEOUT_SECONDS))
    except FetchError as error:
        remedy = "Set fhir_server to the FHIR base URL, under which .well-known/smart-configuration is served."
        yield _build_failure("SMART discovery", error, remedy, start_time)
        return None
    detail = f"token endpoint {configuration.token_endpoint}"
    yield DiagnosticResult("SMART discovery", "ok", detail, seconds=monotonic() - start_time)
    yield _check_launch(configuration, ehr)
    return configuration


def _check_launch(configuration: SmartConfiguration, ehr: EhrConfig) -> DiagnosticResult:
    name = "SMART launch"
    if not (configuration.authorization_endpoint and configuration.jwks_uri):
        # A server for backend services alone is valid.
        detail = "discovery lacks authorization_endpoint or jwks_uri, so the SMART app cannot be launched"
        return DiagnosticResult(
            name, "warning", detail, "To use it, enable SMART launch and OpenID Connect in the EHR."
        )
    issuers = [issuer for issuer in (configuration.issuer, *ehr.id_token_issuers) if issuer]
    if not issuers:
        remedy = "Add the `iss` of the EHR's ID tokens to id_token_issuers in the [[ehr]] table."
        return DiagnosticResult(
            name, "failed", "discovery names no issuer, so every ID token would be rejected", remedy
        )
    jwks_uri = configuration.jwks_uri
    return _run_check(
        name,
        lambda: f"accepts ID tokens from {', '.join(issuers)}, signed with {_describe_id_token_keys(jwks_uri)}",
        "Allow requests from this host to the jwks_uri in the SMART configuration.",
    )


def _describe_id_token_keys(jwks_uri: str) -> str:
    if not fetch_jwks(FhirClient(get_origin(jwks_uri), max_attempts=1), jwks_uri).get("keys"):
        raise ServiceError(f"the jwks_uri {jwks_uri} holds no keys")
    return f"a key from {jwks_uri}"


def _check_backend_token(
    client: FhirClient, ehr: EhrConfig, site: SiteConfig, types: Sequence[str], configuration: SmartConfiguration
) -> Generator[DiagnosticResult, None, BackendTokens | None]:
    """Return a token source for as many of `types` as the server grants, or None if it issues no token."""
    start_time = monotonic()
    try:
        tokens, denied_types = _negotiate_scopes(client, ehr, types)
    except SourceError as error:
        remedy = (
            f"Register client_id {ehr.client_id!r} for backend services with the public key of private_key;"
            " check key_id and this host's clock. t1d-cds queries prints the scopes."
        )
        yield _build_failure("Token", error, remedy, start_time)
        return None
    yield DiagnosticResult("Token", "ok", f"issued to client {ehr.client_id}", seconds=monotonic() - start_time)
    format_scopes = partial(format_read_scopes, "system", capabilities=configuration.capabilities)
    if not denied_types:
        yield DiagnosticResult("Scopes", "ok", f"requested {format_scopes(types)}")
    for resource_type in denied_types:
        detail = f"{format_scopes([resource_type])} is not granted"
        if resource_type == "QuestionnaireResponse" and resource_type not in site.types:
            yield DiagnosticResult("Scopes", "warning", detail, "Grant it, or run export and train with --no-answers.")
        elif resource_type in BEST_EFFORT_TYPES:
            yield DiagnosticResult("Scopes", "warning", detail, _BEST_EFFORT_REMEDY)
        else:
            yield DiagnosticResult("Scopes", "failed", detail, _suggest_access(resource_type, site))
    return tokens


def _negotiate_scopes(client: FhirClient, ehr: EhrConfig, types: Sequence[str]) -> tuple[BackendTokens, list[str]]:
    """Return a token source for the granted types, and the denied types."""
    try:
        return _request_token(client, ehr, types), []
    except AccessRefusedError as error:
        # `invalid_scope` names no scope, and `error.types` is then only a guess, so request each type alone.
        denied_types = [name for name in types if not _is_granted(client, ehr, name)] or list(error.types)
        granted_types = [name for name in types if name not in denied_types]
        if not (denied_types and granted_types):
            raise
    return _request_token(client, ehr, granted_types), denied_types


def _request_token(client: FhirClient, ehr: EhrConfig, types: Sequence[str]) -> BackendTokens:
    assert ehr.private_key is not None
    tokens = BackendTokens(client, ehr.client_id, load_signing_key(Path(ehr.private_key), ehr.key_id), types)
    tokens.get_token()
    return tokens


def _is_granted(client: FhirClient, ehr: EhrConfig, resource_type: str) -> bool:
    try:
        _request_token(client, ehr, [resource_type])
    except AccessRefusedError:
        return False
    return True


def _suggest_access(resource_type: str, site: SiteConfig) -> str:
    remedy = f"Grant this client read and search access to {resource_type}"
    setting = "MedicationRequest" if resource_type == "Medication" else resource_type
    if setting in OPTIONAL_TYPES:
        retraining = " and train a model without it" if site.pack and setting in site.pack.inputs else ""
        return f'{remedy}, or add "{setting}" to unavailable_types{retraining}.'
    return f"{remedy}."


def _check_queries(
    client: FhirClient, site: SiteConfig, patient_id: str, deadline_seconds: float
) -> Iterator[DiagnosticResult]:
    fetch_chart = partial(_fetch_chart, client, site, patient_id)
    has_failure = False
    # `fetch_complete_chart` needs the Patient, to follow its links. It is read once and then passed as prefetch.
    patient_query = site.queries[0]
    prefetch: dict[str, Document] = {}
    for query in site.queries:
        name, start_time = f"Query {query.key}", monotonic()
        try:
            chart = fetch_chart(list(dict.fromkeys([patient_query, replace(query, is_best_effort=False)])), prefetch)
        except IncompleteChartError as incomplete:
            key, error = next(iter(incomplete.missing.items()))
            if query.is_best_effort:
                yield replace(_build_failure(name, error, _BEST_EFFORT_REMEDY, start_time), status="warning")
                continue
            resource_type = "Medication" if key.endswith("Medication") else query.resource_type
            yield _build_failure(name, error, _suggest_query_remedy(error, resource_type, site), start_time)
            has_failure = True
            if error.status == 401 or query is patient_query:
                yield DiagnosticResult("Other queries", "skipped", "they need a valid token and the Patient")
                return
        else:
            prefetch[patient_query.key] = chart.pages[0].document
            yield replace(_summarize_query(name, query, chart), seconds=monotonic() - start_time)
    if not has_failure:
        yield _check_latency(partial(fetch_chart, site.queries, {}), deadline_seconds)


def _fetch_chart(
    client: FhirClient, site: SiteConfig, patient_id: str, queries: Sequence[Query], prefetch: Prefetch
) -> FetchedChart:
    deadline = Deadline.after(_QUERY_TIMEOUT_SECONDS)
    return fetch_complete_chart(patient_id, queries, site.mapper, deadline=deadline, client=client, prefetch=prefetch)


def _summarize_query(name: str, query: Query, chart: FetchedChart) -> DiagnosticResult:
    record_count = len({record.id for record in chart.resources if record.resource_type == query.resource_type})
    detail = f"{record_count:,} {query.resource_type}"
    if server_warnings := filter_displayable_warnings(chart):
        return DiagnosticResult(name, "warning", f"{detail}; the server warned: {'; '.join(server_warnings)[:500]}")
    if not record_count and query.key in _ESSENTIAL_QUERY_KEYS:
        remedy = "If the patient has such records, check the client's access and, for results, [mapping.codes]."
        return DiagnosticResult(name, "warning", detail, remedy)
    return DiagnosticResult(name, "ok", detail)


def _suggest_query_remedy(error: FetchError, resource_type: str, site: SiteConfig) -> str:
    if isinstance(error, WithheldError):
        return f"Add the API for {', '.join(item.label for item in error.withheld)} to the client's registration."
    if error.status == 401:
        return f"Set private_key for a backend services client, or put a valid access token in {TOKEN_VARIABLE}."
    if resource_type == "Patient" and error.status in (400, 404, 410):
        return "Pass a FHIR Patient id of this server to --patient, not an MRN. --fhir selects one of several EHRs."
    if resource_type == "Observation" and error.status in (400, 422):
        return "If the server rejects a search by category, list the codes in mapping.observation_codes."
    if error.status in REFUSAL_STATUSES:
        return _suggest_access(resource_type, site)
    return "Run doctor again; if the error persists, send it to the EHR's administrator."


def _check_latency(fetch_chart: Callable[[], FetchedChart], deadline_seconds: float) -> DiagnosticResult:
    """Time all queries in parallel, as a hook call without prefetch runs them."""
    result = _run_check(
        "Whole chart",
        lambda: f"{len(fetch_chart().resources):,} resources; deadline_seconds is {deadline_seconds:g}",
        "Check that the server allows concurrent requests from this client.",
    )
    if result.status == "ok" and (result.seconds or 0) > deadline_seconds:
        remedy = "Raise deadline_seconds, configure prefetch in the EHR, or narrow mapping.observation_codes."
        return replace(result, status="failed", remedy=remedy)
    return result
