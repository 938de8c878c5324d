"""Write report.html and report.json, and summarize the findings and cautions."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

from models.formatting import format_hba1c_level, join_words
from models.published.predictors import POOR_CONTROL_PERCENT
from models.reporting import page
from models.reporting.formats import choose_decimals, format_number, format_odds_ratio, format_percent
from models.study import cart, clusters, figures, performance, regression
from models.study.analysis import Study
from models.study.cohort import CohortOrigin
from models.study.options import OUTCOME
from models.study.table_reader import fold_text

_MIN_EVENTS_PER_TERM = 10
_MAX_OPTIMISM = 0.05
_MIN_STABLE_SHARE = 0.5
_STRENGTHS = ((0.7, "weakly"), (0.8, "moderately well"), (inf, "well"))  # by the upper limit of the AUROC
_MAX_INCOMPLETE_FRACTION = 0.1


@dataclass(frozen=True)
class StudyReport:
    study: Study
    source: str  # the name of what was read
    origin: CohortOrigin | None = None  # for a FHIR cohort

    def write(self, output_directory: Path) -> None:
        values: dict[str, object] = {
            "source": self.source,
            "cohort": self.origin,
            "findings": self.findings,
            "cautions": self.cautions,
        }
        values |= {
            "outcome_definition": self.outcome_definition,
            "conclusion": self.conclusion,
            "better_than_chance": self.better_than_chance,
        }
        values |= vars(self.study)
        (output_directory / "report.json").write_bytes(page.encode_json(values))
        rules = {
            "tree": cart.LIMITS,
            "silhouette": clusters.GOOD_SILHOUETTE,
            "max_terms": regression.MAX_TERMS,
            "min_level_count": regression.MIN_LEVEL_COUNT,
            "fold_resamples": performance.FOLD_RESAMPLES,
        }
        html = page.render_report(
            "models.study",
            "study.html",
            **values,
            images=figures.draw_figures(self.study, with_classes=self.better_than_chance["tree"]),
            rules=rules,
        )
        (output_directory / "report.html").write_text(html, encoding="utf-8")

    @property
    def outcome_definition(self) -> str:
        data, options = self.study.data, self.study.options
        if self.origin and fold_text(options.outcome) == OUTCOME:
            return (
                f"{data.event}. Poor control is a mean HbA1c of {POOR_CONTROL_PERCENT}% "
                f"({format_hba1c_level(POOR_CONTROL_PERCENT, 'mmol/mol')}) or more, over all results up to "
                f"{self.origin.as_of}, apart from those in the 30 days after onset."
            )
        return f"{data.event}, as recorded in {self.source}. Rows with any other value do not have the outcome."

    @property
    def better_than_chance(self) -> dict[str, bool]:
        validation, limit = self.study.cross_validation, performance.compute_chance_limit(self.study.data)
        return {"regression": bool(validation.regression.auroc > limit), "tree": bool(validation.tree.auroc > limit)}

    @property
    def conclusion(self) -> str:
        data, models, validation = self.study.data, self.study.models, self.study.cross_validation
        if data.giveaways:
            return (
                f"Draw no conclusion yet: {join_words(data.giveaways)} gives the outcome away. "
                "Run the study again with --ignore if the outcome was derived from it."
            )
        aurocs = {"regression": validation.regression.auroc, "tree": validation.tree.auroc}
        if not (useful := [name for name in aurocs if self.better_than_chance[name]]):
            return (
                f"These variables do not predict the outcome, as far as {data.rows:,} rows can tell. Both models were "
                f"no better than chance on held-out rows (AUROC {aurocs['regression']:.2f} and {aurocs['tree']:.2f}; "
                "chance is 0.50). Do not use the tree's groups or the odds ratios to classify children."
            )
        best = max(useful, key=aurocs.__getitem__)
        strength = next(word for limit, word in _STRENGTHS if round(aurocs[best], 2) < limit)
        sentences = [
            f"These variables predict the outcome {strength}: on held-out rows, the {best} ranked a row with the "
            f"outcome above one without it {100 * aurocs[best]:.0f} times in 100, where chance gives 50."
        ]
        terms = [coefficient.term for coefficient in models.regression.coefficients[:-1]]
        stable_terms = [term for term in terms if validation.selected.get(term, 0) >= _MIN_STABLE_SHARE]
        if stable_terms and "regression" in useful:
            sentences.append(f"The most consistent associations were with {join_words(stable_terms)}.")
        sentences += [
            f"The {name} was no better than chance, so do not use it." for name in aurocs if name not in useful
        ]
        return " ".join([*sentences, "These are associations in one cohort, and not causes."])

    @property
    def findings(self) -> list[str]:
        data, models, validation = self.study.data, self.study.models, self.study.cross_validation
        lines = [
            f"{data.rows:,} of {data.rows_read:,} {'simulated ' * data.simulated}rows analysed, "
            f"{data.events:,} ({format_percent(data.events / data.rows)}) with {data.event}; "
            f"{data.rows_read - data.rows:,} lost to missing values"
            f"{_format_rows_without_outcome(data.rows_without_outcome)}.",
            f"Associated with it (p < 0.05): {join_words(models.candidates) or 'no variable'}.",
        ]
        terms = [_format_odds_ratio(coefficient) for coefficient in models.regression.coefficients[:-1]]
        leaves = len(list(models.tree.root.iter_leaves()))
        fitted = (
            (
                f"Regression odds ratios: {'; '.join(terms)}" if terms else "Regression kept no term",
                models.regression.apparent,
            ),
            (f"Tree of {leaves} leaves" if leaves > 1 else "Tree kept no split", models.tree.apparent),
        )
        for (description, apparent), validated in zip(fitted, (validation.regression, validation.tree), strict=True):
            lines.append(f"{description}. AUROC {validated.auroc:.2f} cross-validated, {apparent.auroc:.2f} apparent.")
        if models.clustering is None or models.agreement is None:
            reason = (
                "were found" if len(models.candidates) > 1 else "were sought, as that needs two associated variables"
            )
            return [*lines, f"No clusters {reason}."]
        agreement = models.agreement
        kappa = f"; {agreement.strength} agreement with the tree (kappa {format_number(agreement.kappa)})"
        cluster_text = (
            f"{len(models.clustering.clusters)} clusters, silhouette {format_number(models.clustering.silhouette)}"
        )
        return [*lines, f"{cluster_text}{kappa if agreement.strength else ''}."]

    @property
    def cautions(self) -> list[str]:
        data, models, validation = self.study.data, self.study.models, self.study.cross_validation
        lines = []
        if data.simulated:
            lines.append("These children are simulated. No figure here says anything about real children.")
        if models.tree.root.branches and not self.better_than_chance["tree"]:
            lines.append(
                f"The tree is no better than chance (cross-validated AUROC {validation.tree.auroc:.2f}). Its leaves "
                "describe these rows only, and are not risk groups."
            )
        if data.rows_with_gaps > _MAX_INCOMPLETE_FRACTION * data.rows_read:
            lines.append(
                f"{data.rows_with_gaps:,} incomplete rows were excluded, most often for {data.gaps[0].variable}. "
                f"{format_percent(data.events_in_rows_with_gaps / data.rows_with_gaps)} of them had the outcome, "
                f"against {format_percent(data.events / data.rows)} of the rows kept."
            )
        for name in data.giveaways:
            lines.append(f"{name} separates the outcome completely. If the outcome was derived from it, --ignore it.")
        if data.repeating:
            lines.append(
                f"Values of {data.repeating} repeat. If it names the child, use --group: otherwise one child's rows "
                "are on both sides of a fold, and the cross-validated figures are too high."
            )
        if data.children and data.children < data.rows:
            lines.append(
                f"The {data.rows:,} rows are of {data.children:,} children. The p-values treat rows as independent, so "
                "they are too small; the BCa intervals and cross-validated figures keep each child's rows together."
            )
        terms, minority_count = len(models.regression.coefficients[:-1]), min(data.events, data.rows - data.events)
        if minority_count < _MIN_EVENTS_PER_TERM * terms:
            lines.append(
                f"The regression has {terms} terms for {minority_count} rows of the rarer outcome, so it is unstable."
            )
        optimism = max(
            models.regression.apparent.auroc - validation.regression.auroc,
            models.tree.apparent.auroc - validation.tree.auroc,
        )
        if optimism > _MAX_OPTIMISM:
            lines.append(f"Apparent AUROC is up to {optimism:.2f} too high. Quote the cross-validated figures.")
        return lines


def _format_odds_ratio(coefficient: regression.TermEstimate) -> str:
    odds = format_odds_ratio(
        coefficient.odds_ratio, choose_decimals(min(abs(coefficient.beta), coefficient.odds_ratio))
    )
    return f"{odds} for {'' if coefficient.against else 'each unit of '}{coefficient.term}"


def _format_rows_without_outcome(rows: list[int]) -> str:
    if not rows:
        return ""
    return f" (no outcome in row {rows[0]}{f' and {len(rows) - 1:,} more' if rows[1:] else ''})"
