"""Clinic and video visits."""

from cds_service.demo.simulator.chart import labs, vitals
from cds_service.demo.simulator.chart.codes import CPT, HCPCS, SIMULATED, build_concept
from cds_service.demo.simulator.chart.diagnoses import get_diabetes_code, write_comorbidities, write_diabetes_problem
from cds_service.demo.simulator.chart.medications import write_insulin
from cds_service.demo.simulator.chart.patient import write_household, write_intake
from cds_service.demo.simulator.chart.rare_codes import write_rare_codes
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext, format_instant, format_ordinal
from cds_service.demo.simulator.trajectory import NEVER

_REVIEW_INTERVAL_DAYS = 330


def write_visits(writer: ChartWriter) -> None:
    trajectory = writer.trajectory
    write_diabetes_problem(writer)
    hba1c = trajectory.first_hba1c.percent
    last_review = 0
    chronic_codes: set[str] = set()
    for index, visit in enumerate(trajectory.visits):
        _, context = writer.add_encounter("VR" if visit.video else "AMB", visit.ordinal, visit.ordinal)
        if visit.hba1c:
            labs.write_hba1c(writer, context, visit.hba1c)
            hba1c = visit.hba1c.percent
        if index == 0:
            write_household(writer, context)
        if visit.ordinal == trajectory.onset and trajectory.diabetes != "none":
            labs.write_diagnostic_tests(writer, context)
        _write_diabetes_care(writer, context, hba1c, established=index > 3)
        write_comorbidities(writer, context, chronic_codes)
        is_review = not visit.video and visit.ordinal - last_review >= _REVIEW_INTERVAL_DAYS
        if not visit.video:
            vitals.write_growth(writer, context)
            vitals.write_vital_signs(writer, context)
        if is_review and trajectory.diabetes != "none":
            last_review = visit.ordinal
            labs.write_yearly_tests(writer, context, hba1c)
            write_intake(writer, context)
        write_rare_codes(writer, context, mean_test_count=0 if visit.video else 24 if is_review else 5)


def _write_diabetes_care(writer: ChartWriter, context: EncounterContext, hba1c: float, *, established: bool) -> None:
    trajectory = writer.trajectory
    if code := get_diabetes_code(writer, hba1c):
        writer.add_diagnosis(context, code)
    if trajectory.diabetes != "type1":
        return
    if established and writer.draw_bernoulli(0.01):  # a coding error
        writer.add_diagnosis(context, writer.build_icd_concept("E11.9", "Type 2 diabetes mellitus"))
    if established and writer.draw_bernoulli(0.002):  # an old code carried forward, with no admission behind it
        writer.add_diagnosis(context, writer.build_icd_concept("E10.10", "Type 1 diabetes mellitus with ketoacidosis"))
    if context.ordinal in trajectory.prescriptions:
        write_insulin(writer, context)
    if context.ordinal == trajectory.pump_from:
        _write_pump(writer, context)
    if trajectory.has_pump(context.ordinal):
        writer.add_diagnosis(context, writer.build_icd_concept("Z96.41", "Presence of insulin pump"))
    if trajectory.cgm_from <= context.ordinal < trajectory.cgm_until:
        writer.add_procedure(context, build_concept(CPT, "95251", "CGM interpretation"))
    for test in trajectory.ketone_tests:
        if test.ordinal == context.ordinal:
            labs.write_ketones(writer, context, test.ketones)


def _write_pump(writer: ChartWriter, context: EncounterContext) -> None:
    writer.add_procedure(context, build_concept(HCPCS, "E0784", "Insulin pump"))
    start, stop = writer.trajectory.pump_device_start, writer.trajectory.pump_until
    device = writer.add(
        "Device",
        status="active",
        type=writer.build_snomed_concept("69805005", "Insulin pump"),
        patient=writer.subject,
        manufactureDate=format_ordinal(start),
        expirationDate=format_ordinal(start + 365),
    )
    if stop != NEVER:  # R4 has no element for the end of use, so only the last update dates it
        device.update(status="inactive", meta=SIMULATED | {"lastUpdated": format_instant(stop)})
