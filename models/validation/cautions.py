"""The report's cautions, as sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from models.reporting.formats import format_integer, format_percent
from models.validation.groups import AGE, EARLIER_DKA, YEAR
from models.validation.input_comparison import InputComparison
from models.validation.performance import SERVED_MODEL, ValidationSplit
from models.validation.resampling import Estimate, format_estimate, format_share_estimate
from models.validation.results import ValidationResults
from models.validation.subgroups import Subgroup
from models.validation.summary import CALIBRATION_CONTEXTS, get_calibration_split
from models.validation.suppression import MIN_CELL_SIZE

# The acceptable range of the observed/expected ratio and the calibration slope.
_CALIBRATION_RANGE = (0.8, 1.25)
_AUROC_MARGIN = 0.05
# The conventional minimum number of events for a precise validation.
_MIN_PRECISE_EVENT_COUNT = 100
_MAX_EXCLUDED_SHARE = 0.3
_MAX_NAME_COUNT = 4
_CHECK_ADVICE = "Run t1d-cds check to look for changed codes."


def list_cautions(results: ValidationResults) -> list[str]:
    return [
        *iter_input_cautions(results),
        *_iter_model_cautions(results),
        *describe_alert_reach(results),
        *_iter_subgroup_cautions(results),
        *iter_exclusion_cautions(results.cohort.exclusions, results.cohort.counts.children),
        *_iter_data_cautions(results),
    ]


def find_miscalibration(ratio: Estimate | None) -> Literal["low", "high"] | None:
    """Return whether risks are clearly too low or too high, given observed over expected admissions."""
    if ratio and ratio.low is not None and ratio.low > 1 and ratio.value > _CALIBRATION_RANGE[1]:
        return "low"
    if ratio and ratio.high is not None and ratio.high < 1 and ratio.value < _CALIBRATION_RANGE[0]:
        return "high"
    return None


def describe_alert_reach(results: ValidationResults) -> list[str]:
    """Return a sentence on first and repeat admissions, and one on the age groups."""
    reach = [
        f"{format_share_estimate(group.recall)} of {kind} admissions"
        for kind, group in results.admissions.items()
        if group.recall
    ]
    sentences = [f"An alert came before {' and '.join(reach)}."] if reach else []
    if unmeasured := [kind for kind, group in results.admissions.items() if not group.recall]:
        sentences.append(
            f"The share of {' and of '.join(unmeasured)} admissions that alerts reach is not known: there were too few."
        )
    if ages := [f"{format_share_estimate(g.recall)} at {g.name.lower()}" for g in results.subgroups[AGE] if g.recall]:
        return [*sentences, f"By age, the share of admissions that alerts reached was {'; '.join(ages)}."]
    return [*sentences, "The share of admissions that alerts reach at each age is not known: there were too few."]


def _iter_model_cautions(results: ValidationResults) -> Iterator[str]:
    if failure := results.failures.get("lstm"):
        action = "Do not rely on it." if results.kind == "evaluation" else "Cards and pages leave it out."
        yield f"{failure[0].upper()}{failure[1:]}. {action}"
    difference = results.primary_split.models["logistic"].auroc_behind_served
    if difference and difference.high is not None and difference.high < 0:
        yield "A three-factor logistic model, fitted to these records, ranked children better than this model did."
    if (later := results.splits.get("later")) and later.withheld:
        yield f"Temporal validation was not possible. {later.withheld}"
    if later and (gain := later.vocabulary_gain) and gain.high is not None and gain.high < 0:
        yield f"In temporal validation, the learned vocabulary lowered the LSTM's AUROC ({format_estimate(gain, 3)})."
    if results.kind == "training" or (results.kind == "evaluation" and SERVED_MODEL not in results.failures):
        yield from _iter_split_cautions(results, get_calibration_split(results), CALIBRATION_CONTEXTS[results.kind])
        if "latest_year" in results.splits:
            yield from _iter_split_cautions(results, results.splits["latest_year"], "In the latest year")
    before = get_calibration_split(results).models.get(SERVED_MODEL)
    if results.kind == "recalibration" and before and find_miscalibration(before.observed_over_expected) == "high":
        yield (
            "Recalibration lowered the risks. If the team was already contacting high-risk children, that removes "
            "the effect of outreach from them: keep the earlier pack instead."
        )
    if results.outreach_start:
        yield (
            f"Outreach is recorded from {results.outreach_start}. Admissions that it prevented are not in these "
            "records, so the children who were contacted look safer than they would be without it."
        )


def _iter_split_cautions(results: ValidationResults, split: ValidationSplit, context: str) -> Iterator[str]:
    if not (served := split.models.get(SERVED_MODEL)):
        return
    if (ratio := served.observed_over_expected) and (direction := find_miscalibration(ratio)):
        advice = _get_calibration_advice(results, direction)
        yield f"{context}, risks were too {direction} (observed over expected {format_estimate(ratio)}). {advice}"
    if (slope := served.calibration_slope) and find_miscalibration(slope):
        spread = "extreme" if slope.value < 1 else "moderate"
        yield f"{context}, risks were too {spread} (calibration slope {format_estimate(slope)})."
    if (auroc := served.auroc) and auroc.low is not None and auroc.low <= 0.5:
        yield f"{context}, the ranking could not be distinguished from chance (AUROC {format_estimate(auroc)})."


def _get_calibration_advice(results: ValidationResults, direction: Literal["low", "high"]) -> str:
    if direction == "high" and results.outreach_start:
        return (
            "Outreach was running, and effective outreach looks like over-prediction. Do not lower the risks for it; "
            "t1d-cds monitor assesses the programme."
        )
    if direction == "high":
        return (
            "Effective outreach looks like this, and so do admissions missing from the records. Do not lower the "
            "risks unless you know that neither is the cause."
        )
    if results.kind == "training":
        return "The pack itself has learned from those dates too, but evaluate it as soon as there are newer records."
    return "t1d-cds evaluate --recalibrate can correct that."


def find_underserved_groups(groups: Sequence[Subgroup]) -> Iterator[tuple[str, float, str, float]]:
    """Yield the name and recall of each group that alerts clearly reach less often, and those of the other group."""
    recalls = [(group.name, group.recall) for group in groups if group.recall]
    for name, recall in recalls:
        best_name, best = max(recalls, key=lambda item: item[1].low or 0)
        if recall.high is not None and recall.high < (best.low or 0):
            yield name, recall.value, best_name, best.value


def _iter_subgroup_cautions(results: ValidationResults) -> Iterator[str]:
    overall = results.overall.auroc
    # Overall miscalibration is reported once, not per subgroup.
    is_calibrated = not find_miscalibration(results.overall.observed_over_expected)
    for characteristic, groups in results.subgroups.items():
        for group in groups:
            label, ratio = f"{characteristic} “{group.name}”", group.observed_over_expected
            if is_calibrated and ratio and (direction := find_miscalibration(ratio)):
                yield f"{label}: risks were too {direction} (observed over expected {format_estimate(ratio)})."
            # AUROC is always lower within a level of the strongest predictor.
            auroc = None if characteristic == EARLIER_DKA else group.auroc
            if overall and auroc and auroc.high is not None and auroc.high < overall.value - _AUROC_MARGIN:
                yield f"{label}: discrimination was below the overall value (AUROC {format_estimate(auroc)})."
        if characteristic not in (AGE, EARLIER_DKA, YEAR):
            for name, recall, best_name, best_recall in find_underserved_groups(groups):
                yield (
                    f"{characteristic} “{name}”: an alert came before {format_percent(recall)} of admissions, "
                    f"against {format_percent(best_recall)} for “{best_name}”."
                )
    if hidden := list_uncompared_characteristics(results):
        yield f"Results could not be compared by {', '.join(hidden)}: there were not two groups large enough to show."


def list_uncompared_characteristics(results: ValidationResults) -> list[str]:
    return [name.lower() for name, groups in results.subgroups.items() if not (groups or name in (EARLIER_DKA, YEAR))]


def _format_patient_count(number: int | None) -> str:
    return f"{'A few' if number is None else format_integer(number)} children"


def _iter_data_cautions(results: ValidationResults) -> Iterator[str]:
    if (admitted := results.cohort.counts.children_with_event) < _MIN_PRECISE_EVENT_COUNT:
        count_text = f"Fewer than {MIN_CELL_SIZE}" if admitted < MIN_CELL_SIZE else f"Only {admitted}"
        yield f"{count_text} children had an admission, so rely on the confidence intervals."
    lstm = results.lstm_inputs
    if results.codes is None and lstm.absent > lstm.learned / 2:
        yield (
            f"These records lack {lstm.absent} of the {lstm.learned} codes, answers and words that the LSTM learned. "
            "Unless the sample is small, they are coded differently from the training records."
        )
    if (uncertain_count := results.cohort.uncertain_count) != 0:
        yield (
            f"{_format_patient_count(uncertain_count)} have a DKA code that may or may not be an admission. "
            "The 180 days before it are excluded, so true risks may be higher. t1d-cds check shows what to map."
        )
    if (undated := results.cohort.undated_insurance) != 0:
        yield (
            f"{_format_patient_count(undated)} have insurance with no dates. It counts "
            "throughout, so their earlier assessments may use insurance that began later."
        )


def iter_exclusion_cautions(exclusions: Mapping[str, int | None], included_count: int) -> Iterator[str]:
    for reason, count in exclusions.items():
        if count and count > _MAX_EXCLUDED_SHARE * (count + included_count):
            yield (
                f"{format_integer(count)} patients were excluded for one reason: {reason}. "
                "If you do not expect so many, run t1d-cds check."
            )


def iter_input_cautions(inputs: InputComparison) -> Iterator[str]:
    if recent := [shift.name for shift in inputs.recent_drift if shift.size == "large"]:
        yield f"Some inputs changed greatly after {inputs.recent_drift_since}: {_join_names(recent)}. {_CHECK_ADVICE}"
    if shifted := [shift.name for shift in inputs.drift or [] if shift.size == "large"]:
        yield f"Some inputs differ greatly from those in training: {_join_names(shifted)}."
    if lost := list_lost_inputs(inputs):
        yield f"The risk uses inputs that no child in these records has: {_join_names(lost)}. {_CHECK_ADVICE}"
    if inputs.absent_types:
        yield f"The model reads {' and '.join(inputs.absent_types)}, and these records hold none that it can use."
    if (codes := inputs.codes) and codes.is_coded_differently:
        examples = _join_names([code.label for code in codes.absent[:2]])
        yield (
            f"These records are coded differently from the training records: no child has {len(codes.absent)} of "
            f"their {codes.expected_count} common codes, such as {examples}. "
            "Add the [mapping] that t1d-cds check offers, or train again on the source that the service reads."
        )
    if codes and codes.new:
        yield f"Some common codes were rare or absent in training: {_join_names([code.label for code in codes.new])}."


def list_lost_inputs(inputs: InputComparison) -> list[str]:
    """Return the inputs of the risk that the training records had, and these lack."""
    if inputs.drift is None:
        return inputs.missing_inputs
    return [shift.name for shift in inputs.drift if shift.is_absent and shift.drives_risk]


def _join_names(names: Sequence[str]) -> str:
    more = f", and {len(names) - _MAX_NAME_COUNT} more" if len(names) > _MAX_NAME_COUNT else ""
    return f"{'; '.join(names[:_MAX_NAME_COUNT])}{more}"
