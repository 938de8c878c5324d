"""Growth and vital signs. The curves are approximate and are not a clinical reference."""

from math import exp

from cds_service.demo.simulator.chart.codes import LOINC, VITAL_SIGNS, build_concept, build_quantity
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext

_HEIGHT = build_concept(LOINC, "8302-2", "Body height")
_WEIGHT = build_concept(LOINC, "29463-7", "Body weight")
_BMI = build_concept(LOINC, "39156-5", "Body mass index")
_HEART_RATE = build_concept(LOINC, "8867-4", "Heart rate")
_PRESSURE = build_concept(LOINC, "85354-9", "Blood pressure panel")
_SYSTOLIC = build_concept(LOINC, "8480-6", "Systolic blood pressure")
_DIASTOLIC = build_concept(LOINC, "8462-4", "Diastolic blood pressure")


def write_growth(writer: ChartWriter, context: EncounterContext) -> None:
    trajectory = writer.trajectory
    age = trajectory.get_age(context.ordinal)
    height = min(76 + 10.5 * min(age - 1, 2) + 6 * max(age - 3, 0), 163 if trajectory.female else 176)
    height *= 1 + 0.04 * writer.stature
    build = writer.build + 2.5 * (trajectory.diabetes == "type2") - 0.9 * (context.ordinal == trajectory.onset)
    bmi = (15.6 + 0.52 * min(max(age - 7, 0), 12)) * exp((0.07 + 0.004 * age) * build + writer.rng.gauss(0, 0.02))
    weight = bmi * (height / 100) ** 2
    if writer.imperial:
        sizes = (
            build_quantity(round(height / 2.54, 1), "[in_i]"),
            build_quantity(round(weight / 0.45359237, 1), "[lb_av]"),
        )
    else:
        sizes = build_quantity(round(height, 1), "cm"), build_quantity(round(weight, 1), "kg")
    writer.add_observation(context, VITAL_SIGNS, _HEIGHT, valueQuantity=sizes[0])
    writer.add_observation(context, VITAL_SIGNS, _WEIGHT, valueQuantity=sizes[1])
    if writer.draw_bernoulli(0.8):
        writer.add_observation(context, VITAL_SIGNS, _BMI, valueQuantity=build_quantity(round(bmi, 1), "kg/m2"))


def write_vital_signs(writer: ChartWriter, context: EncounterContext, *, unwell: bool = False) -> None:
    gauss = writer.rng.gauss
    age = min(writer.trajectory.get_age(context.ordinal), 18)
    pulse = round(gauss(112 - 2.1 * age + 30 * unwell, 9))
    writer.add_observation(context, VITAL_SIGNS, _HEART_RATE, valueQuantity=build_quantity(pulse, "/min"))
    pressures = [
        {"code": _SYSTOLIC, "valueQuantity": build_quantity(round(gauss(92 + 1.4 * age, 8)), "mm[Hg]")},
        {"code": _DIASTOLIC, "valueQuantity": build_quantity(round(gauss(56 + 0.8 * age, 6)), "mm[Hg]")},
    ]
    writer.add_observation(context, VITAL_SIGNS, _PRESSURE, component=pressures)
