"""Load simulated patients into a test FHIR server. Resources without the simulated tag are rejected."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import msgspec

from fhir_mapping.client import rest
from fhir_mapping.client.http import FHIR_JSON, Deadline, FetchError, FhirClient
from fhir_mapping.client.operation_outcomes import describe_fetch_error
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.client.threads import map_in_threads
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.patients import SIMULATED_TAG
from fhir_mapping.parsing.files import read_raw_resources
from fhir_mapping.parsing.references import get_target_id
from fhir_mapping.progress import Progress, ignore_progress

MAX_RECORDS = 2_000_000  # all are validated in memory before the first is sent
_REQUEST_TIMEOUT_SECONDS = 600


class _SeedTag(msgspec.Struct):
    system: str = ""
    code: str = ""


class _SeedMeta(msgspec.Struct):
    tag: list[_SeedTag] = []


class _SeedReference(msgspec.Struct):
    reference: str = ""


class _SeedParticipant(msgspec.Struct):
    actor: _SeedReference | None = None


class _SeedResource(msgspec.Struct, rename="camel"):
    resource_type: str
    id: str
    meta: _SeedMeta = msgspec.field(default_factory=_SeedMeta)
    subject: _SeedReference | None = None
    patient: _SeedReference | None = None
    beneficiary: _SeedReference | None = None
    participant: list[_SeedParticipant] = []

    @property
    def is_simulated(self) -> bool:
        return any((tag.system, tag.code) == SIMULATED_TAG for tag in self.meta.tag)

    @property
    def url(self) -> str:
        return f"{escape_id(self.resource_type)}/{escape_id(self.id)}"

    @property
    def owner(self) -> str | None:
        if self.resource_type == "Patient":
            return self.url
        references = (self.subject, self.patient, self.beneficiary, *(item.actor for item in self.participant))
        patient = next(filter(None, (get_target_id(item.reference, "Patient") for item in references if item)), None)
        return f"Patient/{escape_id(patient)}" if patient else None


class _TransactionEntryResponse(msgspec.Struct):
    status: str


class _TransactionEntry(msgspec.Struct):
    response: _TransactionEntryResponse


class _TransactionResponse(msgspec.Struct):
    entry: list[_TransactionEntry] = []


_Transaction = dict[str, bytes]  # resource JSON by relative URL


@dataclass(frozen=True, slots=True)
class SeedResult:
    patient_ids: list[str]
    resource_count: int


@dataclass(slots=True)
class _SeedPlan:
    """Transactions in dependency order, for servers that enforce referential integrity."""

    shared: _Transaction = field(default_factory=dict)
    charts: dict[str, _Transaction] = field(default_factory=dict)
    groups: _Transaction = field(default_factory=dict)

    @property
    def transactions(self) -> list[_Transaction]:
        return [transaction for transaction in (self.shared, *self.charts.values(), self.groups) if transaction]


def _build_seed_plan(paths: Iterable[Path | str]) -> _SeedPlan:
    """Group the resources into transactions. Raises SourceError if any resource lacks the simulated tag."""
    plan = _SeedPlan()
    for count, (location, json) in enumerate(read_raw_resources(paths), 1):
        if count > MAX_RECORDS:
            raise SourceError(f"more than the limit of {MAX_RECORDS:,} records; seed fewer children at a time")
        try:
            record = msgspec.json.decode(json, type=_SeedResource)
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{location}: not a resource that can be seeded: {error}") from None
        if not record.is_simulated:
            tag = "|".join(SIMULATED_TAG)
            raise SourceError(f"{location}: this record is not tagged as simulated ({tag}), so nothing was sent")
        if owner := record.owner:
            plan.charts.setdefault(owner, {})[record.url] = json
        else:
            (plan.groups if record.resource_type == "Group" else plan.shared)[record.url] = json
    if not plan.charts:
        raise SourceError("the files hold no patients")
    return plan


def seed_server(paths: Iterable[Path | str], client: FhirClient, progress: Progress = ignore_progress) -> SeedResult:
    """Send one transaction per patient. Resources are PUT under their own ids, so seeding is idempotent."""
    plan = _build_seed_plan(paths)
    urls = [*plan.shared, *plan.charts, *plan.groups]
    for completed_count, _ in enumerate(map_in_threads(lambda url: _check_overwritable(client, url), urls, 4), 1):
        progress("Checking the server", completed_count, len(urls))
    transactions = plan.transactions
    for completed_count, transaction in enumerate(transactions):
        try:
            _send_transaction(client, transaction)
        except FetchError as error:
            progress_text = f"{completed_count:,} of {len(transactions):,} transactions"
            raise SourceError(
                f"seeding stopped after {progress_text}, and can be run again: {describe_fetch_error(error)}"
            ) from None
        progress("Loading", completed_count + 1, len(transactions))
    return SeedResult([unquote(url.removeprefix("Patient/")) for url in plan.charts], sum(map(len, transactions)))


def _check_overwritable(client: FhirClient, url: str) -> None:
    try:
        existing = rest.decode_response(
            client.request("GET", url, Deadline.after(_REQUEST_TIMEOUT_SECONDS)).body, _SeedResource
        )
    except FetchError as error:
        if error.status in (404, 410):
            return
        raise SourceError(f"cannot read from {client.base_url}: {describe_fetch_error(error)}") from None
    if not existing.is_simulated:
        raise SourceError(f"the server already holds a {url} that is not simulated, so nothing was sent")


def _send_transaction(client: FhirClient, transaction: _Transaction) -> None:
    entries = [
        {"fullUrl": client.resolve_url(url), "resource": msgspec.Raw(json), "request": {"method": "PUT", "url": url}}
        for url, json in transaction.items()
    ]
    body = msgspec.json.encode({"resourceType": "Bundle", "type": "transaction", "entry": entries})
    headers = {"Content-Type": FHIR_JSON, "Prefer": "return=minimal"}
    response = client.request("POST", "", Deadline.after(_REQUEST_TIMEOUT_SECONDS), headers=headers, body=body)
    written_count = sum(
        entry.response.status.startswith("2")
        for entry in rest.decode_response(response.body, _TransactionResponse).entry
    )
    if written_count != len(entries):
        raise FetchError(f"the server confirmed {written_count:,} of {len(entries):,} records", body=response.body)
