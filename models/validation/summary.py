"""The report's verdict and findings, as sentences."""

from collections.abc import Iterator
from typing import Literal

from models.reporting.formats import format_percent
from models.validation.acceptance import is_inconclusive
from models.validation.performance import SERVED_MODEL, TOP_SHARE, ValidationSplit
from models.validation.resampling import Estimate, format_estimate
from models.validation.results import ValidationResults

Ranking = Literal["validated", "inconclusive", "failed", "in_sample"]
CALIBRATION_CONTEXTS = {
    "training": "In temporal validation",
    "evaluation": "On these records",
    "recalibration": "Before recalibration",
}


def classify_ranking(results: ValidationResults) -> Ranking:
    if SERVED_MODEL not in results.failures:
        return "in_sample" if results.in_sample else "validated"
    auroc = results.primary_split.models[SERVED_MODEL].auroc
    return "inconclusive" if auroc and is_inconclusive(auroc.value, auroc.high or 1) else "failed"


def get_calibration_split(results: ValidationResults) -> ValidationSplit:
    """Return the split whose outcomes did not set the level of the risks."""
    return results.splits["later" if results.kind == "training" else "new"]


def _round_percent(estimate: Estimate) -> int:
    """Return the value as a percentage, rounded as in the tables."""
    return round(100 * round(estimate.value, 2))


def format_verdict(results: ValidationResults) -> str:
    ranking, auroc = classify_ranking(results), results.primary_split.models[SERVED_MODEL].auroc
    if ranking == "inconclusive" and auroc:
        basis = (
            f" Its ranking rests mainly on {results.prior.source_name}."
            if results.prior and results.prior.share >= 0.5
            else ""
        )
        return (
            "There are too few admissions to show that the model works here, or that it does not "
            f"(AUROC {format_estimate(auroc)}).{basis}"
        )
    if ranking == "failed":
        return f"Do not use this model for these children: {results.failures[SERVED_MODEL]}."
    if ranking == "in_sample":
        return (
            "This is not a validation. The model was fitted to these records, so every estimate is optimistic. "
            "Evaluate it again when there are enough later records, or on another clinic's."
        )
    children = "simulated children" if results.simulated_data else "children"
    tested = f"{children} that it had not seen" if results.kind == "training" else f"these {children}"
    return f"Among {tested}, the model predicted admissions clearly better than chance."


def iter_findings(results: ValidationResults) -> Iterator[str]:
    split = results.primary_split
    served = split.models[SERVED_MODEL]
    if served.auroc:
        yield (
            "Given one child who went on to be admitted and one who did not, it gave the first the higher risk "
            f"{_round_percent(served.auroc)} times in 100 (AUROC {format_estimate(served.auroc)}). Chance gives 50."
        )
    top = served.get_precision_at(TOP_SHARE)
    if top.recall and top.precision and split.event_rate:
        yield (
            f"Of those in the top {format_percent(TOP_SHARE)} of its list, "
            f"{format_percent(top.precision.value)} were admitted within 180 days, against "
            f"{format_percent(split.event_rate.value, 1)} of all. They made up "
            f"{format_percent(top.recall.value)} of the coming admissions."
        )
    yield from _describe_admission_kinds(results)
    if prior := results.prior:
        yield (
            f"Of the information in its regression, {format_percent(prior.share)} came from {prior.source_name}, and "
            f"{format_percent(1 - prior.share)} from its training records."
        )
    yield from _describe_comparison(split, "hba1c_alone", "the last HbA1c alone")
    yield from _describe_comparison(split, "logistic", "a simple score of earlier DKA, HbA1c and insurance")
    yield from _describe_comparison(split, "lstm", "the LSTM, its second opinion")
    yield from _describe_calibration(results)
    retained = results.splits["without_leavers"].models.get(SERVED_MODEL)
    if retained and retained.auroc and retained.observed_over_expected:
        yield (
            f"Excluding children lost to follow-up, its AUROC was {retained.auroc.value:.2f}, and "
            f"{_round_percent(retained.observed_over_expected)} admissions came for every 100 predicted."
        )


def _describe_admission_kinds(results: ValidationResults) -> Iterator[str]:
    for kind, group in results.admissions.items():
        children = "no earlier DKA" if kind == "first" else "an earlier DKA"
        if group.auroc and group.observed_over_expected:
            share = group.counts and group.counts.rows_with_event / results.overall.counts.rows_with_event
            who = f", who had {format_percent(share)} of the coming admissions" if share else ""
            yield (
                f"Among children with {children}{who}, its AUROC was {group.auroc.value:.2f}, and "
                f"{_round_percent(group.observed_over_expected)} admissions came for every 100 predicted."
            )


def _describe_comparison(split: ValidationSplit, model: str, name: str) -> Iterator[str]:
    other = split.models.get(model)
    if (
        other
        and other.auroc
        and (difference := other.auroc_behind_served)
        and difference.low is not None
        and difference.high is not None
    ):
        judgement = (
            "better" if difference.low > 0 else "worse" if difference.high < 0 else "neither clearly better nor worse"
        )
        yield f"It was {judgement} than {name} (AUROC {other.auroc.value:.2f})."


def _describe_calibration(results: ValidationResults) -> Iterator[str]:
    """Describe calibration on data that the calibration was not fitted to."""
    opening = CALIBRATION_CONTEXTS[results.kind]
    served = get_calibration_split(results).models.get(SERVED_MODEL)
    if served and served.auroc and (estimate := served.observed_over_expected):
        yield (
            f"{opening}, it had an AUROC of {served.auroc.value:.2f}, and {_round_percent(estimate)} admissions came "
            f"for every 100 that it predicted (ratio {format_estimate(estimate)})."
        )
