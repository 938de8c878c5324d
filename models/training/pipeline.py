"""Train, validate and write a pack. This is the only training module that imports validation and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fhir_mapping.progress import Progress, ignore_progress
from models.errors import ModelError
from models.inference.manifest import ALERT_SHARE, PackManifest, PriorSummary
from models.inference.pack import Pack, write_pack
from models.pooling.combination import combine_sites, is_same_site
from models.pooling.site_likelihood import PooledSite
from models.pooling.site_summary import summarise_site
from models.pooling.statistics_file import SiteStatistics, write_statistics
from models.training.fitting import fit_model
from models.training.predictions import Predictions
from models.training.rows import TrainingRows
from models.training.sample_size import require_sound_outcomes
from models.training.threads import limit_blas_threads
from models.validation.context import DEFAULT_CONTEXT, ReportContext
from models.validation.frames import build_prediction_frame
from models.validation.report import ValidationReport
from models.validation.training import validate_training


@dataclass(frozen=True)
class TrainingResult:
    pack: Pack
    report: ValidationReport
    rows: TrainingRows
    held_out: Predictions  # for each of `rows`, from models fitted without that patient

    def to_frame(self) -> pd.DataFrame:
        """Return the training rows with their out-of-fold predictions and SHAP values."""
        local_names = [item["name"] for item in self.pack.mapping.get("features", ())]
        return build_prediction_frame(self.rows, self.held_out, local_names)


@limit_blas_threads()
def train_from_rows(
    rows: TrainingRows,
    output_directory: Path,
    *,
    mapping: dict[str, Any],
    prior_sites: Sequence[SiteStatistics] = (),
    seed: int = 0,
    use_race: bool = False,
    alert_share: float = ALERT_SHARE,
    context: ReportContext = DEFAULT_CONTEXT,
    progress: Progress = ignore_progress,
) -> TrainingResult:
    """Write a pack, its report and the site's statistics into the existing `output_directory`.

    `rows` must be built with `describe_patient`, from records read with `mapping`. `prior_sites` update the
    literature prior. Raises ModelRefusedError, after writing only the statistics, if there are too few events or the
    outcomes contradict the model.
    """
    require_sound_outcomes(rows, "train")
    statistics = summarise_site(rows)
    other_sites = _select_prior_sites(prior_sites, statistics)
    write_statistics(output_directory, [statistics])
    prior = combine_sites([PooledSite(site) for site in other_sites]).build_site_prior() if other_sites else None
    fitted = fit_model(rows, prior=prior, seed=seed, use_race=use_race, alert_share=alert_share, progress=progress)
    prior_summary = PriorSummary(
        "sites" if other_sites else "literature", len(other_sites), round(fitted.prior_share, 3)
    )
    report = validate_training(
        rows, fitted, seed=seed, use_race=use_race, prior=prior_summary, context=context, progress=progress
    )
    manifest = PackManifest(
        trained_on="simulated" if rows.simulated else "site",
        population=rows.population,
        inputs=rows.inputs,
        held_by=rows.held_by,
        mapping=mapping,
        uses_race=use_race,
        seed=seed,
        alert_share=alert_share,
        validation=report.manifest_metrics,
        prior=prior_summary,
        lstm_served=report.lstm_beats_chance,
    )
    progress("Writing the pack and its report", 0, None)
    pack = write_pack(output_directory, manifest, fitted.model)
    report.write(output_directory, pack.manifest)
    return TrainingResult(pack, report, rows, fitted.held_out)


def _select_prior_sites(prior_sites: Sequence[SiteStatistics], statistics: SiteStatistics) -> list[SiteStatistics]:
    """Omit the training site itself, whose outcomes would otherwise count twice and leak into validation."""
    if not statistics.simulated and any(site.simulated for site in prior_sites):
        raise ModelError("--prior holds simulated data, which is never a prior for real children; train without it")
    other_sites = [site for site in prior_sites if not is_same_site(site, statistics)]
    if prior_sites and not other_sites:
        raise ModelError("--prior describes only these same children; name a pooled directory, or train without it")
    return other_sites
