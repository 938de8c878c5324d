"""Collect the `[tables]` lines that would resolve unrecognised names, as TOML."""

import json
from dataclasses import dataclass, field
from typing import Any

from fhir_mapping.errors import SourceError
from fhir_mapping.tables.site import TableSettings


class UnrecognizedNamesError(SourceError):
    """`settings_text` holds the TOML lines to review and paste."""

    def __init__(self, message: str, settings_text: str) -> None:
        super().__init__(message)
        self.settings_text = settings_text
        self.add_note(settings_text)


def quote_toml(text: str) -> str:
    # A JSON string is a TOML string, provided that DEL is escaped and no surrogate pair is.
    return json.dumps("".join(char if char.isprintable() else " " for char in text), ensure_ascii=False)


@dataclass
class SettingsSuggestions:
    settings: TableSettings
    problems: list[str] = field(default_factory=list)
    _lines: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict)  # by section, then key

    def add_line(self, section: tuple[str, ...], key: str, value: str | None, comment: str) -> None:
        """`key` is TOML. With no `value` the line is commented out, for the user to complete."""
        line = f'# {key} = ""' if value is None else f"{key} = {quote_toml(value)}"
        comment = "".join(char if char.isprintable() else " " for char in comment)
        self._lines.setdefault(section, {}).setdefault(key, f"{line}  # {comment}")

    def raise_if_any(self) -> None:
        if self.problems:
            others = f" (and {len(self.problems) - 1:,} more)" if len(self.problems) > 1 else ""
            raise UnrecognizedNamesError(f"{self.problems[0]}{others}", self._format_lines())

    def _format_lines(self) -> str:
        blocks = []
        for section, lines in self._lines.items():
            existing: dict[str, Any] | None = self.settings.model_dump(exclude_unset=True)
            for name in section:
                existing = (existing or {}).get(name)
            header = f"[tables.{'.'.join(section)}]"
            # TOML forbids a second copy of a header.
            blocks.append(
                "\n".join([header if existing is None else f"# Under your existing {header}:", *lines.values()])
            )
        return "\n\n".join(blocks)
