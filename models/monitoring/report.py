"""The monitoring report: one self-contained HTML page, and the same results as JSON."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from models.formatting import format_full_date
from models.monitoring import answers, discontinuity
from models.monitoring.activity import CONTACT_WINDOW_DAYS
from models.monitoring.chart_layout import lay_out_chart
from models.monitoring.results import MonitoringResults
from models.reporting.page import encode_json, render_report

FORMAT = 1


@dataclass(frozen=True)
class MonitoringReport:
    results: MonitoringResults
    cautions: list[str]
    min_cell_size: int

    @property
    def summary(self) -> list[str]:
        """The first page as lines for a terminal."""
        lines = ["Simulated data: none of this is clinical evidence."] if self.results.simulated_data else []
        for answer in answers.build_answers(self.results).values():
            lines += [f"{answer.question} {answer.verdict}", *(f"  {finding}" for finding in answer.findings)]
        return [*lines, *(f"Caution: {caution}" for caution in self.cautions)]

    def write(self, output_directory: Path) -> None:
        text = {"answers": answers.build_answers(self.results), "cautions": self.cautions}
        (output_directory / "report.json").write_bytes(encode_json({"format": FORMAT, **text, **asdict(self.results)}))
        (output_directory / "report.html").write_text(self.render_page(), encoding="utf-8")

    def render_page(self) -> str:
        # Nightly lists would fill pages; report.json has them all.
        monthly_lists = {(item.as_of.year, item.as_of.month): item for item in self.results.lists}
        return render_report(
            "models.monitoring",
            "monitoring.html",
            "models.validation",
            results=self.results,
            manifest={"simulated": self.results.simulated_model},
            answers=answers.build_answers(self.results),
            cautions=self.cautions,
            monthly_lists=list(monthly_lists.values()),
            min_cell_size=self.min_cell_size,
            min_admitted_count=discontinuity.MIN_ADMITTED_COUNT,
            contact_window_days=CONTACT_WINDOW_DAYS,
            source_labels=answers.SOURCE_LABELS,
            confounding_notice=answers.CONFOUNDING_NOTICE,
            describe_cutoff=answers.describe_cutoff,
            format_difference=answers.format_difference,
            format_date=format_full_date,
            lay_out_chart=lay_out_chart,
        )
