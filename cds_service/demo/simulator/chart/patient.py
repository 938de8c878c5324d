"""The Patient, Coverage resources, social history and intake questionnaire."""

from cds_service.demo.simulator.chart.codes import (
    HL7,
    LOCAL,
    LOINC,
    SOCIAL_HISTORY,
    SURVEY,
    Json,
    build_concept,
    build_quantity,
)
from cds_service.demo.simulator.chart.writer import ChartWriter, EncounterContext, format_instant, format_ordinal

_US_CORE = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-"
_RACES = (("2106-3", "White"), ("2054-5", "Black"), ("2028-9", "Asian"), ("2131-1", "Other"))
_RACE_WEIGHTS = (76, 13, 4, 7)
_MRN_TYPE = build_concept(HL7 + "v2-0203", "MR", "Medical record number")
_GUARDIAN_ROLES = (("MTH", "mother"), ("FTH", "father"), ("GUARD", "guardian"))
_LANGUAGES = (("en", "English"), ("es", "Spanish"), ("vi", "Vietnamese"), ("ar", "Arabic"))
_LANGUAGE_WEIGHTS = (84, 12, 2, 2)
_PAYERS = {
    "public": (
        build_concept("https://nahdo.org/sopt", "2", "Medicaid"),
        build_concept(HL7 + "v3-ActCode", "PUBLICPOL") | {"text": "Public insurance"},
    ),
    "private": (
        build_concept("https://nahdo.org/sopt", "5", "Private"),
        build_concept(HL7 + "v3-ActCode", "EHCPOL") | {"text": "Private insurance"},
    ),
    "self_pay": (
        build_concept("https://nahdo.org/sopt", "81", "Self-pay"),
        build_concept(HL7 + "coverage-selfpay", "pay") | {"text": "Self-pay"},
    ),
}
# These have no standard code, so they are read only where `[mapping.codes]` names them.
_INCOME_BAND = build_concept(LOCAL + "social", "income", "Income band")
_HOME_SETTING = build_concept(LOCAL + "social", "home", "Home setting")
_MATERNAL_EDUCATION = build_concept(LOCAL + "social", "mother-education", "Education of the mother")
_INTAKE = {
    "who-gives-insulin": ("Who gives the insulin?", ("child", "parent", "both")),
    "missed-doses": ("How often is a dose missed?", ("never", "monthly", "weekly", "daily")),
    "ketone-strips": ("Are there ketone strips at home?", ("yes", "no", "unsure")),
    "transport": ("How do you get to clinic?", ("car", "bus", "lift", "walk")),
    "school-plan": ("Does school have a care plan?", ("yes", "no", "not-at-school")),
    "exercise": ("How often does your child exercise?", ("daily", "weekly", "rarely")),
}


def write_patient(writer: ChartWriter) -> None:
    trajectory = writer.trajectory
    patient = writer.add(
        "Patient",
        id=writer.id,
        identifier=[{"system": LOCAL + "record-number", "value": writer.id}],
        name=[{"text": f"Simulated Child {writer.number}", "family": f"Child {writer.number}", "given": ["Simulated"]}],
        gender="female" if trajectory.female else "male",
        birthDate=format_ordinal(trajectory.birth),
    )
    if writer.draw_bernoulli(0.95):
        race = writer.rng.choices(_RACES, _RACE_WEIGHTS)[0]
        ethnicity = (
            ("2135-2", "Hispanic or Latino") if writer.draw_bernoulli(0.12) else ("2186-5", "Not Hispanic or Latino")
        )
        patient["extension"] = [
            _build_us_core_extension("race", *race),
            _build_us_core_extension("ethnicity", *ethnicity),
        ]
    if trajectory.died:
        patient["deceasedDateTime"] = format_ordinal(trajectory.last)
    _write_coverage(writer)


def write_contact_details(writer: ChartWriter) -> None:
    """Add the MRN, phone numbers and language to the Patient. Numbers 555-0100 to 555-0199 are reserved for fiction."""
    patient, rng = writer.resources[0], writer.rng
    mrn = f"{rng.randrange(100):02}{writer.number:06}"
    patient["identifier"].append({"type": _MRN_TYPE, "system": LOCAL + "mrn", "value": mrn})

    def build_telecom(use: str) -> list[Json]:
        phone_format = rng.choice(("(202) 555-01{:02}", "202-555-01{:02}", "+1 202 555 01{:02}"))
        return [{"system": "phone", "value": phone_format.format(rng.randrange(100)), "use": use}]

    if writer.draw_bernoulli(0.9):
        relationship = build_concept(HL7 + "v3-RoleCode", *rng.choice(_GUARDIAN_ROLES))
        name = {"text": f"Simulated Guardian {writer.number}"}
        patient["contact"] = [{"relationship": [relationship], "name": name, "telecom": build_telecom("mobile")}]
    if writer.draw_bernoulli(0.6):
        patient["telecom"] = build_telecom("home")
    if writer.draw_bernoulli(0.9):
        code, display = rng.choices(_LANGUAGES, _LANGUAGE_WEIGHTS)[0]
        language = {"text": display} if writer.draw_bernoulli(0.1) else build_concept("urn:ietf:bcp:47", code, display)
        patient["communication"] = [{"language": language, "preferred": True}]


def _build_us_core_extension(name: str, code: str, text: str) -> Json:
    coding = {"system": "urn:oid:2.16.840.1.113883.6.238", "code": code}
    parts = [{"url": "ombCategory", "valueCoding": coding}, {"url": "text", "valueString": text}]
    return {"url": _US_CORE + name, "extension": parts}


def _write_coverage(writer: ChartWriter) -> None:
    periods = writer.trajectory.insurance_periods
    for (start, kind), next_period in zip(periods, [*periods[1:], None], strict=True):
        writer.add(
            "Coverage",
            status="cancelled" if next_period and writer.draw_bernoulli(0.5) else "active",
            type=_PAYERS[kind][writer.draw_bernoulli(0.25)],
            beneficiary=writer.subject,
            period={"start": format_ordinal(start)}
            | ({"end": format_ordinal(next_period[0] - 1)} if next_period else {}),
            payor=[{"display": "Simulated payer"}],
        )


def write_household(writer: ChartWriter, context: EncounterContext) -> None:
    rng = writer.rng
    private = writer.trajectory.insurance_periods[0][1] == "private"
    income = round(rng.lognormvariate(11.3 if private else 10.4, 0.45), -3)
    if writer.draw_bernoulli(0.7):
        size = build_quantity(rng.randint(2, 7), "{#}")
        writer.add_observation(context, SURVEY, build_concept(LOINC, "63512-8", "Household size"), valueQuantity=size)
        code = build_concept(LOINC, "63586-2", "Yearly family income")
        writer.add_observation(context, SURVEY, code, valueQuantity={"value": income, "unit": "USD"})
    if writer.draw_bernoulli(0.6):
        level = rng.choices(("SEC", "HS", "BD"), (1, 3, 7 if private else 2))[0]
        answer = build_concept(HL7 + "v3-EducationLevel", level)
        code = build_concept(LOINC, "82589-3", "Highest level of education")
        writer.add_observation(context, SOCIAL_HISTORY, code, valueCodeableConcept=answer)
        writer.add_observation(context, SOCIAL_HISTORY, _MATERNAL_EDUCATION, valueCodeableConcept=answer)
    if writer.draw_bernoulli(0.6):
        band = "low" if income < 35_000 else "average" if income < 90_000 else "high"
        writer.add_observation(context, SOCIAL_HISTORY, _INCOME_BAND, valueString=band)
        writer.add_observation(
            context, SOCIAL_HISTORY, _HOME_SETTING, valueString="rural" if writer.draw_bernoulli(0.3) else "urban"
        )
    if income < 25_000 and writer.draw_bernoulli(0.5):
        writer.add_diagnosis(context, writer.build_icd_concept("Z59.6", "Low income"))
    if writer.draw_bernoulli(0.15):
        writer.add_diagnosis(context, writer.build_icd_concept("Z83.3", "Family history of diabetes mellitus"))


def write_intake(writer: ChartWriter, context: EncounterContext) -> None:
    rng = writer.rng
    items: list[Json] = [
        {
            "linkId": link_id,
            "text": text,
            "answer": [{"valueCoding": build_concept(LOCAL + link_id, rng.choice(answers))["coding"][0]}],
        }
        for link_id, (text, answers) in _INTAKE.items()
        if writer.draw_bernoulli(0.9)
    ]
    items.append({"linkId": "school-days-missed", "answer": [{"valueInteger": int(rng.expovariate(0.4))}]})
    items.append({"linkId": "wants-dietitian", "answer": [{"valueBoolean": writer.draw_bernoulli(0.3)}]})
    writer.add(
        "QuestionnaireResponse",
        questionnaire=LOCAL + "Questionnaire/intake",
        status="completed",
        subject=writer.subject,
        encounter=context.reference,
        authored=format_instant(context.ordinal),
        item=items,
    )
