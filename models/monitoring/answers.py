"""The four answers of the first page, and its cautions, in plain words."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from models.formatting import format_count, format_full_date, join_words
from models.monitoring.accuracy import AdmissionAccuracy
from models.monitoring.activity import CONTACT_WINDOW_DAYS
from models.monitoring.control_charts import ControlChart
from models.monitoring.discontinuity import MIN_ADMITTED_COUNT, Cutoff
from models.monitoring.programme import HORIZON, JoinedProgramme
from models.monitoring.results import MonitoringResults
from models.reporting.formats import format_number, format_percent
from models.training.sample_size import GRACE_DAYS
from models.validation.resampling import Estimate, format_estimate, format_share_estimate

SOURCE_LABELS = {"lists": "Lists", "cards": "Cards shown", "silent_cards": "Cards in silent mode"}
CONFOUNDING_NOTICE = (
    "Contacted against not contacted is confounded: the team calls the children at most risk, and the families who"
    " answer differ from those who do not."
)
_MAX_CENSORED_SHARE = 0.1
_MAX_NAMED_COUNT = 3

AnswerTone = Literal["good", "unknown", "concern"]


class PlainAnswer(Struct, frozen=True):
    question: str
    tone: AnswerTone
    verdict: str
    findings: list[str]


def build_answers(results: MonitoringResults) -> dict[str, PlainAnswer]:
    return {
        "predict": PlainAnswer(
            "Did it predict?", *_judge_prediction(results), list(_iter_prediction_findings(results))
        ),
        "help": PlainAnswer("Did it help?", *_judge_effect(results), list(_iter_outreach_findings(results))),
        "fair": _answer_fairness(results),
        "drift": _answer_drift(results),
    }


def describe_cutoff(cutoff: Cutoff | None) -> str:
    if cutoff is None:
        return "the threshold"
    if cutoff.kind == "alert":
        return "the alert threshold"
    return f"rank {cutoff.rank}, {'the team’s capacity' if cutoff.kind == 'capacity' else 'where its contacts stop'}"


def format_difference(estimate: Estimate) -> str:
    """Return a difference in risk per 100 children, such as "3.0 fewer (95% interval 7.1 fewer to 1.2 more)"."""
    value, low, high = (
        "unknown" if limit is None else f"{abs(100 * limit):.1f} {'fewer' if limit < 0 else 'more'}"
        for limit in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} (95% interval {low} to {high})"


def iter_cautions(results: MonitoringResults, programme: JoinedProgramme) -> Iterator[str]:
    if (results.last_date - results.data_end).days > GRACE_DAYS:
        yield f"The export ends on {format_full_date(results.data_end)}, before the latest prediction. Use a newer one."
    if results.censored_share > _MAX_CENSORED_SHARE:
        yield (
            f"The outcome of {format_percent(results.censored_share)} of the predictions that are old enough is"
            " unknown, and they are left out. Check that the export includes children who have left the clinic."
        )
    if programme.lost_admission_patient_count:
        yield (
            "Some admissions that were known when a list or card was served are not in this export. The predictions"
            " before them are left out. If the records were not corrected, the export is incomplete and rates are too"
            " low: run t1d-cds check."
        )
    if count := sum((item.saved_date - item.as_of).days > GRACE_DAYS for item in programme.record.lists):
        yield (
            f"{format_count(count, 'list')} saved more than {GRACE_DAYS} days after the as-of date could not guide"
            " outreach then, and may overlap the model’s training data."
        )


def _judge_prediction(results: MonitoringResults) -> tuple[AnswerTone, str]:
    if (mature_date := results.first_date + HORIZON) > results.data_end:
        return "unknown", f"Too early to tell. The first outcomes need records up to {format_full_date(mature_date)}."
    auroc = results.accuracy[0].kinds[0].auroc
    if auroc is None or auroc.low is None or auroc.high is None:
        return "unknown", "Too few admissions to tell."
    if auroc.low > 0.5:
        return "good", "Yes. Children who were ranked higher were admitted more often."
    if auroc.high < 0.65:
        return "concern", "No. The order was little or no better than chance."
    return "unknown", "Not yet clear. With so few admissions, the result could be chance."


def _describe_reach(kind: AdmissionAccuracy) -> str:
    if not (kind.reach and kind.selected_share):
        return ""
    lead = f", a median of {kind.lead_days[1]:.0f} days ahead" if kind.lead_days else ""
    return (
        f"{format_share_estimate(kind.reach)} of those admitted were among the"
        f" {format_percent(kind.selected_share.value)} selected{lead}"
    )


def _iter_prediction_findings(results: MonitoringResults) -> Iterator[str]:
    source = results.accuracy[0]
    overall, *kinds = source.kinds
    if overall.auroc:
        reach = f" {text}." if (text := _describe_reach(overall)) else ""
        yield (
            f"{SOURCE_LABELS[source.source]} put a child who was admitted above one who was not"
            f" {format_percent(overall.auroc.value)} of the time (AUROC {format_estimate(overall.auroc)}; chance is"
            f" 0.50).{reach}"
        )
        for kind in kinds:
            parts = (f"AUROC {format_estimate(kind.auroc)}", _describe_reach(kind)) if kind.auroc else ()
            yield f"{kind.kind.capitalize()} admissions: {'; '.join(filter(None, parts)) or 'too few to tell'}."
    if ratio := overall.observed_over_expected:
        figures = f"(observed over expected {format_estimate(ratio)})"
        if ratio.high is not None and ratio.high < 1:
            yield (
                f"There were fewer admissions than predicted {figures}. Effective outreach looks like this, and so do"
                " missing records: do not recalibrate it away."
            )
        elif ratio.low is not None and ratio.low > 1:
            yield f"There were more admissions than predicted {figures}, so the risks shown were too low."
        else:
            yield f"The number of admissions is compatible with the risks shown {figures}."
    elif not source.has_risks:
        yield "Published risk factors set the order. They give no probability, so there is no calibration to check."
    if results.recent_share:
        yield (
            f"{format_percent(results.recent_share)} of predictions are younger than 180 days. They are censored, not"
            " counted as no admission."
        )


def _judge_effect(results: MonitoringResults) -> tuple[AnswerTone, str]:
    verdicts: dict[str, tuple[AnswerTone, str]] = {
        "no_lists": ("unknown", "Cannot tell. The estimate needs saved lists, and there are only cards."),
        "no_contacts": ("unknown", "Cannot tell. No contact that reached a family is recorded."),
        "too_few": ("unknown", "Too few data to tell."),
        "no_contact_jump": ("unknown", "Cannot tell. Children on both sides of the threshold had similar contact."),
        "inconclusive": ("unknown", "Not shown either way. That is not evidence that outreach has no effect."),
        "fewer": ("good", "Probably, for children near the threshold for contact."),
        "more": ("concern", "No sign of it. Children just above the threshold had more recorded admissions."),
    }
    return verdicts[results.threshold_effect.status]


def _iter_outreach_findings(results: MonitoringResults) -> Iterator[str]:
    activity, effect, trend = results.activity, results.threshold_effect, results.admissions
    if effect.risk_difference:
        yield (
            f"Per 100 children just above the threshold ({describe_cutoff(effect.cutoff)}), against those just below"
            f" it, {format_difference(effect.risk_difference)} were admitted within 180 days. This is not a trial, and"
            " says nothing of children far from the threshold."
        )
    elif effect.status == "too_few":
        yield (
            f"An estimate needs {MIN_ADMITTED_COUNT} admitted children near the threshold for contact, with 180 days"
            " of follow-up. A small clinic may need years."
        )
    if activity.attempt_count:
        text = (
            f"The team made {activity.attempt_count:,} attempts for {activity.patient_count:,} children,"
            f" {format_number(activity.attempts_per_week, 1)} a week."
        )
        if activity.reached_share:
            delay = (
                f", after a median of {format_count(int(days[1]), 'day')}" if (days := activity.days_to_reach) else ""
            )
            text += (
                f" It reached {format_percent(activity.reached_share.value)} of newly selected families within"
                f" {CONTACT_WINDOW_DAYS} days{delay}."
            )
        yield text
    if trend.rate_since and trend.chart:
        before = f", against {trend.rate_before.value:.1f} before" if trend.rate_before else ""
        has_signal = any(point.is_outside for point in trend.chart.points if point.last_date > trend.start_date)
        signal = "a change beyond" if has_signal else "no change beyond"
        yield (
            f"The clinic had {trend.rate_since.value:.1f} admissions per 100 patient-years since"
            f" {format_full_date(trend.start_date)}{before}. The control chart shows {signal} ordinary variation."
        )
    if activity.first_date:
        yield CONFOUNDING_NOTICE


def _answer_fairness(results: MonitoringResults) -> PlainAnswer:
    question = "Is it fair?"
    phrases = {"contacted": "of selected families were reached", "reach": "of admitted children had been selected"}
    tested = [item for item in results.subgroups if item.measure in phrases]
    findings = [
        f"{item.characteristic}, {item.name}: {format_percent(item.share.value)} {phrases[item.measure]}, against"
        f" {format_percent(item.other_share)} of the others."
        for item in tested
        if item.is_lower and item.share
    ]
    if findings:
        return PlainAnswer(question, "concern", "Some groups were served less well.", findings)
    if not tested:
        return PlainAnswer(question, "unknown", "Too few children to compare groups.", [])
    for measure, label in (("reach", "Reach of admissions"), ("contacted", "Contact")):
        names = list(dict.fromkeys(item.characteristic.lower() for item in tested if item.measure == measure))
        findings.append(f"{label} was compared by {join_words(names)}." if names else f"{label} could not be compared.")
    verdict = "No gap beyond chance was found, although small groups can hide one."
    return PlainAnswer(question, "good", verdict, [" ".join(findings)])


def _describe_latest_point(label: str, chart: ControlChart) -> str:
    point = chart.points[-1]
    return (
        f"{label} was {format_percent(point.value, 1)} up to {format_full_date(point.last_date)}, against"
        f" {format_percent(chart.centre, 1)} earlier: {'beyond' if point.is_outside else 'within'} ordinary variation."
    )


def _answer_drift(results: MonitoringResults) -> PlainAnswer:
    question, drift = "Has it drifted?", results.drift
    shifted = [shift.name for shift in drift.shifts if shift.size != "small"]
    fallen = [item.resource_type for item in drift.coverage if item.has_fallen]
    labelled_charts = (("The alert rate", results.alert_rate), ("The mean risk", results.mean_risk))
    charts = {label: chart for label, chart in labelled_charts if chart}
    findings = [" ".join(_describe_latest_point(label, chart) for label, chart in charts.items())] if charts else []
    if drift.shifts:
        names = (
            f"{', including' * (len(shifted) > _MAX_NAMED_COUNT)}: {'; '.join(shifted[:_MAX_NAMED_COUNT])}"
            if shifted
            else ""
        )
        findings.append(
            f"Of {len(drift.shifts)} inputs, {len(shifted) or 'none'} shifted between"
            f" {format_full_date(drift.baseline_date)} and {format_full_date(results.data_end)}{names}."
        )
    if fallen:
        findings.append(f"On the latest list, fewer children have {join_words(fallen)} records than on the first.")
    if shifted or fallen or any(chart.points[-1].is_outside for chart in charts.values()):
        return PlainAnswer(
            question, "concern", "Yes. Find out whether care, the children or the coding changed.", findings
        )
    if not findings:
        return PlainAnswer(question, "unknown", "Too few children to tell.", [])
    return PlainAnswer(question, "good", "No drift was found.", findings)
