"""`monitor`, `records --runs`, `backup` and `restore` on a year of weekly lists."""

import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from random import Random

from benchmarks.harness import CLINIC_END, BenchmarkRun
from cds_service.demo.programme import ProgrammePlan, ProgrammeSimulation
from cds_service.store import open_store
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from models.inference.pack import load_pack

_EHR = "https://ehr.example/fhir"


def run_benchmark(bench: BenchmarkRun) -> None:
    for patient_count in (150,) if bench.quick else (100, 1_000):
        _time_programme(bench, patient_count, interval_days=91 if bench.quick else 7)


def _time_programme(bench: BenchmarkRun, patient_count: int, interval_days: int) -> None:
    export = bench.simulate_clinic(patient_count)
    with read_cohort([export], Mapper()) as cohort:
        timelines = [timeline for batch in cohort.map(list) for timeline in batch]
    plan = ProgrammePlan(ehr=_EHR, list_dates=[CLINIC_END - timedelta(days) for days in range(364, -1, -interval_days)])
    with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
        config, url = Path(directory, "settings.toml"), f"sqlite:///{directory}/store.db"
        config.write_text(f'model = "starter"\ndatabase = "{url}"\n[[ehr]]\nfhir_server = "{_EHR}"\n')
        with closing(open_store(url)) as store:
            simulation = ProgrammeSimulation(plan, load_pack("starter"), store, CLINIC_END, Random(bench.seed))
            for as_of in plan.list_dates:
                simulation.run_cycle(timelines, as_of)
        input_label = f"{patient_count:,} simulated children, {len(plan.list_dates)} lists"
        backup = Path(directory, "backup.db")
        for name, arguments in {
            "monitor": ("monitor", export, "--out", Path(directory, "report")),
            "records --runs": ("records", "--runs", "--out", Path(directory, "runs.csv")),
            "backup": ("backup", "--out", backup),
            "restore": ("restore", backup),
        }.items():
            timing = bench.time_command(*arguments, "--config", config)
            note = f"{backup.stat().st_size / 1e6:,.0f} MB database" if backup.exists() else ""
            bench.record_timing(name, input_label, timing, note)
