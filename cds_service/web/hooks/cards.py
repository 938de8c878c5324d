"""The card model and its CDS Hooks JSON serialization."""

from collections.abc import Mapping, Sequence
from textwrap import shorten
from typing import Any, Literal
from uuid import uuid4

from msgspec import Struct, field

MAX_SUMMARY_LENGTH = 139
OVERRIDE_REASONS = {
    "already-addressed": "Already being addressed",
    "will-address": "Will address at this visit",
    "not-my-role": "Another team manages this",
    "chart-wrong": "The chart's data is wrong or incomplete",
    "disagree": "Disagree with the assessment",
}

SuggestionKind = Literal["outreach", "hba1c"]


def _generate_uuid() -> str:
    return str(uuid4())


class CardSuggestion(Struct, frozen=True):
    """One resource to create: Epic takes one action for each suggestion."""

    kind: SuggestionKind
    label: str
    resource: Mapping[str, Any]
    uuid: str = field(default_factory=_generate_uuid)


class CardLink(Struct, frozen=True):
    label: str
    url: str
    type: str = "smart"


class Card(Struct, frozen=True, kw_only=True):
    summary: str  # plain text
    detail: str  # Markdown
    indicator: Literal["info", "warning"]
    #: Alphanumeric. Epic stores overrides by topic, so the topic changes when the clinical content does.
    topic: str
    extension: Mapping[str, Any] = {}
    suggestions: Sequence[CardSuggestion] = ()
    uuid: str = field(default_factory=_generate_uuid)


def serialize_card(card: Card, title: str, public_url: str, links: Sequence[CardLink]) -> dict[str, Any]:
    """CDS Hooks forbids null and empty values, so empty fields are omitted."""
    reason_system = f"{public_url}/CodeSystem/override-reason"
    topic = {"system": f"{public_url}/CodeSystem/topic", "code": card.topic, "display": title}
    fields = {
        "uuid": card.uuid,
        "summary": _truncate_summary(card.summary),
        "detail": card.detail,
        "indicator": card.indicator,
        "source": {"label": f"t1d-cds: {title}", "topic": topic},
        "suggestions": [_serialize_suggestion(suggestion) for suggestion in card.suggestions],
        "selectionBehavior": "any" if card.suggestions else None,
        "overrideReasons": [
            {"system": reason_system, "code": code, "display": display} for code, display in OVERRIDE_REASONS.items()
        ],
        "links": links,
        "extension": _omit_empty_fields({"t1d-cds": _omit_empty_fields(card.extension)}),
    }
    return _omit_empty_fields(fields)


def _truncate_summary(summary: str) -> str:
    return summary if len(summary) <= MAX_SUMMARY_LENGTH else shorten(summary, MAX_SUMMARY_LENGTH, placeholder="…")


def _serialize_suggestion(suggestion: CardSuggestion) -> dict[str, Any]:
    action = {"type": "create", "description": suggestion.label, "resource": suggestion.resource}
    return {"label": suggestion.label, "uuid": suggestion.uuid, "actions": [action]}


def _omit_empty_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], (), {})}
