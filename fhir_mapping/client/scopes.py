"""SMART read scopes. Each resource type is named, because Oracle Health rejects wildcards."""

from collections.abc import Collection, Iterable
from typing import Literal


def format_read_scopes(
    context: Literal["patient", "user", "system"], types: Iterable[str], capabilities: Collection[str]
) -> str:
    """Use SMART v2 syntax if the server's `capabilities` include `permission-v2`, otherwise v1."""
    permissions = "rs" if "permission-v2" in capabilities else "read"
    return " ".join(f"{context}/{resource_type}.{permissions}" for resource_type in types)
