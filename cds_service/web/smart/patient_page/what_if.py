"""Reassess a patient with values supplied by the clinician. The values are never stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec import structs

from cds_service.web.smart.patient_page.form_state import FormState
from fhir_mapping.clinical.hba1c_units import Hba1cUnit, convert_ifcc_to_ngsp
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment import details
from models.assessment.assess import assess_snapshots
from models.assessment.drivers import Driver
from models.assessment.results import Assessment
from models.errors import ModelError
from models.features.supplied import QUESTIONS, WhatIfQuestion, apply_supplied_answers, parse_number
from models.inference.pack import Pack
from models.published.profile import build_glycaemic_profile
from models.published.profile_text import Statement, build_statements

_GLYCAEMIC_QUESTIONS = ("income", "home_setting", "maternal_education", "cholesterol", "triglycerides", "onset_hba1c")
_MODIFIABLE_QUESTIONS = ("time_in_range", "cgm_wear", "missed_appointments")
_HBA1C_QUESTIONS = ("hba1c", "onset_hba1c")
_MIN_MMOL_PER_MOL = 20


@dataclass(frozen=True, slots=True)
class WhatIf:
    risk_questions: Mapping[str, WhatIfQuestion]
    glycaemic_questions: Mapping[str, WhatIfQuestion]
    answers: Mapping[str, str]  # raw form values, for redisplay
    errors: Mapping[str, str]
    empty_panel: str | None = None  # the id of a panel that was submitted with no answer
    result: Assessment | None = None
    changed_drivers: tuple[tuple[Driver, float], ...] = ()  # with the change in SHAP value
    glycaemic: tuple[Statement, ...] = ()  # only the statements changed by the answers


def evaluate_what_if(recorded: Assessment, pack: Pack | None, target: float, state: FormState) -> WhatIf:
    risk_questions, glycaemic_questions = _select_questions(recorded)
    answers = {name: state.answers[name] for name in risk_questions | glycaemic_questions if name in state.answers}
    errors = {name: error for name, text in answers.items() if (error := _validate_answer(recorded, name, text))}
    is_empty = not (answers.keys() & glycaemic_questions.keys() if state.panel == "glycaemic" else answers)
    what_if = WhatIf(risk_questions, glycaemic_questions, answers, errors, state.panel if is_empty else None)
    if errors or not answers:
        return what_if
    (result,) = assess_snapshots([_apply_answers(recorded.snapshot, answers)], pack, recorded.options)
    return replace(
        what_if,
        result=result,
        changed_drivers=_find_changed_drivers(recorded, result),
        glycaemic=_find_changed_statements(recorded, answers, target),
    )


def _get_question(name: str, unit: Hba1cUnit) -> WhatIfQuestion:
    question = QUESTIONS[name]
    if name not in _HBA1C_QUESTIONS:
        return question
    low, high = (formatting.convert_hba1c_level(percent, unit) for percent in (question.low, question.high))
    # A percentage typed by habit would otherwise be accepted as a very low value in mmol/mol.
    return question._replace(unit=unit, low=low if unit == "%" else _MIN_MMOL_PER_MOL, high=high)


def _apply_answers(snapshot: PatientSnapshot, answers: Mapping[str, str]) -> PatientSnapshot:
    """Raise ModelError for an invalid answer. An HbA1c is in the unit of `snapshot`."""
    for name, text in answers.items():
        if name not in _HBA1C_QUESTIONS or snapshot.hba1c_unit == "%":
            snapshot = apply_supplied_answers(snapshot, {name: text})
            continue
        mmol_per_mol, earlier = parse_number(_get_question(name, snapshot.hba1c_unit), text), snapshot.hba1c
        snapshot = apply_supplied_answers(snapshot, {name: convert_ifcc_to_ngsp(mmol_per_mol)})
        results = [
            result if result in earlier else structs.replace(result, mmol_per_mol=mmol_per_mol)
            for result in snapshot.hba1c
        ]
        snapshot = replace(snapshot, measurements={**snapshot.measurements, "hba1c": results})
    return snapshot


def _select_questions(recorded: Assessment) -> tuple[dict[str, WhatIfQuestion], dict[str, WhatIfQuestion]]:
    """Return the risk and glycaemic questions: HbA1c, and each modifiable or missing input of a model."""
    unanswered = details.list_unanswered_questions(recorded)
    risk_names = []
    if recorded.dka or "hba1c" in unanswered:
        concepts = {driver.concept for driver in recorded.dka.drivers} if recorded.dka else set()
        risk_names = [
            "hba1c",
            *(name for name in _MODIFIABLE_QUESTIONS if name in concepts),
            *(name for name in unanswered if name in concepts and name not in ("hba1c", *_GLYCAEMIC_QUESTIONS)),
        ]
    glycaemic_names = (
        [name for name in _GLYCAEMIC_QUESTIONS if name in unanswered] if recorded.status == "assessed" else []
    )
    questions = {name: _get_question(name, recorded.snapshot.hba1c_unit) for name in QUESTIONS}
    return {name: questions[name] for name in risk_names}, {name: questions[name] for name in glycaemic_names}


def _validate_answer(recorded: Assessment, name: str, text: str) -> str | None:
    try:
        _apply_answers(recorded.snapshot, {name: text})
    except ModelError as error:
        return str(error)
    return None


def _find_changed_drivers(recorded: Assessment, result: Assessment) -> tuple[tuple[Driver, float], ...]:
    if not (recorded.dka and result.dka):
        return ()
    before = {driver.concept: driver for driver in recorded.dka.drivers}
    pairs = [(before[driver.concept], driver) for driver in result.dka.drivers]
    return tuple((new, new.shap - old.shap) for old, new in pairs if new.value != old.value)


def _find_changed_statements(recorded: Assessment, answers: Mapping[str, str], target: float) -> tuple[Statement, ...]:
    """Ignore a supplied current HbA1c, because the profile is compared with measured control."""
    if not (answers := {name: text for name, text in answers.items() if name in _GLYCAEMIC_QUESTIONS}):
        return ()
    before = build_statements(build_glycaemic_profile(recorded.snapshot, target=target))
    after = build_statements(build_glycaemic_profile(_apply_answers(recorded.snapshot, answers), target=target))
    return tuple(
        statement for statement in after if statement not in before and statement.key in ("equation", "tree", "cluster")
    )
