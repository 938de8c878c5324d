"""The DKA risk card. It is read in seconds: one number, its drivers, the next action, then the limits of the data."""

from collections.abc import Sequence

from cds_service.web.hooks import markdown
from cds_service.web.hooks.cards import Card, CardSuggestion, SuggestionKind
from fhir_mapping.clinical.facts import UNDATED, ExclusionReason
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment import data_quality, display
from models.assessment.drivers import Driver
from models.assessment.results import Assessment, DkaRisk

_MAX_DRIVERS = 3
_MAX_POSSIBLE_DKA = 3
_MAX_LISTED_GAPS = 2
# In log-odds. A driver that opposes the overall result is shown only if it multiplies the odds by 1.5 or more.
_MIN_OPPOSING_SHAP = 0.4
_SUMMARY_PREFIXES = {"in_hospital": "In hospital now. ", "insufficient_data": "Too little data to assess. "}
_ACTIONS: dict[SuggestionKind, str] = {"outreach": "ask for outreach", "hba1c": "order an HbA1c"}
_CARE_FLAG_ACTIONS = {
    "dka_follow_up": "arrange an early visit",
    "pump_stopped": "confirm how insulin is given now",
    "cgm_stopped": "ask about the CGM",
    "low_wear": "ask about the CGM",
    "repeated_no_shows": "ask what makes visits hard",
    "visit_overdue": "book a visit",
}


def build_dka_card(
    assessment: Assessment,
    *,
    warnings: Sequence[str] = (),
    suggestions: Sequence[CardSuggestion] = (),
    earlier_requests: Sequence[str] = (),
    first_admission_note: str | None = None,
) -> Card:
    """Accepts any status but `not_eligible`. `earlier_requests` describes those that replaced a suggestion."""
    summary = _build_summary(assessment)
    explanation = _describe_risk(assessment.dka) if assessment.dka else _describe_without_risk(assessment, summary)
    stated_text = markdown.join_paragraphs(markdown.escape_markdown(summary), explanation)
    facts = [fact for fact in _list_key_facts(assessment.snapshot) if not _is_stated(fact, stated_text)]
    detail = markdown.join_paragraphs(
        _describe_possible_dka(assessment),
        explanation,
        markdown.format_labelled_line("In the chart", facts),
        markdown.format_labelled_line("First-admission priority", filter(None, [first_admission_note])),
        _describe_care_flag(assessment, stated_text + markdown.escape_markdown(" ".join(facts))),
        markdown.format_labelled_line("Already requested", earlier_requests),
        markdown.format_labelled_line("Next", _list_next_actions(assessment, suggestions, bool(earlier_requests))),
        markdown.format_labelled_line("Data gaps", _list_data_gaps(assessment, stated_text)),
        markdown.describe_server_warnings(warnings),
        markdown.escape_markdown(_build_footnote(assessment)),
    )
    return Card(
        summary=summary,
        detail=detail,
        indicator=assessment.level,
        topic=_build_topic_code(assessment),
        extension=_build_extension(assessment),
        suggestions=suggestions,
    )


def _build_summary(assessment: Assessment) -> str:
    if (dka := assessment.dka) is None:
        return _SUMMARY_PREFIXES.get(assessment.status, "") + ". ".join(_list_facts(assessment.snapshot))
    risk = f"DKA admission risk {formatting.format_risk(dka.risk)} in {dka.horizon_days} days"
    if dka.risk_upper is not None:
        # No clinic average: the summary is limited to 139 characters.
        upper_risk = formatting.describe_upper_risk(dka.risk_upper, assessment.snapshot)
        return f"{risk}{' (simulated model)' if assessment.simulated else ''}; {upper_risk}"
    simulated = "simulated model; " if assessment.simulated else ""
    # The quotes keep a tier name such as "lower HbA1c" from reading as an instruction.
    average = formatting.format_risk(dka.clinic_average)
    return f"{risk} ({simulated}clinic average {average}), “{dka.tier_name}” tier"


def _describe_possible_dka(assessment: Assessment) -> str:
    if not (possible := assessment.snapshot.possible_dka):
        return ""
    dates = [formatting.format_full_date(episode.event_date) for episode in possible[-_MAX_POSSIBLE_DKA:]]
    if omitted_count := len(possible) - len(dates):
        dates.insert(0, f"{omitted_count} earlier")
    sentences = [f"{', '.join(dates)}. The chart does not confirm an admission."]
    if dka := assessment.dka:
        if dka.upper_above_threshold and not dka.above_threshold:
            sentences.append("Only the higher risk reaches the alert level.")
        sentences.append(f"What follows explains the {formatting.format_risk(dka.risk)}.")
    return markdown.format_labelled_line("Possible DKA", [" ".join(sentences)])


def _select_shown_drivers(dka: DkaRisk) -> dict[str, list[Driver]]:
    """Return the drivers by the label of their line. Those that agree with the overall result come first."""
    raising, lowering = display.select_drivers(dka)
    sides = [("Raising it", raising), ("Lowering it", lowering)]
    (label, drivers), (opposing_label, opposing) = sides if dka.risk >= dka.clinic_average else sides[::-1]
    opposing = [driver for driver in opposing[:1] if abs(driver.shap) >= _MIN_OPPOSING_SHAP]
    return {label: drivers[: _MAX_DRIVERS - len(opposing)], opposing_label: opposing}


def _describe_risk(dka: DkaRisk) -> str:
    lines = [
        markdown.format_labelled_line(label, [driver.phrase for driver in drivers])
        for label, drivers in _select_shown_drivers(dka).items()
    ]
    if display.is_interval_wide(dka):
        interval = f"could be {formatting.format_risk_interval(dka.risk_interval)} (95% interval)"
        lines.append(markdown.format_labelled_line("Uncertain", [interval]))
    if dka.models_disagree and dka.lstm_risk is not None:
        opinion = f"a model that follows the chart over time gives {formatting.format_risk(dka.lstm_risk)}"
        lines.append(markdown.format_labelled_line("Second opinion disagrees", [opinion]))
    return markdown.join_paragraphs(*lines)


def _describe_without_risk(assessment: Assessment, summary: str) -> str:
    lines = [markdown.format_labelled_line("No risk is given", filter(None, [_get_no_risk_reason(assessment)]))]
    if factors := assessment.risk_factors:
        reasons = [reason for reason in factors.reasons if reason.lower() not in summary.lower()]
        label = "Risk factors" if len(reasons) == len(factors.reasons) else "Other risk factors"
        lines += [
            markdown.format_labelled_line(label, reasons[:_MAX_DRIVERS]),
            markdown.format_labelled_line(
                "Registry rate, not this child's probability", [display.describe_group_rate(factors.group_rate)]
            ),
        ]
    return markdown.join_paragraphs(*lines)


def _get_no_risk_reason(assessment: Assessment) -> str | None:
    """Return `assessment.reason`, with the record that makes the DKA history unknown named by date instead of id."""
    snapshot = assessment.snapshot
    record = next((item for item in snapshot.excluded_records if item.category is ExclusionReason.DKA_UNKNOWN), None)
    if not (assessment.reason and snapshot.dka_unknown_reason and record):
        return assessment.reason
    timing = "undated" if record.event_date == UNDATED else formatting.format_full_date(record.event_date)
    return assessment.reason.replace(snapshot.dka_unknown_reason, f"{timing}: {record.reason}")


def _list_facts(snapshot: PatientSnapshot) -> list[str]:
    return [formatting.describe_episodes(snapshot), formatting.describe_latest_hba1c(snapshot)]


def _list_key_facts(snapshot: PatientSnapshot) -> list[str]:
    """Return what every card states, whether or not it is a main driver."""
    admissions = [formatting.describe_admissions(snapshot)] if snapshot.dka_episodes else []
    return [*admissions, formatting.describe_latest_hba1c(snapshot)]


def _is_stated(text: str, stated_markdown: str) -> bool:
    return markdown.escape_markdown(text).lower() in stated_markdown.lower()


def _describe_care_flag(assessment: Assessment, stated_markdown: str) -> str:
    if not (flags := assessment.care_flags):
        return ""
    more = f" · {len(flags) - 1} more" if len(flags) > 1 else ""
    is_stated = _is_stated(flags[0].text, stated_markdown) or (
        flags[0].code == "repeated_no_shows" and _is_driver_shown(assessment, "missed_appointments")
    )
    return markdown.format_labelled_line("Care flag", [(flags[0].label if is_stated else flags[0].text) + more])


def _is_driver_shown(assessment: Assessment, concept: str) -> bool:
    lines = _select_shown_drivers(assessment.dka).values() if assessment.dka else ()
    return any(driver.concept == concept for drivers in lines for driver in drivers)


def _list_next_actions(assessment: Assessment, suggestions: Sequence[CardSuggestion], is_requested: bool) -> list[str]:
    actions = ["check the possible DKA with the family"] if assessment.snapshot.possible_dka else []
    if assessment.snapshot.dka_unknown_reason:
        actions.append("ask the family about past DKA")
    actions += [_ACTIONS[suggestion.kind] for suggestion in suggestions]
    if actions or assessment.status != "assessed":
        return actions
    if is_requested:
        return ["follow up that request"]
    if assessment.dka and assessment.dka.may_reach_threshold:  # the site has disabled the outreach suggestion
        return ["review the sick-day plan"]
    if flags := assessment.care_flags:
        return [_CARE_FLAG_ACTIONS.get(flags[0].code, "review glucose control with the family")]
    return ["no outreach suggested"]


def _list_data_gaps(assessment: Assessment, stated_markdown: str) -> list[str]:
    snapshot = assessment.snapshot
    unread = display.list_unread_labels(snapshot)
    # With no risk, the reason already names what is missing.
    missing = [name for name in assessment.missing if name not in unread] if assessment.dka else []
    if (omitted_count := len(missing) - _MAX_LISTED_GAPS) > 0:
        missing = [*missing[:_MAX_LISTED_GAPS], f"{omitted_count} more"]
    excluded = display.describe_material_exclusions(snapshot, display.list_risk_concepts(assessment))
    groups = {"excluded": excluded, "not found": missing, "not read": unread}
    flags = [flag for flag in assessment.flags if not _is_stated(flag, stated_markdown)]
    if assessment.care_flags and assessment.care_flags[0].code == "visit_overdue":  # its line dates the last visit
        flags = [flag for flag in flags if flag != data_quality.describe_visit_gap(snapshot)]
    return [*flags, *(f"{label}: {', '.join(names)}" for label, names in groups.items() if names)]


def _build_footnote(assessment: Assessment) -> str:
    simulated = "Not for clinical use. " if assessment.simulated and assessment.dka else ""
    associations = "Associations, not causes. " if assessment.dka else ""
    return f"{simulated}{associations}Does not detect DKA now."


def _build_topic_code(assessment: Assessment) -> str:
    episodes = assessment.snapshot.dka_episodes
    latest = f"Last{episodes[-1].event_date:%Y%m%d}" if episodes else ""
    possible = assessment.snapshot.possible_dka
    suffix = f"Possible{len(possible)}Last{possible[-1].event_date:%Y%m%d}" if possible else ""
    return f"dka{assessment.level.title()}Episodes{len(episodes)}{latest}{suffix}"


def _build_extension(assessment: Assessment) -> dict[str, object]:
    extension: dict[str, object] = {"status": assessment.status}
    if (dka := assessment.dka) and (model := assessment.model):
        extension |= {"risk": dka.risk, "risk_upper": dka.risk_upper, "lstm_risk": dka.lstm_risk, "tier": dka.tier}
        extension |= {"tier_name": display.get_displayed_tier(dka), "risk_interval": dka.risk_interval}
        extension["model"] = {"id": model.id, "trained_on": model.trained_on}
    return extension
