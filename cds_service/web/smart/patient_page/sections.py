"""Build the template context of the patient page."""

from datetime import timedelta
from typing import Any

from cds_service.web.smart.patient_page import evidence, plots, waterfall
from cds_service.web.smart.patient_page.form_state import FormState
from cds_service.web.smart.patient_page.what_if import evaluate_what_if
from fhir_mapping.clinical.timeline import Timeline
from models import formatting
from models.assessment import details, display
from models.assessment.results import Assessment
from models.features.model_inputs import list_dka_stay_results
from models.features.periods import PERIOD_DAYS
from models.inference.pack import Pack
from models.published import dka_tier, profile_text
from models.published.measured import compute_measured_control
from models.published.profile import build_glycaemic_profile

_MAX_PAST_QUARTERS = 12

_TEMPLATE_HELPERS = {
    "formatting": formatting,
    "display": display,
    "describe_effect": waterfall.describe_effect,
    "evidence": evidence,
}


def build_page_context(
    timeline: Timeline, assessment: Assessment, pack: Pack | None, target: float, state: FormState
) -> dict[str, Any]:
    snapshot = assessment.snapshot
    page_context = {
        **_TEMPLATE_HELPERS,
        "assessment": assessment,
        "snapshot": snapshot,
        "dka": assessment.dka,
        "pack": pack,
    }
    if assessment.status == "not_eligible":
        return page_context
    page_context |= {
        "target": target,
        "dka_stay_results": list_dka_stay_results(snapshot) if assessment.dka else [],
        "cgm_chart": plots.plot_cgm(snapshot),
        "hba1c_chart": plots.plot_hba1c(snapshot, target),
        "what_if": evaluate_what_if(assessment, pack, target, state),
        "glycaemic": _build_glycaemic_section(assessment, target),
        "tier_doi": dka_tier.DOI,
        "lstm": None,
    }
    if pack and assessment.dka:
        quarters = [*_assess_past_quarters(timeline, assessment, pack), assessment]
        page_context |= {
            "drivers": waterfall.build_waterfall(assessment.dka.baseline_log_odds, assessment.dka.drivers),
            "quarters": quarters,
            "quarters_chart": plots.plot_past_risk(quarters, pack.alert_threshold),
            "lstm": _build_lstm_section(assessment, pack) if assessment.dka.lstm_risk is not None else None,
        }
    return page_context


def _assess_past_quarters(timeline: Timeline, assessment: Assessment, pack: Pack) -> list[Assessment]:
    snapshot = assessment.snapshot
    quarter_count = (
        min(_MAX_PAST_QUARTERS, (snapshot.as_of - snapshot.onset.event_date).days // PERIOD_DAYS)
        if snapshot.onset
        else 0
    )
    return (
        details.assess_past_quarters(
            timeline, snapshot.as_of - timedelta(PERIOD_DAYS), pack, quarter_count - 1, assessment.options
        )
        if quarter_count > 0
        else []
    )


def _build_lstm_section(assessment: Assessment, pack: Pack) -> dict[str, Any]:
    curve, explanation = details.compute_lstm_curve(assessment, pack), details.explain_lstm_risk(assessment, pack)
    return {
        "curve": dict(curve),
        "chart": plots.plot_cumulative_risk(curve),
        "groups": waterfall.build_waterfall(explanation.baseline_log_odds, explanation.groups),
    }


def _build_glycaemic_section(assessment: Assessment, target: float) -> dict[str, Any]:
    measured = compute_measured_control(assessment.snapshot, target)
    profile = build_glycaemic_profile(assessment.snapshot, target=target) if assessment.status == "assessed" else None
    statements = profile_text.build_statements(profile) if profile else []
    recent_results = profile_text.describe_recent_results(measured)
    overview = {
        "Trend": f"{measured.trend.capitalize()}: {recent_results}" if measured.trend else recent_results,
        "Mean": profile_text.describe_mean(measured),
        **{statement.label: statement.text for statement in statements if statement.key == "changeable"},
        "Published profile": profile_text.summarize_profile(profile) if profile else "",
    }
    return {
        "headline": profile_text.describe_latest_result(measured),
        "overview": [profile_text.Statement("overview", label, text) for label, text in overview.items() if text],
        "statements": [statement for statement in statements if statement.key != "changeable"],
        "source": profile_text.describe_source(measured.unit),
        "doi": profile_text.DOI,
    }
