"""Plain text and JSON of the glycaemic profile, shared by the card, the patient page and the command line."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fhir_mapping.clinical.facts import Bound, Measurement
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from models.formatting import (
    capitalize_first,
    convert_hba1c,
    convert_hba1c_level,
    format_dated_hba1c,
    format_full_date,
    format_hba1c,
    format_hba1c_level,
    format_risk_interval,
    join_words,
)
from models.published import predictors
from models.published.classification import GroupAssignment, contradicts_measurements
from models.published.groups import RISK_CLASSES, STUDY_PATIENT_COUNT, PublishedGroup, RiskClass
from models.published.measured import MeasuredControl, compare_to_level
from models.published.predictors import POOR_CONTROL_PERCENT, QUESTIONS
from models.published.profile import EQUATION_PREDICTORS, GlycaemicProfile

DOI = "10.3390/math11204388"
_PREDICTOR_LABELS = {
    "income": "family income",
    "home_setting": "home setting",
    "maternal_education": "mother's education",
    "dka": "DKA history",
    "cholesterol": "cholesterol",
    "triglycerides": "triglycerides",
    "onset_hba1c": "HbA1c at onset",
    "onset_bmi": "BMI at onset",
    "duration": "date of onset",
}

_MIN_STUDY_DURATION_MONTHS = 6
_OVERWEIGHT_Z = 1


class Statement(NamedTuple):
    key: str  # measured, equation, tree, cluster, changeable, supplied, unknown or caution
    label: str
    text: str


def describe_source(unit: Hba1cUnit) -> str:
    return (
        f"The models come from {STUDY_PATIENT_COUNT} children at one hospital, and were tested only on them. "
        f"Poor control there is a mean HbA1c of {format_hba1c_level(POOR_CONTROL_PERCENT, unit)} or more. "
        "These are associations, not causes."
    )


def describe_latest_result(measured: MeasuredControl) -> str:
    """Compare the latest HbA1c with the target."""
    latest, unit = measured.latest, measured.unit
    if latest is None:
        return "No usable HbA1c result"
    result, target = (
        f"HbA1c {format_dated_hba1c(latest, unit)}",
        f"the {format_hba1c_level(measured.target, unit)} target",
    )
    if measured.latest_result_count > 1:  # so the figure is in no record of the chart
        result += f" (mean of {measured.latest_result_count} that day)"
    if measured.mean is None:
        timing = "before" if measured.predates_onset else "around"
        return f"{result}, {timing} diagnosis; no follow-up result yet to set against {target}"
    return (
        f"{result}, {_describe_comparison(convert_hba1c(latest, unit), latest.bound, measured.target, unit)} {target}"
    )


def format_headline(measured: MeasuredControl) -> str:
    mean = f"; mean {_format_mean(measured)} over {measured.result_count} results" if measured.result_count > 1 else ""
    return describe_latest_result(measured) + mean


def describe_recent_results(measured: MeasuredControl) -> str:
    """Return the results behind `measured.trend`, or "" if there are fewer than two."""
    if len(results := measured.recent_results) < 2:
        return ""
    *earlier, latest = (format_hba1c(result, measured.unit) for result in results)
    values = " → ".join([*(text.removesuffix(" mmol/mol") for text in earlier), latest])
    return f"{values} since {format_full_date(results[0].event_date)}"


def describe_mean(measured: MeasuredControl) -> str:
    """Return "" unless the mean covers several dates."""
    if measured.result_count < 2 or measured.since is None:
        return ""
    return f"{_format_mean(measured)} over {measured.result_count} results since {format_full_date(measured.since)}"


def summarize_profile(profile: GlycaemicProfile) -> str:
    """Return one sentence on the child's group in the study, or "" if no group is both known and consistent with it."""
    for assignment in (profile.tree, profile.cluster):
        if assignment.risk_class:
            poor_count = sum(group.poor for group in assignment.groups)
            group_size = sum(group.children for group in assignment.groups)
            cut_off = format_hba1c_level(POOR_CONTROL_PERCENT, profile.measured.unit)
            return (
                f"{poor_count} of {group_size} similar children in a study of {STUDY_PATIENT_COUNT}"
                f" had poor control (mean HbA1c {cut_off} or more)."
            )
    return ""


def build_measured_statement(measured: MeasuredControl) -> Statement:
    if measured.mean is None or measured.since is None or measured.latest is None:
        return Statement("measured", "Measured", "No follow-up HbA1c yet, so control cannot be judged.")
    unit = measured.unit
    if measured.result_count == 1:
        description = (
            "The one follow-up HbA1c" if measured.latest_result_count == 1 else "The mean of the one follow-up day"
        )
        subject, mean = (
            f"{description}, {format_hba1c(measured.latest, unit)}, is",
            convert_hba1c(measured.latest, unit),
        )
    else:
        subject = f"Mean HbA1c since {format_full_date(measured.since)} is {_format_mean(measured)}:"
        mean = convert_hba1c_level(measured.mean, unit)
    target, cut_off = (
        _describe_comparison(mean, measured.mean_bound, level, unit)
        for level in (measured.target, POOR_CONTROL_PERCENT)
    )
    return Statement(
        "measured",
        "Measured",
        f"{subject} {target} the {format_hba1c_level(measured.target, unit)} target, and "
        f"{cut_off} the study's {format_hba1c_level(POOR_CONTROL_PERCENT, unit)} cut-off for poor control.",
    )


def build_statements(profile: GlycaemicProfile) -> list[Statement]:
    """Return the non-empty statements in display order."""
    statements = [
        build_measured_statement(profile.measured),
        Statement("equation", "Study's equation", _describe_equation(profile)),
        Statement("tree", "Study's decision tree", _describe_assignment(profile.tree, "leaf", profile.measured)),
        Statement(
            "cluster", "Study's family groups", _describe_assignment(profile.cluster, "cluster", profile.measured)
        ),
        Statement("changeable", "Can be changed", _join_sentence(describe_modifiable_factors(profile))),
        Statement(
            "supplied",
            "Supplied by a clinician",
            _join_sentence([_describe_supplied(profile, name) for name in profile.supplied]),
        ),
        Statement("unknown", "Not known", _join_sentence([_PREDICTOR_LABELS[name] for name in profile.unknown], ", ")),
        Statement("caution", "Caution", _describe_caution(profile)),
    ]
    return [statement for statement in statements if statement.text]


def describe_modifiable_factors(profile: GlycaemicProfile) -> list[str]:
    modifiable = profile.modifiable_factors
    factors = [
        *_describe_lipid("cholesterol", modifiable.cholesterol, predictors.HIGH_CHOLESTEROL),
        *_describe_lipid("triglycerides", modifiable.triglycerides, predictors.HIGH_TRIGLYCERIDES),
    ]
    if modifiable.bmi and modifiable.bmi_z is not None and modifiable.bmi_z > _OVERWEIGHT_Z:
        factors.append(
            f"weight, with a BMI z-score of {modifiable.bmi_z:+.1f} on {format_full_date(modifiable.bmi.event_date)}"
        )
    if episodes := modifiable.dka_episodes:
        count = "1 admission," if len(episodes) == 1 else f"{len(episodes)} admissions, most recently"
        factors.append(f"further DKA, after {count} on {format_full_date(episodes[-1].event_date)}")
    return factors


def serialize_profile(profile: GlycaemicProfile) -> dict[str, Any]:
    measured = profile.measured
    latest = measured.latest
    return {
        "summary": format_headline(measured),
        "target": measured.target,
        "latest_hba1c": latest
        and {"date": latest.event_date.isoformat(), "percent": latest.value, "bound": latest.bound},
        "mean_hba1c": measured.mean,
        "follow_up_results": measured.result_count,
        "poor_control": measured.poor_control,
        "poor_control_probability": list(profile.probability) if profile.probability else None,
        "tree": _serialize_assignment(profile.tree),
        "cluster": _serialize_assignment(profile.cluster),
        "changeable": describe_modifiable_factors(profile),
        "answers": profile.answers,
        "supplied": list(profile.supplied),
        "unknown": list(profile.unknown),
        "text": {statement.key: statement.text for statement in build_statements(profile)},
        "doi": DOI,
    }


def _serialize_assignment(assignment: GroupAssignment) -> dict[str, Any]:
    return {
        "class": assignment.risk_class,
        "withheld": assignment.withheld,
        "groups": [] if assignment.withheld else [{**g._asdict(), "path": list(g.path)} for g in assignment.groups],
        "depends_on": list(assignment.open_predictors),
        "settled_by": list(assignment.settled_by),
    }


def _describe_equation(profile: GlycaemicProfile) -> str:
    if profile.probability is None:
        if not profile.modifiable_factors.dka_episodes:
            cause = (
                f"the chart shows {profile.possible_dka}" if profile.possible_dka else "the DKA history is not known"
            )
            return f"No figure, because {cause}."
        return "No figure after DKA, as it would claim certainty: 15 of 15 such children in the study had poor control."
    lowest, highest = profile.probability
    unknown = [_PREDICTOR_LABELS[name] for name in EQUATION_PREDICTORS if name in profile.unknown]
    if unknown and lowest < 1 / 3 and highest >= 2 / 3:  # the range spans every class
        return f"No useful figure without {join_words(unknown)}."
    text = f"Chance of poor control {format_risk_interval(profile.probability)}"
    if unknown:
        text += f", depending on {join_words(unknown)}"
    expected: RiskClass = "low" if highest < 1 / 3 else "high" if lowest >= 2 / 3 else "moderate"
    return f"{text}." + (
        " The measured HbA1c says otherwise." if contradicts_measurements(profile.measured, expected) else ""
    )


def _describe_assignment(assignment: GroupAssignment, noun: str, measured: MeasuredControl) -> str:
    groups = assignment.groups
    if assignment.withheld:
        return "Class withheld, because the measured HbA1c contradicts it."
    if not groups:
        return "None: this child is unlike all four of the study's groups."
    if assignment.risk_class:
        paths = ", or ".join(_describe_group(group, measured.unit) for group in groups)
        return f"{assignment.risk_class.capitalize()} risk of poor control. {capitalize_first(paths)}."
    if assignment.settled_by:
        needed = join_words([_PREDICTOR_LABELS[name] for name in assignment.settled_by], "or")
    else:
        needed = join_words([_PREDICTOR_LABELS[name] for name in assignment.open_predictors])
    path = _describe_shared_path(groups, measured.unit) if noun == "leaf" else ""
    classes = _describe_possible_classes(assignment, measured)
    return f"Not settled: could be {classes}. Knowing {needed} would settle it.{path}"


def _describe_possible_classes(assignment: GroupAssignment, measured: MeasuredControl) -> str:
    classes = list(dict.fromkeys(group.risk_class for group in assignment.groups))
    if len(classes) == len(RISK_CLASSES):
        return "any class"
    options = []
    for name in classes:
        groups = [group for group in assignment.groups if group.risk_class == name]
        counts = f"{sum(g.poor for g in groups)} of {sum(g.children for g in groups)} such children had poor control"
        options.append(
            f"{name} risk ({'against the measured HbA1c' if contradicts_measurements(measured, name) else counts})"
        )
    return join_words(options + ["none of the study's groups"] * assignment.may_fit_none, "or")


def _describe_group(group: PublishedGroup, unit: Hba1cUnit) -> str:
    counts = f"{group.poor} of {group.children} such children in a study of {STUDY_PATIENT_COUNT}"
    return f"{_describe_criteria(group.path, unit)}: {counts} had poor control"


def _describe_criteria(criteria: Sequence[str], unit: Hba1cUnit) -> str:
    """Join with "and": an arrow between criteria would be read as cause and effect."""
    cut_off = format_hba1c_level(POOR_CONTROL_PERCENT, unit)
    return join_words([text.replace(f"{POOR_CONTROL_PERCENT}%", cut_off) for text in criteria])


def _describe_shared_path(groups: tuple[PublishedGroup, ...], unit: Hba1cUnit) -> str:
    steps = [step for step in groups[0].path if all(step in group.path for group in groups)]
    return f" Known so far: {_describe_criteria(steps, unit)}." if steps else ""


def _describe_supplied(profile: GlycaemicProfile, name: str) -> str:
    answer = profile.answers.get(name)
    return _PREDICTOR_LABELS[name] + (f": {QUESTIONS[name].choices[answer].lower()}" if answer else "")


def _describe_caution(profile: GlycaemicProfile) -> str:
    if profile.seen_from:
        start_date = format_full_date(profile.seen_from)
        return f"The history is seen only from {start_date}; onset and any DKA before then are not known."
    if profile.duration_months is not None and profile.duration_months < _MIN_STUDY_DURATION_MONTHS:
        months = _MIN_STUDY_DURATION_MONTHS
        return f"Every child in the study had had diabetes for {months} months or more; this child has not."
    return ""


def _describe_lipid(name: str, result: Measurement | None, cut_off: int) -> list[str]:
    if result is None or not predictors.is_at_least(result, cut_off):
        return []
    return [f"{name} {result.bound or ''}{result.value:.0f} mg/dL on {format_full_date(result.event_date)}"]


def _format_mean(measured: MeasuredControl) -> str:
    return format_hba1c_level(measured.mean or 0, measured.unit, measured.mean_bound)


def _describe_comparison(number: float, bound: Bound, level_percent: float, unit: Hba1cUnit) -> str:
    """Compare the numbers as they are displayed in `unit`."""
    return compare_to_level(number, bound, convert_hba1c_level(level_percent, unit)) or "possibly on either side of"


def _join_sentence(parts: list[str], separator: str = "; ") -> str:
    text = separator.join(parts)
    return text and f"{capitalize_first(text)}."
