"""Summarise a site's training rows as `SiteStatistics`, under the report's disclosure rules."""

from hashlib import sha256

import numpy as np
from scipy.stats import skew

from models.arrays import Floats, Integers, Mask
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.manifest import TIERS
from models.inference.tiers import SplitCondition, TierRule, Tiers
from models.pooling.statistics_file import (
    ALL_ROWS,
    INTERCEPT,
    LATEST,
    LATEST_WITHOUT_DKA,
    GroupStatistics,
    SiteStatistics,
    TermStatistics,
)
from models.published.risk_factors import HIGH_HBA1C, REFERENCE_HBA1C
from models.training.fitting import compute_age_range
from models.training.prior import PRIOR_TERMS, TERM_NAMES, build_design, build_literature_prior
from models.training.regression import QuadraticLikelihood, expand_likelihood, fit_posterior, summarise_ramps
from models.training.rows import TrainingRows
from models.validation.patient_description import BUCKET_COUNT
from models.validation.suppression import MIN_CELL_SIZE

PARAMETER_NAMES = (INTERCEPT, *TERM_NAMES)
_LABELS = ("Intercept", *(term.label for term in PRIOR_TERMS))
_DKA_COLUMN, _HBA1C_COLUMN = FEATURE_COLUMNS["dka_count"], FEATURE_COLUMNS["hba1c"]
_COARSE_INTERCEPTS = np.arange(-9, 0, 0.5)
_MAX_NOISY_WEIGHT = 2 / 3

_NO_DKA = SplitCondition(_DKA_COLUMN, 0.5, False, "No DKA admission after onset")
_HIGH_HBA1C_CUT = HIGH_HBA1C - 0.05  # results have one decimal
#: Tiers cannot be learned from aggregates, so every site summarises these groups of the registries.
POOLED_TIER_RULES = (
    TierRule("low", (_NO_DKA, SplitCondition(_HBA1C_COLUMN, _HIGH_HBA1C_CUT, False, "Latest HbA1c < 9%"))),
    TierRule("medium", (_NO_DKA, SplitCondition(_HBA1C_COLUMN, _HIGH_HBA1C_CUT, True, "Latest HbA1c ≥ 9%"))),
    TierRule("high", (SplitCondition(_DKA_COLUMN, 0.5, True, "DKA admission after onset"),)),
)


def summarise_site(rows: TrainingRows) -> SiteStatistics:
    """Return the statistics of `rows`, which must be built with `describe_patient`.

    They summarise the likelihood alone, so a prior that the site trained with is never counted twice.
    """
    rows = rows.take_labelled()
    population, design = rows.population, build_design(rows.current)
    is_small = population.children_with_event < MIN_CELL_SIZE
    if is_small:
        likelihood, weight = _expand_with_noise(design, rows.label)
    else:
        mode = fit_posterior(build_literature_prior(), design, rows.label).mean
        likelihood, weight = expand_likelihood(design, rows.label, mode), 1.0
    pair_counts = _count_pair_patients(design, rows.patient_index)
    is_shown = ~_is_small_cell(pair_counts.diagonal())
    is_small_pair, first_row = _is_small_cell(pair_counts), likelihood.information[0]
    information = np.where(is_small_pair, np.outer(first_row, first_row) / first_row[0], likelihood.information)
    covariance = np.where(is_small_pair, 0, np.cov(design.T))
    ramp_means = summarise_ramps(rows.current)[0].round(2).tolist()
    patient_ids = [rows.patient_ids[index] for index in np.unique(rows.patient_index)]
    return SiteStatistics(
        simulated=rows.simulated,
        children=population.children,
        children_with_event=None if is_small else population.children_with_event,
        events=None if is_small else population.events,
        first_day=population.first_day,
        last_as_of=rows.as_of.max().item(),
        last_day=rows.end,
        ages=compute_age_range(rows),
        held_by=rows.held_by,
        weight=_round(weight),
        withheld_terms=[name for name, shown in zip(PARAMETER_NAMES, is_shown, strict=True) if not shown],
        terms={
            PARAMETER_NAMES[index]: TermStatistics(
                _LABELS[index],
                _round(likelihood.point[index]),
                _round(likelihood.score[index]),
                _name_values(information[index], is_shown & (np.arange(len(is_shown)) <= index)),
                _name_values(covariance[index], is_shown & (np.arange(len(is_shown)) <= index)),
            )
            for index in np.flatnonzero(is_shown).tolist()
        },
        ramp_means={
            name: (first, second)
            for name, (first, second), shown in zip(TERM_NAMES, ramp_means, is_shown[1:], strict=True)
            if shown
        },
        groups=_summarise_groups(rows, design, likelihood.point, is_shown),
        buckets=np.bincount([rows.descriptions[id_].bucket for id_ in patient_ids], minlength=BUCKET_COUNT).tolist(),
    )


def _expand_with_noise(design: Floats, label: Mask) -> tuple[QuadraticLikelihood, float]:
    """Return a likelihood that does not disclose a few admitted children, and the weight that its noise leaves it.

    A score is the sum of the admitted children's terms less its expectation. The added noise gives it the sampling
    variance of `MIN_CELL_SIZE` admissions.
    """
    point = build_literature_prior().mean
    candidates = [expand_likelihood(design, label, np.array([value, *point[1:]])) for value in _COARSE_INTERCEPTS]
    # The half admission keeps the information positive at a site with none.
    likelihood = min(candidates, key=lambda candidate: abs(candidate.score[0] + 0.5))
    weight = min(likelihood.information[0, 0] / MIN_CELL_SIZE, _MAX_NOISY_WEIGHT)
    # The seed is reproducible only from the patient-level data, so that reruns cannot be averaged or noise subtracted.
    rng = np.random.default_rng(list(sha256(design.tobytes() + label.tobytes()).digest()))
    covariance = likelihood.information * (1 / weight - 1)
    noise = rng.multivariate_normal(np.zeros(len(point)), covariance, method="eigh", check_valid="ignore")
    return QuadraticLikelihood(likelihood.point, likelihood.score + noise, likelihood.information), weight


def _is_small_cell(counts: Integers) -> Mask:
    return (counts > 0) & (counts < MIN_CELL_SIZE)


def _mark_unusual_values(design: Floats) -> Mask:
    """Return whether each value differs from the most frequent value of its column."""
    modes = [values[counts.argmax()] for values, counts in (np.unique(c, return_counts=True) for c in design.T)]
    return np.asarray(design != modes)


def _count_patients(marks: Mask, patient_index: Integers) -> Integers:
    """Return the number of patients with a marked row, per column. `patient_index` must be sorted."""
    starts = np.unique(patient_index, return_index=True)[1]
    return np.asarray(np.logical_or.reduceat(marks, starts).sum(axis=0))


def _count_pair_patients(design: Floats, patient_index: Integers) -> Integers:
    marks = _mark_unusual_values(design)
    return np.array([_count_patients(marks & column[:, None], patient_index) for column in marks.T])


def _summarise_groups(rows: TrainingRows, design: Floats, point: Floats, is_shown: Mask) -> dict[str, GroupStatistics]:
    def summarise_partition(values: Floats, patient_index: Integers, parts: dict[str, Mask]) -> None:
        """Add the parts, omitting whatever is a small cell in any of them, since subtraction would recover it."""
        parts = {name: mask for name, mask in parts.items() if mask.any()}
        if any(len(np.unique(patient_index[mask])) < MIN_CELL_SIZE for mask in parts.values()):
            return
        counts = [_count_patients(_mark_unusual_values(values[mask]), patient_index[mask]) for mask in parts.values()]
        is_safe = is_shown & ~_is_small_cell(np.array(counts)).any(axis=0)
        groups.update({name: _summarise_group(values[mask], point, is_safe) for name, mask in parts.items()})

    groups = {ALL_ROWS: _summarise_group(design, point, is_shown)}
    tier = Tiers(POOLED_TIER_RULES, {}).assign_tiers(np.nan_to_num(rows.current, nan=REFERENCE_HBA1C))
    summarise_partition(design, rows.patient_index, {name: tier == index for index, name in enumerate(TIERS)})
    latest, has_dka = build_design(rows.latest), rows.latest[:, _DKA_COLUMN] > 0
    summarise_partition(latest, np.arange(len(latest)), {LATEST: np.ones(len(latest), bool)})
    summarise_partition(latest, np.arange(len(latest)), {LATEST_WITHOUT_DKA: ~has_dka, "latest_with_dka": has_dka})
    return groups


def _summarise_group(design: Floats, point: Floats, is_shown: Mask) -> GroupStatistics:
    log_odds = design @ point
    return GroupStatistics(
        len(design),
        _round(log_odds.mean()),
        _round(log_odds.std()),
        _round(skew(log_odds) if np.ptp(log_odds) > 1e-6 else 0),
        _name_values(design.mean(axis=0), is_shown),
    )


def _name_values(values: Floats, is_shown: Mask) -> dict[str, float]:
    return {PARAMETER_NAMES[index]: _round(values[index]) for index in np.flatnonzero(is_shown).tolist()}


def _round(value: float) -> float:
    return float(f"{round(float(value), 6):.5g}")
