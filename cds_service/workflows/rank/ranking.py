"""Assess a whole cohort and sort it by risk."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import partial
from typing import TYPE_CHECKING

from cds_service.workflows.rank.input_summary import InputCounter
from cds_service.workflows.rank.rows import (
    GROUPS,
    PUBLISHED_MODEL_ID,
    OutreachRow,
    RowGroup,
    RunMetadata,
    build_outreach_row,
)
from fhir_mapping.clinical.timeline import Cohort, Timeline
from fhir_mapping.progress import Progress, ignore_progress
from models.assessment.assess import assess_timelines
from models.assessment.options import DEFAULT_OPTIONS, AssessmentOptions
from models.inference.pack import Pack

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class RankingRun:
    metadata: RunMetadata
    rows: Sequence[OutreachRow]  # every patient; ranked rows first, by descending risk or score
    notes: tuple[str, ...] = ()  # messages for the operator

    def to_frame(self) -> "pd.DataFrame":
        from cds_service.workflows.frames import build_ranking_frame  # it imports this module

        return build_ranking_frame(self)

    def get_group(self, group: RowGroup) -> list[OutreachRow]:
        return [row for row in self.rows if row.group == group]

    def select_top(self, count: int | None) -> list[OutreachRow]:
        """Return the first `count` ranked rows, and later ones whose possible DKA would put them among those."""
        ranked = self.get_group("ranked")
        if count is None or count >= len(ranked):
            return ranked
        cutoff = ranked[count - 1].priority or 0
        later_rows = (row for row in ranked[count:] if (upper := row.upper_priority) is not None and upper >= cutoff)
        return [*ranked[:count], *later_rows]

    def select_first_admission(self, count: int) -> list[OutreachRow]:
        """Return the first `count` ranked rows of children with no DKA after onset."""
        return [row for row in self.rows if row.first_admission_rank and row.first_admission_rank <= count]


@dataclass(frozen=True)
class PreviousRun:
    as_of: date
    model: str
    risks: dict[str, float]
    ranks: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, metadata: RunMetadata, rows: Sequence[OutreachRow]) -> "PreviousRun":
        risks = {row.patient: row.risk for row in rows if row.risk is not None}
        return cls(metadata.as_of, metadata.model, risks, {row.patient: row.rank for row in rows if row.rank})

    def apply_merges(self, merges: Mapping[str, Sequence[str]]) -> "PreviousRun":
        """Give a surviving id that was not ranked the highest risk and rank among the ids merged into it."""
        risks, ranks = dict(self.risks), dict(self.ranks)
        for survivor, retired_ids in merges.items():
            if retired_risks := [self.risks[patient] for patient in retired_ids if patient in self.risks]:
                risks.setdefault(survivor, max(retired_risks))
            if retired_ranks := [self.ranks[patient] for patient in retired_ids if patient in self.ranks]:
                ranks.setdefault(survivor, min(retired_ranks))
        return replace(self, risks=risks, ranks=ranks)


def rank_cohort(
    cohort: Cohort,
    pack: Pack | None,
    as_of: date,
    *,
    now: datetime,
    options: AssessmentOptions = DEFAULT_OPTIONS,
    data_end: date | None = None,
    is_current: bool = False,
    previous_run: PreviousRun | None = None,
    summarized_types: tuple[str, ...] = (),
    unread_types: tuple[str, ...] = (),
    progress: Progress = ignore_progress,
) -> RankingRun:
    """Rank `cohort`, by published risk factors if `pack` is None.

    `previous_run` is compared only if the same model made it. `summarized_types`, the resource types that were read,
    adds `RunMetadata.inputs`. `is_current` is that of `Timeline.get_snapshot`.
    """
    data_end = min(data_end or as_of, as_of)
    rows: list[OutreachRow] = []
    inputs = InputCounter()
    build_rows = partial(_build_rows, as_of, data_end, is_current, pack, options, bool(summarized_types))
    for batch, batch_inputs in cohort.map(build_rows):
        rows += batch
        inputs.merge(batch_inputs)
        progress("Assessing", len(rows), cohort.size)
    group_order = {group: index for index, group in enumerate(GROUPS)}
    rows.sort(key=lambda row: (group_order[row.group], *_get_priority_key(row), row.patient))
    model_id = get_model_id(pack)
    comparable = previous_run if previous_run and previous_run.model == model_id else None
    _assign_ranks([row for row in rows if row.group == "ranked"], comparable)
    metadata = RunMetadata(
        as_of=as_of,
        created_at=now,
        model=model_id,
        simulated=pack is not None and pack.simulated,
        compared_with=comparable.as_of if comparable else None,
        data_end=data_end,
        hba1c_unit=options.hba1c_unit,
        unread_types=unread_types,
        inputs=inputs.build_summary(summarized_types) if summarized_types else None,
    )
    if previous_run and not comparable:
        note = f"No changes are shown, because another model made the run as of {previous_run.as_of}."
        return RankingRun(metadata, rows, (note,))
    return RankingRun(metadata, rows)


def get_model_id(pack: Pack | None) -> str:
    return pack.id if pack else PUBLISHED_MODEL_ID


def _build_rows(
    as_of: date,
    data_end: date,
    is_current: bool,
    pack: Pack | None,
    options: AssessmentOptions,
    count_inputs: bool,
    timelines: Iterable[Timeline],
) -> tuple[list[OutreachRow], InputCounter]:
    assessments, inputs = assess_timelines(timelines, as_of, pack, options, is_current=is_current), InputCounter()
    for assessment in assessments:
        if count_inputs and assessment.status != "not_eligible":
            inputs.add_snapshot(assessment.snapshot)
    return [build_outreach_row(assessment, data_end) for assessment in assessments], inputs


def _assign_ranks(ranked: Sequence[OutreachRow], previous_run: PreviousRun | None) -> None:
    for rank, row in enumerate(ranked, 1):
        row.rank = rank
        if previous_run:
            row.previous_risk = previous_run.risks.get(row.patient)
            row.previous_rank = previous_run.ranks.get(row.patient)
    for rank, row in enumerate((row for row in ranked if row.latest_dka_date is None), 1):
        row.first_admission_rank = rank


def _get_priority_key(row: OutreachRow) -> tuple[float, float]:
    """Return the sort key within a group. The LSTM risk breaks ties of risk, and HbA1c breaks ties of score.

    Among the unranked, an uncertain DKA history comes first, then the most recently seen.
    """
    if row.priority is None:
        return -(row.has_unknown_dka_history or bool(row.possible_dka)), -(row.last_seen or date.min).toordinal()
    # The last digits depend on batch composition, and must not decide the order.
    return -round(row.priority, 9), -round((row.hba1c if row.risk is None else row.lstm_risk) or 0, 5)
