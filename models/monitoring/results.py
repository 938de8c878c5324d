"""The results of monitoring, as report.json holds them."""

from collections.abc import Mapping
from datetime import date

from msgspec import Struct

from models.monitoring import control_charts
from models.monitoring.accuracy import (
    ListOutcome,
    SourceAccuracy,
    count_censored_patients,
    measure_sources,
    summarise_lists,
)
from models.monitoring.activity import OutreachActivity, measure_activity
from models.monitoring.discontinuity import ThresholdEffect, estimate_threshold_effect
from models.monitoring.fairness import SubgroupShare, audit_fairness
from models.monitoring.input_drift import InputDrift, measure_input_drift
from models.monitoring.programme import TOO_RECENT, CardCounts, JoinedProgramme
from models.validation.suppression import pool_counts


class MonitoringResults(Struct, frozen=True, kw_only=True):
    simulated_data: bool
    simulated_model: bool
    first_date: date  # of the predictions
    last_date: date
    data_end: date
    capacity: int
    first_admission_capacity: int
    patient_count: int | None  # with a prediction
    cards: CardCounts
    recent_share: float  # of predictions, censored because 180 days have not passed
    censored_share: float  # of the older predictions
    censored_patient_counts: dict[str, int | None]  # by reason
    lists: list[ListOutcome]
    accuracy: list[SourceAccuracy]
    activity: OutreachActivity
    admissions: control_charts.AdmissionTrend
    threshold_effect: ThresholdEffect
    subgroups: list[SubgroupShare]
    chart_model: str | None  # the latest model that gave risks; the next two charts show it alone
    mean_risk: control_charts.ControlChart | None
    alert_rate: control_charts.ControlChart | None
    drift: InputDrift


def analyse_programme(
    programme: JoinedProgramme,
    *,
    baseline_date: date,
    input_labels: Mapping[int, str],
    subgroup_labels: Mapping[str, str],
    seed: int,
    min_count: int,
) -> MonitoringResults:
    record, served = programme.record, programme.served
    control_charts.require_complete_admissions(programme.histories, programme.end)
    first_date, patient_count = served["as_of"].min().date(), served["patient"].nunique()
    activity, is_recent = measure_activity(programme, seed, min_count), served["outcome"] == TOO_RECENT
    # Lists cover the whole clinic, and cards only the charts that were opened, so a chart never mixes them.
    scored = served[served["risk"].notna()]
    scored = scored[scored["source"] == "lists"] if (scored["source"] == "lists").any() else scored
    chart_model = None if scored.empty else str(scored["model"].iloc[scored["as_of"].argmax()])
    scored = scored[scored["model"] == chart_model]
    return MonitoringResults(
        simulated_data=any(history.simulated for history in programme.histories),
        simulated_model=bool(record.simulated_models),
        first_date=first_date,
        last_date=served["as_of"].max().date(),
        data_end=programme.end,
        capacity=record.capacity,
        first_admission_capacity=record.first_admission_capacity,
        patient_count=patient_count if patient_count >= min_count else None,
        cards=record.cards,
        recent_share=round(float(is_recent.mean()), 3),
        censored_share=round(float((~served["is_labelled"] & ~is_recent).sum() / max((~is_recent).sum(), 1)), 2),
        censored_patient_counts=pool_counts(count_censored_patients(programme)),
        lists=summarise_lists(programme),
        accuracy=measure_sources(programme, seed, min_count),
        activity=activity,
        admissions=control_charts.measure_admission_trend(
            programme.histories, activity.first_date or first_date, programme.end, seed, min_count
        ),
        threshold_effect=estimate_threshold_effect(programme, seed),
        subgroups=audit_fairness(programme, subgroup_labels, seed, min_count),
        chart_model=chart_model,
        mean_risk=control_charts.build_mean_chart(scored, "risk", min_count),
        alert_rate=control_charts.build_mean_chart(scored, "is_alert", min_count),
        drift=measure_input_drift(programme, baseline_date, input_labels),
    )
