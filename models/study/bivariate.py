"""Bivariate tests of each variable against the outcome."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.diagnostic import lilliefors

from models.arrays import Floats, Integers, Mask
from models.study.options import ALPHA
from models.study.sample import StudySample, is_number

_MIN_EXPECTED_COUNT = 5
_MAX_SHAPIRO_SIZE = 50


@dataclass(frozen=True)
class LevelCounts:
    name: str
    without: int
    with_event: int


@dataclass(frozen=True)
class SummaryStatistics:
    rows: int
    mean: float
    sd: float
    mean_interval: tuple[float, float]
    median: float
    iqr: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class BivariateComparison:
    variable: str
    test: str
    p: float
    levels: list[LevelCounts] | None = None
    without: SummaryStatistics | None = None
    with_event: SummaryStatistics | None = None


def compare_variables(sample: StudySample) -> list[BivariateComparison]:
    """Return the comparison of every variable, in ascending order of p-value."""
    comparisons = [compare_variable(sample.variables[name], sample.event) for name in sample.variables.columns]
    return sorted(comparisons, key=lambda comparison: comparison.p)


def screen_variables(sample: StudySample) -> list[str]:
    """Return the names of the variables with p < ALPHA, which are the candidates for the models."""
    return [name for name in sample.variables.columns if _run_test(sample.variables[name], sample.event)[1] < ALPHA]


def compare_variable(column: pd.Series, event: Mask) -> BivariateComparison:
    name, (test, p) = str(column.name), _run_test(column, event)
    if is_number(column):
        values = column.to_numpy()
        return BivariateComparison(
            name, test, p, without=_summarize_values(values[~event]), with_event=_summarize_values(values[event])
        )
    counts = zip(column.cat.categories, build_contingency_table(column, event).tolist(), strict=True)
    return BivariateComparison(name, test, p, levels=[LevelCounts(level, *pair) for level, pair in counts if any(pair)])


def build_contingency_table(column: pd.Series, groups: Mask | Integers) -> Integers:
    """Return counts with one row per level of `column` and one column per group."""
    counts = np.zeros((len(column.cat.categories), max(int(groups.max()) + 1, 2)), dtype=np.int64)
    np.add.at(counts, (column.cat.codes.to_numpy(), groups.astype(int)), 1)
    return counts


def run_contingency_test(counts: Integers) -> tuple[str, float]:
    """Return the name and p-value of the test of independence that suits `counts`."""
    counts = counts[counts.any(axis=1)]
    if len(counts) < 2:
        return "none", 1.0
    if stats.contingency.expected_freq(counts).min() >= _MIN_EXPECTED_COUNT:
        return "chi-square", float(stats.chi2_contingency(counts, correction=False).pvalue)
    if len(counts) == 2:
        return "Fisher", float(stats.fisher_exact(counts).pvalue)
    method = stats.MonteCarloMethod(n_resamples=9_999, rng=np.random.default_rng(0))
    return "Fisher, Monte Carlo", float(stats.fisher_exact(counts, method=method).pvalue)


def _run_test(column: pd.Series, event: Mask) -> tuple[str, float]:
    if not is_number(column):
        return run_contingency_test(build_contingency_table(column, event))
    values = column.to_numpy()
    if np.ptp(values) == 0:
        return "none", 1.0
    groups = values[~event], values[event]
    if not all(map(_is_normal, groups)):
        return "Mann–Whitney", float(stats.mannwhitneyu(*groups).pvalue)
    equal_variance = stats.levene(*groups, center="mean").pvalue >= ALPHA
    return "Student's t" if equal_variance else "Welch's t", float(
        stats.ttest_ind(*groups, equal_var=equal_variance).pvalue
    )


def _is_normal(values: Floats) -> bool:
    if len(values) < 3 or np.ptp(values) == 0:
        return False
    # Lilliefors' is the Kolmogorov–Smirnov test for a mean and variance that are estimated from the sample.
    _, p = stats.shapiro(values) if len(values) <= _MAX_SHAPIRO_SIZE else lilliefors(values)
    return bool(p >= ALPHA)


def _summarize_values(values: Floats) -> SummaryStatistics:
    mean, margin = values.mean(), stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * stats.sem(values)
    return SummaryStatistics(
        rows=len(values),
        mean=mean,
        sd=values.std(ddof=1),
        mean_interval=(mean - margin, mean + margin),
        median=float(np.median(values)),
        iqr=stats.iqr(values),
        lowest=values.min(),
        highest=values.max(),
    )
