"""Many rare local codes, all independent of the DKA hazard."""

from itertools import accumulate

from cds_service.demo.simulator.chart.codes import LOCAL, Json, build_concept
from cds_service.demo.simulator.chart.medications import write_prescription
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext


class _RareCodeSet:
    def __init__(self, kind: str, size: int) -> None:
        ranks = range(101, 101 + size)
        self._codes = [build_concept(LOCAL + kind, f"{kind[0].upper()}{n:04}", f"Simulated {kind} {n}") for n in ranks]
        self._cumulative_weights = list(accumulate(1 / (rank - 90) for rank in ranks))

    def sample_codes(self, writer: ChartWriter, mean: float) -> list[Json]:
        count = int(writer.rng.random() * (2 * mean) + writer.rng.random())
        return writer.rng.choices(self._codes, cum_weights=self._cumulative_weights, k=count) if count else []


_DIAGNOSES = _RareCodeSet("diagnosis", 260)
_PROCEDURES = _RareCodeSet("procedure", 220)
_MEDICATIONS = _RareCodeSet("medication", 90)
_TESTS = _RareCodeSet("laboratory", 140)


def write_rare_codes(writer: ChartWriter, context: EncounterContext, *, mean_test_count: float) -> None:
    """Add rare diagnoses, procedures and medications, and on average `mean_test_count` laboratory results."""
    for code in _DIAGNOSES.sample_codes(writer, 1.2):
        writer.add_diagnosis(context, code)
    for code in _PROCEDURES.sample_codes(writer, 1.4):
        writer.add_procedure(context, code)
    for code in _MEDICATIONS.sample_codes(writer, 0.7):
        write_prescription(writer, context, code, days=30)
    for code in _TESTS.sample_codes(writer, mean_test_count):
        writer.add_lab_result(context, code, round(writer.rng.lognormvariate(3, 0.3), 1), "mg/dL")
