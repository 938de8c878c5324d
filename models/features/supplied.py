"""What-if answers. They become facts of one PatientSnapshot, with source `SOURCE`, and never change the Timeline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from typing import NamedTuple, TypeVar, cast

from fhir_mapping.clinical.facts import (
    AppointmentEvent,
    CgmResult,
    Fact,
    Finding,
    Insurance,
    InsurancePeriod,
    Measurement,
    Treatment,
)
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.errors import ModelError
from models.published import predictors

SOURCE = "supplied"

SuppliedAnswers = Mapping[str, str | float]
FactT = TypeVar("FactT", bound=Fact)


class WhatIfQuestion(NamedTuple):
    """Answered by one of `choices` if it has any, else by a number from `low` to `high`."""

    label: str
    choices: Mapping[str, str] = {}  # value to label
    unit: str = ""
    low: float = 0
    high: float = 0
    is_integer: bool = False


_YES_OR_NO = {"yes": "Yes", "no": "No"}

QUESTIONS = {
    "hba1c": WhatIfQuestion("HbA1c today", unit="%", low=3, high=25),
    "insurance": WhatIfQuestion("Insurance", {"private": "Private", "public": "Public", "self_pay": "None"}),
    "pump": WhatIfQuestion("Uses a pump", _YES_OR_NO),
    "cgm": WhatIfQuestion("Uses a CGM", _YES_OR_NO),
    "time_in_range": WhatIfQuestion("Time in range today", unit="%", low=0, high=100),
    "cgm_wear": WhatIfQuestion("CGM wear today", unit="%", low=0, high=100),
    "missed_appointments": WhatIfQuestion("Missed appointments", unit="in the past year", high=24, is_integer=True),
    "onset_hba1c": WhatIfQuestion("HbA1c at onset", unit="%", low=3, high=25),
    "c_peptide": WhatIfQuestion("C-peptide at onset", unit="ng/mL", low=0, high=20),
    "cholesterol": WhatIfQuestion("Total cholesterol", unit="mg/dL", low=40, high=1000),
    "triglycerides": WhatIfQuestion("Triglycerides", unit="mg/dL", low=10, high=5000),
    **{name: WhatIfQuestion(question.label, question.choices) for name, question in predictors.QUESTIONS.items()},
}

_CGM_CONCEPTS = {"time_in_range": "time_in_range", "cgm_wear": "cgm_time_active"}
_AT_ONSET = {"onset_hba1c": "hba1c", "c_peptide": "c_peptide"}


def apply_supplied_answers(snapshot: PatientSnapshot, supplied: SuppliedAnswers) -> PatientSnapshot:
    for name, answer in supplied.items():
        if name not in QUESTIONS:
            raise ModelError(f"expected an answer to one of {', '.join(QUESTIONS)}, found {name!r}")
        question = QUESTIONS[name]
        if name == "missed_appointments":
            snapshot = _apply_missed_count(snapshot, int(parse_number(question, answer)))
        elif name in _CGM_CONCEPTS:
            snapshot = _apply_cgm_result(snapshot, _CGM_CONCEPTS[name], parse_number(question, answer))
        elif not question.choices:
            snapshot = _apply_measurement(snapshot, name, parse_number(question, answer))
        elif answer in question.choices:
            snapshot = _apply_choice(snapshot, name, str(answer))
        else:
            raise ModelError(f"{question.label} must be one of {', '.join(question.choices)}, found {answer!r}")
    return snapshot


def list_open_questions(snapshot: PatientSnapshot) -> list[str]:
    """Return the keys of `QUESTIONS` that `snapshot` does not answer."""
    answers: dict[str, object] = {
        name: snapshot.get_latest_measurement(name) for name in ("hba1c", "cholesterol", "triglycerides")
    }
    answers |= {
        "insurance": snapshot.get_primary_insurance(),
        "pump": snapshot.get_active_treatment("pump"),
        "cgm": snapshot.get_active_treatment("cgm"),
    }
    answers |= {name: predictors.get_answer(snapshot, name) for name in predictors.QUESTIONS}
    if snapshot.onset and snapshot.onset.confirmed:
        answers |= {name: snapshot.get_onset_measurement(concept) for name, concept in _AT_ONSET.items()}
    return [name for name in QUESTIONS if name in answers and answers[name] is None]


def parse_number(question: WhatIfQuestion, answer: str | float) -> float:
    try:
        if question.low <= (value := float(answer)) <= question.high and (
            value.is_integer() or not question.is_integer
        ):
            return value
    except ValueError:
        pass
    expected = f"a {'whole ' * question.is_integer}number from {question.low:g} to {question.high:g} {question.unit}"
    raise ModelError(f"{question.label} must be {expected}, found {answer!r}")


def _apply_measurement(snapshot: PatientSnapshot, name: str, value: float) -> PatientSnapshot:
    concept, event_date = _AT_ONSET.get(name, name), snapshot.as_of
    if name in _AT_ONSET:
        if not (snapshot.onset and snapshot.onset.confirmed):
            raise ModelError(f"{QUESTIONS[name].label} cannot be supplied, because the date of onset is not confirmed")
        event_date = snapshot.onset.event_date
    results = _replace_on_date(
        snapshot.measurements.get(concept, ()),
        Measurement(event_date, event_date, SOURCE, concept, value),
        snapshot.as_of,
    )
    return replace(snapshot, measurements={**snapshot.measurements, concept: results})


def _apply_cgm_result(snapshot: PatientSnapshot, concept: str, value: float) -> PatientSnapshot:
    as_of = snapshot.as_of
    results = _replace_on_date(
        snapshot.cgm_results.get(concept, ()), CgmResult(as_of, as_of, SOURCE, concept, value), as_of
    )
    return replace(_apply_measurement(snapshot, concept, value), cgm_results={**snapshot.cgm_results, concept: results})


def _apply_missed_count(snapshot: PatientSnapshot, count: int) -> PatientSnapshot:
    """Replace the past year's no-shows with `count` evenly spaced ones."""
    as_of = snapshot.as_of
    start_date = as_of - timedelta(365)
    dates = [as_of - timedelta(365 * (index + 1) // (count + 1)) for index in range(count)]
    appointments = [item for item in snapshot.appointments if item.status != "missed" or item.event_date < start_date]
    appointments += [AppointmentEvent(event_date, event_date, SOURCE, "missed") for event_date in dates]
    unread_types = tuple(name for name in snapshot.unread_types if name != "Appointment")
    return replace(
        snapshot,
        appointments=sorted(appointments, key=lambda item: item.event_date),
        encounters=[item for item in snapshot.encounters if item.kind != "no_show" or item.event_date < start_date],
        scope=replace(snapshot.scope, unread_types=unread_types),
    )


def _apply_choice(snapshot: PatientSnapshot, name: str, answer: str) -> PatientSnapshot:
    as_of = snapshot.as_of
    if name == "insurance":
        return replace(snapshot, insurance_periods=[InsurancePeriod(as_of, as_of, SOURCE, cast(Insurance, answer))])
    if name in ("pump", "cgm"):
        treatments = _replace_on_date(snapshot.treatments.get(name, ()), Treatment(as_of, as_of, SOURCE, name), as_of)
        return replace(snapshot, treatments={**snapshot.treatments, name: treatments if answer == "yes" else []})
    return replace(snapshot, findings={**snapshot.findings, name: [Finding(as_of, as_of, SOURCE, name, answer)]})


def _replace_on_date(facts: Sequence[FactT], new_fact: FactT, as_of: date) -> list[FactT]:
    """Replace the `facts` on the date of `new_fact`. A fact on `as_of` also replaces later ones of a live snapshot."""
    later_facts = (
        [fact for fact in facts if fact.event_date > new_fact.event_date] if new_fact.event_date < as_of else []
    )
    return [*(fact for fact in facts if fact.event_date < new_fact.event_date), new_fact, *later_facts]
