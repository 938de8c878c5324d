"""`t1d-cds rank` on a regional cohort. Its files take 30 GB."""

from benchmarks.harness import BenchmarkRun
from benchmarks.rank import compare_with_parser


def run_benchmark(bench: BenchmarkRun) -> None:
    patient_count = 200 if bench.quick else 100_000
    label = f"{patient_count:,} simulated children"
    peak_mb = compare_with_parser(bench, bench.simulate_clinic(patient_count), label, max_ratio=0.75).peak_mb or 0
    bench.record_goal(f"rank on {label} stays under 1 GB, all processes together", f"{peak_mb:.0f} MB", peak_mb < 1000)
