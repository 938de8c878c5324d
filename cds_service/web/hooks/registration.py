"""The values to register manually in an EHR that does not read discovery, such as Epic."""

from collections.abc import Mapping
from typing import Any

from cds_service.config.settings import EhrConfig, Settings
from cds_service.config.site import SiteConfig, resolve_site_config
from cds_service.web.hooks import catalogue
from cds_service.web.hooks.cards import OVERRIDE_REASONS
from cds_service.web.hooks.earlier_requests import REQUEST_QUERIES
from cds_service.web.hooks.publications import CODE_SYSTEMS, JWKS_PATH
from cds_service.web.smart import scopes
from fhir_mapping.client.scopes import format_read_scopes
from fhir_mapping.inputs import add_referenced_types, select_extra_types

_HEADINGS = {
    "services": "Services (hook patient-view; each address is also its token's audience)",
    "prefetch": "Prefetch queries, for both services (tasks and orders are optional, and only for dka-risk)",
    "hook_scopes": "Scopes for the token in fhirAuthorization",
    "optional_hook_scopes": "Optional scopes for tasks and orders, and for the requester's name",
    "smart_app": "SMART app",
    "smart_scopes": "Scopes for the SMART app",
    "backend_scopes": "Scopes for the backend services client, which `export` uses",
    "public_keys": "Public keys, for a client with a private_key",
    "code_systems": "Code systems that cards name",
    "override_reasons": "Override reasons",
}
_SMART_VERSIONS = {"v1": ["permission-v1"], "v2": ["permission-v2"]}


def list_backend_types(settings: Settings, site: SiteConfig, ehr: EhrConfig | None) -> list[str]:
    """Return the resource types that `export` requests with its default options."""
    types = (
        *resolve_site_config(settings, None, ehr).types,
        *site.types,
        *select_extra_types(answers=True, notes=False),
    )
    return add_referenced_types(list(dict.fromkeys(types)))


def build_registration(settings: Settings, site: SiteConfig, ehr: EhrConfig | None) -> dict[str, Any]:
    public_url = settings.public_url or "PUBLIC_URL"
    types, write = add_referenced_types(site.types), bool(ehr and ehr.write_back)
    request_templates = catalogue.REQUEST_TEMPLATES if ehr is None or ehr.suggestions.read_requests else {}
    request_types = [query.resource_type for query in REQUEST_QUERIES]
    return {
        "ehr": ehr.fhir_server if ehr else None,
        "services": {name: f"{public_url}/cds-services/{name}" for name in catalogue.HOOKS},
        "prefetch": request_templates | catalogue.build_prefetch_templates(site),
        "hook_scopes": {
            version: format_read_scopes("patient", types, capabilities)
            for version, capabilities in _SMART_VERSIONS.items()
        },
        "optional_hook_scopes": {
            version: " ".join(
                [format_read_scopes("patient", request_types, capabilities), scopes.format_staff_scopes(capabilities)]
            )
            for version, capabilities in _SMART_VERSIONS.items()
        },
        "smart_app": {
            "launch": f"{public_url}/smart/launch",
            "list_launch": f"{public_url}/smart/launch/clinic",
            "redirect": f"{public_url}/smart/callback",
        },
        "smart_scopes": {
            f"{view}_{version}": scopes.build_requested_scopes(
                view, site.types, capabilities, from_ehr=True, write=write
            )
            for view in ("child", "clinic")
            for version, capabilities in _SMART_VERSIONS.items()
        },
        "backend_scopes": {
            f"{option}{version}": format_read_scopes("system", option_types, capabilities)
            for option, option_types in (
                ("", list_backend_types(settings, site, ehr)),
                ("group_crawl_adds_", ["Group"]),
                ("notes_adds_", select_extra_types(answers=False, notes=True)),
            )
            for version, capabilities in _SMART_VERSIONS.items()
        },
        "public_keys": {"jwks_url": public_url + JWKS_PATH},
        "code_systems": {name: f"{public_url}/CodeSystem/{name}" for name in CODE_SYSTEMS},
        "override_reasons": OVERRIDE_REASONS,
    }


def format_registration(registration: Mapping[str, Any]) -> str:
    """Values are never wrapped, so that they can be copied."""
    blocks = [f"EHR {registration['ehr']}"] if registration["ehr"] else []
    for key, heading in _HEADINGS.items():
        width = max(map(len, registration[key]))
        blocks.append(
            "\n".join([heading, *(f"  {name:<{width}}  {value}" for name, value in registration[key].items())])
        )
    return "\n\n".join(blocks)
