"""A FHIR server whose records change, with `_since`, `_lastUpdated` and counts. Each can be switched off."""

from datetime import UTC, datetime, timedelta
from operator import ge, gt
from urllib.parse import unquote

import msgspec
from werkzeug import Response

from tests.fhir_mapping.client.server import FhirServer, build_outcome, build_searchset, to_ndjson

COMPARISONS = {"ge": ge, "gt": gt}


def get_owner_id(resource):
    if resource["resourceType"] == "Patient":
        return resource["id"]
    subjects = [resource.get(name) for name in ("subject", "patient", "beneficiary")]
    subjects += [participant.get("actor") for participant in resource.get("participant", ())]
    references = (subject.get("reference", "") for subject in subjects if subject)
    return next((reference.rpartition("/")[2] for reference in references if "Patient/" in reference), None)


def list_tokens(concepts):
    codings = [coding for concept in concepts for coding in concept.get("coding", ())]
    return {token for item in codings for token in (item.get("code"), f"{item.get('system')}|{item.get('code')}")}


def has_tokens(resource, parameters):
    tokens = {
        "category": lambda: list_tokens(resource.get("category", ())),
        "code": lambda: list_tokens([resource.get("code", {})]),
        "link": lambda: {link["other"]["reference"] for link in resource.get("link", ())},
    }
    return all(tokens[name]() & set(parameters[name].split(",")) for name in tokens if name in parameters)


def build_json_response(body, status=200):
    return Response(msgspec.json.encode(body), status, mimetype="application/fhir+json")


class ChangingServer(FhirServer):
    """`unsupported` may hold bulk, since, deleted, group, lists, count, last_updated, meta, search and types."""

    def __init__(self, http, resources):
        super().__init__(http)
        self.unsupported, self.byte_count = set(), 0
        self.now = datetime(2020, 1, 1, tzinfo=UTC)  # unlike the client's clock
        self.records, self.deleted, self.files = {}, {}, {}
        self.put(*resources)
        self.members = [key[1] for key in self.records if key[0] == "Patient"]

    def put(self, *resources):
        self.now += timedelta(hours=1)
        for resource in resources:
            if "meta" not in self.unsupported:
                resource = resource | {"meta": resource.get("meta", {}) | {"lastUpdated": self.now.isoformat()}}
            self.records[resource["resourceType"], resource["id"]] = (resource, get_owner_id(resource), self.now)
        self._index_records()

    def delete(self, resource_type, resource_id):
        self.now += timedelta(hours=1)
        del self.records[resource_type, resource_id]
        self.deleted[resource_type, resource_id] = self.now
        self._index_records()

    def _index_records(self):
        self.now += timedelta(hours=1)
        self.charts = {}
        for (resource_type, _), record in self.records.items():
            self.charts.setdefault((resource_type, record[1]), []).append(record)

    def _handle_request(self, request):
        response = super()._handle_request(request)
        self.byte_count += len(request.full_path) + len(response.get_data())
        return response

    def respond(self, request):
        path = request.path.removeprefix("/fhir/")
        resource_type, _, resource_id = path.partition("/")
        if path.endswith("$export"):
            return self._start_job(request.args) if request.method == "GET" else Response(status=405)
        if path == "/job":
            return build_json_response(self.manifest)
        if path in self.files:
            return Response(self.files[path])
        if {resource_type, resource_type.lower(), "search"} & self.unsupported:
            return build_json_response(build_outcome(code="forbidden"), 403)
        if resource_type == "Group":
            members = [{"entity": {"reference": f"Patient/{member}"}} for member in self.members]
            return build_json_response({"resourceType": "Group", "id": resource_id, "member": members})
        if not resource_id:
            return self._search_resources(resource_type, request.args)
        if record := self.records.get((resource_type, resource_id)):
            return build_json_response(record[0])
        return build_json_response(build_outcome(), 410 if (resource_type, resource_id) in self.deleted else 404)

    def _search_resources(self, resource_type, parameters):
        if id_list := parameters.get("patient") or parameters.get("_id"):
            owner_ids = [id_list] if "lists" in self.unsupported else id_list.split(",")
        else:
            owner_ids = [owner_id for name, owner_id in self.charts if name == resource_type]
        since = parameters.get("_lastUpdated") if "last_updated" not in self.unsupported else None
        matches = [
            resource
            for owner_id in owner_ids
            for resource, _, updated in self.charts.get((resource_type, owner_id), ())
            if (not since or COMPARISONS[since[:2]](updated, datetime.fromisoformat(since[2:])))
            and has_tokens(resource, parameters)
        ]
        total = None if "count" in self.unsupported else len(matches)
        return build_json_response(build_searchset([] if "_summary" in parameters else matches, total=total))

    def _start_job(self, parameters):
        types, since = parameters.get("_type", "").split(","), parameters.get("_since")
        if "bulk" in self.unsupported or (since and "since" in self.unsupported):
            return build_json_response(build_outcome(code="not-supported"), 400)
        if self.unsupported.intersection(types):
            return build_json_response(build_outcome(code="forbidden"), 403)
        start = datetime.fromisoformat(since or "1900-01-01T00:00:00Z")
        filters = [dict([unquote(item).partition("?")[2].split("=")]) for item in parameters.getlist("_typeFilter")]
        resources = [
            resource
            for (name, _), (resource, owner_id, updated) in self.records.items()
            if name in types and owner_id in self.members and updated > start
            if name != "Observation" or not filters or any(has_tokens(resource, item) for item in filters)
        ]
        by_type = {name: [item for item in resources if item["resourceType"] == name] for name in types}
        self.files = {
            f"/files/{name}": msgspec.json.Encoder().encode_lines(items) for name, items in by_type.items() if items
        }
        output = [{"type": path.rpartition("/")[2], "url": self.origin + path} for path in self.files]
        self.manifest = {"transactionTime": self.now.isoformat(), "requiresAccessToken": False, "output": output}
        if since and "deleted" not in self.unsupported:
            urls = ["/".join(key) for key, deleted in self.deleted.items() if deleted > start]
            entries = [{"request": {"method": "DELETE", "url": url}} for url in urls]
            self.files["/files/deleted"] = to_ndjson([{"resourceType": "Bundle", "entry": entries}])
            self.manifest["deleted"] = [{"type": "Bundle", "url": f"{self.origin}/files/deleted"}]
        return Response(status=202, headers={"Content-Location": f"{self.origin}/job"})
