"""`t1d-cds study` on tables and on a FHIR cohort, and the published glycaemic profile."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.harness import CLINIC_END, BenchmarkRun, Timing
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from models.published import apply_published_rules, profile_text
from models.published.profile import build_glycaemic_profile
from models.study.options import MAX_COLUMNS, MAX_ROWS


def run_benchmark(bench: BenchmarkRun) -> None:
    sizes = [(79, 24)] if bench.quick else [(79, 24), (790, 24), (MAX_ROWS, MAX_COLUMNS - 1)]
    for rows, variables in sizes:
        path = bench.directory / f"study-{rows}.csv"
        _build_table(rows, variables, bench.seed).to_csv(path, index=False)
        timing = _time_study(bench, path, "--outcome", "outcome")
        bench.record_timing("study", f"{rows:,} rows, {variables} variables", timing)
        if rows == 79:
            bench.record_goal("study of 79 rows in under 30 s", f"{timing.seconds:.1f} s", timing.seconds < 30)
    for patients in [150] if bench.quick else [150, 1_800]:
        bench.record_timing(
            "study", f"FHIR, {patients:,} simulated children", _time_study(bench, bench.simulate_clinic(patients))
        )

    with read_cohort([bench.simulate_clinic(150)], Mapper()) as cohort:
        snapshots = [timeline.get_snapshot(CLINIC_END) for batch in cohort.map(list) for timeline in batch]
    rules, profiles = bench.time_calls(
        lambda: [apply_published_rules(snapshot) for snapshot in snapshots],
        lambda: [profile_text.build_statements(build_glycaemic_profile(snapshot)) for snapshot in snapshots],
        repeat=20,
    )
    bench.record_timing("published rules", f"{len(snapshots)} simulated children", rules)
    bench.record_timing("glycaemic profile in words", f"{len(snapshots)} simulated children", profiles)


def _time_study(bench: BenchmarkRun, *arguments: object) -> Timing:
    with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
        return bench.time_command("study", *arguments, "--out", Path(directory, "report"))


def _build_table(rows: int, variables: int, seed: int) -> pd.DataFrame:
    """A third of the variables are numbers and the rest yes or no; the first eight bear on the outcome."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, variables))
    columns = {f"v{i}": np.where(v > 0.5, "Yes", "No") if i % 3 else v.round(2) for i, v in enumerate(values.T)}
    event = rng.random(rows) < expit(values[:, :8].sum(axis=1))
    return pd.DataFrame({**columns, "outcome": np.where(event, "Yes", "No")})
