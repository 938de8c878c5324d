"""Format an assessment for the `assess` command."""

import json
from collections.abc import Iterator

from cds_service.cli.terminal import format_fields
from cds_service.workflows.safe_output import escape_control_characters
from models import formatting
from models.assessment import display
from models.assessment.results import Assessment, DkaRisk
from models.published import profile_text
from models.published.profile import build_glycaemic_profile

LabelledValues = tuple[str, list[str]]

_MAX_DRIVER_COUNT, _MAX_EXCLUDED_COUNT = 5, 10


def format_json_line(assessment: Assessment, target: float) -> str:
    result = assessment.to_json()
    if assessment.status == "assessed":
        result["glycaemic_control"] = profile_text.serialize_profile(
            build_glycaemic_profile(assessment.snapshot, target=target)
        )
    return json.dumps(result, allow_nan=False) + "\n"


def format_assessment(assessment: Assessment, target: float) -> str:
    status = assessment.status.replace("_", " ")
    heading = f"Patient {assessment.patient}, as of {assessment.as_of}: {status}"
    if assessment.reason:
        heading += f" ({assessment.reason})"
    rows = [
        *_build_risk_fields(assessment),
        ("Care flags", [flag.text for flag in assessment.care_flags]),
        *_build_chart_fields(assessment),
        *_build_published_fields(assessment, target),
        *_build_data_quality_fields(assessment),
    ]
    return "\n".join([escape_control_characters(heading), *format_fields(rows)]) + "\n"


def _build_risk_fields(assessment: Assessment) -> Iterator[LabelledValues]:
    dka, model = assessment.dka, assessment.model
    if dka is None or model is None:
        if assessment.status == "assessed" and model is None:
            yield "DKA risk", ["none without a model (--model)"]
        if factors := assessment.risk_factors:
            yield "Risk factors", list(factors.reasons)
            yield "Registry rate", [display.describe_group_rate(factors.group_rate), "not this child's probability"]
        return
    average = formatting.format_risk(dka.clinic_average)
    risk = f"{formatting.format_risk(dka.risk)} in {dka.horizon_days} days (clinic average {average})"
    yield "DKA risk", [f"{risk}, from a simulated model: not for clinical use" if assessment.simulated else risk]
    yield "95% interval", [formatting.format_risk_interval(dka.risk_interval)]
    if dka.risk_upper is not None:
        yield "Upper risk", [formatting.describe_upper_risk(dka.risk_upper, assessment.snapshot)]
    yield "Tier", [display.get_displayed_tier(dka) or "not given, because of the possible DKA"]
    yield "First admission", list(filter(None, [display.describe_model_priority(assessment)]))
    if dka.lstm_risk is not None:
        yield (
            "Second opinion",
            [formatting.format_risk(dka.lstm_risk) + (", so the models disagree" * dka.models_disagree)],
        )
    yield "Drivers (log-odds)", _format_drivers(dka)
    yield "Model", [model.id]


def _format_drivers(dka: DkaRisk) -> list[str]:
    drivers = [driver for driver in dka.drivers if driver.found][:_MAX_DRIVER_COUNT]
    return [f"{driver.shap:+.2f}  {driver.label}: {driver.value}" for driver in drivers]


def _build_chart_fields(assessment: Assessment) -> Iterator[LabelledValues]:
    if assessment.status == "not_eligible":
        return
    snapshot = assessment.snapshot
    if onset := snapshot.onset:
        confirmed = f"{onset.event_date}{', with DKA' * bool(snapshot.onset_dka)}"
        yield "Onset", [confirmed if onset.confirmed else f"not confirmed; the history is seen from {onset.event_date}"]
    episode_dates = ", ".join(str(episode.event_date) for episode in snapshot.dka_episodes)
    label = "confirmed: " if snapshot.possible_dka else ""
    yield "DKA", [formatting.describe_episodes(snapshot) + (f" ({label}{episode_dates})" if episode_dates else "")]
    yield "Possible DKA", [f"{episode.event_date} ({', '.join(episode.sources)})" for episode in snapshot.possible_dka]
    yield "Latest", [formatting.describe_latest_hba1c(snapshot)]
    yield "CGM", display.describe_cgm_trends(snapshot)


def _build_published_fields(assessment: Assessment, target: float) -> Iterator[LabelledValues]:
    if assessment.published:
        yield "Published tier rule", [assessment.published.dka_tier.text]
        statements = profile_text.build_statements(build_glycaemic_profile(assessment.snapshot, target=target))
        yield "Glycaemic control", [f"{statement.label}: {statement.text}" for statement in statements]


def _build_data_quality_fields(assessment: Assessment) -> Iterator[LabelledValues]:
    yield "Not found", [", ".join(assessment.missing)] if assessment.missing else []
    yield "Not read", list(filter(None, [", ".join(display.list_unread_labels(assessment.snapshot))]))
    yield "Cautions", list(assessment.flags)
    exclusions = [f"{record.source}: {record.reason}" for record in assessment.snapshot.excluded_records]
    omitted_count = len(exclusions) - _MAX_EXCLUDED_COUNT
    yield (
        "Excluded",
        [*exclusions[-_MAX_EXCLUDED_COUNT:], f"and {omitted_count} more, which --json lists"]
        if omitted_count > 0
        else exclusions,
    )
