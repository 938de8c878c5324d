"""Scale features and periods into LSTM inputs, using one pack's vocabulary and imputation values."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, repeat

import numpy as np
from msgspec import Struct

from models.arrays import Floats, Integers
from models.features import periods
from models.features.catalogue import CONCEPTS, FEATURE_COLUMNS, get_feature

#: Scaled inputs are clipped to this, so that one outlier cannot dominate a risk.
MAX_Z_SCORE = 6
#: The column of a token that is not in the vocabulary.
UNKNOWN_COLUMN = -1
_MISSING_HBA1C_COLUMN = -2

_TOKEN_GROUPS = {
    "level|hba1c": "hba1c",
    "level|days_since_dka": "dka",
    "level|not_private": "social",
    "level|missed_appointments": "care",
    "state|dka": "dka",
    "state|dka_count": "dka",
    "state|hba1c_measured": "care",
    "state|pump": "treatment",
    "state|cgm": "treatment",
    "measurement|household_size": "social",
    "measurement|family_income": "social",
    "measurement|area_income": "social",
    "level": "child",
    "state": "child",
    "encounter": "care",
    "medication": "treatment",
    "measurement": "results",
    "result": "results",
    "test": "results",
}


def get_token_kind(token: str) -> str:
    return token.partition("|")[0]


class ScaledInput(Struct, frozen=True, array_like=True):
    name: str
    centre: float
    spread: float


class LstmEncoder(Struct, dict=True):
    """Inputs are bound by name. A missing value is encoded as 0: the training mean of a level, or a zero count."""

    current: tuple[ScaledInput, ...]
    vocabulary: tuple[ScaledInput, ...]
    hba1c_by_age: tuple[float, ...]  # the median at each whole year from 0
    typical_period: tuple[float, ...]  # the mean of the encoded periods

    @property
    def current_names(self) -> list[str]:
        return [item.name for item in self.current]

    @property
    def period_names(self) -> list[str]:
        return [item.name for item in self.vocabulary]

    @cached_property
    def current_groups(self) -> list[str]:
        return [CONCEPTS[get_feature(name).concept].group for name in self.current_names]

    @cached_property
    def period_groups(self) -> list[str]:
        return [
            _TOKEN_GROUPS.get(name) or _TOKEN_GROUPS.get(get_token_kind(name), "records") for name in self.period_names
        ]

    @cached_property
    def _columns(self) -> dict[str, int]:
        columns = {name: column for column, name in enumerate(self.period_names)}
        return columns | ({periods.AGE_WITHOUT_HBA1C: _MISSING_HBA1C_COLUMN} if periods.HBA1C in columns else {})

    @cached_property
    def _current_scale(self) -> tuple[Integers, Floats, Floats]:
        columns = np.array([FEATURE_COLUMNS[name] for name in self.current_names], np.intp)
        return (
            columns,
            np.array([item.centre for item in self.current]),
            np.array([item.spread for item in self.current]),
        )

    @cached_property
    def _period_scale(self) -> tuple[Floats, Floats, Floats]:
        is_count = np.array([get_token_kind(name) not in periods.LEVEL_KINDS for name in self.period_names])
        return (
            is_count,
            np.array([item.centre for item in self.vocabulary]),
            np.array([item.spread for item in self.vocabulary]),
        )

    def encode_current(self, matrix: Floats) -> Floats:
        columns, centre, spread = self._current_scale
        scaled = ((matrix.take(columns, axis=1) - centre) / spread).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        return np.where(np.isnan(scaled), 0, scaled).astype(np.float32)

    def encode_periods(self, sequences: Sequence[Sequence[periods.PeriodValues]]) -> Floats:
        all_periods = list(chain.from_iterable(sequences))
        row_indices: Integers = np.repeat(np.arange(len(all_periods)), [len(period) for period in all_periods])
        values = np.fromiter(chain.from_iterable(map(dict.values, all_periods)), np.float32, len(row_indices))
        columns = self.get_token_columns(list(chain.from_iterable(all_periods)))
        row_indices, columns, scaled = self.scale(row_indices, columns, values)
        dense = np.zeros((len(all_periods), len(self.vocabulary)), np.float32)
        dense[row_indices, columns] = scaled
        return dense.reshape(len(sequences), periods.PERIOD_COUNT, -1)

    def get_token_columns(self, tokens: Sequence[str]) -> Integers:
        return np.fromiter(map(self._columns.get, tokens, repeat(UNKNOWN_COLUMN)), np.int32, len(tokens))

    def scale(self, row_indices: Integers, columns: Integers, values: Floats) -> tuple[Integers, Integers, Floats]:
        """Scale sparse (row, column, value) triples, so that training needs no dense matrix. Drop unknown columns."""
        in_vocabulary = columns != UNKNOWN_COLUMN
        row_indices, columns, values = row_indices[in_vocabulary], columns[in_vocabulary], values[in_vocabulary]
        if (is_missing := columns == _MISSING_HBA1C_COLUMN).any():
            values[is_missing] = np.take(self.hba1c_by_age, values[is_missing].astype(np.intp), mode="clip")
            columns[is_missing] = self._columns[periods.HBA1C]
        is_count, centre, spread = self._period_scale
        np.log1p(values, out=values, where=is_count[columns])
        return (
            row_indices,
            columns,
            ((values - centre[columns]) / spread[columns]).clip(-MAX_Z_SCORE, MAX_Z_SCORE).astype(np.float32),
        )
