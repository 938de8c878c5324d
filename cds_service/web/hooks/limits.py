"""Read request bodies within the limits on size and memory."""

from collections.abc import Callable
from functools import partial
from typing import IO

from flask import request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.wsgi import get_input_stream

from cds_service.web.admission_control import Reservation, ServiceBusyError
from cds_service.web.hooks.messages import MalformedRequestError
from fhir_mapping.client.http import Deadline
from fhir_mapping.parsing.documents import MAX_MESSAGE_VALUES, count_json_values

MAX_CALL_BYTES = 128 * 2**20
MAX_FEEDBACK_BYTES = 2**20
QUEUE_TIMEOUT_SECONDS = 20  # seconds that a body may wait for the byte budget
_CHUNK_BYTES = 2**18
# Size alone bounds little: `{},` decodes to sixty times its bytes. A chart has some 35 values to a resource.
MAX_RESOURCE_COUNT = 100_000

# JSON of this size is too short to exceed either limit.
_MAX_UNCOUNTED_BYTES = min(
    MAX_MESSAGE_VALUES * len("[],") // 2, MAX_RESOURCE_COUNT * len('{"resource":{"resourceType":""}}')
)


def read_call_body(reservation: Reservation) -> bytes:
    body = _read_body(MAX_CALL_BYTES, partial(reservation.add_bytes, deadline=Deadline.after(QUEUE_TIMEOUT_SECONDS)))
    if len(body) > _MAX_UNCOUNTED_BYTES:
        if count_json_values(body) > MAX_MESSAGE_VALUES:
            raise RequestEntityTooLarge(f"The body holds more than the limit of {MAX_MESSAGE_VALUES:,} JSON values")
        if body.count(b'"resourceType"') > MAX_RESOURCE_COUNT:
            raise RequestEntityTooLarge(f"The body holds more than the limit of {MAX_RESOURCE_COUNT:,} resources")
    return body


def read_feedback_body() -> bytes:
    return _read_body(MAX_FEEDBACK_BYTES)


def _read_body(limit: int, reserve_bytes: Callable[[int], None] = lambda byte_count: None) -> bytes:
    """`request.get_data` would copy a large body twice more, and truncate a chunked one silently."""
    too_large = RequestEntityTooLarge(f"The body is larger than the limit of {limit // 2**20} MB")
    content_length = request.content_length
    if (content_length or 0) > limit:
        raise too_large
    stream = get_input_stream(request.environ)
    chunks, size = [], 0
    try:
        if content_length:
            reserve_bytes(content_length)
            return _read_chunk(stream, content_length)
        while chunk := _read_chunk(stream, _CHUNK_BYTES):
            size += len(chunk)
            if size > limit:
                raise too_large
            reserve_bytes(len(chunk))
            chunks.append(chunk)
    except ServiceBusyError:
        # Discard the rest, or a client that is still sending gets a connection reset instead of the 503.
        chunks.clear()
        while size <= limit and (chunk := _read_chunk(stream, _CHUNK_BYTES)):
            size += len(chunk)
        raise
    return b"".join(chunks)


def _read_chunk(stream: IO[bytes], size: int) -> bytes:
    try:
        return stream.read(size)
    except Exception:  # Each web server has errors of its own for a stalled client or a broken chunk.
        raise MalformedRequestError("The body is incomplete") from None
