"""Hook calls about simulated children."""

import json
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import count, cycle, islice
from typing import Any
from urllib.parse import parse_qsl
from uuid import uuid4

from cds_service.config.settings import load_settings
from cds_service.config.site import load_site_config
from cds_service.demo.ehr import ResourceStore
from cds_service.demo.simulator import Clinic
from cds_service.web.hooks.earlier_requests import REQUEST_QUERIES
from fhir_mapping.parsing.documents import read_document
from models.assessment.assess import assess_patient

Json = dict[str, Any]

SITE = load_site_config(load_settings(None), "starter")
QUERIES = (*SITE.queries, *REQUEST_QUERIES)
_HIGH_RISK = 0.15


def iter_assessed_charts(seed: int) -> Iterator[tuple[list[Json], float]]:
    """Yield each chart, Patient first, with the risk that its card must show today."""
    clinic = Clinic(seed=seed, end=date.today())
    for number in count():
        chart = clinic.child(number).resources()
        bundle = {"resourceType": "Bundle", "entry": [{"resource": resource} for resource in chart]}
        resources = read_document(json.dumps(bundle).encode()).resources
        timeline = SITE.mapper.build_timeline(resources, chart[0]["id"], searched_types=SITE.types)
        if dka := assess_patient(timeline, date.today(), SITE.pack, live=True).dka:
            yield chart, dka.risk


def select_chart_with_suggestion(seed: int) -> list[Json]:
    """Return the first chart whose card suggests outreach, so that the hook looks for earlier requests."""
    return next(chart for chart, risk in iter_assessed_charts(seed) if risk > _HIGH_RISK)


def build_chart(size: int, seed: int) -> list[Json]:
    """Return a chart of 350 to 400 resources, padded to `size` with copies of its routine records on other days."""
    chart = next(chart for chart, _ in iter_assessed_charts(seed) if 350 <= len(chart) <= 400)
    kinds = ("Observation",) if size > 10_000 else ("Observation", "Encounter", "Condition")
    originals = [item for item in chart if item["resourceType"] in kinds and _is_routine(item)]
    copies = (_shift_dates(item, 1 + n // len(originals)) for n, item in enumerate(cycle(originals)))
    return [*chart, *islice(copies, size - len(chart))]


def _is_routine(resource: Json) -> bool:
    return resource["resourceType"] != "Encounter" or resource["class"].get("code") == "AMB"


def _shift_dates(resource: Json, days: int) -> Json:
    def shift_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shift_value(item) for key, item in value.items()}
        return f"{date.fromisoformat(value[:10]) - timedelta(days)}{value[10:]}" if len(value) >= 10 else value

    dates = {key: shift_value(resource[key]) for key in resource.keys() & {"effectiveDateTime", "issued", "period"}}
    return resource | dates | {"id": f"{resource['id']}-{days}"}


def build_prefetch(chart: list[Json], *, with_medications: bool = True) -> Json:
    """Return each query's response. With the Medications among the prescriptions, nothing is left to fetch."""
    records, results = ResourceStore(chart), {"patient": chart[0]}
    for query in QUERIES[1:]:
        matches = records.search(query.resource_type, {"patient": chart[0]["id"], **dict(parse_qsl(query.filter))})
        included = records.search("Medication") if query.key == "medications" and with_medications else []
        results[query.key] = {"resourceType": "Bundle", "type": "searchset", "total": len(matches)}
        if matches:
            results[query.key]["entry"] = [{"resource": resource} for resource in matches + included]
    return results


def build_pages(chart: list[Json]) -> Json:
    """Return the responses by relative URL."""
    results = build_prefetch(chart, with_medications=False)
    medications = {f"Medication/{item['id']}": item for item in chart if item["resourceType"] == "Medication"}
    links = {f"Patient?link=Patient/{chart[0]['id']}": {"resourceType": "Bundle", "type": "searchset", "total": 0}}
    return {query.build_url(chart[0]["id"]): results[query.key] for query in QUERIES} | medications | links


def build_call_body(chart: list[Json], **fields: Any) -> bytes:
    context = {"patientId": chart[0]["id"], "userId": "Practitioner/benchmark"}
    call = {"hook": "patient-view", "hookInstance": str(uuid4()), "context": context, "prefetch": build_prefetch(chart)}
    return json.dumps(call | fields, separators=(",", ":")).encode()
