"""Identify HbA1c results and convert them to NGSP percent."""

import re
from collections.abc import Sequence

from msgspec import structs

from fhir_mapping.clinical.facts import Measurement
from fhir_mapping.clinical.hba1c_units import convert_ifcc_to_ngsp
from fhir_mapping.mapping.quantities import UnusableValueError, quote_text
from fhir_mapping.terminology.tables import HBA1C_UNITS, OBSERVATIONS

# Where a result has several codes, the one that says most about its scale decides.
SCALES = ("hba1c_jds", "hba1c_fraction", "hba1c_ifcc", "hba1c", "hba1c_if_unit_fits")
#: The scale of a result whose name mentions HbA1c, but not plainly.
AMBIGUOUS_SCALE = "hba1c_doubtful"

_MIN_PERCENT, _MAX_PERCENT = OBSERVATIONS.rows["hba1c"]["plausible"]
_HBA1C_NAME = re.compile(r"a1c|glyc(at|osylat)ed h(a?emoglobin|b|gb)|glycoha?emoglobin")
# A text value may end in the laboratory's abnormal flag, as in "8.2 % (H)", which is parsed as part of the unit.
_FLAGGED_UNIT = re.compile(r"(%|mmol/mol|)(?:[(\[]?(?:hh?|high|ll?|low|a|abn|abnormal)[)\]]?[*!]?|[*!])")
_IFCC_NAME = re.compile(r"ifcc|mmol")
_GOAL_OR_GMI_NAME = re.compile(r"\b(goals?|targets?|gmi|glucose management indicator)\b")
_ESTIMATE_NAME = re.compile(r"\b(estim\w*|est|eag|ea1c|average|mean|glucose|predicted|projected)\b")
# What a laboratory adds to the name of a real result: "with eAG", "(goal <7%)".
_NAME_SUFFIX = re.compile(r"(\bwith|\bw/|\band|&|\+) ?(eag|est\w*\.? av\w* glucose).*|\((goal|target):? ?[<≤\d][^)]*\)")
_PLAIN_WORD = re.compile(
    r"(hb|hgb|ha?emoglobin)?(a1c)?|glyc(at|osylat)ed|glycoha?emoglobin|poct?|point|of|care|in|by|whole|blood|bld|b|total"
    r"|hplc|ifcc|ngsp|dcct|protocol|aligned|standardi[sz]ed|level|result|test|measurement|value|lab|external|outside"
    r"|office|clinic|capillary|fingerstick|venous|percent|mmol|mol|mfr|sfr|panel"
)


def get_hba1c_scale(concepts: Sequence[str], names: Sequence[str], *, is_other_test: bool) -> str | None:
    """Return the HbA1c scale, or None for another test. `names` are used only if no code identifies the test."""
    names = [_NAME_SUFFIX.sub("", name[:300].lower()) for name in names]
    if "not_hba1c" in concepts:
        return None
    scale = next((scale for scale in SCALES if scale in concepts), None)
    if any(map(_GOAL_OR_GMI_NAME.search, names)):
        return scale and AMBIGUOUS_SCALE
    if scale:
        return scale
    matching_names = [name for name in names if _HBA1C_NAME.search(name)]
    if is_other_test or not matching_names or any(map(_ESTIMATE_NAME.search, names)):
        return None
    is_plain = any(all(map(_PLAIN_WORD.fullmatch, re.findall(r"\w+", name))) for name in matching_names)
    if not is_plain:
        return AMBIGUOUS_SCALE
    return "hba1c_ifcc" if any(map(_IFCC_NAME.search, names)) else "hba1c"


def convert_to_percent(value: float, units: Sequence[str], unit_text: str | None, scale: str) -> float:
    """Return `value` in NGSP percent, or raise UnusableValueError. `units` are normalized, the coded one first."""
    if scale == AMBIGUOUS_SCALE:
        raise UnusableValueError("its name is not plainly HbA1c; if it is one, add it to [mapping]")
    unit = next((HBA1C_UNITS[unit] for unit in units if unit in HBA1C_UNITS), None)
    if unit is None and len(units) == 1 and (match := _FLAGGED_UNIT.fullmatch(units[0])):
        unit, units = HBA1C_UNITS.get(match[1]), ()
    if scale == "hba1c_fraction" and value < 1 and (unit == "%" or set(units) <= {"1"}):
        result = round(value * 100, 1)
    elif unit is None and units:
        raise UnusableValueError(f"unit {quote_text(unit_text)} is not an HbA1c unit")
    elif (unit or _infer_unit(value, scale)) == "mmol/mol":
        result = convert_ifcc_to_ngsp(value)
    else:
        result = convert_ifcc_to_ngsp(10.79 * value - 18.7) if scale == "hba1c_jds" else value
    if not _MIN_PERCENT <= result <= _MAX_PERCENT:
        raise UnusableValueError(
            f"HbA1c {f'{value:g} {unit}' if unit else f'{value:g}'} is outside the plausible 3–25 %"
        )
    return result


def get_reported_mmol_per_mol(value: float, percent: float) -> float | None:
    """Return the reported `value` if it was in mmol/mol. The rounded `percent` can convert back to a neighbour."""
    return value if value > percent == convert_ifcc_to_ngsp(value) else None


def _infer_unit(value: float, scale: str) -> str:
    if scale != "hba1c_if_unit_fits":
        if 3 <= value <= 20:
            return "%"
        if value >= 25 and scale == "hba1c_ifcc":
            return "mmol/mol"
    raise UnusableValueError(f"HbA1c {value:g} has no unit; expected % or mmol/mol")


def deduplicate_results(results: Sequence[Measurement]) -> list[Measurement]:
    """Keep the first result of each date and value. `results` must be sorted by event date and available date."""
    unique_results: dict[tuple[object, float], Measurement] = {}
    for result in results:
        first = unique_results.setdefault(key := (result.event_date, result.value), result)
        if result.mmol_per_mol and not first.mmol_per_mol:  # the laboratory reported both units
            unique_results[key] = structs.replace(first, mmol_per_mol=result.mmol_per_mol)
    return list(unique_results.values())
