"""Write the outreach list as CSV."""

import re
from collections.abc import Iterator
from datetime import date
from pathlib import Path

from cds_service.workflows.rank import formatting
from cds_service.workflows.rank.ranking import RankingRun
from cds_service.workflows.rank.rows import DRIVER_COUNT, OutreachRow
from cds_service.workflows.safe_output import protect_identifier, write_csv

_DRIVER_COLUMNS = tuple(f"driver_{index + 1}" for index in range(DRIVER_COUNT))
# Append new columns at the end: spreadsheets and scripts refer to columns by position.
COLUMNS = (
    "rank", "patient", "name", "birth_date", "group", "risk", "lstm_risk", "tier", "above_threshold", "change",
    "expected_admissions", *_DRIVER_COLUMNS, "notes", "hba1c", "hba1c_date", "dka_episodes", "last_dka", "last_seen",
    "as_of", "compared_with", "model", "trained_on", "reference", "risk_upper", "possible_dka", "dka_at_onset",
    "history_start", "data_end", "comparison_key", "first_admission_rank", "care_flags", "mrn", "phone", "language",
    "tier_name", "risk_low", "risk_high", "previous_rank", "last_clinic_visit", "care_flag_details",
)  # fmt: skip
RISK_DECIMALS = 6


def write_csv_list(path: Path, run: RankingRun, top: int | None) -> None:
    write_csv(path, COLUMNS, build_csv_rows(run, top))


def parse_comparison_key(key: str, line_number: int) -> tuple[str, str, str]:
    """Return the as-of date, the risk and the rank as text. The last two are empty where the key has none."""
    if match := re.fullmatch(r"as_of=(\S+)(?: risk=(\S+))?(?: rank=([1-9][0-9]{0,8}))?", key):
        return match[1], match[2] or "", match[3] or ""
    raise ValueError(f"the comparison_key on line {line_number} is {key!r}, expected 'as_of=DATE risk=NUMBER'")


def _format_comparison_key(as_of: date, row: OutreachRow) -> str:
    if row.risk is not None:
        return f"as_of={as_of} risk={row.risk:.{RISK_DECIMALS}f}"
    return f"as_of={as_of} rank={row.rank}" if row.rank else f"as_of={as_of}"


def build_csv_rows(run: RankingRun, top: int | None) -> Iterator[dict[str, object]]:
    metadata, cumulative_risk = run.metadata, 0.0
    trained_on = "simulated" if metadata.simulated else "site" if metadata.has_model else "published"
    top_ranks = {row.rank for row in run.select_top(top)}
    for row in run.rows:
        cumulative_risk += row.risk or 0
        if row.rank and row.rank not in top_ranks:
            continue
        has_risk = row.risk is not None
        risk_low, risk_high = row.risk_interval or (None, None)
        yield {
            "rank": row.rank,
            "patient": row.patient,
            "name": row.name,
            "birth_date": row.birth_date,
            "group": row.group,
            "risk": _round_risk(row.risk),
            "risk_upper": _round_risk(row.risk_upper),
            "possible_dka": "; ".join(map(str, row.possible_dka)),
            "lstm_risk": _round_risk(row.lstm_risk),
            "tier": row.tier,
            "above_threshold": ("yes" if row.above_threshold else "no") if has_risk else None,
            "change": _round_risk(row.change),
            "expected_admissions": round(cumulative_risk, 2) if has_risk else None,
            **dict(zip(_DRIVER_COLUMNS, row.drivers, strict=False)),
            "notes": "; ".join(filter(None, [formatting.describe_possible_dka(row), row.reason, *row.cautions])),
            "hba1c": f"{row.hba1c_bound}{row.hba1c}" if row.hba1c_bound else row.hba1c,
            "hba1c_date": row.hba1c_date,
            "dka_episodes": None if row.possible_dka and not row.dka_episodes else row.dka_episodes,
            "last_dka": row.last_dka,
            "dka_at_onset": {True: "yes", False: "no", None: None}[row.onset_dka],
            "history_start": row.history_start,
            "last_seen": row.last_seen,
            "as_of": metadata.as_of,
            "data_end": metadata.data_end,
            "compared_with": metadata.compared_with,
            "model": metadata.model,
            "trained_on": trained_on,
            # A spreadsheet converts an id such as 007 or 12e4 to a number, but not this reference.
            "reference": f"Patient/{row.patient}",
            # Text, so that a spreadsheet neither rounds the risk nor reformats the date.
            "comparison_key": _format_comparison_key(metadata.as_of, row),
            "first_admission_rank": row.first_admission_rank,
            "care_flags": "; ".join(flag.code for flag in row.care_flags),
            "care_flag_details": "; ".join(flag.text for flag in row.care_flags),
            "mrn": row.mrn and protect_identifier(row.mrn),
            "phone": row.phone and protect_identifier(row.phone),
            "language": row.language,
            "tier_name": row.tier_name if row.risk_upper is None else None,  # a possible DKA can make it untrue
            "risk_low": _round_risk(risk_low),
            "risk_high": _round_risk(risk_high),
            "previous_rank": row.previous_rank,
            "last_clinic_visit": row.last_visit,
        }


def _round_risk(risk: float | None) -> float | None:
    return None if risk is None else round(risk, RISK_DECIMALS) + 0.0  # the sum turns -0.0 into 0.0
