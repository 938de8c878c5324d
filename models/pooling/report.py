"""The report of a pooled pack."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict

from models.inference.calibration import logit, sigmoid
from models.inference.intervals import NORMAL_QUANTILE
from models.inference.model import AGE_MARGIN_YEARS
from models.pooling.pooled_pack import PoolResult, PoolResults
from models.reporting.figures import EmbeddedImage, embed_figure, use_report_style
from models.reporting.formats import format_percent
from models.reporting.page import render_report
from models.validation.cautions import find_miscalibration
from models.validation.figures import label_simulated, plot_site_estimates
from models.validation.fitness import Fitness, build_fitness
from models.validation.reference import CohortFingerprint, TrainingReference
from models.validation.report import SIMULATED_NOTICE, write_report_json
from models.validation.resampling import format_estimate
from models.validation.suppression import MIN_CELL_SIZE

_EXAMPLE_RISK = 0.1
_MIN_PRECISE_SITE_COUNT = 5


def list_summary_lines(results: PoolResults) -> list[str]:
    cautions = [f"Caution: {caution}" for caution in _iter_cautions(results)]
    return [*[SIMULATED_NOTICE] * results.simulated, _format_verdict(results), *_list_findings(results), *cautions]


def write_pool_report(result: PoolResult, output_directory: Path, model_facts: Mapping[str, str]) -> None:
    results, manifest = result.results, result.pack.manifest
    text: dict[str, Any] = {
        "kind": "pooling",
        "simulated_data": results.simulated,
        "verdict": _format_verdict(results),
        **_assess_fitness(results)._asdict(),
        "findings": _list_findings(results),
        "cautions": list(_iter_cautions(results)),
        "model_facts": dict(model_facts),
    }
    # `evaluate` reads the fingerprints, to tell a contributing site from an external one.
    fingerprints = [CohortFingerprint(site.last_day, site.last_as_of, site.buckets) for site in result.sites]
    write_report_json(output_directory, manifest, text | {"reference": TrainingReference({}, fingerprints)}, results)
    margin = NORMAL_QUANTILE * np.log(results.site_odds_ratio.value)
    page = render_report(
        "models.validation",
        "pool.html",
        **text,
        results=asdict(results) | {"simulated_data": results.simulated},
        manifest=manifest,
        image=_render_site_image(results),
        site_risks=sigmoid(logit(np.array([_EXAMPLE_RISK])) + np.array([-margin, margin])),
        alert_threshold=result.pack.alert_threshold,
        ages=result.pack.ages,
        age_margin=AGE_MARGIN_YEARS,
        min_cell_size=MIN_CELL_SIZE,
    )
    (output_directory / "report.html").write_text(page, encoding="utf-8")


def _format_verdict(results: PoolResults) -> str:
    if results.is_better_than_chance:
        return "At sites that it had not seen, the model ranked children clearly better than chance."
    return "There are too few admissions to show that the model works at a new site, or that it does not."


def _assess_fitness(results: PoolResults) -> Fitness:
    fit_for = ["A prior for a clinic's own model, with t1d-cds train --prior."]
    not_fit_for = [
        "Reading a risk as an exact probability at a new clinic: sites differ in their rates.",
        "Relying on alerts for first admissions or for any subgroup: aggregates cannot test that.",
    ]
    if results.is_better_than_chance:
        fit_for.insert(0, "Ordering an outreach list at a clinic like these sites.")
    else:
        fit_for.insert(0, "A provisional order for an outreach list, beside the team's own judgement.")
        not_fit_for.insert(0, "A claim that it is validated: there are too few admissions to tell.")
    return build_fitness(fit_for, not_fit_for, is_simulated=results.simulated)


def _list_findings(results: PoolResults) -> list[str]:
    validation, spread = results.validation, results.site_odds_ratio
    return [
        f"Pooled {len(validation.sites)} sites with {results.population.children:,} children.",
        f"Leaving each site out in turn, the approximate AUROC was {format_estimate(validation.auroc)}, and the "
        f"calibration slope {format_estimate(validation.calibration_slope)}.",
        f"The same child's odds typically differ from the average site's by a factor of {format_estimate(spread)}.",
        f"Published studies supplied {format_percent(results.prior_share)} of the model's information.",
    ]


def _iter_cautions(results: PoolResults) -> Iterator[str]:
    sites = results.validation.sites
    for site in sites:
        if (ratio := site.observed_over_expected) and (direction := find_miscalibration(ratio)):
            yield (
                f"At {site.name}, the other sites' risks were too {direction} (observed over expected "
                f"{format_estimate(ratio)}). That site should adapt the pack with t1d-cds train --prior."
            )
    if small_count := sum(site.auroc is None for site in sites):
        yield (
            f"At {small_count} of the {len(sites)} sites, fewer than {MIN_CELL_SIZE} children were admitted. "
            "Such a site counts in the totals, and has no results of its own."
        )
    if len(sites) < _MIN_PRECISE_SITE_COUNT:
        yield f"With {len(sites)} sites, the spread between sites is largely assumed and not measured."
    yield (
        "Aggregates cannot show how alerts reach first admissions, each age group or other subgroups. "
        "Run t1d-cds evaluate at each clinic that serves the pack."
    )


@use_report_style()
def _render_site_image(results: PoolResults) -> EmbeddedImage | None:
    if not (sites := [site for site in results.validation.sites if site.auroc]):
        return None
    figure = plot_site_estimates(
        [site.name for site in sites], [site.auroc for site in sites], [site.observed_over_expected for site in sites]
    )
    return embed_figure(label_simulated(figure, results.simulated), "AUROC and calibration at each site left out")
