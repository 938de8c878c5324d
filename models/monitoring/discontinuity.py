"""The effect of outreach at the threshold for contact, by a fuzzy regression-discontinuity design."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import expit

from models.arrays import Floats, Integers, Mask
from models.monitoring.activity import compute_contact_coverage
from models.monitoring.programme import JoinedProgramme, thin_predictions
from models.validation.metrics import compute_log_odds
from models.validation.resampling import Estimate, Resamples, compute_estimate, divide_arrays
from models.validation.suppression import MIN_CELL_SIZE

#: In log-odds. It is fixed, because a bandwidth chosen from a few dozen admissions would fit their noise.
BANDWIDTH = 1.5
#: With fewer admitted children within the bandwidth, the bootstrap interval is unreliable.
MIN_ADMITTED_COUNT = 20
# With a smaller step in contact, an estimate says nothing of contact.
_MIN_CONTACT_JUMP = 0.1
# A cut-off that the settings give is used unless another separates contacts this much better.
_INFERRED_CUTOFF_MARGIN = 1.15
_RIDGE = 1e-9

EffectStatus = Literal["no_lists", "no_contacts", "too_few", "no_contact_jump", "inconclusive", "fewer", "more"]


class Cutoff(Struct, frozen=True):
    kind: Literal["alert", "capacity", "inferred"]  # "inferred" is the rank at which the logged contacts stop
    rank: int | None = None


class ThresholdEffect(Struct, frozen=True):
    """Differences are just above the cut-off minus just below it, so a negative one means fewer admissions."""

    status: EffectStatus
    cutoff: Cutoff | None = None
    bandwidth: float = BANDWIDTH
    patient_counts: tuple[int, int] | None = None  # within the bandwidth: below and above
    contact_jump: Estimate | None = None  # in the share of follow-up within 180 days after a contact
    risk_difference: Estimate | None = None  # in the 180-day risk
    contact_effect: Estimate | None = None  # `risk_difference` over `contact_jump`
    other_bandwidths: dict[str, Estimate | None] = {}  # `risk_difference` at half and twice the bandwidth


class ThresholdSample(NamedTuple):
    patient_index: Integers
    distance: Floats  # in log-odds from the cut-off
    is_above: Mask  # not the sign of `distance`, since tied scores lie on both sides
    label: Mask
    coverage: Floats


def estimate_threshold_effect(programme: JoinedProgramme, seed: int) -> ThresholdEffect:
    listed = programme.listed
    if listed.empty:
        return ThresholdEffect("no_lists")
    reached = programme.attempts[programme.attempts["is_reached"]]
    if reached.empty:
        return ThresholdEffect("no_contacts")
    # Lists from before outreach began, as in a silent phase, would dilute the step.
    listed = listed[listed["as_of"] >= reached["event_date"].min() - pd.Timedelta(days=30)]
    rows = thin_predictions(listed)
    rows = rows[rows["is_labelled"]]
    if rows.empty:
        return ThresholdEffect("too_few")
    coverage = compute_contact_coverage(rows, reached)
    cutoff = _select_cutoff(rows, programme)
    is_above = listed["is_alert"] if cutoff.rank is None else listed["rank"] <= cutoff.rank
    # The published score is a sum of log ratios, and so on the scale of log-odds.
    position = listed["score"].where(listed["risk"].isna(), compute_log_odds(listed["risk"].to_numpy()))
    # The alert threshold is constant for a model, whereas the risk at a given rank differs between lists.
    group = listed["model" if cutoff.rank is None else "list_index"]
    lowest_above = position.where(is_above).groupby(group).transform("min")
    highest_below = position.mask(is_above).groupby(group).transform("max")
    distance = (position - (lowest_above + highest_below) / 2)[rows.index]
    sample = ThresholdSample(
        rows["patient"].to_numpy(),
        distance.fillna(np.inf).to_numpy(),
        is_above[rows.index].to_numpy(),
        rows["label"].to_numpy(),
        coverage,
    )
    return replace(estimate_discontinuity(sample, seed), cutoff=cutoff)


def estimate_discontinuity(sample: ThresholdSample, seed: int) -> ThresholdEffect:
    if (jumps := _estimate_jumps(sample, BANDWIDTH, seed)) is None:
        return ThresholdEffect("too_few")
    difference, contact_jump = map(compute_estimate, jumps)
    if not (difference and contact_jump) or difference.low is None or difference.high is None:
        return ThresholdEffect("too_few")
    counts = _count_sides(sample, np.abs(sample.distance) < BANDWIDTH)
    if contact_jump.value < _MIN_CONTACT_JUMP or (contact_jump.low is not None and contact_jump.low <= 0):
        return ThresholdEffect("no_contact_jump", patient_counts=counts, contact_jump=contact_jump)
    others = {f"{width:g}": _estimate_jumps(sample, width, seed) for width in (BANDWIDTH / 2, BANDWIDTH * 2)}
    return ThresholdEffect(
        "fewer" if difference.high < 0 else "more" if difference.low > 0 else "inconclusive",
        patient_counts=counts,
        contact_jump=contact_jump,
        risk_difference=difference,
        contact_effect=compute_estimate(divide_arrays(*jumps)),
        other_bandwidths={width: compute_estimate(draws[0]) if draws else None for width, draws in others.items()},
    )


def _select_cutoff(rows: pd.DataFrame, programme: JoinedProgramme) -> Cutoff:
    """Return the rule that best explains who was attempted. It reads no outcome, so it cannot fit their noise."""
    # A team skips children whom it contacted recently, so those count together with the attempts that follow a list.
    window = rows.assign(days_to_admission=30.0)
    is_attempted = compute_contact_coverage(window, programme.attempts.assign(is_reached=True)) > 0
    centred, rank = is_attempted - is_attempted.mean(), rows["rank"].to_numpy()

    def compute_separation(count: Floats, total: Floats) -> Floats:
        """Return the correlation of attempts with being above the cut-off, up to a constant."""
        return np.asarray(total / np.sqrt(np.maximum(count * (len(rows) - count), 1)))

    by_rank = compute_separation(np.bincount(rank).cumsum().astype(float), np.bincount(rank, centred).cumsum())
    capacity, is_alert = programme.record.capacity, rows["is_alert"].to_numpy()
    separations = {
        Cutoff("capacity", capacity): by_rank[min(capacity, len(by_rank) - 1)],
        Cutoff("alert"): compute_separation(is_alert.sum(), centred[is_alert].sum()),
        Cutoff("inferred", int(by_rank.argmax())): by_rank.max() / _INFERRED_CUTOFF_MARGIN,
    }
    return max(separations, key=lambda cutoff: float(separations[cutoff]))


def _count_sides(sample: ThresholdSample, selected: Mask) -> tuple[int, int]:
    below, above = (len(np.unique(sample.patient_index[selected & (sample.is_above == side)])) for side in (0, 1))
    return below, above


def _estimate_jumps(sample: ThresholdSample, bandwidth: float, seed: int) -> tuple[Floats, Floats] | None:
    """Return the draws of the step in admissions and in contact, by local linear fits with a triangular kernel."""
    is_near = np.abs(sample.distance) < bandwidth
    admitted_count = len(np.unique(sample.patient_index[is_near & sample.label]))
    if admitted_count < MIN_ADMITTED_COUNT or min(_count_sides(sample, is_near)) < MIN_CELL_SIZE:
        return None
    distance, is_above, label = sample.distance[is_near], sample.is_above[is_near], sample.label[is_near]
    resamples, weight = Resamples(sample.patient_index[is_near], seed), 1 - np.abs(distance) / bandwidth
    # Admissions are convex in log-odds, and straight lines would read that as a step. They are linear in risk.
    centre = compute_log_odds(np.array(label.mean()))
    risk_distance = expit(centre + distance) - expit(centre)

    def fit_step(x: Floats, y: Floats | Mask) -> Floats:
        total, sum_x, sum_xx, sum_y, sum_xy = (
            resamples.sum_by_bucket(is_above, 2, weight * term) for term in (1, x, x * x, y, x * y)
        )
        slope = divide_arrays(total * sum_xy - sum_x * sum_y, total * sum_xx - sum_x**2 + _RIDGE)
        below, above = divide_arrays(sum_y - slope * sum_x, total)
        return np.asarray(above - below)

    return fit_step(risk_distance, label), fit_step(risk_distance, sample.coverage[is_near])
