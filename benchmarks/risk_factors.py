"""Compare the order of `rank` without a model with the order of the simulator's true hazard."""

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from itertools import chain
from statistics import mean

from sklearn.metrics import roc_auc_score

from benchmarks.harness import CLINIC_END, BenchmarkRun
from benchmarks.learning import SimulatedCohort
from cds_service.demo.simulator import HAZARDS, Clinic
from cds_service.workflows.rank.rows import build_outreach_row
from fhir_mapping.clinical.timeline import Timeline
from models.assessment.assess import assess_patient
from models.inference.manifest import HORIZON_DAYS

MAX_AUROC_GAP = 0.02
_HORIZON = timedelta(HORIZON_DAYS)
_LIST_DATES = [CLINIC_END - index * _HORIZON for index in range(1, 7)]


def run_benchmark(bench: BenchmarkRun) -> None:
    patient_count, seed_count = (200, 1) if bench.quick else (1500, 3)
    results = [measure_aurocs("literature", bench.seed + index, patient_count) for index in range(seed_count)]
    auroc, true_auroc = map(mean, zip(*results, strict=True))
    gaps = ", ".join(f"{seed_true_auroc - seed_auroc:.3f}" for seed_auroc, seed_true_auroc in results)
    bench.record_goal(
        f"literature: published risk factors within {MAX_AUROC_GAP} of the true hazard's AUROC",
        f"{auroc:.3f} against {true_auroc:.3f} (gap by seed: {gaps})",
        true_auroc - auroc <= MAX_AUROC_GAP,
    )


def measure_aurocs(hazard: str, seed: int, patient_count: int) -> tuple[float, float]:
    """Return the AUROC of the score and of the true hazard, over the ranked rows of six half-yearly lists."""
    clinic = Clinic(seed=seed, end=CLINIC_END, hazard=HAZARDS[hazard], leavers=False)
    batches = SimulatedCohort(clinic, patient_count).map(partial(_score_batch, clinic))
    labels, scores, hazards = zip(*chain.from_iterable(batches), strict=True)
    return float(roc_auc_score(labels, scores)), float(roc_auc_score(labels, hazards))


def _score_batch(clinic: Clinic, timelines: Iterable[Timeline]) -> list[tuple[bool, float, float]]:
    results = []
    for timeline in timelines:
        child = clinic.find_patient(timeline.demographics.id)
        for as_of in _LIST_DATES:
            if (score := build_outreach_row(assess_patient(timeline, as_of, None), as_of).score) is not None:
                is_admitted = any(as_of < start_date <= as_of + _HORIZON for start_date in child.admissions)
                results.append((is_admitted, score, child.hazard(as_of)))
    return results
