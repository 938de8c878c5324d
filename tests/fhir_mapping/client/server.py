"""A mock FHIR server on pytest-httpserver, with scripted responses."""

import json
import re
from urllib.parse import urlencode

from werkzeug import Response

from fhir_mapping.inputs import DEFAULT_TYPES, build_queries
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.terminology.site import SiteMapping
from tests import fhir_builders

QUERIES = build_queries(DEFAULT_TYPES, SiteMapping())
MAPPER = Mapper()


def build_patient_resources(id="p1", results=5):
    return [
        fhir_builders.build_patient(id),
        fhir_builders.build_t1d_condition(f"{id}-t1d", patient=id),
        *fhir_builders.build_dka_stay(f"{id}-stay", "2026-08-14", "2026-08-16", patient=id),
        *(
            fhir_builders.build_hba1c(f"{id}-a{index}", f"{2026 - index}-06-01", 8 + index / 10, patient=id)
            for index in range(results)
        ),
    ]


def build_prescription(reference="Medication/m1", patient="p1"):
    fields = {
        "subject": fhir_builders.build_reference(f"Patient/{patient}"),
        "medicationReference": fhir_builders.build_reference(reference),
    }
    return fhir_builders.build_resource(
        "MedicationRequest", f"{patient}-rx", {"status": "active", "authoredOn": "2026-06-01"}, fields
    )


GLARGINE = {
    "resourceType": "Medication",
    "id": "m1",
    "code": fhir_builders.build_concept(fhir_builders.RXNORM, "274783", "insulin glargine"),
}


def build_outcome(severity="error", code="exception", text="It went wrong"):
    return {"resourceType": "OperationOutcome", "issue": [{"severity": severity, "code": code, "diagnostics": text}]}


def build_searchset(resources, next=None, total=None):
    links = {"link": [{"relation": "next", "url": next}]} if next else {}
    return fhir_builders.build_bundle(resources, "searchset") | links | ({} if total is None else {"total": total})


def build_response(body=None, status=200, headers=None):
    return Response("" if body is None else json.dumps(body, indent=1), status, headers, "application/fhir+json")


def to_ndjson(resources):
    return "".join(f"{json.dumps(resource)}\n" for resource in resources)


def is_match(resource, resource_type, parameters):
    owner = resource.get("subject") or resource.get("beneficiary") or {}
    tokens = {
        "patient": {owner.get("reference", "").rpartition("Patient/")[2]},
        "category": {category["coding"][0]["code"] for category in resource.get("category", ())},
        "code": {f"{coding['system']}|{coding['code']}" for coding in resource.get("code", {}).get("coding", ())},
    }
    matches = (tokens[name] & set(parameters[name].split(",")) for name in tokens if name in parameters)
    return resource["resourceType"] == resource_type and all(matches)


class FhirServer:
    def __init__(self, http):
        self.origin = http.url_for("").rstrip("/")
        self.base = f"{self.origin}/fhir"
        self.resources, self.requests, self.page_size = [], [], 200
        self._scripts = []
        http.expect_request(re.compile(".*")).respond_with_handler(self._handle_request)

    def add_responses(self, pattern, *responses, times=None):
        """Send `responses` in order to requests that match `METHOD /path?query`; repeat the last `times` or always.

        Each is a Response, JSON, or a function of the request. None selects the default response.
        """
        script = [*responses[:-1], *responses[-1:] * times, None] if times else list(responses)
        self._scripts.insert(0, (pattern, script))

    def find_requests(self, pattern):
        return [request for request in self.requests if re.search(pattern, f"{request.method} {request.full_path}")]

    def _handle_request(self, request):
        request.get_data()
        self.requests.append(request)
        for pattern, script in self._scripts:
            if re.search(pattern, f"{request.method} {request.full_path}"):
                response = script.pop(0) if len(script) > 1 else script[0]
                response = response if isinstance(response, Response) or not callable(response) else response(request)
                if response is not None:
                    return response if isinstance(response, Response) else build_response(response)
        return self.respond(request)

    def respond(self, request):
        resource_type, _, id = request.path.removeprefix("/fhir/").partition("/")
        if id or not resource_type.isalpha():
            matches = [item for item in self.resources if (item["resourceType"], item["id"]) == (resource_type, id)]
            return (
                build_response(matches[0])
                if matches
                else build_response(build_outcome(code="not-found", text="Not known"), 404)
            )
        matches = [item for item in self.resources if is_match(item, resource_type, request.args)]
        start = int(request.args.get("offset", 0))
        end = start + self.page_size
        link = f"{self.base}/{resource_type}?{urlencode(request.args.to_dict() | {'offset': end})}"
        return build_response(build_searchset(matches[start:end], link if end < len(matches) else None))

    def mock_export(self, files, **manifest):
        """`files` holds lists of resources by name; a name starts with its type."""
        self.add_responses(r"\$export", build_response(None, 202, {"Content-Location": f"{self.origin}/jobs/1"}))
        output = [{"type": name.partition("-")[0], "url": self.serve_file(name, files[name])} for name in files]
        manifest = {"transactionTime": "2027-01-02T00:00:00Z", "requiresAccessToken": True, "output": output} | manifest
        self.add_responses("GET /jobs/1", manifest)
        self.add_responses("DELETE /jobs/1", build_response(None, 202))
        return manifest

    def serve_file(self, name, resources):
        self.add_responses(rf"GET /files/{name}\?", Response(to_ndjson(resources)))
        return f"{self.origin}/files/{name}"


def group_by_type(resources):
    return {
        item["resourceType"]: [r for r in resources if r["resourceType"] == item["resourceType"]] for item in resources
    }
