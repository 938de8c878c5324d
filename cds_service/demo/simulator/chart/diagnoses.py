"""Condition resources for diabetes and its comorbidities."""

from cds_service.demo.simulator.chart.codes import Json
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext, format_ordinal

# Code, display, and probability of diagnosis per visit.
_CHRONIC_CONDITIONS = (
    ("K90.0", "Celiac disease", 0.004),
    ("E06.3", "Autoimmune thyroiditis", 0.007),
    ("L80", "Vitiligo", 0.0008),
    ("E27.1", "Primary adrenocortical insufficiency", 0.0002),
    ("R80.9", "Proteinuria", 0.003),
)
_ACUTE_CONDITIONS = (
    ("E10.649", "Type 1 diabetes mellitus with hypoglycemia", 0.03),
    ("B34.9", "Viral infection", 0.03),
    ("J02.0", "Streptococcal pharyngitis", 0.015),
    ("J06.9", "Upper respiratory infection", 0.04),
)
_MENTAL_HEALTH = (("35489007", "Depressive disorder"), ("197480006", "Anxiety disorder"), ("406506008", "ADHD"))


def write_diabetes_problem(writer: ChartWriter) -> None:
    """Add the problem-list entry, which is often recorded late and with an imprecise onset date."""
    trajectory = writer.trajectory
    if trajectory.diabetes == "none":
        return
    if trajectory.diabetes == "type1":
        code = writer.build_snomed_concept("46635009", "Type 1 diabetes mellitus")
    else:
        code = writer.build_snomed_concept("44054006", "Type 2 diabetes mellitus")
    delay_days = writer.rng.randint(1, 120) if writer.draw_bernoulli(0.2) else 0
    problem = writer.add_problem(code, min(trajectory.arrival + delay_days, trajectory.last))
    precision = writer.rng.choices((10, 7, 4, 0), (75, 8, 5, 12) if trajectory.diagnosed_here else (20, 20, 25, 35))[0]
    if precision:
        problem["onsetDateTime"] = format_ordinal(trajectory.onset)[:precision]


def get_diabetes_code(writer: ChartWriter, hba1c: float) -> Json | None:
    if writer.trajectory.diabetes == "none":
        return None
    if writer.trajectory.diabetes == "type2":
        return writer.build_icd_concept("E11.9", "Type 2 diabetes mellitus")
    if hba1c >= 8:
        return writer.build_icd_concept("E10.65", "Type 1 diabetes mellitus with hyperglycemia")
    return writer.build_icd_concept("E10.9", "Type 1 diabetes mellitus")


def write_comorbidities(writer: ChartWriter, context: EncounterContext, chronic_codes: set[str]) -> None:
    """Add this encounter's diagnoses, and update `chronic_codes` with any new chronic condition."""
    if context.ordinal == writer.trajectory.mental_health_from:
        code = writer.build_snomed_concept(*writer.rng.choice(_MENTAL_HEALTH))
        writer.add_problem(code, context.ordinal, onsetDateTime=format_ordinal(context.ordinal))
    if writer.trajectory.diabetes != "type1":
        return
    for icd_code, name, probability in _CHRONIC_CONDITIONS:
        if writer.draw_bernoulli(0.5 if icd_code in chronic_codes else probability):
            chronic_codes.add(icd_code)
            writer.add_diagnosis(context, writer.build_icd_concept(icd_code, name))
    for icd_code, name, probability in _ACUTE_CONDITIONS:
        if writer.draw_bernoulli(probability):
            writer.add_diagnosis(context, writer.build_icd_concept(icd_code, name))
