"""Server-side parsing of SMART scopes. It is independent of the app's parser, so that tests check one by the other."""

import re
from collections.abc import Collection
from typing import NamedTuple

CONTEXT_SCOPES = frozenset({"openid", "fhirUser", "launch", "launch/patient", "online_access", "offline_access"})

_V1_PERMISSIONS = {"read": "rs", "write": "cud", "*": "cruds"}
_SCOPE = re.compile(r"(patient|user)/([A-Z][A-Za-z]+|\*)\.(read|write|\*|(?=.)c?r?u?d?s?)")


class ResourceScope(NamedTuple):
    level: str
    resource_type: str
    permissions: frozenset[str]
    version: str

    def covers(self, level: str, resource_type: str, permissions: Collection[str]) -> bool:
        return (
            self.level == level
            and self.resource_type in (resource_type, "*")
            and self.permissions.issuperset(permissions)
        )


def parse_scope(text: str) -> ResourceScope | None:
    """Return the resource scope in `text`, or None for any other scope."""
    if not (match := _SCOPE.fullmatch(text)):
        return None
    level, resource_type, access = match.groups()
    version = "v1" if access in _V1_PERMISSIONS else "v2"
    return ResourceScope(level, resource_type, frozenset(_V1_PERMISSIONS.get(access, access)), version)


def has_permissions(scopes: str, level: str, resource_type: str, permissions: Collection[str]) -> bool:
    return any(scope.covers(level, resource_type, permissions) for scope in map(parse_scope, scopes.split()) if scope)
