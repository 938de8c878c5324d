"""The EHR's CDS Hooks client: discovery, prefetch, hook calls and feedback, with signed JWTs."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import time
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import msgspec
import urllib3
from joserfc import jwt

from cds_service.demo.ehr import fhir
from cds_service.demo.ehr.accounts import AccessContext
from cds_service.demo.ehr.records import FhirError
from cds_service.demo.ehr.state import DemoEhr, get_hook_key
from cds_service.errors import ServiceError

Json = dict[str, Any]

_TOKEN_SECONDS = 60
_TIMEOUT_SECONDS = 30
_FAILURE_TEXTS = {
    401: "the service did not accept this EHR's credentials",
    412: "the service could not read the whole chart",
    503: "the service is busy or temporarily unavailable",
}


class HookCallError(ServiceError):
    def __init__(self, message: str, response_text: str) -> None:
        super().__init__(message)
        self.response_text = response_text


@dataclass
class HookResult:
    """The cards or failure of one service's patient-view call."""

    title: str
    url: str
    prefetched: dict[str, int] = field(default_factory=dict)  # resource count by prefetch key
    failed_prefetch_keys: list[str] = field(default_factory=list)
    cards: list[Json] = field(default_factory=list)
    failure: str | None = None  # for a clinician
    failure_response: str | None = None  # the HTTP status and body, for an integrator


def call_patient_view(ehr: DemoEhr, patient: str) -> list[HookResult]:
    if ehr.cds_url is None:
        return []
    discovery = f"{ehr.cds_url}/cds-services"
    try:
        services = _send_request(ehr, discovery)["services"]
    except HookCallError as error:
        return [HookResult("Decision support", discovery, failure=str(error), failure_response=error.response_text)]
    return [
        _call_service(ehr, f"{discovery}/{service['id']}", service, patient)
        for service in services
        if service["hook"] == "patient-view"
    ]


def send_feedback(ehr: DemoEhr, call: HookResult, card: Json, outcome: str, at: datetime, **details: object) -> None:
    timestamp = at.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    item = {"card": card["uuid"], "outcome": outcome, "outcomeTimestamp": timestamp, **details}
    _send_request(ehr, f"{call.url}/feedback", {"feedback": [item]})


def _call_service(ehr: DemoEhr, url: str, service: Json, patient: str) -> HookResult:
    templates: dict[str, str] = service.get("prefetch", {})
    types = {re.split("[/?]", template)[0] for template in templates.values()} | {"Medication", "Practitioner"}
    scope = " ".join(f"patient/{name}.read" for name in sorted(types))
    access = AccessContext(ehr.user, patient, scope, ehr.records.find_merged_ids(patient))
    prefetch = {key: _resolve_prefetch(ehr, access, template, patient) for key, template in templates.items()}
    failed_keys = [key for key, value in prefetch.items() if value["resourceType"] == "OperationOutcome"]
    counts = {
        key: len(value.get("entry", ())) if "total" in value else 1
        for key, value in prefetch.items()
        if key not in failed_keys
    }
    call = HookResult(service.get("title") or service["id"], url, counts, failed_keys)
    token = ehr.access_tokens.issue(access, _TOKEN_SECONDS)
    body = {
        "hook": "patient-view",
        "hookInstance": str(uuid4()),
        "fhirServer": ehr.fhir_url,
        "fhirAuthorization": {
            "access_token": token,
            "token_type": "Bearer",
            "expires_in": _TOKEN_SECONDS,
            "scope": access.scope,
            "subject": ehr.clients[0].id,
            "patient": patient,
        },
        "context": {"userId": ehr.user.reference, "patientId": patient},
        "prefetch": prefetch,
    }
    try:
        call.cards = _send_request(ehr, url, body)["cards"]
    except HookCallError as error:
        call.failure, call.failure_response = str(error), error.response_text
    finally:
        ehr.access_tokens.pop(token)  # the token is valid only during this call
    return call


def _resolve_prefetch(ehr: DemoEhr, access: AccessContext, template: str, patient: str) -> Json:
    try:
        return fhir.execute_query(ehr, access, template.replace("{{context.patientId}}", quote(patient, safe="")))
    except FhirError as error:
        return fhir.build_operation_outcome(error)


def _send_request(ehr: DemoEhr, url: str, body: Json | None = None) -> Any:
    now = int(time())
    claims = {"iss": ehr.issuer, "aud": url, "iat": now, "exp": now + _TOKEN_SECONDS, "jti": str(uuid4())}
    token = jwt.encode({"alg": "ES384", "kid": get_hook_key().kid, "typ": "JWT"}, claims, get_hook_key(), ["ES384"])
    try:
        response = urllib3.request(
            "POST" if body else "GET",
            url,
            body=msgspec.json.encode(body) if body else None,
            headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
            timeout=_TIMEOUT_SECONDS,
            retries=False,
        )
        if not 200 <= response.status < 300:
            message = _FAILURE_TEXTS.get(response.status, "the service reported an error")
            raise HookCallError(message, f"HTTP {response.status}\n{response.data.decode(errors='replace')}")
        return response.json() if response.data else None
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        raise HookCallError("the service returned no valid response", str(error)) from None
