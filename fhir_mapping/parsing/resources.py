"""Typed views of just the FHIR R4 fields that are read.

Every field is optional, because real servers leave out required ones. A `Raw` field stays as bytes: codes repeat, so
each is decoded and classified once, and then found by its bytes.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import DecodeError, Raw, Struct, field, json
from msgspec import Meta as Bounds

NULL = Raw(b"null")

_PATIENT_REFERENCE = re.compile(r"(^|/)Patient([/?]|$)")


class Element(Struct, gc=False, rename="camel"):
    pass


class Coding(Element):
    system: str | None = None
    code: str | None = None
    display: str | None = None


class CodeableConcept(Element):
    coding: list[Coding] | None = None
    text: str | None = None

    def get_names(self) -> list[str]:
        return [name for name in (self.text, *(coding.display for coding in self.coding or ())) if name]

    def get_codes(self) -> set[str]:
        return {coding.code for coding in self.coding or () if coding.code}


class Identifier(Element):
    system: str | None = None
    value: str | None = None


class Reference(Element):
    reference: str | None = None
    identifier: Identifier | None = None
    type: str | None = None


class NamedReference(Reference):
    display: str | None = None


class Period(Element):
    start: str | None = None
    end: str | None = None


class Quantity(Element):
    value: float | str | None = None
    comparator: str | None = None
    unit: str | None = None
    code: str | None = None


class Range(Element):
    low: Quantity | None = None
    high: Quantity | None = None
    text: str | None = None


class Repeat(Element):
    bounds_period: Period | None = None


class Timing(Element):
    event: list[str] | None = None
    repeat: Repeat | None = None


class Meta(Element):
    version_id: str | Annotated[int, Bounds(ge=-(2**62), le=2**62)] | None = None  # MessagePack must hold it
    last_updated: str | None = None


class TaggedMeta(Meta):
    tag: list[Coding] | None = None
    security: list[Coding] | None = None


class Resource(Element, tag_field="resourceType", tag=True):
    id: str | int | None = None
    meta: Meta | None = None
    server: str = field(default="", name="$server")  # not FHIR: base URL of the source server, set by the parser

    @property
    def resource_type(self) -> str:
        return type(self).__name__

    def get_references(self) -> Iterable[Reference | None]:
        return ()


class ClinicalResource(Resource):
    """A record about one patient."""

    subject: Reference | None = None
    status: str | None = None
    modifier_extension: list[Raw] | None = None

    def get_references(self) -> Iterable[Reference | None]:
        return (self.subject,)


class Extension(Element):
    url: str | None = None
    value_code: str | None = None
    value_coding: Coding | None = None
    extension: "list[Extension] | None" = None


class HumanName(Element):
    use: str | None = None
    text: str | None = None
    family: str | None = None
    given: list[str | None] | None = None


class Patient(Resource):
    meta: TaggedMeta | None = None
    active: bool | None = None
    identifier: Raw = NULL
    link: Raw = NULL
    birth_date: str | None = None
    gender: str | None = None
    multiple_birth_integer: Raw = NULL
    deceased_boolean: bool | None = None
    deceased_date_time: str | None = None
    extension: Raw = NULL
    name: Raw = NULL
    telecom: Raw = NULL
    contact: Raw = NULL
    communication: Raw = NULL


class Observation(ClinicalResource):
    code: Raw = NULL
    category: Raw = NULL
    effective_date_time: str | None = None
    effective_instant: str | None = None
    effective_period: Period | None = None
    effective_timing: Timing | None = None
    issued: str | None = None
    value_quantity: Quantity | None = None
    value_string: str | None = None
    value_integer: int | None = None
    value_boolean: bool | None = None
    value_codeable_concept: CodeableConcept | None = None
    interpretation: Raw = NULL
    reference_range: Raw = NULL
    component: "list[Observation] | None" = None  # a component has the same code and value fields
    contained: Raw = NULL


class DiagnosticReport(ClinicalResource):
    effective_date_time: str | None = None
    effective_period: Period | None = None
    issued: str | None = None
    contained: list[Raw] | None = None


class ContainedResource(Element):
    id: str | None = None
    code: Raw = NULL


class EncounterDiagnosis(Element):
    modifier_extension: list[Raw] | None = None
    condition: NamedReference | None = None


class Encounter(ClinicalResource):
    identifier: Raw = NULL
    class_: Raw = field(default=NULL, name="class")
    type: Raw = NULL
    period: Period | None = None
    hospitalization: Raw = NULL
    service_type: Raw = NULL
    reason: Raw = NULL  # STU3 and R5
    reason_code: list[Raw] | None = None
    reason_reference: list[NamedReference] | None = None
    diagnosis: list[EncounterDiagnosis] | None = None
    contained: list[Raw] | None = None
    length: Quantity | None = None
    part_of: Reference | None = None

    def get_condition_references(self) -> list[NamedReference | None]:
        return [*(self.reason_reference or ()), *(entry.condition for entry in self.diagnosis or ())]

    def get_references(self) -> Iterable[Reference | None]:
        return (self.subject, self.part_of, *self.get_condition_references())


class Condition(ClinicalResource):
    identifier: Raw = NULL
    code: Raw = NULL
    category: Raw = NULL
    clinical_status: Raw = NULL
    verification_status: Raw = NULL
    encounter: Reference | None = None
    onset_date_time: str | None = None
    onset_period: Period | None = None
    onset_age: Quantity | None = None
    onset_range: Range | None = None
    onset_string: str | None = None
    abatement_date_time: str | None = None
    abatement_period: Period | None = None
    abatement_string: str | None = None
    recorded_date: str | None = None
    note: Raw = NULL
    evidence: Raw = NULL

    def get_references(self) -> Iterable[Reference | None]:
        return (self.subject, self.encounter)


class CoverageClass(Element):
    name: str | None = None


class Coverage(ClinicalResource):
    subject: Reference | None = field(default=None, name="beneficiary")
    type: Raw = NULL
    period: Period | None = None
    order: int | None = None
    class_: list[CoverageClass] | None = field(default=None, name="class")
    payor: list[NamedReference] | None = None


class DispenseRequest(Element):
    validity_period: Period | None = None


class Dosage(Element):
    timing: Timing | None = None


class MedicationRequest(ClinicalResource):
    intent: str | None = None
    do_not_perform: bool | None = None
    authored_on: str | None = None
    medication_codeable_concept: Raw = NULL
    medication_reference: NamedReference | None = None
    dispense_request: DispenseRequest | None = None
    dosage_instruction: list[Dosage] | None = None
    contained: list[ContainedResource] | None = None

    def get_references(self) -> Iterable[Reference | None]:
        return (self.subject, self.medication_reference)


class Medication(Resource):
    code: Raw = NULL


class Procedure(ClinicalResource):
    code: Raw = NULL
    performed_date_time: str | None = None
    performed_period: Period | None = None


class DeviceName(Element):
    name: str | None = None


class Device(ClinicalResource):
    subject: Reference | None = field(default=None, name="patient")
    type: Raw = NULL
    device_name: list[DeviceName] | None = None
    manufacturer: str | None = None
    model_number: str | None = None
    manufacture_date: str | None = None
    expiration_date: str | None = None


class AppointmentParticipant(Element):
    actor: Reference | None = None


class Appointment(ClinicalResource):
    """R4 names the patient among the participants, and R5 in `subject`."""

    start: str | None = None
    created: str | None = None
    service_type: Raw = NULL
    appointment_type: Raw = NULL
    cancelation_reason: Raw = NULL
    participant: list[AppointmentParticipant] | None = None

    def get_references(self) -> Iterable[Reference | None]:
        return (self.subject, *(participant.actor for participant in self.participant or ()))

    def list_patients(self) -> list[Reference]:
        patients = {
            actor.reference: actor
            for participant in self.participant or ()
            if (actor := participant.actor) and _PATIENT_REFERENCE.search(actor.type or actor.reference or "")
        }
        return list(patients.values()) or ([self.subject] if self.subject else [])


class QuestionnaireAnswer(Element):
    value_coding: Coding | None = None
    value_boolean: bool | None = None
    value_integer: int | None = None
    value_decimal: float | None = None
    value_quantity: Quantity | None = None
    value_string: str | None = None
    item: "list[QuestionnaireItem] | None" = None


class QuestionnaireItem(Element):
    link_id: str | None = None
    answer: list[QuestionnaireAnswer] | None = None
    item: "list[QuestionnaireItem] | None" = None


class QuestionnaireResponse(ClinicalResource):
    questionnaire: str | None = None
    authored: str | None = None
    item: list[QuestionnaireItem] | None = None


class Attachment(Element):
    content_type: str | None = None
    data: str | None = None


class DocumentContent(Element):
    attachment: Attachment | None = None


class DocumentReference(ClinicalResource):
    doc_status: str | None = None
    type: Raw = NULL
    date: str | None = None
    content: list[DocumentContent] | None = None


class Issue(Element):
    severity: str | None = None
    code: str | None = None
    details: CodeableConcept | None = None
    diagnostics: str | None = None

    @property
    def text(self) -> str:
        return self.diagnostics or (self.details and self.details.text) or ""

    @property
    def is_failure(self) -> bool:
        # A warning with one of these codes says that records were left out. Others, like Epic's "no results", do not.
        return self.severity in ("error", "fatal") or self.code in ("incomplete", "too-costly", "timeout", "throttled")


class OperationOutcome(Resource):
    issue: list[Issue] | None = None


class UnparsedResource(ClinicalResource):
    """A resource of a type that is not read, or one that does not match its type, in which case `fault` is set."""

    named_type: str = ""
    fault: str | None = None
    fields: dict[str, Raw] = field(default_factory=dict)

    def get_field(self, name: str) -> Any:
        try:
            return json.decode(str(self.fields.get(name, NULL), errors="replace"))
        except (DecodeError, RecursionError):  # such as a number too large for a float
            return None

    @property
    def resource_type(self) -> str:
        return self.named_type


Recorded = (
    Patient
    | Observation
    | Encounter
    | Condition
    | Coverage
    | MedicationRequest
    | Medication
    | Procedure
    | Device
    | Appointment
    | QuestionnaireResponse
    | DocumentReference
    | DiagnosticReport
)
ResourceView = Recorded | OperationOutcome
