"""The validation report: one self-contained HTML page, and the same results as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from models.inference import manifest as pack_manifest
from models.inference.model import AGE_MARGIN_YEARS
from models.reporting.figures import EmbeddedImage, embed_figure, use_report_style
from models.reporting.page import render_report
from models.validation import characteristics, ever_dka, figures, fitness, summary
from models.validation.acceptance import MIN_STANDARD_ERRORS
from models.validation.admissions import measure_admission_kinds
from models.validation.cautions import describe_alert_reach, iter_input_cautions, list_cautions
from models.validation.context import ReportContext
from models.validation.explanation import PlotData
from models.validation.groups import group_rows
from models.validation.performance import MODEL_NAMES, SERVED_MODEL, TOP_SHARE
from models.validation.results import ValidationResults
from models.validation.subgroups import audit_subgroups
from models.validation.suppression import MIN_CELL_SIZE

FORMAT = 1
SIMULATED_NOTICE = "Simulated data: none of this is clinical accuracy."


def write_report_json(
    output_directory: Path, manifest: pack_manifest.PackManifest, text: Mapping[str, object], results: msgspec.Struct
) -> None:
    model = {"id": manifest.id, "trained_on": manifest.trained_on}
    document = {"format": FORMAT, "model": model, **text, **msgspec.to_builtins(results)}
    (output_directory / "report.json").write_bytes(msgspec.json.encode(document) + b"\n")


@dataclass(frozen=True)
class ValidationReport:
    results: ValidationResults
    plot_data: PlotData
    context: ReportContext
    rows: pd.DataFrame = field(repr=False)  # patient-level, and never written
    alert_threshold: float
    seed: int

    @property
    def lstm_beats_chance(self) -> bool:
        return "lstm" in self.results.primary_split.models and "lstm" not in self.results.failures

    @property
    def summary(self) -> list[str]:
        """The summary as lines for a terminal."""
        simulated = [SIMULATED_NOTICE] if self.results.simulated_data else []
        verdict, findings = summary.format_verdict(self.results), summary.iter_findings(self.results)
        cautions = [f"Caution: {caution}" for caution in list_cautions(self.results)]
        # Changed inputs qualify every finding, so their cautions, which are listed first, precede the findings.
        count = len(list(iter_input_cautions(self.results)))
        return [*simulated, verdict, *cautions[:count], *findings, *cautions[count:]]

    @property
    def manifest_metrics(self) -> tuple[pack_manifest.ValidationMetric, ...]:
        """The metrics that the manifest stores for cards and pages."""
        splits = self.results.splits
        population = "on unseen children" if self.results.kind == "training" else "on this clinic's children"
        served, later = (
            self.results.primary_split.models[SERVED_MODEL],
            splits["later"].models if "later" in splits else {},
        )
        estimates = {
            f"AUROC {population}": served.auroc,
            f"AUPRC {population}": served.auprc,
            f"LSTM's AUROC {population}": self.results.primary_split.models["lstm"].auroc
            if self.lstm_beats_chance
            else None,
            "AUROC on later dates": later[SERVED_MODEL].auroc if later else None,
            "Observed over expected on later dates": later[SERVED_MODEL].observed_over_expected if later else None,
        }
        return tuple(
            pack_manifest.ValidationMetric(label, estimate.value, estimate.low, estimate.high)
            for label, estimate in estimates.items()
            if estimate
        )

    def write(self, output_directory: Path, manifest: pack_manifest.PackManifest) -> None:
        """Write report.html and report.json for the pack that `manifest` describes."""
        write_report_json(output_directory, manifest, self._build_text(manifest), self.results)
        (output_directory / "report.html").write_text(self._render_page(manifest, is_unpooled=False), encoding="utf-8")

    def render_unpooled_page(self, manifest: pack_manifest.PackManifest) -> str:
        """Return the page with every subgroup as recorded, however small. It is for internal review only."""
        rows, groups = self.rows, group_rows(self.rows, self.context.subgroups, min_count=0)
        admitted = characteristics.compare_admitted(rows, groups, min_count=0)
        results = msgspec.structs.replace(
            self.results,
            cohort=msgspec.structs.replace(self.results.cohort, admitted_against_rest=admitted),
            subgroups=audit_subgroups(rows, groups, self.alert_threshold, self.seed, min_count=0),
            admissions=measure_admission_kinds(rows, self.alert_threshold, self.seed, min_count=0),
            top_against_rest=characteristics.compare_top_risk(rows, groups, min_count=0),
        )
        return replace(self, results=results)._render_page(manifest, is_unpooled=True)

    def _build_text(self, manifest: pack_manifest.PackManifest) -> dict[str, Any]:
        return {
            "verdict": summary.format_verdict(self.results),
            **fitness.assess_fitness(self.results, is_simulated=manifest.simulated)._asdict(),
            "findings": list(summary.iter_findings(self.results)),
            "cautions": list_cautions(self.results),
            "model_facts": dict(self.context.model_facts),
        }

    def _render_page(self, manifest: pack_manifest.PackManifest, *, is_unpooled: bool) -> str:
        return render_report(
            "models.validation",
            "report.html",
            **self._build_text(manifest),
            results=self.results,
            manifest=manifest,
            is_unpooled=is_unpooled,
            ranking=summary.classify_ranking(self.results),
            alert_reach=describe_alert_reach(self.results),
            evidence=fitness.list_evidence(self.results),
            images=self._render_images(),
            names=MODEL_NAMES,
            top_share=TOP_SHARE,
            min_cell_size=MIN_CELL_SIZE,
            standard_errors=MIN_STANDARD_ERRORS,
            min_class_size=ever_dka.MIN_CLASS_SIZE,
            ages=self.results.ages,
            age_margin=AGE_MARGIN_YEARS,
        )

    @use_report_style()
    def _render_images(self) -> dict[str, EmbeddedImage]:
        results, explanation = self.results, self.results.explanation
        tested = [split for split in results.splits.values() if split.models]
        second = results.splits.get("new" if results.kind == "recalibration" else "later")
        plots = {
            "discrimination": (
                figures.plot_discrimination(tested),
                "AUROC of each model in each validation set, and ROC curves",
            ),
            "calibration": (
                figures.plot_calibration([results.primary_split, *([second] if second and second.models else [])]),
                "Observed admissions against predicted risk",
            ),
            "list": (figures.plot_precision_at_k(results.primary_split), "Precision and recall down the ranked list"),
            "net_benefit": (
                figures.plot_net_benefit(results.primary_split),
                "Net benefit of each model at each threshold",
            ),
            "beeswarm": (figures.plot_beeswarm(*self.plot_data.beeswarm), "SHAP values of the most important inputs"),
            "clusters": (figures.plot_dendrogram(self.plot_data.linkage), "Dendrogram of SHAP values"),
        }
        if explanation.main_effects:
            plots["main_effects"] = figures.plot_main_effects(explanation.main_effects), "Main effects of inputs"
        if explanation.forest_importances:
            panels = {
                "Random-forest importance": explanation.forest_importances,
                "Mean absolute Shapley value, log-odds": explanation.lstm_mean_absolute_shapley,
            }
            plots["importances"] = figures.plot_importances(panels), "Importance of the LSTM's inputs"
        if results.ever_dka:
            plots["hba1c_gain"] = figures.plot_hba1c_gain(results.ever_dka), "AUROC as each HbA1c result is added"
        return {
            name: embed_figure(
                figures.label_simulated(figure, results.simulated_data),
                alt,
                kind="png" if name == "beeswarm" else "svg",
            )
            for name, (figure, alt) in plots.items()
        }
