"""Requested and granted SMART scopes. Each type is requested by name, because Oracle Health refuses wildcards."""

import re
from collections.abc import Collection, Iterable
from typing import Literal
from urllib.parse import unquote

from fhir_mapping.client.scopes import format_read_scopes
from fhir_mapping.inputs import OBSERVATION_CATEGORIES, add_referenced_types

LaunchView = Literal["child", "clinic"]

#: Category-restricted scopes count as a full grant if they include these categories.
_REQUIRED_CATEGORIES = {
    "Observation": set(OBSERVATION_CATEGORIES.values()),
    "Condition": {"problem-list-item", "encounter-diagnosis"},
}
_V1_PERMISSIONS = {"read": "rs", "write": "cud", "*": "cruds"}
_RESOURCE_SCOPE = re.compile(r"(?:patient|user)/(?P<type>\w+|\*)\.(?P<access>read|write|\*|c?r?u?d?s?)")


def build_requested_scopes(
    view: LaunchView, types: Collection[str], capabilities: Collection[str], *, from_ehr: bool, write: bool
) -> str:
    level: Literal["patient", "user"] = "patient" if view == "child" else "user"
    supports_v2 = "permission-v2" in capabilities
    scopes = ["openid", "fhirUser", "online_access"]
    if from_ehr:
        scopes.append("launch")
    elif view == "child":
        scopes.append("launch/patient")
    scopes.append(format_read_scopes(level, add_referenced_types(types), capabilities))
    scopes.append(format_staff_scopes(capabilities))
    if write:
        scopes += [f"{level}/RiskAssessment.{access}" for access in (["cs"] if supports_v2 else ["read", "write"])]
    return " ".join(scopes)


def format_staff_scopes(capabilities: Collection[str]) -> str:
    """Return the scopes that show staff by name. Staff are outside a patient's compartment, so these are `user/`."""
    access = "r" if "permission-v2" in capabilities else "read"
    return f"user/Practitioner.{access} user/PractitionerRole.{access}"


def has_permission(granted: str, resource_type: str, permission: str) -> bool:
    """Return whether the v1 or v2 scopes in `granted` include `permission`, one of the letters `cruds`."""
    return any(
        scope["type"] in (resource_type, "*") and permission in _V1_PERMISSIONS.get(scope["access"], scope["access"])
        for scope in map(_RESOURCE_SCOPE.fullmatch, granted.split())
        if scope
    )


def find_ungranted_types(granted: str, types: Iterable[str]) -> list[str]:
    """Return the `types` not fully granted. A server may answer a search for them with an empty result."""
    if not _RESOURCE_SCOPE.search(granted):
        return []  # vendor-specific scope syntax; only the server's responses can show a refusal
    return [name for name in types if not _can_read(granted, name)]


def _can_read(granted: str, resource_type: str) -> bool:
    if has_permission(granted, resource_type, "r" if resource_type == "Patient" else "s"):
        return True
    filtered = [scope.partition("?category=") for scope in granted.split()]
    categories = {
        unquote(code).rpartition("|")[2] for scope, _, code in filtered if has_permission(scope, resource_type, "s")
    }
    return resource_type in _REQUIRED_CATEGORIES and _REQUIRED_CATEGORIES[resource_type] <= categories
