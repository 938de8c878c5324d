"""The FHIR API: read, search and create, restricted to the token's scopes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from flask import Blueprint, Response, request

from cds_service.demo.ehr.accounts import AccessContext
from cds_service.demo.ehr.records import FhirError, Resource, get_patient_id
from cds_service.demo.ehr.state import DemoEhr


def execute_query(ehr: DemoEhr, access: AccessContext, url: str) -> Resource:
    """Run the read or search at `url`, which is relative to the FHIR base."""
    path, _, query = url.partition("?")
    resource_type, _, resource_id = path.partition("/")
    return (
        _read_resource(ehr, access, resource_type, resource_id)
        if resource_id
        else _search_resources(ehr, access, resource_type, _parse_parameters(query))
    )


def create_resource(
    ehr: DemoEhr, access: AccessContext, resource: Resource, if_none_exist: str = ""
) -> tuple[Resource, bool]:
    _validate_resource(resource)
    patient = get_patient_id(resource)
    if patient is None:
        raise FhirError(422, "required", "the resource has no patient reference")
    _require_access(access, resource["resourceType"], "c", patient)
    ehr.records.read("Patient", patient)
    return ehr.records.create(
        resource, _parse_parameters(if_none_exist) | {"patient": patient} if if_none_exist else None
    )


def create_blueprint(ehr: DemoEhr) -> Blueprint:
    routes = Blueprint("fhir", __name__, url_prefix="/ehr/fhir")

    def authenticate_request() -> AccessContext:
        credentials = request.authorization
        if credentials and credentials.type == "bearer" and (access := ehr.access_tokens.get(credentials.token or "")):
            return replace(access, merged_ids=ehr.records.find_merged_ids(access.patient)) if access.patient else access
        raise FhirError(401, "login", "the access token is missing, unknown or expired")

    @routes.get("/<resource_type>/<resource_id>")
    @routes.get("/<resource_type>/<resource_id>/_history/1")  # versions are not kept
    def handle_read(resource_type: str, resource_id: str) -> Response:
        return _build_response(_read_resource(ehr, authenticate_request(), resource_type, resource_id))

    @routes.get("/<resource_type>")
    def handle_search(resource_type: str) -> Response:
        return _build_response(
            _search_resources(
                ehr, authenticate_request(), resource_type, _parse_parameters(request.query_string.decode("latin-1"))
            )
        )

    @routes.post("/<resource_type>")
    def handle_create(resource_type: str) -> Response:
        access = authenticate_request()
        resource = request.get_json(silent=True)
        if not isinstance(resource, dict) or resource.get("resourceType") != resource_type:
            raise FhirError(400, "structure", f"expected a {resource_type} as application/fhir+json")
        stored, is_new = create_resource(ehr, access, resource, request.headers.get("If-None-Exist", ""))
        return _build_response(
            stored, 201 if is_new else 200, {"Location": f"{ehr.fhir_url}/{resource_type}/{stored['id']}/_history/1"}
        )

    @routes.errorhandler(FhirError)
    def handle_fhir_error(error: FhirError) -> Response:
        challenge = {"WWW-Authenticate": 'Bearer error="invalid_token"'} if error.status == 401 else {}
        return _build_response(build_operation_outcome(error), error.status, challenge)

    return routes


def build_operation_outcome(error: FhirError) -> Resource:
    issue = {"severity": "error", "code": error.code, "diagnostics": str(error)}
    return {"resourceType": "OperationOutcome", "issue": [issue]}


def _build_response(resource: Resource, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(resource), status, headers, mimetype="application/fhir+json")


def _require_access(access: AccessContext, resource_type: str, permission: str, patient: str | None) -> None:
    if not access.allows(resource_type, permission, patient):
        raise FhirError(403, "forbidden", f"the token lacks permission {permission!r} on {resource_type}")


def _parse_parameters(query: str) -> dict[str, str]:
    pairs = parse_qsl(query, keep_blank_values=True)
    if len(dict(pairs)) < len(pairs):
        raise FhirError(400, "not-supported", "give each search parameter once")
    return dict(pairs)


def _read_resource(ehr: DemoEhr, access: AccessContext, resource_type: str, resource_id: str) -> Resource:
    _require_access(access, resource_type, "r", None)
    resource = ehr.records.read(resource_type, resource_id)
    _require_access(access, resource_type, "r", get_patient_id(resource))
    return resource


def _search_resources(ehr: DemoEhr, access: AccessContext, resource_type: str, parameters: dict[str, str]) -> Resource:
    # A forbidden patient gets 403, because an empty Bundle could be mistaken for an empty chart.
    _require_access(
        access, resource_type, "s", parameters["patient"].rpartition("/")[2] if "patient" in parameters else None
    )
    count = min(_pop_integer(parameters, "_count", ehr.page_size), ehr.page_size)
    start = _pop_integer(parameters, "_offset", 0)
    matches = ehr.records.search(resource_type, parameters)
    readable = {patient for patient in set(map(get_patient_id, matches)) if access.allows(resource_type, "s", patient)}
    matches = [resource for resource in matches if get_patient_id(resource) in readable]

    def build_link(relation: str, offset: int) -> dict[str, str]:
        query = urlencode({**parameters, "_count": count, "_offset": offset})
        return {"relation": relation, "url": f"{ehr.fhir_url}/{resource_type}?{query}"}

    links = [build_link("self", start)]
    if count and start + count < len(matches):
        links.append(build_link("next", start + count))
    bundle: Resource = {"resourceType": "Bundle", "type": "searchset", "total": len(matches), "link": links}
    if page := matches[start : start + count]:
        bundle["entry"] = [
            {
                "fullUrl": f"{ehr.fhir_url}/{resource_type}/{resource['id']}",
                "resource": resource,
                "search": {"mode": "match"},
            }
            for resource in page
        ]
    return bundle


def _pop_integer(parameters: dict[str, str], name: str, default: int) -> int:
    text = parameters.pop(name, str(default))
    if not text.isdecimal() or len(text) > 9:
        raise FhirError(400, "value", f"{name} must be a non-negative integer, found {text!r}")
    return int(text)


def _validate_resource(resource: dict[str, Any]) -> None:
    from fhir.resources.R4B import get_fhir_model_class  # slow to load, and needed only on a write

    try:
        get_fhir_model_class(resource["resourceType"]).model_validate(resource)
    except (ValueError, KeyError) as error:
        raise FhirError(422, "invalid", f"not a valid {resource['resourceType']}: {error}") from None
