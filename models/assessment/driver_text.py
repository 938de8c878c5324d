"""The display text of a driver, and the date phrases that its describers share."""

from collections.abc import Sequence
from typing import NamedTuple

from fhir_mapping.clinical.facts import UNDATED, Episode, Fact
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.features import supplied


class DriverText(NamedTuple):
    value: str
    phrase: str
    facts: Sequence[Fact | Episode] = ()


def format_date_suffix(fact: Fact, snapshot: PatientSnapshot) -> str:
    if fact.source == supplied.SOURCE:
        return " (supplied)"
    return "" if fact.event_date == UNDATED else f" on {formatting.format_date(fact.event_date, snapshot.as_of)}"


def describe_latest_date(facts: Sequence[Fact | Episode], snapshot: PatientSnapshot) -> str:
    """Give a date, because "2 admissions, the last 6 months ago" reads as two admissions in the last six months."""
    prefix = "most recently " if len(facts) > 1 else ""
    return f"{prefix}on {formatting.format_date(facts[-1].event_date, snapshot.as_of)}"
