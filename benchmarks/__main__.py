"""Run the benchmarks: `python -m benchmarks [--quick] [NAME...]`."""

import argparse
import sys
from compileall import compile_dir
from importlib import import_module
from pathlib import Path

from benchmarks.harness import BenchmarkRun

NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef run_benchmark(" in path.read_text()
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; all by default")
parser.add_argument("--quick", action="store_true", help="small inputs only, to see that everything runs")
parser.add_argument("--seed", type=int, default=BenchmarkRun.seed)
parser.add_argument("--directory", type=Path, default=Path("build/bench"), help="for inputs and results")
options = parser.parse_args()

# pip compiles an installed package. Otherwise, with PYTHONDONTWRITEBYTECODE set, every process would compile it again.
for package in ("cds_service", "fhir_mapping", "models"):
    compile_dir(Path(__file__).parents[1] / package, quiet=1)
options.directory.mkdir(parents=True, exist_ok=True)
bench = BenchmarkRun(options.directory.resolve(), options.quick, options.seed)
for name in options.names or NAMES:
    print(f"\n## {name}", flush=True)
    import_module(f"benchmarks.{name}").run_benchmark(bench)
    bench.save_results(bench.directory / "results.json")
if bench.missed_goals and not bench.quick:
    sys.exit(f"Goals missed: {'; '.join(bench.missed_goals)}")
