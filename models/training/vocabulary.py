"""Fit the LSTM's vocabulary and input scaling, from the training patients only."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from models.arrays import Floats, Integers, split_batches
from models.assessment.eligibility import AGE_LIMIT
from models.features import periods
from models.features.catalogue import FEATURE_NAMES
from models.features.notes import PLAIN_TOKEN_KIND
from models.inference.encoder import LstmEncoder, ScaledInput, get_token_kind
from models.training.rows import TrainingRows

#: The number of most frequent tokens kept per group of token kinds (doi:10.2196/47592).
_TOKEN_QUOTAS = {
    ("diagnosis", "procedure"): 200,
    ("medication",): 50,
    ("result", "test"): 100,
    ("answer", "score"): 100,
    ("note",): 20,
    ("note_length",): 20,
    ("word",): 100,
    ("pair",): 100,
}
#: A token must occur in this many patients, so that a pack discloses nothing about a few.
MIN_PATIENT_COUNT = 20
#: A word must also occur in this share of patients, which no given name does.
_MIN_WORD_SHARE = 0.05

_QUOTA_GROUPS = {kind: kinds for kinds in _TOKEN_QUOTAS for kind in kinds}
_MIN_MEDIAN_ROW_COUNT = 50
# These limit the memory of the temporary copies.
_SCALING_BATCH_SIZE, _TOKEN_GROUP_COUNT, _FLATTENED_CELL_COUNT = 1024, 4, 100_000


class EncodedRows(NamedTuple):
    """Rows in an encoder's vocabulary and scale."""

    current: Floats
    steps: csr_array  # the distinct periods
    periods: Integers  # each row's seven indices into `steps`

    def get_dense_inputs(self, batch: Integers | slice = slice(None)) -> tuple[Floats, Floats]:
        """Return the inputs of `Lstm.predict_weibull`. They are large, so pass a `batch` of rows."""
        indices = self.periods[batch]
        return self.current[batch], self.steps[indices.ravel()].toarray().reshape(*indices.shape, self.steps.shape[1])

    def flatten_rows(self, indices: Integers) -> Floats:
        """Return the current features, the latest period and the mean period of the rows at `indices`, side by side."""
        flat = np.empty((len(indices), self.current.shape[1] + 2 * self.steps.shape[1]), np.float32, "F")
        for batch in split_batches(len(indices), _FLATTENED_CELL_COUNT // flat.shape[1] + 1):
            current, sequences = self.get_dense_inputs(indices[batch])
            flat[batch] = np.hstack([current, sequences[:, -1], sequences.mean(axis=1)])
        return flat


def is_learned(token: str) -> bool:
    """Return whether the token is a site-specific code, answer or word, rather than a built-in series."""
    return get_token_kind(token) in _QUOTA_GROUPS


def fit_encoder(rows: TrainingRows, columns: Sequence[int], *, learned: bool = True) -> LstmEncoder:
    """Fit an encoder for the catalogue features in `columns`, with no `typical_period` yet.

    `learned=False` omits site-specific tokens.
    """
    indices, _ = _find_used_steps(rows)
    selected = _select_tokens(rows.tokens, count_token_patients(rows), len(np.unique(rows.patient_index)))
    selected = [column for column in selected if learned or not is_learned(rows.tokens[column])]
    scales = {}
    for group in (selected[offset::_TOKEN_GROUP_COUNT] for offset in range(_TOKEN_GROUP_COUNT)):
        by_token = rows.steps[:, group][indices].tocsc()
        for column, start, stop in zip(group, by_token.indptr, by_token.indptr[1:], strict=False):
            scales[column] = _fit_token_scale(rows.tokens[column], by_token.data[start:stop], len(indices))
    current = tuple(_fit_standard_scale(FEATURE_NAMES[column], rows.current[:, column]) for column in columns)
    vocabulary = tuple(scales[column] for column in selected)
    return LstmEncoder(current, vocabulary, _compute_hba1c_by_age(rows), typical_period=())


def encode_rows(encoder: LstmEncoder, rows: TrainingRows) -> EncodedRows:
    """Encode `rows`, and those of `rows.steps` that they use."""
    used, step_indices = _find_used_steps(rows)
    column_of, capacity = encoder.get_token_columns(rows.tokens), np.diff(rows.steps.indptr)[used].sum()
    # The end of each buffer, which dropped tokens leave unwritten, takes no physical memory.
    all_values, all_columns = np.empty(capacity, np.float32), np.empty(capacity, np.int32)
    starts = np.zeros(len(used) + 1, rows.steps.indptr.dtype)
    for batch in split_batches(len(used), _SCALING_BATCH_SIZE):
        steps = rows.steps[used[batch]]
        count, offset = steps.shape[0], starts[batch.start]
        indices = np.repeat(np.arange(count, dtype=np.int32), np.diff(steps.indptr))
        indices, columns, values = encoder.scale(indices, column_of.take(steps.indices), steps.data)
        all_values[offset : offset + len(values)], all_columns[offset : offset + len(values)] = values, columns
        starts[batch.start : batch.stop + 1] = offset + np.searchsorted(indices, np.arange(count + 1, dtype=np.int32))
    steps = csr_array((all_values, all_columns, starts), shape=(len(used), len(encoder.vocabulary)))
    current = np.empty((len(rows), len(encoder.current)), np.float32)
    for batch in split_batches(len(rows), _SCALING_BATCH_SIZE):
        current[batch] = encoder.encode_current(rows.current[batch])
    return EncodedRows(current, steps, step_indices)


def _find_used_steps(rows: TrainingRows) -> tuple[Integers, Integers]:
    """Return the indices of the `rows.steps` that `rows` use, and `rows.periods` as indices into those."""
    is_used = np.zeros(rows.steps.shape[0], bool)
    is_used[rows.periods] = True
    return np.flatnonzero(is_used), (is_used.cumsum(dtype=np.int32) - 1)[rows.periods]


def count_token_patients(rows: TrainingRows) -> Integers:
    """Return the number of patients in `rows` who have each of `rows.tokens`."""
    steps = rows.steps
    owners = np.full(steps.shape[0], -1, np.int32)
    owners[rows.periods] = rows.patient_index[:, None]
    indices = np.flatnonzero(owners >= 0)
    present = csr_array((np.ones(steps.nnz, bool), steps.indices, steps.indptr), shape=steps.shape)
    # With 64-bit coordinates, SciPy would copy `steps.indices` to match them.
    membership = csr_array(
        (np.ones(len(indices), bool), (owners[indices], indices.astype(np.int32))),
        shape=(len(rows.patient_ids), steps.shape[0]),
    )
    return np.bincount((membership @ present).indices, minlength=steps.shape[1])


def _select_tokens(tokens: Sequence[str], patient_counts: Integers, cohort_size: int) -> list[int]:
    common = np.flatnonzero(patient_counts >= MIN_PATIENT_COUNT)
    plain = {
        tokens[column].partition("|")[2]
        for column in common.tolist()
        if get_token_kind(tokens[column]) == PLAIN_TOKEN_KIND
    }
    quota_usage: Counter[tuple[str, ...]] = Counter()
    selected = []
    for column in common[np.argsort(-patient_counts[common], kind="stable")].tolist():
        kind, _, name = tokens[column].partition("|")
        if kind == PLAIN_TOKEN_KIND:
            continue
        if kind in ("word", "pair") and (
            patient_counts[column] < ceil(_MIN_WORD_SHARE * cohort_size) or not plain.issuperset(name.split())
        ):
            continue
        if quota_group := _QUOTA_GROUPS.get(kind):
            quota_usage[quota_group] += 1
            if quota_usage[quota_group] > _TOKEN_QUOTAS[quota_group]:
                continue
        if tokens[column] != periods.AGE_WITHOUT_HBA1C:
            selected.append(column)
    return sorted(selected)


def _fit_token_scale(token: str, values: Floats, period_count: int) -> ScaledInput:
    if get_token_kind(token) in periods.LEVEL_KINDS:
        return _fit_standard_scale(token, values)
    # Counts are not centred, so that they stay sparse. The minimum scale limits the weight of rare codes.
    return ScaledInput(
        token, 0.0, _round_significant(max(np.sqrt((np.log1p(values, dtype=float) ** 2).sum() / period_count), 0.25))
    )


def _fit_standard_scale(name: str, values: Floats) -> ScaledInput:
    values = values[np.isfinite(values)].astype(float)
    # Winsorise, so that outliers do not determine the scale.
    winsorised = values.clip(*np.quantile(values, [0.002, 0.998]))
    return ScaledInput(
        name, _round_significant(winsorised.mean()), _round_significant(winsorised.std() or values.std() or 1)
    )


def _round_significant(value: float | np.floating) -> float:
    return float(f"{value:.5g}")


def _compute_hba1c_by_age(rows: TrainingRows) -> tuple[float, ...]:
    hba1c, age = rows.get_column("hba1c"), rows.get_column("age").astype(int)
    at_age = [hba1c[age == years] for years in range(AGE_LIMIT)]
    return tuple(
        _round_significant(np.nanmedian(values if len(values) >= _MIN_MEDIAN_ROW_COUNT else hba1c)) for values in at_age
    )
