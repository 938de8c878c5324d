"""The report of `evaluate` where outcomes are too few to measure performance: drift and codes alone."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

from models.errors import ModelError
from models.inference.manifest import PackManifest
from models.reporting.page import render_report
from models.training.rows import TrainingRows
from models.validation.cautions import iter_exclusion_cautions, iter_input_cautions
from models.validation.fitness import build_fitness, iter_input_limits
from models.validation.input_comparison import InputComparison
from models.validation.performance import SERVED_MODEL, ValidationSplit
from models.validation.report import SIMULATED_NOTICE, write_report_json
from models.validation.suppression import MIN_CELL_SIZE, pool_counts

TOO_FEW_OUTCOMES = (
    f"too few children to evaluate a model: at least {MIN_CELL_SIZE} with an admission and {MIN_CELL_SIZE} without are"
    " needed, on dates with 180 days of records after them; export more children or years, or give an earlier --since"
)


class InputResults(InputComparison, frozen=True, kw_only=True, rename={"splits": "designs"}):
    kind: str = "evaluation"
    simulated_data: bool
    in_sample: bool = False
    failures: dict[str, str]
    splits: dict[str, ValidationSplit]
    patient_count: int
    exclusions: dict[str, int | None]
    data_end: date


@dataclass(frozen=True)
class InputReport:
    results: InputResults

    @property
    def verdict(self) -> str:
        return f"Performance was not measured, and only the inputs were compared. There are {TOO_FEW_OUTCOMES}."

    @property
    def cautions(self) -> list[str]:
        results = self.results
        return [*iter_input_cautions(results), *iter_exclusion_cautions(results.exclusions, results.patient_count)]

    @property
    def summary(self) -> list[str]:
        """The summary as lines for a terminal."""
        simulated = [SIMULATED_NOTICE] if self.results.simulated_data else []
        return [*simulated, self.verdict, *(f"Caution: {caution}" for caution in self.cautions)]

    def write(self, output_directory: Path, manifest: PackManifest) -> None:
        not_fit_for = [*iter_input_limits(self.results), "A claim that it is validated here: it was not tested."]
        fitness = build_fitness([], not_fit_for, is_simulated=manifest.simulated or self.results.simulated_data)
        text = {"verdict": self.verdict, **fitness._asdict(), "findings": [], "cautions": self.cautions}
        write_report_json(output_directory, manifest, text, self.results)
        page = render_report("models.validation", "inputs.html", **text, results=self.results, manifest=manifest)
        (output_directory / "report.html").write_text(page, encoding="utf-8")


def build_input_report(inputs: InputComparison, data: TrainingRows) -> InputReport:
    if (patient_count := len(np.unique(data.patient_index))) < MIN_CELL_SIZE:
        raise ModelError(TOO_FEW_OUTCOMES)
    results = InputResults(
        simulated_data=data.simulated,
        failures={SERVED_MODEL: TOO_FEW_OUTCOMES},
        splits={},
        patient_count=patient_count,
        exclusions=pool_counts(data.exclusion_counts),
        data_end=data.end,
        **asdict(inputs),
    )
    return InputReport(results)
