"""What the results support: the uses that a model is fit for, and the questions that the data can answer."""

from collections.abc import Iterator
from typing import NamedTuple

from models.reporting.formats import format_percent
from models.validation.cautions import (
    find_miscalibration,
    find_underserved_groups,
    list_lost_inputs,
    list_uncompared_characteristics,
)
from models.validation.groups import EARLIER_DKA, YEAR
from models.validation.input_comparison import InputComparison
from models.validation.performance import SERVED_MODEL, TOP_SHARE
from models.validation.resampling import Estimate, format_estimate, format_share_estimate
from models.validation.results import ValidationResults
from models.validation.summary import classify_ranking, get_calibration_split

#: Risks may be quoted as probabilities if the interval of observed over expected admissions lies within this factor.
_MAX_CALIBRATION_FACTOR = 1.5
#: Alerts can be relied on for a kind of admission only if they precede this share.
_MIN_RELIABLE_RECALL = 0.5
_UNSUPPORTED_USES = "Detecting DKA now, advising on insulin, or refusing care to a child with a low risk."


class Fitness(NamedTuple):
    fit_for: list[str]
    not_fit_for: list[str]


class Evidence(NamedTuple):
    question: str
    is_answered: bool
    detail: str


def build_fitness(fit_for: list[str], not_fit_for: list[str], *, is_simulated: bool) -> Fitness:
    """Add the uses that no result changes. Simulated results support no use in care."""
    if is_simulated:
        fit_for = ["Trying the software.", *(f"In simulation only: {use[0].lower()}{use[1:]}" for use in fit_for)]
        not_fit_for = ["The care of real children: the model or the records are simulated.", *not_fit_for]
    return Fitness(fit_for or ["No use in care, on this evidence."], [*not_fit_for, _UNSUPPORTED_USES])


def assess_fitness(results: ValidationResults, *, is_simulated: bool) -> Fitness:
    uses = list(_iter_uses(results))
    return build_fitness(
        [use for is_fit, use in uses if is_fit],
        [*iter_input_limits(results), *(use for is_fit, use in uses if not is_fit)],
        is_simulated=is_simulated or results.simulated_data,
    )


def iter_input_limits(inputs: InputComparison) -> Iterator[str]:
    if any(shift.size == "large" and shift.drives_risk for shift in inputs.recent_drift):
        yield "Today's lists, until the recent change in its inputs is explained: see Drift."
    if inputs.codes and inputs.codes.is_coded_differently:
        yield "Use on this source, until its codes are reviewed: they differ from the training records'. See Drift."
    elif inputs.drift and list_lost_inputs(inputs):
        yield "Use on this source, until the inputs that it lacks are explained: see Drift."


def _iter_uses(results: ValidationResults) -> Iterator[tuple[bool, str]]:
    ranking = classify_ranking(results)
    if ranking == "failed":
        yield False, "Ranking these children, or giving them a risk: the outcomes do not support its order."
        return
    if ranking == "in_sample":
        yield False, "Approval on this report alone: the model was fitted to these records."
        return
    top = results.primary_split.models[SERVED_MODEL].get_precision_at(TOP_SHARE)
    if ranking == "validated" and top.recall:
        reach = f"the top {format_percent(TOP_SHARE)} held {format_share_estimate(top.recall)} of admissions"
        yield True, f"Ordering an outreach list: {reach}."
    else:
        yield True, "A provisional order for an outreach list, beside the team's own judgement."
        yield False, "A claim that it is validated here: there are too few admissions to tell."
    yield _judge_probabilities(results)
    first = results.admissions["first"]
    if first.top_tenth_recall and _is_above_chance(first.auroc):
        reach = f"its top tenth held {format_share_estimate(first.top_tenth_recall)} of first admissions"
        yield True, f"A separate list of children with no earlier DKA: {reach}."
    if not first.recall:
        yield False, "Relying on alerts to find first admissions: there were too few to test that."
    elif first.recall.value < _MIN_RELIABLE_RECALL:
        yield (
            False,
            f"Relying on alerts for first admissions: they preceded {format_percent(first.recall.value)} of them.",
        )
    for characteristic, groups in results.subgroups.items():
        if characteristic in (EARLIER_DKA, YEAR):
            continue
        for name, recall, best_name, best_recall in find_underserved_groups(groups):
            reach = f"{format_percent(recall)} of admissions, against {format_percent(best_recall)} for “{best_name}”"
            yield False, f"Relying on alerts for {characteristic.lower()} “{name}”: they preceded {reach}."


def _judge_probabilities(results: ValidationResults) -> tuple[bool, str]:
    split = results.primary_split if results.kind == "recalibration" else get_calibration_split(results)
    served = split.models.get(SERVED_MODEL)
    if not (served and (ratio := served.observed_over_expected)):
        return False, "Reading a risk as an exact probability: its level could not be tested on later dates."
    if direction := find_miscalibration(ratio):
        return False, f"Quoting a risk as it stands: risks were too {direction} ({split.title.lower()})."
    if find_miscalibration(served.calibration_slope):
        return False, "Reading a risk as an exact probability: the highest and lowest risks were miscalibrated."
    if _is_precise(ratio):
        return (
            True,
            f"Quoting a risk with its interval: observed over expected admissions were {format_estimate(ratio)}.",
        )
    return False, f"Reading a risk as an exact probability: observed over expected was {format_estimate(ratio)}."


def _is_precise(ratio: Estimate) -> bool:
    return (ratio.low or 0) >= 1 / _MAX_CALIBRATION_FACTOR and (ratio.high or 99) <= _MAX_CALIBRATION_FACTOR


def _is_above_chance(auroc: Estimate | None) -> bool:
    return bool(auroc and auroc.low and auroc.low > 0.5)


def list_evidence(results: ValidationResults) -> list[Evidence]:
    """Return what these data can and cannot show."""
    too_few, is_independent = "Too few children were admitted.", not results.in_sample
    served, first = results.primary_split.models[SERVED_MODEL], results.admissions["first"].auroc
    tested = get_calibration_split(results).models.get(SERVED_MODEL)
    ratio, hidden = tested.observed_over_expected if tested else None, list_uncompared_characteristics(results)
    gain = results.primary_split.models["logistic"].auroc_behind_served
    evidence = [
        Evidence(
            "Does it rank children better than chance?",
            classify_ranking(results) != "inconclusive",
            f"AUROC {format_estimate(served.auroc)}." if served.auroc else too_few,
        ),
        Evidence(
            "Are its risks at the right level, on dates that it was not fitted to?",
            bool(ratio and (_is_precise(ratio) or find_miscalibration(ratio))),
            f"Observed over expected {format_estimate(ratio)}." if ratio else too_few,
        ),
        Evidence(
            "Does it rank children with no earlier DKA?",
            _is_above_chance(first),
            f"AUROC {format_estimate(first)}." if first else too_few,
        ),
        Evidence(
            "Does it differ from a three-factor score?",
            bool(gain and ((gain.low or 0) > 0 or (gain.high or 0) < 0)),
            f"AUROC gain {format_estimate(gain)}." if gain else too_few,
        ),
        Evidence(
            "Can every subgroup be compared?",
            not hidden,
            f"Not by {', '.join(hidden)}." if hidden else "See Subgroup performance; small differences cannot be seen.",
        ),
    ]
    return [item._replace(is_answered=item.is_answered and is_independent) for item in evidence]
