"""The site's own codes: their display names, and their comparison with those of a pack's training data."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from msgspec import Struct

from models.features.catalogue import FEATURE_COLUMNS, FEATURES
from models.inference.encoder import get_token_kind
from models.training.rows import TrainingRows
from models.training.vocabulary import MIN_PATIENT_COUNT, count_token_patients
from models.validation.drift import MIN_EXPECTED_COUNT
from models.validation.suppression import MIN_CELL_SIZE

#: Returns the display name of each token ("kind|system|code") that the records name.
CodeNameFinder = Callable[[Collection[str]], dict[str, str]]

CODE_KINDS = frozenset({"diagnosis", "procedure", "medication", "result", "test"})
_MIN_STORED_SHARE = 0.05
# A code is new only if it is this many times as common as one that the reference could have omitted.
_NEW_CODE_FACTOR = 3
_MAX_NEW_CODE_THRESHOLD = 0.75

_TOKEN_LABELS = {
    "level|hba1c": "Quarterly HbA1c",
    "state|dka": "DKA admissions by quarter",
    "state|hba1c_measured": "HbA1c measured in the quarter",
    "state|before_onset": "Quarter before onset",
    "measurement|bmi": "BMI",
    "measurement|bmi_percentile": "BMI percentile",
    "measurement|gmi": "GMI",
}


class CodeShare(Struct, frozen=True):
    label: str
    share: float  # of the patients


class CodeComparison(Struct, frozen=True):
    """Both lists start with the most common code."""

    expected_count: int  # the training codes that are common enough to be expected in these records
    absent: list[CodeShare]  # of those, the codes that no patient has; with their shares in training
    new: list[CodeShare]  # common here, and rare or absent in training

    @property
    def is_coded_differently(self) -> bool:
        return len(self.absent) > self.expected_count / 4


def count_code_patients(data: TrainingRows) -> dict[str, int]:
    """Return the number of patients with each code that occurs, most common first."""
    counts = count_token_patients(data)
    return {
        data.tokens[column]: int(counts[column])
        for column in np.argsort(-counts, kind="stable").tolist()
        if counts[column] and get_token_kind(data.tokens[column]) in CODE_KINDS
    }


def select_common_codes(data: TrainingRows) -> dict[str, float]:
    """Return the share of patients with each code that is common enough to disclose."""
    patient_count = len(np.unique(data.patient_index))
    min_count = max(MIN_PATIENT_COUNT, _MIN_STORED_SHARE * patient_count)
    counts = count_code_patients(data)
    return {token: round(count / patient_count, 2) for token, count in counts.items() if count >= min_count}


def compare_codes(
    data: TrainingRows, training_shares: Mapping[str, float], training_count: int, find_names: CodeNameFinder
) -> CodeComparison:
    """Compare the codes in `data` with `training_shares`, those of `training_count` patients."""
    counts, patient_count = count_code_patients(data), len(np.unique(data.patient_index))
    expected = {token: share for token, share in training_shares.items() if share * patient_count >= MIN_EXPECTED_COUNT}
    omitted_share = max(_MIN_STORED_SHARE, MIN_PATIENT_COUNT / training_count)
    min_count = max(MIN_CELL_SIZE, patient_count * min(_NEW_CODE_FACTOR * omitted_share, _MAX_NEW_CODE_THRESHOLD))
    absent = {token: share for token, share in expected.items() if token not in counts}
    new = {
        token: count / patient_count
        for token, count in counts.items()
        if count >= min_count and token not in training_shares
    }
    names = find_names([*absent, *new])
    absent_codes, new_codes = (
        [CodeShare(format_token_label(token, names), round(share, 2)) for token, share in shares.items()]
        for shares in (absent, new)
    )
    return CodeComparison(len(expected), absent_codes, new_codes)


def format_token_label(token: str, code_names: Mapping[str, str]) -> str:
    """Return a token's display name, which may contain a site's text and must be escaped."""
    kind, _, name = token.partition("|")
    if token in _TOKEN_LABELS:
        return _TOKEN_LABELS[token]
    if kind in ("level", "state", "measurement"):
        return FEATURES[FEATURE_COLUMNS[name]].label if name in FEATURE_COLUMNS else _format_identifier(name)
    system, _, code = name.partition("|")
    if not (code := code.replace("|", " ").strip()):
        return f"{_format_identifier(kind)}: {name}"
    system_name = system.rstrip("/").rpartition("/")[2]
    if token in code_names:
        return f"{code_names[token]} ({system_name} {code})"
    return f"{_format_identifier(kind)}: {code} ({system_name})"


def _format_identifier(name: str) -> str:
    return name.replace("_", " ").capitalize().replace("Cgm", "CGM")
