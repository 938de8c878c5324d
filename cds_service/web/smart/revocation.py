"""OAuth token revocation (RFC 7009), for EHRs that publish a revocation endpoint."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlencode

from cds_service.config.settings import EhrConfig
from cds_service.web.smart import oauth
from fhir_mapping.client.authorization import discover_smart_configuration
from fhir_mapping.client.search import Deadline, FhirClient
from fhir_mapping.errors import SourceError

TIMEOUT_SECONDS = 3
_MAX_CONCURRENT_REQUESTS = 8

_log = logging.getLogger(__name__)


def revoke_tokens(client: FhirClient, ehr: EhrConfig, tokens: Sequence[tuple[str, str]]) -> None:
    """Revoke (token_type_hint, token) pairs. Failures are only logged, because they must not prevent sign-out."""
    deadline = Deadline.after(TIMEOUT_SECONDS)
    try:
        endpoint = discover_smart_configuration(client, deadline).revocation_endpoint
    except SourceError as error:
        _log.warning("a session's tokens were not revoked: %s", error)
        return
    if endpoint is None:
        return

    def revoke_token(token_type: str, token: str) -> None:
        try:
            oauth.post_form(client, ehr, endpoint, urlencode({"token": token, "token_type_hint": token_type}), deadline)
        except SourceError as error:
            _log.warning("a session's %s was not revoked: %s", token_type, error)

    # Refresh tokens go first: they could be used to replace a revoked access token.
    for expected_type in ("refresh_token", "access_token"):
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            batch = [token for token_type, token in tokens if token_type == expected_type]
            list(executor.map(partial(revoke_token, expected_type), batch))
