"""Encode variables as model terms. As in the published study, each level is coded one-versus-rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from models.arrays import Floats
from models.study.sample import StudySample, is_number
from models.study.table_reader import fold_text

_REFERENCE_LEVELS = {"no", "0", "none", "normal", "negative"}


class ModelTerm(NamedTuple):
    variable: str
    level: str | None = None  # None for a number
    others: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.variable if self.level is None else f"{self.variable}: {self.level}"

    @property
    def reference_label(self) -> str:
        """The description of the reference levels."""
        return " or ".join(self.others) if len(self.others) <= 2 else f"not {self.level}"


def build_terms(sample: StudySample, names: Sequence[str]) -> list[ModelTerm]:
    terms = []
    for name in names:
        column = sample.variables[name]
        if is_number(column):
            terms.append(ModelTerm(name))
            continue
        levels = sorted(column.unique(), key=fold_text)
        coded_levels = (
            levels
            if len(levels) > 2
            else [max(levels, key=lambda level: (fold_text(level) not in _REFERENCE_LEVELS, level))]
        )
        terms += [ModelTerm(name, level, tuple(other for other in levels if other != level)) for level in coded_levels]
    return terms


def build_matrix(sample: StudySample, terms: Sequence[ModelTerm]) -> Floats:
    values = np.empty((len(sample.event), len(terms)))
    for i, term in enumerate(terms):
        column = sample.variables[term.variable]
        values[:, i] = column if term.level is None else column == term.level
    return values
