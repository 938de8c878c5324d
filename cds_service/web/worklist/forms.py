"""Validate the forms of a child's outreach page and build their events."""

import secrets
from collections.abc import Collection
from datetime import date, timedelta
from typing import Any

from werkzeug.datastructures import MultiDict

from cds_service.web.worklist import labels

MAX_NOTE_LENGTH = 2000
MAX_DATE_OFFSET = timedelta(days=366)


def create_form_id() -> str:
    return secrets.token_urlsafe(12)


class OutreachForm:
    """`errors` holds a message by field name after `parse_fields`."""

    def __init__(self, values: MultiDict[str, str], today: date, team: Collection[str]) -> None:
        self._values, self._today, self._team = values, today, team
        self.errors: dict[str, str] = {}

    def parse_fields(self) -> dict[str, Any]:
        """Return the `OutreachEvent` fields that the form supplies."""
        kinds = ("attempt", "retraction", "assignment", "snooze", "closure", "reopening")
        kind = self._parse_choice("kind", kinds, "Choose what to save.")
        fields: dict[str, Any] = {"kind": kind, "note": self._parse_note(), "form_id": self._values["form_id"][:64]}
        if kind == "attempt":
            fields |= self._parse_attempt()
        elif kind == "assignment":
            assignee = self._parse_choice("assignee", ("none", *self._team), "Choose a member of the outreach team.")
            fields["assignee"] = None if assignee == "none" else assignee
        elif kind in ("snooze", "closure"):
            reasons = labels.SNOOZE_REASONS if kind == "snooze" else labels.CLOSURE_REASONS
            fields["reason"] = self._parse_choice("reason", reasons, "Choose a reason.")
            if fields["reason"] == "Other" and not fields["note"]:
                self.errors["note"] = "Give the reason in the note."
        if kind == "snooze":
            fields["next_date"] = self._parse_date(
                "next_date",
                self._today + timedelta(days=1),
                self._today + MAX_DATE_OFFSET,
                "Snooze to a date after today and within a year.",
            )
        return fields

    def _parse_attempt(self) -> dict[str, Any]:
        message = "The date of the attempt must be today or within the past year."
        attempt_date = self._parse_date("attempt_date", self._today - MAX_DATE_OFFSET, self._today, message)
        fields = {
            "attempt_date": attempt_date,
            "method": self._parse_choice("method", labels.METHODS, "Choose a method."),
            "result": self._parse_choice("result", labels.RESULTS, "Choose a result."),
            "actions": tuple(action for action in labels.ACTIONS if action in self._values.getlist("actions")),
        }
        if not self._values.get("next_date"):
            return fields
        message = "The next date must be on or after the date of the attempt, and within a year."
        earliest, latest = attempt_date or self._today, self._today + MAX_DATE_OFFSET
        return fields | {"next_date": self._parse_date("next_date", earliest, latest, message)}

    def _parse_note(self) -> str:
        # A browser submits each line break as CRLF, but counts it as one character for `maxlength`.
        note = self._values.get("note", "").replace("\r\n", "\n").strip()
        if len(note) > MAX_NOTE_LENGTH:
            self.errors["note"] = f"The note has {len(note):,} characters; the limit is {MAX_NOTE_LENGTH:,}."
        return note

    def _parse_choice(self, name: str, options: Collection[str], message: str) -> str:
        if (value := self._values.get(name, "")) not in options:
            self.errors[name] = message
        return value

    def _parse_date(self, name: str, earliest: date, latest: date, message: str) -> date | None:
        value = self._values.get(name, type=date.fromisoformat)
        if value and earliest <= value <= latest:
            return value
        self.errors[name] = message
        return None
