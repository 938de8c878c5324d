"""Hospital stays, linked to their diagnoses in each of the ways that EHRs use."""

from cds_service.demo.simulator.chart import labs, vitals
from cds_service.demo.simulator.chart.codes import Json
from cds_service.demo.simulator.chart.medications import write_insulin
from cds_service.demo.simulator.chart.rare_codes import write_rare_codes
from cds_service.demo.simulator.chart.writer import (
    ChartWriter,
    EncounterContext,
    Resource,
    build_reference,
    format_ordinal,
)
from cds_service.demo.simulator.trajectory import NEVER, KetoneReading, SimulatedStay

_LINK_TYPES = ("encounter", "diagnosis", "reasonCode", "reasonReference", "date")
_LINK_WEIGHTS = (60, 15, 12, 5, 8)


def write_onset_stay(writer: ChartWriter) -> None:
    trajectory = writer.trajectory
    if trajectory.onset_discharge is None:
        return
    _, context = writer.add_encounter("IMP", trajectory.onset, trajectory.onset_discharge)
    if trajectory.onset_dka:
        code = writer.build_icd_concept("E10.10", "Type 1 diabetes mellitus with ketoacidosis")
    else:
        code = writer.build_icd_concept("E10.65", "Type 1 diabetes mellitus with hyperglycemia")
    writer.add_diagnosis(context, code, trajectory.onset_discharge)
    labs.write_hba1c(writer, context, trajectory.first_hba1c)
    labs.write_diagnostic_tests(writer, context)
    vitals.write_growth(writer, context)
    write_insulin(writer, context)
    _write_ward_records(writer, context, acidotic=trajectory.onset_dka)


def write_stays(writer: ChartWriter) -> None:
    """Add the admissions after onset with their follow-up visits, and the emergency visits."""
    for stay in writer.trajectory.stays:
        _write_admission(writer, stay)
        if stay.follow_up != NEVER:
            _, context = writer.add_encounter("AMB", stay.follow_up, stay.follow_up)
            writer.add_diagnosis(context, writer.build_icd_concept("E10.9", "Type 1 diabetes mellitus"))
    for visit in writer.trajectory.emergency_visits:
        _write_emergency_visit(writer, visit)


def _write_admission(writer: ChartWriter, stay: SimulatedStay) -> None:
    is_coded = stay.available_ordinal <= writer.trajectory.end
    code = _choose_dka_code(writer)
    if stay.end > stay.start and writer.draw_bernoulli(0.6):
        _, emergency = writer.add_encounter("EMER", stay.start, stay.start)
        if is_coded and writer.draw_bernoulli(0.7):
            writer.add_diagnosis(emergency, code, stay.available_ordinal)
    kind = "EMER" if stay.end == stay.start else "OBSENC" if writer.draw_bernoulli(0.1) else "IMP"
    if stay.end > writer.trajectory.end:
        encounter, context = writer.add_encounter(kind, stay.start, None, "in-progress")
    else:
        encounter, context = writer.add_encounter(kind, stay.start, stay.end)
    if stay.hba1c:
        labs.write_hba1c(writer, context, stay.hba1c)
    _write_ward_records(writer, context, acidotic=True)
    if is_coded:
        _link_diagnosis(writer, stay, encounter, context, code)
    if stay.available_ordinal + 30 <= writer.trajectory.last and writer.draw_bernoulli(0.1):
        _write_late_problem(writer, stay, code)


def _write_emergency_visit(writer: ChartWriter, visit: KetoneReading) -> None:
    """Add an emergency visit for hyperglycaemia without acidosis."""
    encounter, context = writer.add_encounter("EMER", visit.ordinal, visit.ordinal)
    code = writer.build_icd_concept("E10.65", "Type 1 diabetes mellitus with hyperglycemia")
    if writer.draw_bernoulli(0.25):
        encounter["reasonCode"] = [code]
    else:
        writer.add_diagnosis(context, code)
    labs.write_ketones(writer, context, visit.ketones)
    vitals.write_vital_signs(writer, context)


def _choose_dka_code(writer: ChartWriter) -> Json:
    if writer.draw_bernoulli(0.12):
        return writer.build_snomed_concept("420270002", "Ketoacidosis due to type 1 diabetes mellitus")
    if writer.draw_bernoulli(0.03):
        return writer.build_icd_concept("E13.10", "Other specified diabetes mellitus with ketoacidosis")
    return writer.build_icd_concept("E10.10", "Type 1 diabetes mellitus with ketoacidosis")


def _link_diagnosis(
    writer: ChartWriter, stay: SimulatedStay, encounter: Resource, context: EncounterContext, code: Json
) -> None:
    # A reason code has no date of its own, so it cannot be the one that is coded late.
    link_type = writer.rng.choices(_LINK_TYPES, _LINK_WEIGHTS)[0] if stay.available_ordinal == stay.end else "encounter"
    if link_type == "reasonCode":
        encounter["reasonCode"] = [code]
        return
    condition = writer.add_diagnosis(context, code, stay.available_ordinal)
    if link_type != "encounter":
        del condition["encounter"]
    if link_type == "diagnosis":
        encounter["diagnosis"] = [{"condition": build_reference(condition)}]
    elif link_type == "reasonReference":
        encounter["reasonReference"] = [build_reference(condition)]
    elif link_type == "date":
        condition["onsetDateTime"] = format_ordinal(stay.start)


def _write_late_problem(writer: ChartWriter, stay: SimulatedStay, code: Json) -> None:
    """Add a problem-list entry outside every stay, which the mapper must not count as another episode."""
    ordinal = stay.available_ordinal + 30
    if not any(other.start <= ordinal <= other.end for other in writer.trajectory.stays):
        writer.add_problem(code, ordinal)


def _write_ward_records(writer: ChartWriter, context: EncounterContext, *, acidotic: bool) -> None:
    for _ in range(writer.rng.randint(2, 4) if acidotic else 1):
        labs.write_blood_gas(writer, context, acidotic=acidotic)
        vitals.write_vital_signs(writer, context, unwell=acidotic)
    write_rare_codes(writer, context, mean_test_count=24)
