"""Driver text for CGM summaries, gaps in care and a site's own features."""

from collections.abc import Callable, Sequence
from functools import partial

from fhir_mapping.clinical.facts import Fact, InsurancePeriod
from fhir_mapping.clinical.timeline import PatientSnapshot
from fhir_mapping.terminology.local_inputs import LocalFeature
from models import formatting
from models.assessment.driver_text import DriverText, describe_latest_date, format_date_suffix
from models.features import care_gaps, context, supplied
from models.features.cgm import get_cgm_trend

#: By concept, the metric and its name. Both lower the risk as they rise.
CGM_TRENDS = {"cgm_wear": ("wear", "CGM wear"), "time_in_range": ("time_in_range", "time in range")}
_MIN_STATED_CHANGE = 5  # percentage points


def describe_cgm_trend(snapshot: PatientSnapshot, concept: str, shap: float) -> DriverText | None:
    """State the change only if it acts in the direction of `shap`. Otherwise the earlier level is what counted."""
    metric, name = CGM_TRENDS[concept]
    if not (trend := get_cgm_trend(snapshot, metric)):
        return None
    value = f"{trend.level:.0f}%{format_date_suffix(trend.latest, snapshot)}"
    if (change := trend.change) and abs(change) >= _MIN_STATED_CHANGE:
        if change * shap < 0:
            value += f", {'up' if change > 0 else 'down'} from {trend.baseline:.0f}%"
        elif abs(trend.mean - trend.level) >= 2 * _MIN_STATED_CHANGE:
            value += f" (six-month mean {trend.mean:.0f}%)"
    return DriverText(value, f"{name} {value}", trend.results)


def describe_local_feature(snapshot: PatientSnapshot, feature: LocalFeature) -> DriverText:
    fact = context.get_local_value(snapshot, feature)
    assert fact
    value = fact.text + format_date_suffix(fact, snapshot)
    return DriverText(value, f"{feature.label}: {value}", [fact])


def _describe_cgm_levels(templates: dict[str, str], snapshot: PatientSnapshot) -> DriverText:
    trends = {template: trend for metric, template in templates.items() if (trend := get_cgm_trend(snapshot, metric))}
    results = [trend.latest for trend in trends.values()]
    text = ", ".join(template.format(trend.level) for template, trend in list(trends.items())[:2])
    text += format_date_suffix(results[0], snapshot)
    return DriverText(text, text, results[:2])


def _describe_count(facts: Sequence[Fact], noun: str, snapshot: PatientSnapshot, suffix: str = "") -> DriverText:
    if not facts:
        return DriverText("none on record in the past year", f"no {noun}{suffix} on record in the past year")
    is_supplied = facts[-1].source == supplied.SOURCE
    period = "in the past year" + (" (supplied)" if is_supplied else f", {describe_latest_date(facts, snapshot)}")
    return DriverText(f"{len(facts)} {period}", f"{formatting.format_count(len(facts), noun)}{suffix} {period}", facts)


def _describe_missed_appointments(snapshot: PatientSnapshot) -> DriverText:
    missed = context.filter_past_year(care_gaps.list_missed_visits(snapshot), snapshot)
    if care_gaps.has_missed_count(snapshot):
        return _describe_count(missed, "missed appointment", snapshot)
    if missed:
        return _describe_count(missed, "no-show encounter", snapshot)
    text = "no no-show encounter; appointments not read"
    return DriverText(text, text)


def _describe_cancellations(snapshot: PatientSnapshot) -> DriverText:
    return _describe_count(care_gaps.list_cancellations(snapshot), "cancelled appointment", snapshot)


def _describe_ketones(snapshot: PatientSnapshot) -> DriverText:
    return _describe_count(context.get_raised_ketones(snapshot), "raised ketone result", snapshot)


def _describe_hyperglycaemia(snapshot: PatientSnapshot) -> DriverText:
    visits = context.get_hyperglycaemia_visits(snapshot)
    return _describe_count(visits, "hospital attendance", snapshot, " for hyperglycaemia")


def _describe_device_gap(concept: str, name: str, snapshot: PatientSnapshot) -> DriverText:
    if not (gap := care_gaps.find_device_gap(snapshot, concept)):
        return DriverText("none on record", f"no {name} interruption on record")
    text = care_gaps.describe_device_gap(concept, gap, snapshot.as_of)
    return DriverText(text, text, [gap.evidence])


def _describe_insulin_order(snapshot: PatientSnapshot) -> DriverText | None:
    if not (last_order := care_gaps.get_last_insulin_order(snapshot)):
        return None
    order, end_date = last_order
    if not care_gaps.is_insulin_lapsed(snapshot):
        value = f"last written{format_date_suffix(order, snapshot)}"
    elif order.end_date:
        value = f"ended on {formatting.format_date(end_date, snapshot.as_of)}, no renewal on record"
    else:
        value = f"last written{format_date_suffix(order, snapshot)}, no renewal on record"
    return DriverText(value, f"insulin prescription {value}", [order])


def _format_kind(period: InsurancePeriod) -> str:
    return period.kind.replace("_", "-")


def _describe_insurance_change(snapshot: PatientSnapshot) -> DriverText:
    if (lost := care_gaps.find_insurance_loss(snapshot)) and lost.end_date:
        text = f"{lost.kind} insurance ended on {formatting.format_date(lost.end_date, snapshot.as_of)}"
        return DriverText(text, text, [lost])
    if change := care_gaps.find_insurance_change(snapshot):
        previous, current = change
        value = f"from {_format_kind(previous)} to {_format_kind(current)}{format_date_suffix(current, snapshot)}"
        return DriverText(value, f"insurance changed {value}", change)
    return DriverText("none in the past year", "no change of insurance in the past year")


DESCRIBERS: dict[str, Callable[[PatientSnapshot], DriverText | None]] = {
    "cgm_highs": partial(
        _describe_cgm_levels,
        {
            "time_very_high": "glucose very high {:.0f}% of the time",
            "cgm_glucose": "mean glucose {:.0f} mg/dL",
            "gmi": "GMI {:.1f}%",
        },
    ),
    "cgm_lows": partial(_describe_cgm_levels, {"time_below_range": "glucose low {:.1f}% of the time"}),
    "cgm_variation": partial(_describe_cgm_levels, {"cgm_variation": "glucose variability (CV) {:.0f}%"}),
    "missed_appointments": _describe_missed_appointments,
    "cancellations": _describe_cancellations,
    "pump_stopped": partial(_describe_device_gap, "pump", "pump"),
    "cgm_stopped": partial(_describe_device_gap, "cgm", "CGM"),
    "insulin_lapsed": _describe_insulin_order,
    "ketones": _describe_ketones,
    "hyperglycaemia": _describe_hyperglycaemia,
    "insurance_change": _describe_insurance_change,
}
