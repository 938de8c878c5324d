"""Plain-text formatting shared by cards, pages and worklists."""

from collections.abc import Sequence
from datetime import date

from fhir_mapping.clinical.facts import Bound, Measurement
from fhir_mapping.clinical.hba1c_units import PERCENT_PER_MMOL_PER_MOL, Hba1cUnit, convert_ngsp_to_ifcc
from fhir_mapping.clinical.timeline import PatientSnapshot

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")

#: Names by ISO 639 code. Another language is shown as the EHR gives it.
LANGUAGES = {
    "am": "Amharic", "ar": "Arabic", "bn": "Bengali", "de": "German", "en": "English", "es": "Spanish",
    "fa": "Persian", "fr": "French", "gu": "Gujarati", "hi": "Hindi", "ht": "Haitian Creole", "it": "Italian",
    "ja": "Japanese", "ko": "Korean", "ne": "Nepali", "nl": "Dutch", "pa": "Punjabi", "pl": "Polish",
    "ps": "Pashto", "pt": "Portuguese", "ro": "Romanian", "ru": "Russian", "so": "Somali", "sw": "Swahili",
    "tl": "Tagalog", "tr": "Turkish", "uk": "Ukrainian", "ur": "Urdu", "vi": "Vietnamese", "zh": "Chinese",
}  # fmt: skip


def format_risk(risk: float) -> str:
    """Format `risk` as a percentage, never as 0% or 100%, which no model supports."""
    if risk < 0.01:
        return "<1%"
    return ">99%" if risk > 0.99 else f"{risk:.0%}"


def format_risk_interval(interval: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(map(format_risk, interval)))


def capitalize_first(text: str) -> str:
    """Unlike `str.capitalize`, keep the case of the other letters."""
    return text[:1].upper() + text[1:]


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_date(event_date: date, as_of: date) -> str:
    """Omit the year if `event_date` is at most 183 days before `as_of`."""
    text = f"{event_date.day} {_MONTHS[event_date.month - 1]}"
    return text if (as_of - event_date).days <= 183 else f"{text} {event_date.year}"


def format_duration(days: int) -> str:
    if days < 180:
        return format_count(days, "day")
    return format_count(round(days / 30.4375), "month") if days < 715 else f"{days / 365.25:.1f} years"


def format_time_ago(event_date: date, as_of: date) -> str:
    days = (as_of - event_date).days
    return f"{format_duration(days)} ago" if days > 0 else "today"


def convert_hba1c_level(percent: float, unit: Hba1cUnit) -> float:
    """Return the number that is displayed for `percent` in `unit`."""
    return round(percent, 1) if unit == "%" else round(convert_ngsp_to_ifcc(percent))


def convert_hba1c(result: Measurement, unit: Hba1cUnit) -> float:
    """Return the number that is displayed for `result`, which is the laboratory's own if it reported in `unit`."""
    return (
        round(result.mmol_per_mol) if unit != "%" and result.mmol_per_mol else convert_hba1c_level(result.value, unit)
    )


def _format_hba1c_number(number: float, unit: Hba1cUnit, bound: Bound) -> str:
    return f"{bound or ''}{number:.1f}%" if unit == "%" else f"{bound or ''}{number:.0f} {unit}"


def format_hba1c_level(percent: float, unit: Hba1cUnit, bound: Bound = None) -> str:
    """Format a mean, target or threshold: "9.0%" or "75 mmol/mol"."""
    return _format_hba1c_number(convert_hba1c_level(percent, unit), unit, bound)


def format_hba1c_change(percentage_points: float, unit: Hba1cUnit) -> str:
    """Format the size of a difference between two levels: "1.5 points" or "16 mmol/mol"."""
    size = abs(percentage_points)
    return f"{size:.1f} points" if unit == "%" else f"{size / PERCENT_PER_MMOL_PER_MOL:.0f} {unit}"


def format_hba1c(result: Measurement, unit: Hba1cUnit) -> str:
    return _format_hba1c_number(convert_hba1c(result, unit), unit, result.bound)


def describe_episodes(snapshot: PatientSnapshot) -> str:
    """Describe the whole DKA history in a phrase that can open a sentence."""
    phrase = "; ".join(filter(None, [describe_admissions(snapshot), describe_possible_dka(snapshot)]))
    if snapshot.dka_unknown_reason:
        phrase = f"{phrase}; there may be more" if phrase else "DKA history not known"
    return capitalize_first(phrase)


def describe_admissions(snapshot: PatientSnapshot) -> str:
    """Describe the confirmed admissions. With none, return "" if a possible DKA or unknown history suggests one."""
    admissions, onset, as_of = snapshot.dka_episodes, snapshot.onset, snapshot.as_of
    if stay := snapshot.current_dka_stay:
        earlier_count = sum(admission.event_date < stay.event_date for admission in admissions)
        earlier = f", after {format_count(earlier_count, 'earlier DKA admission')}" if earlier_count else ""
        at_onset = " at onset" if stay == snapshot.onset_episode else ""
        return f"admitted with DKA{at_onset} on {format_date(stay.event_date, as_of)}{earlier}"
    if admissions:
        count_text = f"{len(admissions)} DKA admissions, most recently" if len(admissions) > 1 else "DKA admission"
        return f"{count_text} on {format_date(admissions[-1].event_date, as_of)}"
    if snapshot.possible_dka or snapshot.dka_unknown_reason:
        return ""
    if snapshot.onset_episode:
        return "DKA at onset, none recorded since"
    if onset and not onset.confirmed:
        return f"no DKA recorded since {format_date(onset.event_date, as_of)}, earlier history not seen"
    # Diagnoses are often coded at discharge, so the current stay may be a DKA admission.
    return "no DKA recorded before this stay" if snapshot.current_stay else "no DKA admission on record after onset"


def describe_possible_dka(snapshot: PatientSnapshot) -> str:
    """Return a phrase such as "possible DKA on 3 Oct 2026", or "" if `snapshot.possible_dka` is empty."""
    if not (possible := snapshot.possible_dka):
        return ""
    last_date = format_date(possible[-1].event_date, date.max)
    if len(possible) == 1:
        return f"possible DKA on {last_date}"
    return f"{len(possible)} possible DKA episodes, most recently on {last_date}"


def describe_upper_risk(risk_upper: float, snapshot: PatientSnapshot) -> str:
    """Return `risk_upper` with its condition: "19% if possible DKA on 3 Oct 2026 was an admission"."""
    outcome = " was an admission" if len(snapshot.possible_dka) == 1 else ", were admissions"
    return f"{format_risk(risk_upper)} if {describe_possible_dka(snapshot)}{outcome}"


def describe_latest_hba1c(snapshot: PatientSnapshot) -> str:
    """List every result of the latest date, because their mean appears nowhere in the chart."""
    if not snapshot.hba1c:
        return "No usable HbA1c"
    last_date = snapshot.hba1c[-1].event_date
    results = (result for result in snapshot.hba1c if result.event_date == last_date)
    values = " and ".join(format_hba1c(result, snapshot.hba1c_unit) for result in results)
    return f"HbA1c {values} on {format_date(last_date, snapshot.as_of)}"


def format_full_date(event_date: date) -> str:
    return format_date(event_date, date.max)


def format_dated_hba1c(result: Measurement, unit: Hba1cUnit) -> str:
    return f"{format_hba1c(result, unit)} on {format_full_date(result.event_date)}"


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)
