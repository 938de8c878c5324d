"""Read staff names from the EHR with the user's own token. They are not stored."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from cds_service.web.smart.scopes import has_permission
from cds_service.web.smart.sessions import SmartSession
from fhir_mapping.client.http import Deadline, FhirClient
from fhir_mapping.client.rest import decode_response
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.resources import HumanName, NamedReference

_TIMEOUT_SECONDS = 3
_MAX_CONCURRENT_READS = 8
_LOCAL_REFERENCE = re.compile(r"(?P<type>Practitioner(Role)?)/(?P<id>[^/]+)")


class _StaffResource(msgspec.Struct):
    """The elements that name a Practitioner or a PractitionerRole."""

    name: list[HumanName] = []
    practitioner: NamedReference | None = None


def fetch_staff_names(session: SmartSession, references: Iterable[str | None]) -> dict[str, str]:
    return read_staff_names(session.get_fhir_client(), references, Deadline.after(_TIMEOUT_SECONDS), session.scope)


def read_staff_names(
    client: FhirClient, references: Iterable[str | None], deadline: Deadline, scope: str | None = None
) -> dict[str, str]:
    """Return a display name for each reference. A name that cannot be read is replaced by the id.

    `scope` holds the granted scopes, or is None if they are unknown.
    """
    unique_references = sorted(set(filter(None, references)))

    def fetch_display_name(reference: str) -> str:
        with suppress(SourceError):
            if name := _fetch_name(client, scope, reference, deadline):
                return name
        return f"Staff member {reference.rpartition('/')[2]}"

    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as executor:
        return dict(zip(unique_references, executor.map(fetch_display_name, unique_references), strict=True))


def _fetch_name(client: FhirClient, scope: str | None, reference: str, deadline: Deadline) -> str | None:
    match = _LOCAL_REFERENCE.fullmatch(reference.removeprefix(f"{client.base_url}/"))
    if not match or (scope is not None and not has_permission(scope, match["type"], "r")):
        return None
    response = client.request("GET", f"{match['type']}/{escape_id(match['id'])}", deadline)
    resource = decode_response(response.body, _StaffResource)
    if match["type"] == "Practitioner":
        name = min(resource.name, key=lambda name: name.use not in ("official", "usual"), default=HumanName())
        # `text` comes first because it includes titles, such as "Dr" or "RN".
        return name.text or " ".join(filter(None, (*(name.given or ()), name.family)))
    practitioner = resource.practitioner or NamedReference()
    if practitioner.display or "PractitionerRole/" in (practitioner.reference or ""):
        return practitioner.display
    return _fetch_name(client, scope, practitioner.reference or "", deadline)
