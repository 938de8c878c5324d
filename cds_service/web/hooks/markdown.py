"""Markdown for a card's `detail`. Chart text is always escaped, because some clients render raw HTML."""

import re
from collections.abc import Iterable, Sequence
from html import escape

_MAX_QUOTE_COUNT = 3
_MAX_QUOTE_LENGTH = 240
_MARKUP = re.compile(r"[\\`*_\[\]~|#$]|^[-+=]")
_LIST_NUMBER = re.compile(r"^\d+(?=[.)](?: |$))")
# Some renderers autolink URLs after removing backslash escapes, so only an inserted character prevents it.
_AUTOLINK_BOUNDARY = re.compile(r"(?<=:)(?=//)|(?<=www)(?=\.)|(?<=@)", re.IGNORECASE)
_WORD_JOINER = "\u2060"
_BREAKS_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")


def escape_markdown(text: str) -> str:
    """Return one line of Markdown that renders as exactly `text`."""
    line = escape(_BREAKS_AND_CONTROLS.sub(" ", text).strip(), quote=False)
    line = _LIST_NUMBER.sub(r"\g<0>\\", _MARKUP.sub(r"\\\g<0>", line))
    return _AUTOLINK_BOUNDARY.sub(_WORD_JOINER, line)


def format_labelled_line(label: str, phrases: Iterable[str]) -> str:
    """Return `**label:** one · two` with `phrases` escaped, or an empty string if there are none."""
    line = " · ".join(phrases)
    return f"**{label}:** {escape_markdown(line)}" if line else ""


def join_paragraphs(*blocks: str | None) -> str:
    return "\n\n".join(block for block in blocks if block)


def describe_server_warnings(warnings: Sequence[str]) -> str:
    """Quote the FHIR server's `warnings`, which may indicate withheld records."""
    return format_labelled_line("The FHIR server warned", _truncate_quotes(warnings))


def _truncate_quotes(quotes: Sequence[str]) -> list[str]:
    shown = [
        quote if len(quote) <= _MAX_QUOTE_LENGTH else f"{quote[:_MAX_QUOTE_LENGTH]}…"
        for quote in quotes[:_MAX_QUOTE_COUNT]
    ]
    omitted_count = len(quotes) - len(shown)
    return [*shown, f"and {omitted_count} more"] if omitted_count else shown
