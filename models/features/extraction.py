"""Feature extraction, shared by training, the hook, the app and ranking."""

from collections.abc import Collection
from math import nan
from typing import NamedTuple

from fhir_mapping.clinical.timeline import PatientSnapshot
from models.features.catalogue import FEATURE_NAMES, compute_current_features
from models.features.model_inputs import filter_model_inputs
from models.features.periods import PeriodValues, build_periods


class PatientFeatures(NamedTuple):
    snapshot: PatientSnapshot  # only the records that the models read
    current: list[float]  # in the catalogue's order; NaN where missing
    full_snapshot: PatientSnapshot  # includes the records that the models do not read

    @property
    def periods(self) -> list[PeriodValues]:
        """The LSTM's input sequence. It is built on each access, because many callers do not need it."""
        return build_periods(self.snapshot)


def extract_features(snapshot: PatientSnapshot, inputs: Collection[str] | None = None) -> PatientFeatures:
    model_snapshot = filter_model_inputs(snapshot, inputs)
    values = compute_current_features(model_snapshot)
    return PatientFeatures(model_snapshot, [values.get(name, nan) for name in FEATURE_NAMES], snapshot)
