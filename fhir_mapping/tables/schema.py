"""The tables and columns that `import` reads, as docs/tables.md lists them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fhir_mapping.terminology.tables import ENCOUNTERS, INSURANCE, SYSTEM_URIS, CodeTable

ColumnKind = Literal["id", "code", "text", "name", "date", "partial_date", "number", "percent", "result", "choice"]


def fold_name(text: str) -> str:
    """Return the key by which names and coded values are compared, without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", text.casefold()) or text


@dataclass(frozen=True)
class Choices:
    """The values of a coded column."""

    spellings: Mapping[str, str]  # value -> its other spellings, separated by spaces
    patterns: CodeTable | None = None  # whose name patterns also identify a value
    concept_prefix: str = ""

    def find_value(self, text: str) -> str | None:
        key = fold_name(text)
        for value, spellings in self.spellings.items():
            if key in map(fold_name, (value, *spellings.split())):
                return value
        # A pattern would also match a negation, as in "not admitted".
        if self.patterns is None or re.search(r"\b(not?|non|never)\b", text, re.IGNORECASE):
            return None
        concepts = self.patterns.find_by_name(text)
        return concepts[0].removeprefix(self.concept_prefix) if len(concepts) == 1 else None


@dataclass(frozen=True)
class ColumnSpec:
    kind: ColumnKind
    synonyms: str = ""  # other usual names, which are suggested and never assumed
    required: bool = False
    allows_empty: bool = False  # whether the cells of a required column may be empty
    choices: Choices | None = None


@dataclass(frozen=True)
class TableSpec:
    synonyms: str
    columns: Mapping[str, ColumnSpec]
    required: bool = False
    one_of: tuple[str, ...] = ()  # at least one of these columns must be present


def _define_choice(spellings: Mapping[str, str], synonyms: str = "", *, required: bool = False) -> ColumnSpec:
    return ColumnSpec("choice", synonyms, required, choices=Choices(spellings))


def _define_date(synonyms: str) -> ColumnSpec:
    return ColumnSpec("date", synonyms, required=True)


_UNKNOWN = "u unk declined refused patient_refused patient_declined not_recorded not_reported not_stated unspecified"
_ERROR = "error erroneous deleted voided void"
_CANCELLED = "canceled canc"
_NO_SHOW = "missed dna did_not_attend was_not_brought no_showed"
_PATIENT_ID = ColumnSpec("id", "pat_id patient person_id subject_id patient_key pid patid mrn", required=True)
_ROW_ID = ColumnSpec("id")
_END = ColumnSpec("date", "end_date stop stop_date end_time to to_date")
_START_SYNONYMS = "start_date start_time date from from_date"
_SYSTEM = _define_choice(
    {name: " ".join(uris) for name, uris in SYSTEM_URIS.items() if name not in ("actcode", "patient_class", "self_pay")}
    | {
        "icd9": f"icd9cm 9 {' '.join(SYSTEM_URIS['icd9'])}",
        "icd10": f"10 icd10gm icd10am icd10ca {' '.join(SYSTEM_URIS['icd10'])}",
        "snomed": f"snomedct sct {' '.join(SYSTEM_URIS['snomed'])}",
        "local": "",
    },
    "code_system code_type coding_system vocabulary vocabulary_id icd_version",
)
_SEXES = {"female": "f girl woman", "male": "m boy man", "other": "o x nonbinary intersex", "unknown": _UNKNOWN}
_RACES = {
    "white": "caucasian white_or_caucasian 2106-3",
    "black": "african_american black_or_african_american black/african_american 2054-5",
    "asian": "2028-9",
    "american_indian": "american_indian_or_alaska_native alaska_native native_american 1002-5",
    "pacific_islander": "native_hawaiian native_hawaiian_or_other_pacific_islander 2076-8",
    "other": "other_race 2131-1",
    "multiple": "multiracial mixed two_or_more_races more_than_one_race",
    "unknown": _UNKNOWN,
}
_ETHNICITIES = {
    "hispanic": "hispanic_or_latino hispanic/latino latino latina 2135-2",
    "not_hispanic": "not_hispanic_or_latino non_hispanic non_hispanic_or_latino not_hispanic/latino 2186-5",
    "unknown": _UNKNOWN,
}
_ENCOUNTER_CLASSES = {
    "inpatient": "i ip imp inp acute nonac",
    "observation": "obs obsenc ss",
    "emergency": "e ed er emer",
    "clinic": "o op amb",
    "video": "vr",
    "home": "hh",
    "telephone": "",
    "no_show": _NO_SHOW,
    "other": "prenc",
}
_ENCOUNTER_STATUSES = {
    "finished": "completed complete discharged closed attended",
    "in_progress": "admitted open active arrived triaged onleave",
    "planned": "scheduled booked",
    "cancelled": _CANCELLED,
    "no_show": _NO_SHOW,
    "entered_in_error": _ERROR,
    "unknown": "",
}
_DIAGNOSIS_STATUSES = {
    "active": "confirmed final",
    "resolved": "inactive",
    "provisional": "unconfirmed suspected differential",
    "refuted": "ruled_out",
    "entered_in_error": _ERROR,
}
_RESULT_STATUSES = {
    "final": "f final_result completed complete verified resulted",
    "preliminary": "p preliminary_result",
    "corrected": "c amended edited edited_result_final",
    "cancelled": f"x {_CANCELLED}",
    "entered_in_error": _ERROR,
}
_INTERPRETATIONS = {
    "positive": "pos detected reactive",
    "negative": "neg not_detected nonreactive",
    "high": "h hh",
    "low": "l ll",
    "normal": "n",
    "abnormal": "a aa",
    "unknown": "",
}
_INSURANCE_TYPES = {"public": "government", "private": "", "self_pay": "self", "unknown": f"other {_UNKNOWN}"}
_ORDER_STATUSES = {
    "active": "sent",
    "completed": "expired",
    "stopped": "discontinued",
    "cancelled": _CANCELLED,
    "entered_in_error": _ERROR,
}
_APPOINTMENT_STATUSES = {
    "attended": "fulfilled completed complete arrived checked_in kept",
    "no_show": _NO_SHOW,
    "cancelled": f"rescheduled {_CANCELLED}",
    "booked": "scheduled planned confirmed",
    "entered_in_error": _ERROR,
}
#: The measurement columns of the `cgm` table.
CGM_COLUMNS = {
    "time_in_range": ColumnSpec("percent", "tir"),
    "time_very_low": ColumnSpec("percent", "very_low"),
    "time_low": ColumnSpec("percent", "low"),
    "time_high": ColumnSpec("percent", "high"),
    "time_very_high": ColumnSpec("percent", "very_high"),
    "time_active": ColumnSpec("percent", "wear percent_active sensor_usage wear_time"),
    "days_worn": ColumnSpec("number", "days_of_wear"),
    "mean_glucose": ColumnSpec("number", "average_glucose avg_glucose"),
    "gmi": ColumnSpec("percent", "glucose_management_indicator"),
    "cv": ColumnSpec("percent", "coefficient_of_variation"),
}
#: The LOINC codes of the HL7 CGM guide, by column.
CGM_SUMMARY_CODE, CGM_RANGES_CODE = "107931-8", "106793-3"
CGM_RANGE_CODES = {
    "time_very_low": "104642-4", "time_low": "104641-6", "time_in_range": "97510-2", "time_high": "104640-8",
    "time_very_high": "104639-0",
}  # fmt: skip
CGM_METRIC_CODES = {"time_active": "104637-4", "gmi": "97506-0", "cv": "104638-2", "days_worn": "104636-6"}
CGM_GLUCOSE_CODES = {"mg/dL": "97507-8", "mmol/L": "105273-7"}

#: In import order: a table refers only to earlier ones.
TABLES = {
    "patients": TableSpec(
        "patient demographics person people children cohort",
        {
            "patient_id": ColumnSpec("id", f"{_PATIENT_ID.synonyms} id", required=True),
            "birth_date": ColumnSpec("partial_date", "dob date_of_birth birth birthday", True, allows_empty=True),
            "sex": ColumnSpec("choice", "gender sex_at_birth legal_sex", True, True, Choices(_SEXES)),
            "mrn": ColumnSpec("id", "medical_record_number pat_mrn_id"),
            "name": ColumnSpec("name", "patient_name pat_name full_name"),
            "family_name": ColumnSpec("name"),
            "phone": ColumnSpec("code", "telephone phone_number home_phone"),
            "language": ColumnSpec("code", "preferred_language"),
            "death_date": ColumnSpec("partial_date", "dod date_of_death deceased_date death"),
            "race": _define_choice(_RACES),
            "ethnicity": _define_choice(_ETHNICITIES, "ethnic_group"),
            "merged_into": ColumnSpec("id", "merged_to replaced_by surviving_id"),
            "simulated": _define_choice({"yes": "y true 1", "no": "n false 0"}),
        },
        required=True,
    ),
    "encounters": TableSpec(
        "encounter visits visit admissions pat_enc visit_occurrence",
        {
            "encounter_id": ColumnSpec("id", "enc_id visit_id csn pat_enc_csn_id visit_number id", required=True),
            "patient_id": _PATIENT_ID,
            "start": _define_date(f"{_START_SYNONYMS} admit_date admission_date admitted contact_date visit_date"),
            "class": ColumnSpec(
                "choice",
                "patient_class encounter_class enc_class setting",
                required=True,
                choices=Choices(_ENCOUNTER_CLASSES, ENCOUNTERS),
            ),
            "end": ColumnSpec("date", f"{_END.synonyms} discharge_date disch_date discharge discharged"),
            "type": ColumnSpec("text", "encounter_type enc_type visit_type"),
            "status": _define_choice(_ENCOUNTER_STATUSES, "encounter_status visit_status appt_status"),
        },
        required=True,
    ),
    "diagnoses": TableSpec(
        "diagnosis dx conditions condition problems problem_list condition_occurrence",
        {
            "patient_id": _PATIENT_ID,
            "date": _define_date("diagnosis_date dx_date recorded_date contact_date noted_date"),
            "code": ColumnSpec("code", "icd10 icd10_code icd icd_code dx_code diagnosis_code", required=True),
            "encounter_id": ColumnSpec("id", "enc_id visit_id csn pat_enc_csn_id encounter"),
            "onset_date": ColumnSpec("partial_date", "onset date_of_onset"),
            "system": _SYSTEM,
            "description": ColumnSpec("text", "dx_name diagnosis_name"),
            "status": _define_choice(_DIAGNOSIS_STATUSES, "problem_status verification_status"),
            "resolved_date": ColumnSpec("date", "abatement_date"),
            "row_id": _ROW_ID,
        },
        required=True,
    ),
    "results": TableSpec(
        "result labs lab lab_results observations observation measurements measurement vitals",
        {
            "patient_id": _PATIENT_ID,
            "date": _define_date("collection_date collected specimen_date result_date lab_date"),
            "value": ColumnSpec("result", "result result_value ord_value value_as_number", True, allows_empty=True),
            "code": ColumnSpec("code", "loinc loinc_code"),
            "name": ColumnSpec("name", "test test_name component component_name lab_name"),
            "unit": ColumnSpec("text", "units result_unit reference_unit uom"),
            "reported_date": ColumnSpec("date", "issued resulted_date report_date"),
            "system": _SYSTEM,
            "status": _define_choice(_RESULT_STATUSES, "result_status"),
            "interpretation": _define_choice(_INTERPRETATIONS),
            "reference_high": ColumnSpec("result"),
            "period_end": ColumnSpec("date"),
            "row_id": _ROW_ID,
        },
        required=True,
        one_of=("code", "name"),
    ),
    "insurance": TableSpec(
        "coverage coverages payers payer payor",
        {
            "patient_id": _PATIENT_ID,
            "type": ColumnSpec(
                "choice",
                "insurance_type payer_type financial_class",
                choices=Choices(_INSURANCE_TYPES, INSURANCE, "insurance_"),
            ),
            "payer": ColumnSpec("text", "payor payer_name payor_name insurer"),
            "start": ColumnSpec("date", f"{_START_SYNONYMS} effective_date"),
            "end": ColumnSpec("date", f"{_END.synonyms} term_date termination_date"),
            "priority": ColumnSpec("number", "filing_order"),
            "row_id": _ROW_ID,
        },
        one_of=("type", "payer"),
    ),
    "medications": TableSpec(
        "medication meds prescriptions drugs drug_exposure",
        {
            "patient_id": _PATIENT_ID,
            "start": _define_date(f"{_START_SYNONYMS} order_date"),
            "code": ColumnSpec("code", "rxnorm rxcui rxnorm_code"),
            "name": ColumnSpec("text", "medication medication_name drug drug_name description"),
            "end": _END,
            "system": _SYSTEM,
            "status": _define_choice(_ORDER_STATUSES, "order_status"),
            "row_id": _ROW_ID,
        },
        one_of=("code", "name"),
    ),
    "procedures": TableSpec(
        "procedure procedure_occurrence",
        {
            "patient_id": _PATIENT_ID,
            "date": _define_date("procedure_date service_date"),
            "code": ColumnSpec("code", "cpt cpt_code hcpcs procedure_code", required=True),
            "system": _SYSTEM,
            "description": ColumnSpec("text", "procedure_name"),
            "row_id": _ROW_ID,
        },
    ),
    "devices": TableSpec(
        "device pumps device_exposure",
        {
            "patient_id": _PATIENT_ID,
            "start": _define_date(_START_SYNONYMS),
            "type": _define_choice(
                {"pump": "insulin_pump csii", "cgm": "sensor continuous_glucose_monitor", "other": "meter"},
                "device_type",
            ),
            "name": ColumnSpec("text", "device device_name model"),
            "end": _END,
            "expiry_date": ColumnSpec("date", "expiration_date"),
            "row_id": _ROW_ID,
        },
        one_of=("type", "name"),
    ),
    "appointments": TableSpec(
        "appointment appts schedule",
        {
            "patient_id": _PATIENT_ID,
            "start": _define_date(f"{_START_SYNONYMS} appointment_date appt_date appt_time"),
            "status": _define_choice(_APPOINTMENT_STATUSES, "appointment_status appt_status", required=True),
            "type": ColumnSpec("text", "appointment_type visit_type"),
            "created_date": ColumnSpec("date", "created booked_date appt_made_date"),
            "row_id": _ROW_ID,
        },
    ),
    "cgm": TableSpec(
        "cgm_summaries cgm_summary",
        {
            "patient_id": _PATIENT_ID,
            "end": _define_date(f"{_END.synonyms} date report_date period_end"),
            "start": ColumnSpec("date", "start_date from from_date period_start"),
            **CGM_COLUMNS,
            "unit": _define_choice({"mg/dL": "", "mmol/L": ""}, "units glucose_unit"),
            "row_id": _ROW_ID,
        },
        one_of=tuple(CGM_COLUMNS),
    ),
}
