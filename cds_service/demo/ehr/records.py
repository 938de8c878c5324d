"""An in-memory FHIR resource store, with the searches that the service and the SMART app use."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from threading import Lock
from typing import Any
from uuid import uuid4

Resource = dict[str, Any]


class FhirError(Exception):
    """A failed FHIR interaction, with its HTTP status and OperationOutcome issue code."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def get_patient_id(resource: Resource) -> str | None:
    if resource["resourceType"] == "Patient":
        return str(resource["id"])
    for participant in resource.get("participant", ()):
        if (reference := participant.get("actor", {}).get("reference", "")).startswith("Patient/"):
            return str(reference).removeprefix("Patient/")
    for name in ("subject", "patient", "beneficiary", "for"):
        if reference := resource.get(name, {}).get("reference"):
            return str(reference).rpartition("/")[2]
    return None


def get_first_coding(concept: dict[str, Any]) -> dict[str, str]:
    return next(iter(concept.get("coding", ())), {})


def get_display_text(concept: dict[str, Any]) -> str:
    coding = get_first_coding(concept)
    return str(concept.get("text") or coding.get("display") or coding.get("code", ""))


class ResourceStore:
    def __init__(self, resources: Iterable[Resource] = ()) -> None:
        self._by_type: defaultdict[str, dict[str, Resource]] = defaultdict(dict)
        self._by_patient: defaultdict[tuple[str, str | None], dict[str, Resource]] = defaultdict(dict)
        self._linked_patients: dict[str, Resource] = {}  # those with a `link`, by id
        self._create_lock = Lock()
        for resource in resources:
            self.add(resource)

    def add(self, resource: Resource) -> None:
        """Store `resource`, replacing any with the same type and id."""
        resource_type = resource["resourceType"]
        self._by_type[resource_type][resource["id"]] = resource
        self._by_patient[resource_type, get_patient_id(resource)][resource["id"]] = resource
        if resource_type == "Patient":
            self._linked_patients.pop(resource["id"], None)
            if resource.get("link"):
                self._linked_patients[resource["id"]] = resource

    def read(self, resource_type: str, resource_id: str) -> Resource:
        if resource := self._by_type.get(resource_type, {}).get(resource_id):
            return resource
        raise FhirError(404, "not-found", f"there is no such {resource_type}")

    def find_merged_ids(self, patient_id: str) -> frozenset[str]:
        """Return `patient_id` and the ids that `replaces` and `replaced-by` links join to it, in either direction."""
        merges = [
            {patient["id"], _get_link_target(link).rpartition("/")[2]}
            for patient in list(self._linked_patients.values())
            for link in patient["link"]
            if link.get("type") in ("replaces", "replaced-by")
        ]
        ids = [patient_id]
        for current_id in ids:
            ids += {other_id for pair in merges if current_id in pair for other_id in pair}.difference(ids)
        return frozenset(ids)

    def search(self, resource_type: str, parameters: Mapping[str, str] | None = None) -> list[Resource]:
        """Return the matches. An unknown parameter raises FhirError, because ignoring it would widen the search."""
        parameters = dict(parameters or {})
        earliest_start = None
        if resource_type == "Appointment" and "date" in parameters:
            earliest_start = _parse_lower_bound(parameters.pop("date"))
        link = parameters.pop("link", None) if resource_type == "Patient" else None
        if unknown := parameters.keys() - {"patient", "_id", "category", "code", "identifier", "status"}:
            raise FhirError(400, "not-supported", f"cannot search by {', '.join(sorted(unknown))}")
        if "patient" in parameters:
            candidates = self._by_patient.get((resource_type, parameters.pop("patient").rpartition("/")[2]), {})
        else:
            candidates = self._by_type.get(resource_type, {}) if link is None else self._linked_patients
        criteria = {name.lstrip("_"): set(value.split(",")) for name, value in parameters.items()}
        return [
            resource
            for resource in list(candidates.values())
            if all(not tokens.isdisjoint(_iter_tokens(resource.get(name))) for name, tokens in criteria.items())
            and (link is None or link in map(_get_link_target, resource.get("link", ())))
            and (
                earliest_start is None or ("start" in resource and _parse_instant(resource["start"]) >= earliest_start)
            )
        ]

    def create(self, resource: Resource, if_none_exist: Mapping[str, str] | None = None) -> tuple[Resource, bool]:
        """Return the stored resource and whether it is new. `if_none_exist` makes the create conditional."""
        with self._create_lock:
            existing = self.search(resource["resourceType"], if_none_exist) if if_none_exist else []
            if len(existing) > 1:
                raise FhirError(412, "multiple-matches", "several records match If-None-Exist")
            if existing:
                return existing[0], False
            stored = resource | {"id": str(uuid4())}
            self.add(stored)
            return stored, True


def _get_link_target(link: dict[str, Any]) -> str:
    return str(link.get("other", {}).get("reference", ""))


def _parse_lower_bound(value: str) -> datetime:
    if value.startswith("ge"):
        with suppress(ValueError):
            return _parse_instant(value.removeprefix("ge"))
    raise FhirError(400, "not-supported", f"date must be ge followed by a date or an instant, found {value!r}")


def _parse_instant(text: str) -> datetime:
    instant = datetime.fromisoformat(text)
    return instant if instant.tzinfo else instant.replace(tzinfo=UTC)


def _iter_tokens(element: Any) -> Iterator[str]:
    """Yield each token search value that matches a code, CodeableConcept or Identifier."""
    if isinstance(element, str):
        yield element
    elif isinstance(element, list):
        for item in element:
            yield from _iter_tokens(item)
    elif element and "coding" in element:
        yield from _iter_tokens(element["coding"])
    elif element and (code := element.get("code") or element.get("value")):
        yield code
        yield f"{element.get('system', '')}|{code}"
