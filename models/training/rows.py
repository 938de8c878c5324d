"""A cohort's training rows. They keep every token, so that each fold or pack can select its own vocabulary."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from fhir_mapping.clinical.timeline import Cohort
from fhir_mapping.inputs import ALL_TYPES, REQUIRED_TYPES
from fhir_mapping.progress import Progress, ignore_progress
from models.arrays import Floats, Integers, Mask, split_batches
from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS
from models.training.landmarks import FollowUp, PatientDescriber, PatientRows, build_patient_rows
from models.training.outcomes import Outcomes, build_outcomes

_RENUMBERING_BATCH_SIZE = 1 << 20


@dataclass(frozen=True)
class TrainingRows(Outcomes):
    """`Outcomes` with the features of each row."""

    current: Floats  # per catalogue feature; NaN if missing
    periods: Integers  # seven row indices into `steps`

    steps: csr_array  # one column per token; a stored zero is an observed value
    tokens: Sequence[str]
    patient_ids: Sequence[str]  # `patient_index` indexes them
    latest: Floats  # like `current`, for every child on the clinic's list on the data end date
    simulated: bool  # true if any patient is simulated
    held_by: dict[str, float]  # the share of patients with records of each resource type
    exclusion_counts: Mapping[str, int]  # the number of patients without rows, by reason
    descriptions: Mapping[str, Any]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.held_by)

    def take_labelled(self) -> "TrainingRows":
        """Return the labelled rows. `uncertain_patient_count` still counts the patients whose rows were dropped."""
        return replace(self.take(self.labelled), dropped_uncertain=self._list_uncertain_rows())

    def get_column(self, name: str) -> Floats:
        return self.current[:, FEATURE_COLUMNS[name]]

    def take(self, selection: Mask | Integers) -> "TrainingRows":
        return replace(
            self,
            patient_index=self.patient_index[selection],
            as_of=self.as_of[selection],
            follow_up_days=self.follow_up_days[selection],
            event=self.event[selection],
            has_uncertain_dka=self.has_uncertain_dka[selection],
            departure=self.departure[selection],
            current=self.current[selection],
            periods=self.periods[selection],
        )

    def censor_at(self, end_date: date) -> "TrainingRows":
        """Return the rows censored at `end_date`."""
        rows = self.take(self.as_of < np.datetime64(end_date))
        remaining_days = (np.datetime64(end_date) - rows.as_of).astype(int)
        return replace(
            rows,
            follow_up_days=np.minimum(rows.follow_up_days, remaining_days),
            event=rows.event & (rows.follow_up_days <= remaining_days),
            end=min(end_date, self.end),
        )


def build_rows(
    cohort: Cohort,
    end: date,
    *,
    inputs: Collection[str] | None = None,
    describe: PatientDescriber | None = None,
    preloaded_modules: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> TrainingRows:
    """Build the rows up to the data end date `end`. To evaluate a pack, pass its resource types as `inputs`.

    `preloaded_modules` are imported while this process waits for the workers. An import error is left to their user.
    """
    collector = _RowCollector()
    # The block calls no library, because SciPy fails while torch is partly imported.
    with ThreadPoolExecutor(1) as importer:
        for name in preloaded_modules:
            importer.submit(import_module, name)
        for batch in cohort.map(partial(build_patient_rows, end=end, inputs=inputs, describe=describe)):
            for patient in batch:
                collector.add(patient)
            progress("Building quarterly rows", len(collector.descriptions), cohort.size)
    return collector.build_rows(end)


class _ArrayStore:
    """Small arrays by patient id, in one buffer. Unlike many small allocations, it is returned to the system."""

    def __init__(self, dtype: type[np.number]) -> None:
        self._dtype, self._buffer = np.dtype(dtype), bytearray()
        self._spans: dict[str, slice] = {}

    def add(self, patient_id: str, array: NDArray[Any]) -> None:
        start = len(self._buffer) // self._dtype.itemsize
        self._buffer += array.astype(self._dtype, copy=False).tobytes()
        self._spans[patient_id] = slice(start, start + array.size)

    def pop_all(self) -> NDArray[Any]:
        """Return the flattened arrays in order of patient id, and free the buffer."""
        values, self._buffer = np.frombuffer(self._buffer, self._dtype), bytearray()
        return np.concatenate([values[span] for _, span in sorted(self._spans.items())])


class _RowCollector:
    """Takes patients in any order, and orders their rows by patient id."""

    def __init__(self) -> None:
        self.descriptions: dict[str, object] = {}
        self._follow_ups: dict[str, FollowUp] = {}
        self._step_counts: dict[str, int] = {}
        self._exclusions: dict[str, str] = {}
        self._types: Counter[str] = Counter()
        self._is_simulated = self._has_latest = False
        self._token_ids: dict[str, int] = {}
        self._current, self._latest, self._values = (_ArrayStore(np.float32) for _ in range(3))
        self._periods, self._sizes, self._columns = (_ArrayStore(np.int32) for _ in range(3))

    def add(self, patient: PatientRows) -> None:
        self.descriptions[patient.id] = patient.description
        self._is_simulated |= patient.simulated
        if patient.latest is not None:
            self._has_latest = True
            self._latest.add(patient.id, patient.latest)
        if isinstance(landmarks := patient.landmarks, str):
            self._exclusions[patient.id] = landmarks
            return
        steps, token_ids = landmarks.steps, self._token_ids
        self._follow_ups[patient.id], self._step_counts[patient.id] = landmarks.follow_up, len(steps.sizes)
        self._types.update(landmarks.types.union(REQUIRED_TYPES))
        self._current.add(patient.id, landmarks.current)
        self._periods.add(patient.id, landmarks.periods)
        self._sizes.add(patient.id, steps.sizes)
        self._values.add(patient.id, steps.values)
        columns = np.array([token_ids.setdefault(token, len(token_ids)) for token in steps.tokens], np.int32)
        self._columns.add(patient.id, columns[steps.columns])

    def build_rows(self, end: date) -> TrainingRows:
        exclusion_counts = dict(Counter(reason for _, reason in sorted(self._exclusions.items())).most_common())
        if not (patient_ids := sorted(self._follow_ups)):
            reasons = "; ".join(f"{reason}: {count}" for reason, count in exclusion_counts.items())
            raise ModelError(
                f"no patient in these records has an eligible landmark date ({reasons or 'there is no Patient'});"
                " run t1d-cds check to see why"
            )
        outcomes = build_outcomes([self._follow_ups[patient_id] for patient_id in patient_ids], end)
        offsets = np.cumsum([0, *(self._step_counts[patient_id] for patient_id in patient_ids)], dtype=np.int32)
        tokens, steps = self._stack_periods()
        current = self._current.pop_all().reshape(len(outcomes), -1)
        # With no child left on the list, each child's last row stands in.
        last_rows = np.bincount(outcomes.patient_index).cumsum() - 1
        return TrainingRows(
            **vars(outcomes),
            current=current,
            periods=self._periods.pop_all().reshape(len(outcomes), -1) + offsets[outcomes.patient_index, None],
            steps=steps,
            tokens=tokens,
            patient_ids=patient_ids,
            latest=self._latest.pop_all().reshape(-1, current.shape[1]) if self._has_latest else current[last_rows],
            simulated=self._is_simulated,
            held_by={name: round(self._types[name] / len(patient_ids), 2) for name in ALL_TYPES if name in self._types},
            exclusion_counts=exclusion_counts,
            descriptions=dict(sorted(self.descriptions.items())),
        )

    def _stack_periods(self) -> tuple[list[str], csr_array]:
        tokens, columns = sorted(self._token_ids), self._columns.pop_all()
        column_of = np.argsort([self._token_ids[token] for token in tokens])
        for batch in split_batches(len(columns), _RENUMBERING_BATCH_SIZE):
            columns[batch] = column_of[columns[batch]]
        starts = np.concatenate([[0], self._sizes.pop_all()]).cumsum()
        if starts[-1] <= np.iinfo(np.int32).max:
            starts = starts.astype(np.int32)  # else SciPy widens every column index to match
        steps = csr_array((self._values.pop_all(), columns, starts), shape=(len(starts) - 1, len(tokens)))
        steps.sort_indices()  # a period's tokens come in hash order, which would change the rounding of the LSTM's sums
        return tokens, steps
