"""The learning benchmark's goals for a clinic with no model, a small clinic, and pooled sites."""

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.harness import BenchmarkRun
from benchmarks.learning_samples import (
    Sample,
    build_sample,
    compute_auroc_gap,
    compute_coverage,
    predict_risks,
    record_mean_goal,
)
from models.features.catalogue import FEATURE_NAMES
from models.inference.manifest import ALERT_SHARE
from models.pooling.combination import combine_sites
from models.pooling.pooled_pack import build_pooled_model
from models.pooling.site_likelihood import PooledSite
from models.pooling.site_summary import summarise_site
from models.pooling.site_validation import validate_across_sites
from models.published.risk_factors import RISK_FACTORS, compute_factor_values
from models.training.fitting import fit_served_model
from models.training.prior import build_literature_prior

_SMALL_CLINIC_SIZE, _SITE_SIZE, _SITE_COUNT = 100, 150, 6


def run_small_clinics(bench: BenchmarkRun) -> None:
    test_size, clinic_count, pool_count = (300, 2, 1) if bench.quick else (4000, 20, 4)
    seeds = range(bench.seed + 100, bench.seed + 200)
    test = build_sample("literature", bench.seed + 99, test_size)
    record_no_model_goal(bench, test)
    record_small_clinic_goals(
        bench, [build_sample("literature", seed, _SMALL_CLINIC_SIZE) for seed in seeds[:clinic_count]], test
    )
    pools = [
        [build_sample("contrary", seed, _SITE_SIZE) for seed in seeds[index::pool_count][:_SITE_COUNT]]
        for index in range(pool_count)
    ]
    record_pooling_goals(bench, pools, build_sample("contrary", bench.seed + 99, test_size))


def record_no_model_goal(bench: BenchmarkRun, test: Sample) -> None:
    rows = test.labelled.current.tolist()
    design = np.array([compute_factor_values(dict(zip(FEATURE_NAMES, row, strict=True))) for row in rows])
    gap = compute_auroc_gap(design @ [factor.coefficient for factor in RISK_FACTORS], test)
    record_mean_goal(bench, "no model: AUROC below the true hazard's", [gap], high=0.02)


def record_small_clinic_goals(bench: BenchmarkRun, clinics: list[Sample], test: Sample) -> None:
    models = [fit_served_model(clinic.rows, build_literature_prior(), seed=bench.seed)[0] for clinic in clinics]
    risks, name = [predict_risks(model, test) for model in models], f"{_SMALL_CLINIC_SIZE} children"
    gaps = [compute_auroc_gap(risk, test) for risk in risks]
    record_mean_goal(bench, f"{name}: AUROC below the true hazard's", gaps, high=0.02)
    ratios = [test.labelled.label.sum() / risk.sum() for risk in risks]
    record_mean_goal(bench, f"{name}: observed over expected", ratios, low=0.7, high=1.45)
    coverage = [compute_coverage(model, test) for model in models]
    record_mean_goal(bench, f"{name}: coverage of the 95% interval", coverage, low=0.9)


def record_pooling_goals(bench: BenchmarkRun, pools: list[list[Sample]], test: Sample) -> None:
    gaps, gains, errors, alert_shares, coverage = [], [], [], [], []
    for clinics in pools:
        sites = [PooledSite(summarise_site(clinic.rows)) for clinic in clinics]
        model = build_pooled_model(sites, combine_sites(sites), ALERT_SHARE)
        risk = predict_risks(model, test)
        gaps.append(compute_auroc_gap(risk, test))
        single_models = (fit_served_model(c.rows, build_literature_prior(), seed=bench.seed)[0] for c in clinics)
        gains.append(min(compute_auroc_gap(predict_risks(m, test), test) for m in single_models) - gaps[-1])
        errors.append(validate_across_sites(sites).auroc.value - roc_auc_score(test.labelled.label, risk))
        alert_shares.append((model.explain(test.rows.latest)[0] >= model.alert_threshold).mean())
        coverage.append(compute_coverage(model, test))
    name = f"{_SITE_COUNT} sites of {_SITE_SIZE}, contrary hazard"
    record_mean_goal(bench, f"{name}: AUROC below the true hazard's", gaps, high=0.025)
    record_mean_goal(bench, f"{name}: AUROC above the best single site's", gains, low=0)
    record_mean_goal(bench, f"{name}: error of the leave-one-site-out AUROC", errors, low=-0.04, high=0.02)
    record_mean_goal(bench, f"{name}: share of a new clinic alerted", alert_shares, low=0.03, high=0.07)
    record_mean_goal(bench, f"{name}: coverage of the 95% interval", coverage, low=0.9)
