"""Text shared by the `rank` command, the HTML file and the worklist."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from cds_service.workflows.rank.ranking import RankingRun
from cds_service.workflows.rank.rows import GROUPS, OutreachRow, RowGroup, RunMetadata, sum_expected_admissions
from models.formatting import format_hba1c_level as format_hba1c_level
from models.formatting import format_risk as format_risk
from models.inference.manifest import HORIZON_DAYS
from models.published.risk_factors import RISK_FACTORS

SIMULATED = "The model was trained on simulated children. Its risks are for trying the product, and not for care."
EXPLANATIONS: dict[RowGroup, str] = {
    "ranked": f"By the risk of an admission for ketoacidosis (DKA) within {HORIZON_DAYS} days.",
    "not_seen": "They may have moved to another clinic, or have no care at all. The model is not trained on such "
    "children, so they have no risk here, which does not mean that it is low.",
    "not_scored": "They have type 1 diabetes, but no risk could be given. That does not mean that it is low.",
    "not_eligible": "The model is not meant for these patients. If a child is here by mistake, check the codes.",
}
_PUBLISHED_EXPLANATIONS: dict[RowGroup, str] = {
    "ranked": "By published risk factors for ketoacidosis (DKA). No model is in use, so this is an order and not a"
    " risk, and it has not been tested on this clinic's children.",
    "not_seen": "They may have moved to another clinic, or have no care at all. Their records are too old to rank,"
    " which does not mean that their risk is low.",
    "not_scored": "They have type 1 diabetes, but could not be ranked. That does not mean that their risk is low.",
    "not_eligible": "The list is not meant for these patients. If a child is here by mistake, check the codes.",
}
PUBLISHED_SOURCES = "; ".join(dict.fromkeys(factor.citation.reference for factor in RISK_FACTORS))
APPOINTMENTS_NOT_READ = "Appointments were not read, so missed and booked appointments may not be shown."
FIRST_ADMISSION_TITLE = "No DKA since onset"
FIRST_ADMISSION_EXPLANATION = (
    "Children with no DKA on record after onset, ranked among themselves. Earlier DKA fills the top of the main list,"
    " so a child who may be heading for a first admission seldom reaches it."
)


def get_explanation(group: RowGroup, metadata: RunMetadata) -> str:
    return (EXPLANATIONS if metadata.has_model else _PUBLISHED_EXPLANATIONS)[group]


def summarize_run(run: RankingRun, top: int | None) -> list[str]:
    group_sizes = Counter(row.group for row in run.rows)
    counts = ", ".join(
        f"{group_sizes[group]:,} {title.lower()}" for group, title in GROUPS.items() if group_sizes[group]
    )
    lines = [f"As of {run.metadata.as_of}: {counts}."]
    if not run.metadata.has_model:
        lines.append("Ordered by published risk factors. No model is in use, so the list has no risks.")
    elif ranked := run.get_group("ranked"):
        lines.append(describe_expected_admissions(ranked[:top]))
    if count := sum(bool(row.care_flags) for row in run.rows):
        lines.append(f"With a care flag: {format_child_count(count)}.")
    if count := sum(bool(row.possible_dka) for row in run.rows):
        lines.append(f"Possible DKA, to check in the chart: {format_child_count(count)}.")
    if count := sum(row.has_unknown_dka_history for row in run.rows):
        lines.append(f"DKA history unknown, and so not scored: {format_child_count(count)}.")
    if "Appointment" in run.metadata.unread_types:
        lines.append(APPOINTMENTS_NOT_READ)
    if run.metadata.has_stale_data:
        lines.append(describe_stale_data(run.metadata))
    if run.metadata.simulated:
        lines.append(SIMULATED)
    return [*lines, *run.notes]


def describe_expected_admissions(rows: Sequence[OutreachRow]) -> str:
    children = "this child" if len(rows) == 1 else f"these {len(rows):,} children"
    expected = sum_expected_admissions(rows)
    count = "under 0.1" if expected < 0.05 else f"{expected:,.1f}"
    return f"Expected among {children}: {count} admitted for DKA within {HORIZON_DAYS} days."


def format_child_count(count: int) -> str:
    return "1 child" if count == 1 else f"{count:,} children"


def describe_stale_data(metadata: RunMetadata) -> str:
    data_end = metadata.data_end or metadata.as_of
    return (
        f"The records end on {format_long_date(data_end)}, {(metadata.as_of - data_end).days} days before"
        " the date of this list. Later visits, results and admissions are not seen."
    )


def describe_possible_dka(row: OutreachRow) -> str | None:
    if not row.possible_dka:
        return None
    text = f"possible DKA on {' and '.join(map(format_long_date, row.possible_dka))}"
    return text if row.risk_upper is None else f"{text}: risk {format_risk(row.risk_upper)} if admitted"


def describe_dka_count(row: OutreachRow) -> str:
    """Describe the admission count of a row with a known history and either an admission or no possible DKA."""
    if row.dka_episodes:
        return f"at least {row.dka_episodes}" if row.history_start or row.possible_dka else str(row.dka_episodes)
    if row.history_start:
        return f"not known before {format_long_date(row.history_start)}"
    return "at onset only" if row.onset_dka else "none"


def format_long_date(value: date) -> str:
    return f"{value.day} {value:%b %Y}"


def format_percentage_points(change: float) -> str:
    """Format a risk difference with an arrow, so that its direction does not depend on colour."""
    size = f"{abs(change) * 100:.1f}"
    return "0.0" if size == "0.0" else f"{'▲ +' if change > 0 else '▼ −'}{size}"
