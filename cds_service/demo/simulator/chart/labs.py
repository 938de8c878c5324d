"""Laboratory Observations: HbA1c in its varied representations, and diagnostic and annual tests."""

from math import exp

from cds_service.demo.simulator.chart.codes import HL7, LABORATORY, LOCAL, LOINC, Json, build_concept, build_quantity
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext, format_instant
from cds_service.demo.simulator.glycaemia import convert_to_ifcc
from cds_service.demo.simulator.trajectory import Hba1cReading

# Code, name, positive rate at onset, and upper reference limit.
_ANTIBODIES = (
    ("56540-8", "GAD65 antibody", 0.72, 5.0),
    ("56718-0", "IA-2 antibody", 0.68, 7.5),
    ("8072-1", "Insulin antibody", 0.5, 5.0),
    ("76651-9", "ZnT8 antibody", 0.6, 15.0),
)
# Code, name, unit, median and standard deviation of the logarithm.
_BLOOD_COUNT = (
    ("751-8", "Neutrophils", "10*3/uL", 3.6, 0.35),
    ("731-0", "Lymphocytes", "10*3/uL", 2.4, 0.28),
    ("32623-1", "Mean platelet volume", "fL", 9.8, 0.09),
)


def write_diagnostic_tests(writer: ChartWriter, context: EncounterContext) -> None:
    trajectory = writer.trajectory
    for code, name, positive_rate, limit in _ANTIBODIES:
        if writer.draw_bernoulli(0.9):
            positive = trajectory.diabetes == "type1" and writer.draw_bernoulli(positive_rate)
            value = limit * (1.2 + writer.rng.expovariate(0.1) if positive else writer.rng.uniform(0.05, 0.9))
            result = writer.add_lab_result(context, build_concept(LOINC, code, name), round(value, 1), "[arb'U]/mL")
            if writer.draw_bernoulli(0.5):
                result["interpretation"] = [
                    build_concept(HL7 + "v3-ObservationInterpretation", "POS" if positive else "NEG")
                ]
            else:
                result["referenceRange"] = [{"high": build_quantity(limit, "[arb'U]/mL")}]
    if trajectory.c_peptide is not None:
        result = writer.add_lab_result(
            context, build_concept(LOINC, "1986-9", "C-peptide"), trajectory.c_peptide, "ng/mL"
        )
        if trajectory.c_peptide <= 0.1:
            result["valueQuantity"]["comparator"] = "<"
    _write_screening(writer, context)


def write_blood_gas(writer: ChartWriter, context: EncounterContext, *, acidotic: bool) -> None:
    severity = writer.rng.uniform(0.35, 1) if acidotic else writer.rng.uniform(0, 0.15)
    writer.add_lab_result(
        context, build_concept(LOINC, "2746-6", "Venous pH"), round(7.42 - 0.45 * severity, 2), "[pH]"
    )
    writer.add_lab_result(context, build_concept(LOINC, "1963-8", "Bicarbonate"), round(23 - 19 * severity), "mmol/L")
    write_ketones(writer, context, round(0.3 + 8 * severity, 1))


def _write_screening(writer: ChartWriter, context: EncounterContext) -> None:
    """Add tests that are equally likely at diagnosis and at reviews, so they are no proxy for recent onset."""
    if writer.draw_bernoulli(0.4):
        writer.add_lab_result(
            context, build_concept(LOINC, "2458-8", "IgA"), round(writer.rng.lognormvariate(4.8, 0.45)), "mg/dL"
        )
    if writer.draw_bernoulli(0.6):
        for code, name, unit, median, log_sd in _BLOOD_COUNT:
            writer.add_lab_result(
                context, build_concept(LOINC, code, name), round(median * exp(writer.rng.gauss(0, log_sd)), 1), unit
            )


def write_yearly_tests(writer: ChartWriter, context: EncounterContext, hba1c: float) -> None:
    gauss = writer.rng.gauss
    cholesterol = 165 * exp(0.14 * writer.lipids + 0.02 * (hba1c - 8.5) + gauss(0, 0.07))
    triglycerides = 85 * exp(0.2 * writer.lipids + 0.07 * (hba1c - 8.5) + gauss(0, 0.35))
    if writer.trajectory.ifcc:
        writer.add_lab_result(
            context, build_concept(LOINC, "14647-2", "Cholesterol"), round(cholesterol / 38.67, 2), "mmol/L"
        )
        writer.add_lab_result(
            context, build_concept(LOINC, "14927-8", "Triglycerides"), round(triglycerides / 88.57, 2), "mmol/L"
        )
    else:
        writer.add_lab_result(context, build_concept(LOINC, "2093-3", "Cholesterol"), round(cholesterol), "mg/dL")
        writer.add_lab_result(context, build_concept(LOINC, "2571-8", "Triglycerides"), round(triglycerides), "mg/dL")
    ratio = round(8 * exp(0.08 * (hba1c - 8.5) + gauss(0, 0.7)), 1)
    writer.add_lab_result(context, build_concept(LOINC, "9318-7", "Urine albumin/creatinine"), ratio, "mg/g")
    _write_screening(writer, context)


def write_ketones(writer: ChartWriter, context: EncounterContext, ketones: float) -> None:
    writer.add_lab_result(context, build_concept(LOINC, "6873-4", "Beta-hydroxybutyrate"), ketones, "mmol/L")


_NGSP = build_concept(LOINC, "4548-4", "Hemoglobin A1c")
_IFCC = build_concept(LOINC, "59261-8", "Hemoglobin A1c (IFCC)")
_CODES = (
    _NGSP,
    build_concept(LOINC, "17856-6", "Hemoglobin A1c by HPLC"),
    build_concept(LOCAL + "laboratory", "L0001", "HGBA1C"),
    {"text": "Hemoglobin A1C"},
)
_CODE_WEIGHTS = (84, 94, 98, 100)  # cumulative
_ESTIMATED_GLUCOSE = build_concept(LOINC, "27353-2", "Estimated average glucose")


def write_hba1c(writer: ChartWriter, context: EncounterContext, reading: Hba1cReading) -> None:
    code, value = _choose_representation(writer, reading)
    issued = format_instant(reading.available_ordinal, "16:00")
    for _ in range(2 if writer.draw_bernoulli(0.03) else 1):  # an interface that sends a result twice
        writer.add_observation(context, LABORATORY, code, issued=issued, **value)
    if writer.draw_bernoulli(0.25):
        writer.add_lab_result(context, _ESTIMATED_GLUCOSE, round(28.7 * reading.percent - 46.7), "mg/dL")
    if writer.draw_bernoulli(0.015):
        writer.add_lab_result(context, _NGSP, round(writer.rng.uniform(5, 15), 1), "%")["status"] = "entered-in-error"
    if writer.draw_bernoulli(0.004):
        writer.add_observation(context, LABORATORY, _NGSP, valueString="Specimen clotted")
    if writer.draw_bernoulli(0.004):
        writer.add_observation(
            context, LABORATORY, _NGSP, dataAbsentReason=build_concept(HL7 + "data-absent-reason", "error")
        )


def _choose_representation(writer: ChartWriter, reading: Hba1cReading) -> tuple[Json, Json]:
    if writer.trajectory.ifcc:
        return _IFCC, {"valueQuantity": build_quantity(convert_to_ifcc(reading.percent), "mmol/mol")}
    if reading.above:
        if writer.draw_bernoulli(0.5):
            return _NGSP, {"valueString": f">{reading.percent:g}"}
        return _NGSP, {"valueQuantity": build_quantity(reading.percent, "%") | {"comparator": ">"}}
    if writer.draw_bernoulli(0.03):
        return _NGSP, {"valueString": f"{reading.percent} %"}
    if writer.draw_bernoulli(0.01):
        return _NGSP, {"valueQuantity": {"value": reading.percent}}
    return writer.rng.choices(_CODES, cum_weights=_CODE_WEIGHTS)[0], {
        "valueQuantity": build_quantity(reading.percent, "%")
    }
