"""Detect a run whose inputs are much worse than those of the last saved run, or than the pack expects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, timedelta

from cds_service.errors import ServiceError
from cds_service.workflows.rank.input_summary import COMPARED_TYPES, InputSummary
from cds_service.workflows.rank.ranking import RankingRun
from cds_service.workflows.rank.rows import OutreachRow
from models.inference.manifest import PackManifest

# A count fails if it is short of the expected count by both this share and this number.
_MAX_LOSS_SHARE, _MIN_LOSS_COUNT = 0.2, 5
# The same limits for patients who were ranked and are now absent from the files.
_MAX_ABSENT_SHARE, _MIN_ABSENT_COUNT = 0.1, 3
# A pack's cohort is from other years or sites, so it is a looser reference than the last run.
_MAX_PACK_LOSS_SHARE = 0.4
# The share of patients who may newly have one unmapped code. It is lower where the record is of a known input.
_MAX_NEW_CODE_SHARE, _MAX_NEW_UNUSABLE_SHARE = 0.2, 0.05
_RECENT_PERIOD = timedelta(days=183)

_COVERAGE_PREDICATES: dict[str, Callable[[OutreachRow, date], bool]] = {
    "a rank": lambda row, _: row.group == "ranked",
    "an HbA1c in the past 6 months": lambda row, start_date: (row.hba1c_date or date.min) >= start_date,
    "a visit or stay in the past 6 months": lambda row, start_date: (row.last_seen or date.min) >= start_date,
    "a DKA admission": lambda row, _: row.last_dka is not None,
    "a confirmed onset": lambda row, _: row.onset_dka is not None,
}


class DegradedRunError(ServiceError):
    """The run was not saved, because its inputs failed the comparison."""


def find_input_problems(
    run: RankingRun, baseline: RankingRun | None, pack: PackManifest | None, merges: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return one phrase per failed comparison. `baseline` is the last saved run."""
    problems: list[str] = []
    inputs, patient_count = run.metadata.inputs, len(_list_eligible(run))
    if baseline:
        problems += _compare_patients(run, baseline, merges)
        problems += _compare_coverage(run, baseline)
        if inputs and baseline.metadata.inputs and (baseline_count := len(_list_eligible(baseline))):
            scale = patient_count / baseline_count
            problems += _compare_record_counts(inputs, baseline.metadata.inputs, min(scale, 1))
            problems += _compare_unmapped_codes(inputs, baseline.metadata.inputs, patient_count, scale)
    # Once a run of this pack is saved, it is the better reference, and a forced difference must not fail every night.
    if inputs and pack and not pack.simulated and not (baseline and baseline.metadata.model == pack.id):
        problems += _compare_with_pack(inputs, pack, patient_count)
    return problems


def _list_eligible(run: RankingRun) -> list[OutreachRow]:
    return [row for row in run.rows if row.group != "not_eligible"]


def _is_shortfall(found_count: int, expected_count: float, max_share: float = _MAX_LOSS_SHARE) -> bool:
    return expected_count - found_count >= max(max_share * expected_count, _MIN_LOSS_COUNT)


def _compare_patients(run: RankingRun, baseline: RankingRun, merges: Mapping[str, Sequence[str]]) -> Iterator[str]:
    present_ids = {row.patient for row in run.rows}.union(*merges.values())
    ranked = baseline.get_group("ranked")
    absent_count = sum(row.patient not in present_ids for row in ranked)
    if absent_count >= max(_MAX_ABSENT_SHARE * len(ranked), _MIN_ABSENT_COUNT):
        yield f"{absent_count:,} of the {len(ranked):,} children ranked in the last run are not in the files"
    elif ranked and not run.get_group("ranked"):
        yield f"no child is ranked, against {len(ranked):,} in the last run"


def _compare_coverage(run: RankingRun, baseline: RankingRun) -> Iterator[str]:
    """Compare the patients who are in both runs, so that a change of membership is not read as lost records."""
    rows = {row.patient: row for row in run.rows}
    pairs = [(rows[row.patient], row) for row in _list_eligible(baseline) if row.patient in rows]
    # One start date for both, so that the passage of time is not read as lost records either.
    start_date = min(run.metadata.as_of, baseline.metadata.as_of) - _RECENT_PERIOD
    for name, has_input in _COVERAGE_PREDICATES.items():
        found_count = sum(has_input(row, start_date) for row, _ in pairs)
        expected_count = sum(has_input(baseline_row, start_date) for _, baseline_row in pairs)
        if _is_shortfall(found_count, expected_count):
            yield f"{found_count:,} children have {name}, against {expected_count:,} in the last run"


def _compare_record_counts(inputs: InputSummary, baseline: InputSummary, scale: float) -> Iterator[str]:
    for name in inputs.types:
        found_count, expected_count = inputs.record_counts.get(name, 0), scale * baseline.record_counts.get(name, 0)
        if _is_shortfall(found_count, expected_count):
            yield f"{found_count:,} usable {name} records, against {expected_count:,.0f} expected from the last run"


def _compare_unmapped_codes(
    inputs: InputSummary, baseline: InputSummary, patient_count: int, scale: float
) -> Iterator[str]:
    comparisons = (
        ("the unmapped result code", inputs.unmapped_codes, baseline.unmapped_codes, _MAX_NEW_CODE_SHARE),
        ("an excluded record of", inputs.unusable_inputs, baseline.unusable_inputs, _MAX_NEW_UNUSABLE_SHARE),
    )
    for phrase, counts, baseline_counts, max_share in comparisons:
        for name, count in sorted(counts.items()):
            baseline_count = baseline_counts.get(name, 0)
            # A code that was already common grows with time, and is not new.
            is_new = count > 2 * scale * baseline_count
            if is_new and count - scale * baseline_count >= max(max_share * patient_count, _MIN_LOSS_COUNT):
                yield f"{count:,} children have {phrase} {name}, against {baseline_count:,} in the last run"


def _compare_with_pack(inputs: InputSummary, pack: PackManifest, patient_count: int) -> Iterator[str]:
    for name, share in (pack.held_by or {}).items():
        found_count = inputs.patient_counts.get(name, 0)
        if name in COMPARED_TYPES and _is_shortfall(found_count, share * patient_count, _MAX_PACK_LOSS_SHARE):
            yield f"{found_count / patient_count:.0%} of children have {name} records, against {share:.0%} in training"


def list_new_codes(run: RankingRun, baseline: RankingRun | None) -> list[str]:
    """Return the unmapped result codes and excluded inputs that `baseline` did not have."""
    inputs, baseline_inputs = run.metadata.inputs, baseline.metadata.inputs if baseline else None
    if not (inputs and baseline_inputs):
        return []
    known_names = {*baseline_inputs.unmapped_codes, *baseline_inputs.unusable_inputs}
    return sorted({*inputs.unmapped_codes, *inputs.unusable_inputs} - known_names)
