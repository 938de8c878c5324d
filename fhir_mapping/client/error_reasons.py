"""Extract a server's reason for an error response, with secrets and patient identifiers removed."""

import re
from base64 import b64decode
from collections.abc import Collection, Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, unquote_plus
from urllib.request import parse_http_list

import msgspec
from requests import PreparedRequest

from fhir_mapping.client import server_urls
from fhir_mapping.parsing.documents import DECODE_ERRORS
from fhir_mapping.parsing.resources import Issue

MAX_REASON_LENGTH = 300
_MAX_BODY_BYTES = 2**16
_REDACTED = "[redacted]"
_SECRET_FIELDS = frozenset({"client_assertion", "client_secret", "code", "code_verifier", "refresh_token", "token"})
_PATIENT_PARAMETERS = frozenset({"patient", "subject", "link", "_id"})
_RESOURCE_ID = re.compile(r"/[A-Z][A-Za-z]+/([^/]+)$")
_SENSITIVE = re.compile(
    r"(?<=Patient/)[\w.-]+"
    r"|(?<![\w.~+=-])(?=[\w.~+=-]*\d)[\w.~+=-]{24,}"  # a token or an opaque id
    r"|\d{4}-\d\d-\d\d|\d{6,}"  # a birth date or a medical record number
)
_MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^<>]*>", re.DOTALL | re.IGNORECASE)


class _ErrorBody(msgspec.Struct):
    error: str | None = None
    error_description: str | None = None
    error_uri: str | None = None  # Oracle Health's only statement of the reason
    message: str | None = None
    issue: list[Issue] = []


def get_secrets(request: PreparedRequest) -> list[str]:
    """Return the credentials in `request`, which a server may echo."""
    scheme, _, credentials = str(request.headers.get("Authorization", "")).partition(" ")
    secrets = [credentials]
    if scheme == "Basic":
        password = b64decode(credentials).decode(errors="replace").partition(":")[2]
        secrets += [password, unquote(password), unquote_plus(password)]
    if isinstance(request.body, bytes) and "urlencoded" in str(request.headers.get("Content-Type", "")):
        secrets += [value for name, value in parse_qsl(request.body.decode("latin-1")) if name in _SECRET_FIELDS]
    return [secret for secret in secrets if secret]


def extract_reason(request: PreparedRequest, status: int, headers: Mapping[str, str], body: bytes) -> str:
    """Return OAuth error fields and a 401's text. Other free text is omitted, because it may name the patient."""
    parameters = parse_http_list(headers.get("WWW-Authenticate", "").partition(" ")[2])
    challenge = {name: value.strip('"') for name, _, value in (item.partition("=") for item in parameters)}
    parts = [challenge.get(name) for name in ("error", "error_description", "scope")]
    body = body[:_MAX_BODY_BYTES]
    fields = None
    with suppress(*DECODE_ERRORS):
        fields = msgspec.json.decode(body, type=_ErrorBody)
    if fields:
        parts += [fields.error, fields.error_description, unquote(fields.error_uri or "")]
    if status == 401 and fields:
        parts += [fields.message, *(issue.text or issue.code for issue in fields.issue)]
    elif status == 401:
        parts.append(_MARKUP.sub(" ", body[:4096].decode(errors="replace")))
    reason = ": ".join(dict.fromkeys(part.strip() for part in parts if part and part.strip()))
    return redact_text(reason, [*get_secrets(request), *_get_patient_ids(request.url or "")])


def _get_patient_ids(url: str) -> list[str]:
    parts = server_urls.split_url(url)
    ids = [value.rpartition("/")[2] for name, value in parse_qsl(parts.query) if name in _PATIENT_PARAMETERS]
    return [*ids, *map(unquote, _RESOURCE_ID.findall(parts.path or ""))]


def redact_text(text: str, values: Collection[str] = ()) -> str:
    """Return `text` as one short line without `values`, tokens, Patient ids, dates or long numbers."""
    for value in filter(None, values):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", _REDACTED, text)
    text = _SENSITIVE.sub(_REDACTED, text[: 16 * MAX_REASON_LENGTH])
    return "".join(filter(str.isprintable, " ".join(text.split())))[:MAX_REASON_LENGTH]
