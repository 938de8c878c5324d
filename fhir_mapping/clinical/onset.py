"""Determine the type of diabetes, its onset date, and whether the onset is confirmed."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from datetime import date, timedelta

from fhir_mapping.clinical.facts import (
    ANTIBODIES,
    DKA_CONCEPTS,
    UNDATED,
    Diagnosis,
    Episode,
    Fact,
    Finding,
    Measurement,
    Onset,
)

#: Concept of a finding that C-peptide was tested, though its value is excluded.
UNREAD_C_PEPTIDE = "c_peptide_test"
ONSET_WINDOW = timedelta(days=30)
ONSET_DKA_WINDOW = timedelta(days=14)
_DIAGNOSTIC_HBA1C = 6.5


def is_at_onset(event_date: date, onset: Onset | None) -> bool:
    """Return whether DKA on `event_date` is DKA at onset, which requires a confirmed onset."""
    return onset is not None and onset.confirmed and event_date - onset.event_date <= ONSET_DKA_WINDOW


def find_onset(
    t1d: Sequence[Diagnosis],
    episodes: Sequence[Episode],
    measurements: Mapping[str, Sequence[Measurement]],
    findings: Mapping[str, Sequence[Finding]],
    max_date: date,
) -> Onset | None:
    """Return the onset, or None with no dated diagnosis. `max_date` caps the midpoint of a partial date."""
    evidence = _list_diagnosis_dates(t1d, max_date)
    if not evidence:
        return None
    if episodes:
        evidence.append((episodes[0].event_date, episodes[0].sources[0]))
    results = measurements.get("hba1c", ())
    elevated_result = next(
        (result for result in results if result.value >= _DIAGNOSTIC_HBA1C and result.bound != "<"), None
    )
    if elevated_result:
        evidence.append((elevated_result.event_date, elevated_result.source))
    onset_date = min(evidence)[0]
    diagnostic_tests: list[Sequence[Fact]] = [
        measurements.get("c_peptide", ()),
        *(findings.get(name, ()) for name in (*ANTIBODIES, UNREAD_C_PEPTIDE)),
    ]
    confirming_ranges = [
        diagnosis.date_range or (diagnosis.event_date, diagnosis.event_date) for diagnosis in t1d if diagnosis.stated
    ]
    confirming_ranges += [(tests[0].event_date, tests[0].event_date) for tests in diagnostic_tests if tests]
    confirmed = any(first - ONSET_WINDOW <= onset_date <= last + ONSET_WINDOW for first, last in confirming_ranges)
    return Onset(
        onset_date, confirmed, tuple(sorted({source for event_date, source in evidence if event_date == onset_date}))
    )


def _list_diagnosis_dates(t1d: Sequence[Diagnosis], max_date: date) -> list[tuple[date, str]]:
    dates = [
        (diagnosis.event_date, diagnosis.source)
        for diagnosis in t1d
        if diagnosis.date_range is None and diagnosis.event_date != UNDATED
    ]
    # The narrower range first, so that "2019-11" settles "2019".
    ranges = sorted(
        (
            diagnosis.date_range[1] - diagnosis.date_range[0],
            diagnosis.date_range,
            diagnosis.event_date,
            diagnosis.source,
        )
        for diagnosis in t1d
        if diagnosis.date_range
    )
    sorted_dates = sorted({event_date for event_date, _ in dates})
    for _, (first, last), midpoint, source in ranges:
        index = bisect_left(sorted_dates, first)
        if index == len(sorted_dates) or sorted_dates[index] > last:
            sorted_dates.insert(index, min(midpoint, max_date))
        dates.append((sorted_dates[index], source))
    return dates


def get_ineligibility_reason(
    diagnoses: Mapping[str, Sequence[Diagnosis]], findings: Mapping[str, Sequence[Finding]]
) -> str | None:
    """Return why the patient does not count as type 1, or None. Real charts have stray codes of other types."""
    if "t1d" not in diagnoses:
        return "no diagnosis of type 1 diabetes"
    other_types = [diagnosis for name in ("type2", "other_diabetes") for diagnosis in diagnoses.get(name, ())]
    # Hospitals often code DKA under E11 or E13 whatever the type, so such a code does not outvote another diagnosis.
    dka_sources = {diagnosis.source for concept in DKA_CONCEPTS for diagnosis in diagnoses.get(concept, ())}
    if any(diagnosis.source not in dka_sources for diagnosis in diagnoses["t1d"]):
        other_types = [diagnosis for diagnosis in other_types if diagnosis.source not in dka_sources]
    other_count = _count_sources(other_types)
    if not other_count:
        return None
    type1_count = _count_sources(diagnoses["t1d"])
    if type1_count > other_count or any(
        test.value == "positive" for name in ANTIBODIES for test in findings.get(name, ())
    ):
        return None
    total_count = type1_count + other_count
    return f"only {type1_count} of {total_count} diabetes codes name type 1, and no islet antibody is positive"


def _count_sources(diagnoses: Sequence[Diagnosis]) -> int:
    return len({diagnosis.source for diagnosis in diagnoses})
