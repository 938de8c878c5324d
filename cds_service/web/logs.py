"""JSON Lines logging that contains no tokens and no patient data."""

import logging
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path

import msgspec

_REDACTED_PREFIXES = ("Invalid request", "Error handling request")


class JsonFormatter(logging.Formatter):
    """Callers pass additional fields as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": _redact_message(record),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote the chart, so only its type and stack are kept.
            frames = traceback.extract_tb(error.__traceback__)
            line["error"] = type(error).__name__
            line["stack"] = [f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames]
        return msgspec.json.encode(line, enc_hook=str).decode()


def _redact_message(record: logging.LogRecord) -> str:
    """Truncate gunicorn's messages that quote a failed request's URL or header, which may identify a patient."""
    message = record.getMessage()
    return next((prefix for prefix in _REDACTED_PREFIXES if message.startswith(prefix)), message)


def configure_json_logging(level: str) -> None:
    """Send this process's logs to standard error. `level` applies to this package; libraries log warnings and above."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    logging.getLogger("cds_service").setLevel(level.upper())
