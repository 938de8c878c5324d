"""The two HbA1c units, and the NGSP's master equation between them. Models and JSON always use percent."""

from typing import Literal

Hba1cUnit = Literal["%", "mmol/mol"]

PERCENT_PER_MMOL_PER_MOL = 0.09148
_INTERCEPT_PERCENT = 2.152


def convert_ifcc_to_ngsp(mmol_per_mol: float) -> float:
    """Return percent to one decimal, as laboratories report it."""
    return round(PERCENT_PER_MMOL_PER_MOL * mmol_per_mol + _INTERCEPT_PERCENT, 1)


def convert_ngsp_to_ifcc(percent: float) -> float:
    return (percent - _INTERCEPT_PERCENT) / PERCENT_PER_MMOL_PER_MOL
