"""The CDS services and their discovery document."""

from dataclasses import dataclass
from typing import Any

from cds_service.config.site import SiteConfig
from cds_service.web.hooks.earlier_requests import REQUEST_QUERIES
from fhir_mapping.inputs import add_referenced_types

PATIENT_TOKEN = "{{context.patientId}}"
REQUEST_TEMPLATES = {query.key: query.build_url(PATIENT_TOKEN) for query in REQUEST_QUERIES}


@dataclass(frozen=True, slots=True)
class HookDefinition:
    id: str
    title: str
    description: str


DKA_RISK = HookDefinition(
    "dka-risk",
    "DKA risk",
    "For a child with type 1 diabetes: past admissions for diabetic ketoacidosis, the latest HbA1c and,"
    " where the site has a model, the risk of admission in the next 180 days with what drives it.",
)
GLYCAEMIC_CONTROL = HookDefinition(
    "glycaemic-control",
    "Glycaemic control",
    "For a child with type 1 diabetes: measured control against the site's HbA1c target,"
    " and what published models say of poor control.",
)
HOOKS = {hook.id: hook for hook in (DKA_RISK, GLYCAEMIC_CONTROL)}


def build_prefetch_templates(site: SiteConfig) -> dict[str, str]:
    return {query.key: query.build_url(PATIENT_TOKEN) for query in site.queries}


def build_discovery_document(site: SiteConfig, *, read_requests: bool = True) -> dict[str, Any]:
    types = ", ".join(add_referenced_types(site.types))
    requirements = (
        f"Prefetch every query in full, or send fhirServer and a token that can read {types}."
        " A chart that cannot be had in full is answered with 412. Cards are for practitioners alone."
    )
    shared = {"hook": "patient-view", "prefetch": build_prefetch_templates(site), "usageRequirements": requirements}
    services: dict[HookDefinition, dict[str, Any]] = {
        hook: {"id": hook.id, "title": hook.title, "description": hook.description} | shared for hook in HOOKS.values()
    }
    if read_requests:
        # These keys come first: a Task or ServiceRequest ends the single-pass decoding of a call, best done early.
        services[DKA_RISK]["prefetch"] = REQUEST_TEMPLATES | build_prefetch_templates(site)
        services[DKA_RISK]["usageRequirements"] += f" The keys {' and '.join(REQUEST_TEMPLATES)} are optional."
    return {"services": list(services.values())}
