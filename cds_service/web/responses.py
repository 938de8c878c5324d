"""JSON responses. Every error response is an OperationOutcome."""

import msgspec
from flask import Response, g

_ISSUE_CODES = {
    400: "invalid",
    401: "login",
    403: "forbidden",
    404: "not-found",
    405: "not-supported",
    412: "incomplete",
    413: "too-long",
    503: "transient",
}


def build_json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, {"Cache-Control": "no-store"}, mimetype="application/json")


def build_error_response(status: int, message: str, *, reason: str | None = None) -> Response:
    """The client receives `message`. The request log receives `reason`, which defaults to `message`."""
    g.log["reason"] = reason or message
    issue = {"severity": "error", "code": _ISSUE_CODES.get(status, "exception"), "diagnostics": message}
    return build_json_response({"resourceType": "OperationOutcome", "issue": [issue]}, status)
