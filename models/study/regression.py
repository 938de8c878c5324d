"""Stepwise logistic regression: a term is retained if p < 0.05 and its BCa interval excludes zero."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from firthmodels import FirthLogisticRegression, detect_separation
from scipy import special, stats

from models.arrays import Floats, Mask
from models.study.bootstrap import compute_bca_intervals
from models.study.options import ALPHA
from models.study.sample import StudySample
from models.study.terms import ModelTerm, build_matrix, build_terms

MAX_TERMS = 15
#: Rows required both with and without a level. A rarer level would be absent from many resamples.
MIN_LEVEL_COUNT = 5


@dataclass(frozen=True)
class SelectionStep:
    term: str
    added: bool
    reason: str
    p: float


@dataclass(frozen=True)
class StepwiseModel:
    """A model fitted to standardized numeric terms and 0/1 indicators. The intercept is the last coefficient."""

    terms: list[ModelTerm]
    centre: Floats
    scale: Floats
    beta: Floats
    firth: bool = False
    estimator: FirthLogisticRegression | None = None  # None for the constant alone
    bca: Floats | None = None

    def build_design_matrix(self, sample: StudySample) -> Floats:
        return np.column_stack(
            [(build_matrix(sample, self.terms) - self.centre) / self.scale, np.ones(len(sample.event))]
        )

    def predict(self, sample: StudySample) -> Floats:
        return np.asarray(special.expit(self.build_design_matrix(sample) @ self.beta))

    @property
    def p_values(self) -> Floats:
        """Likelihood-ratio p-values, penalised under Firth's method. The Wald test fails near separation."""
        assert self.estimator
        return np.asarray(self.estimator.lrt().lrt_pvalues_)


def fit_logistic(sample: StudySample, terms: list[ModelTerm]) -> StepwiseModel:
    """Fit by maximum likelihood, or by Firth's method if the data show separation."""
    if not terms:
        return StepwiseModel([], np.empty(0), np.empty(0), special.logit([sample.event.mean()]))
    x, numeric = build_matrix(sample, terms), [term.level is None for term in terms]
    centre, scale = np.where(numeric, x.mean(axis=0), 0), np.where(numeric, x.std(axis=0), 1)
    x = (x - centre) / scale
    distinct = np.unique(np.column_stack([x, sample.event]), axis=0)
    firth = bool(detect_separation(distinct[:, :-1], distinct[:, -1]).separation)
    estimator = FirthLogisticRegression(backend="numpy", max_iter=200, penalty_weight=0.5 if firth else 0.0)
    estimator.fit(x, sample.event)
    return StepwiseModel(terms, centre, scale, np.append(estimator.coef_, estimator.intercept_), firth, estimator)


def select_model(
    sample: StudySample, names: Sequence[str], *, resamples: int, seed: int
) -> tuple[StepwiseModel, list[SelectionStep]]:
    model, steps = _run_stepwise(
        sample, [term for term in build_terms(sample, names) if _has_enough_rows(sample, term)]
    )
    while model.terms:
        bca = compute_bca_intervals(
            model.build_design_matrix(sample), sample.event, sample.patient_index, model.beta,
            firth=model.firth, resamples=resamples, seed=seed,
        )  # fmt: skip
        includes_zero = ~(bca[:-1].prod(axis=1) > 0)
        if not includes_zero.any():
            return replace(model, bca=bca), steps
        p = model.p_values[:-1]
        weakest_index = int(np.where(includes_zero, p, -1).argmax())
        steps.append(
            SelectionStep(model.terms[weakest_index].label, False, "its BCa interval includes zero", p[weakest_index])
        )
        model = _drop_nonsignificant(sample, _refit_without(sample, model, weakest_index), steps)
    return model, steps


def _run_stepwise(sample: StudySample, candidates: list[ModelTerm]) -> tuple[StepwiseModel, list[SelectionStep]]:
    """Select terms by forward entry and backward removal. Each may enter once, so the search terminates."""
    model, steps = fit_logistic(sample, []), list[SelectionStep]()
    while candidates and len(model.terms) < MAX_TERMS:
        scores = compute_score_statistics(model, sample, candidates)
        best = int(scores.round(8).argmax())
        if (p := float(stats.chi2.sf(scores[best], 1))) >= ALPHA:
            break
        term = candidates.pop(best)
        steps.append(SelectionStep(term.label, True, "score test", p))
        model = _drop_nonsignificant(sample, fit_logistic(sample, [*model.terms, term]), steps)
    return model, steps


def _drop_nonsignificant(sample: StudySample, model: StepwiseModel, steps: list[SelectionStep]) -> StepwiseModel:
    while model.terms and (p := model.p_values[:-1]).max() >= ALPHA:
        steps.append(SelectionStep(model.terms[p.argmax()].label, False, "likelihood-ratio test", p.max()))
        model = _refit_without(sample, model, int(p.argmax()))
    return model


def _refit_without(sample: StudySample, model: StepwiseModel, term_index: int) -> StepwiseModel:
    return fit_logistic(sample, model.terms[:term_index] + model.terms[term_index + 1 :])


def _has_enough_rows(sample: StudySample, term: ModelTerm) -> bool:
    if term.level is None:
        return True
    row_count = int(build_matrix(sample, [term]).sum())
    return min(row_count, len(sample.event) - row_count) >= MIN_LEVEL_COUNT


def compute_score_statistics(model: StepwiseModel, sample: StudySample, candidates: Sequence[ModelTerm]) -> Floats:
    """Return Rao's score statistic for adding each candidate; 0 for one that is collinear with `model`."""
    x, p, candidate_values = (
        model.build_design_matrix(sample),
        model.predict(sample),
        stats.zscore(build_matrix(sample, candidates)),
    )
    root = np.sqrt(p * (1 - p))[:, None]
    residuals = candidate_values - x @ np.linalg.lstsq(root * x, root * candidate_values)[0]
    variance = ((root * residuals) ** 2).sum(axis=0)
    return np.where(variance > 1e-6, ((sample.event - p) @ residuals) ** 2 / np.maximum(variance, 1e-6), 0)


@dataclass(frozen=True)
class TermEstimate:
    term: str
    against: str | None  # the other levels
    centre: float | None  # the mean, for a number
    beta: float
    odds_ratio: float
    p: float
    bca: tuple[float, float]
    profile: tuple[float, float]


@dataclass(frozen=True)
class HosmerLemeshow:
    statistic: float
    groups: int
    p: float


def build_coefficients(model: StepwiseModel) -> list[TermEstimate]:
    """Return the coefficients in the original units of the variables."""
    if model.estimator is None or model.bca is None:
        return []
    scale = np.append(model.scale, 1)
    profile = model.estimator.conf_int(ALPHA, method="pl", max_iter=200) / scale[:, None]
    beta, bca, p = model.beta / scale, model.bca / scale[:, None], model.p_values
    with np.errstate(over="ignore"):
        odds = np.exp(beta)
    return [
        TermEstimate(
            term=term.label,
            against=term.reference_label or None,
            centre=model.centre[i] if i < len(model.terms) and term.level is None else None,
            beta=beta[i],
            odds_ratio=odds[i],
            p=p[i],
            bca=tuple(bca[i]),
            profile=tuple(profile[i]),
        )
        for i, term in enumerate([*model.terms, ModelTerm("Constant")])
    ]


def run_hosmer_lemeshow(event: Mask, risk: Floats, parameter_count: int) -> HosmerLemeshow | None:
    """Test fit over deciles of risk, keeping ties together. Return None for a saturated model or under 3 groups."""
    risk = risk.round(12)
    decile = risk if len(set(risk)) <= 10 else pd.qcut(risk, 10, labels=False, duplicates="drop")
    groups = pd.DataFrame({"observed": event, "expected": risk, "rows": 1}).groupby(decile).sum()
    if len(groups) < 3 or len(set(risk)) <= parameter_count:
        return None
    variance = groups.expected * (1 - groups.expected / groups.rows)
    statistic = float(((groups.observed - groups.expected) ** 2 / variance).sum())
    return HosmerLemeshow(statistic, len(groups), float(stats.chi2.sf(statistic, len(groups) - 2)))
