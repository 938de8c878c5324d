"""Simulated clinics as training rows with their true hazard, and the measures that the learning benchmarks share."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, isfinite
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score

from benchmarks.harness import CLINIC_END, BenchmarkRun
from cds_service.demo.simulator import HAZARDS, Clinic
from cds_service.demo.simulator.chart.medications import build_shared_medications
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from models.arrays import Floats, Mask
from models.inference.manifest import HORIZON_DAYS
from models.inference.model import RiskModel
from models.training.rows import TrainingRows, build_rows
from models.validation.patient_description import describe_patient

T = TypeVar("T")

_BATCH_SIZE = 25


@dataclass(frozen=True)
class SimulatedCohort:
    """Charts go through the mapper as FHIR, but never to disk."""

    clinic: Clinic
    size: int

    def map(self, function: Callable[[Iterable[Timeline]], T]) -> Iterator[T]:
        tasks = (delayed(self._map_batch)(start, function) for start in range(0, self.size, _BATCH_SIZE))
        return Parallel(-1, return_as="generator")(tasks)

    def _map_batch(self, start: int, function: Callable[[Iterable[Timeline]], T]) -> T:
        gc.set_threshold(200_000)  # as in the cohort reader's workers
        mapper, timelines, medications = Mapper(), [], build_shared_medications()
        for child in map(self.clinic.child, range(start, min(start + _BATCH_SIZE, self.size))):
            entries = [{"resource": item} for item in (*child.build_chart(), *medications)]
            bundle = {"resourceType": "Bundle", "entry": entries}
            timelines.append(mapper.build_timeline(read_document(msgspec.json.encode(bundle)).resources, child.id))
        return function(timelines)


class Sample(NamedTuple):
    rows: TrainingRows
    labelled: TrainingRows
    true_hazard: Floats  # of each labelled row, in admissions per year

    def take(self, selection: Mask) -> "Sample":
        """Return a test sample of the selected labelled rows."""
        return Sample(self.rows, self.labelled.take(selection), self.true_hazard[selection])

    @property
    def true_risk(self) -> Floats:
        """The probability of an admission if the hazard stays as it is, and the child stays at the clinic."""
        return -np.expm1(-self.true_hazard * HORIZON_DAYS / 365.25)


def build_sample(hazard: str, seed: int, size: int) -> Sample:
    """Children leave, as at a real clinic. The true hazard is that of a child who stays."""
    clinic = Clinic(seed=seed, end=CLINIC_END, hazard=HAZARDS[hazard])
    rows = build_rows(SimulatedCohort(clinic, size), clinic.end, describe=describe_patient)
    labelled, children = rows.take(rows.labelled), [clinic.find_patient(patient) for patient in rows.patient_ids]
    days = zip(labelled.patient_index, labelled.as_of.tolist(), strict=True)
    return Sample(rows, labelled, np.array([children[child].hazard(day) for child, day in days]))


def predict_risks(model: RiskModel, sample: Sample) -> Floats:
    return model.explain(sample.labelled.current)[0]


def compute_auroc_gap(scores: Floats, sample: Sample) -> float:
    """Return the true hazard's AUROC less that of `scores`."""
    label = sample.labelled.label
    return float(roc_auc_score(label, sample.true_hazard) - roc_auc_score(label, scores))


def compute_reach(scores: Floats, sample: Sample, share: float) -> float:
    """Return the fraction of admissions that the top `share` of `scores` precedes. Ties are broken at random."""
    order = np.lexsort((np.random.default_rng(0).random(len(scores)), -scores))
    label = sample.labelled.label
    return float(label[order[: round(share * len(order))]].sum() / label.sum())


def compute_coverage(model: RiskModel, sample: Sample) -> float:
    """Return the fraction of rows whose interval holds the true risk."""
    low, high = model.compute_risk_intervals(sample.labelled.current, predict_risks(model, sample)).T
    return float(((low <= sample.true_risk) & (sample.true_risk <= high)).mean())


def record_mean_goal(
    bench: BenchmarkRun, name: str, values: Sequence[float], *, low: float = -inf, high: float = inf
) -> None:
    """Record whether the mean of `values` lies between `low` and `high`."""
    limits = " and ".join(
        f"{word} {limit}" for word, limit in (("at least", low), ("at most", high)) if isfinite(limit)
    )
    measured = f"{np.mean(values):.3f} (from {min(values):.3f} to {max(values):.3f})"
    bench.record_goal(f"{name}, {limits}", measured, bool(low <= np.mean(values) <= high))
