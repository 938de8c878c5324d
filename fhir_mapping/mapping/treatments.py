"""Medication, procedures and devices. Each counts from its own dates; an ended status applies from the last update."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import (
    TREATMENT_EVIDENCE_TTL,
    UNDATED,
    CodedEvent,
    EncounterEvent,
    ExcludedRecord,
    ExclusionReason,
    Fact,
    Treatment,
    TreatmentStop,
)
from fhir_mapping.mapping.dates import parse_end_date, parse_event_date
from fhir_mapping.mapping.record_columns import RecordColumns
from fhir_mapping.mapping.records import CodeClassification, PrescriptionRecord
from fhir_mapping.mapping.status import IGNORED_STATUSES
from fhir_mapping.parsing.references import get_target
from fhir_mapping.parsing.resources import ClinicalResource, Device, Medication, MedicationRequest, Period, Procedure
from fhir_mapping.terminology.lookup import Terminology, decode_concept
from fhir_mapping.terminology.tables import TREATMENTS

# "ended" is the R5 status.
_ENDED_ORDER_STATUSES = {"stopped", "on-hold", "completed", "ended"}
_STOPPED_ORDER_STATUSES = {"stopped", "on-hold"}
_ONE_DAY = timedelta(days=1)
# An Encounter is not edited this long after it ends, except by a migration or a bulk load.
_MAX_EDIT_DELAY = timedelta(days=90)
_MIN_REWRITTEN_COUNT = 2


class TreatmentReader:
    def __init__(self, terms: Terminology) -> None:
        self._terms = terms
        self._get_product = cache_by_size(self._classify_product)
        self._get_procedure = cache_by_size(self._classify_procedure)

    def read_medication(self, resource: Medication, source: str) -> list[CodeClassification]:
        return [self._get_product(bytes(resource.code), None)]

    def read_medication_request(self, resource: MedicationRequest, source: str) -> list[PrescriptionRecord]:
        if (
            resource.status in IGNORED_STATUSES["MedicationRequest"]
            or resource.do_not_perform
            or resource.intent in ("proposal", "option")
        ):
            return []
        code, reference = resource.medication_codeable_concept, resource.medication_reference
        if reference and resource.contained:
            codes = (item.code for item in resource.contained if f"#{item.id}" == reference.reference)
            code = next(codes, code)
        classification = self._get_product(bytes(code), reference.display if reference else None)
        period = _get_order_period(resource)
        authored_date = parse_event_date(resource.authored_on)
        event_date = parse_event_date(period.start) or authored_date
        available_date = event_date and max(event_date, authored_date or event_date)
        end, end_unknown, stop_date = parse_end_date(period.end), False, None
        if event_date and resource.status in _ENDED_ORDER_STATUSES:
            updated = _get_update_date(resource)
            # Some EHRs complete an order when it is sent to the pharmacy, which does not end the treatment.
            completed_on_issue = resource.status == "completed" and (updated is None or updated <= event_date)
            if updated and not completed_on_issue:
                end = min(end or event_date + TREATMENT_EVIDENCE_TTL, updated - _ONE_DAY)
            end_unknown = end is None and not completed_on_issue
            if resource.status in _STOPPED_ORDER_STATUSES and end and end >= event_date:
                stop_date = end + _ONE_DAY
        return [
            PrescriptionRecord(
                source,
                event_date,
                available_date,
                end,
                classification,
                get_target(reference, "Medication"),
                end_unknown,
                stop_date,
            )
        ]

    def read_procedure(self, resource: Procedure, source: str) -> list[Fact]:
        if resource.status in IGNORED_STATUSES["Procedure"]:
            return []
        period = resource.performed_period or Period()
        event_date = parse_event_date(resource.performed_date_time or period.start or period.end)
        classification = self._get_procedure(bytes(resource.code))
        if event_date is None:
            return [_exclude_undated(source, classification.treatment)] if classification.treatment else []
        facts: list[Fact] = (
            [CodedEvent(event_date, event_date, source, "procedure", classification.token)]
            if classification.token
            else []
        )
        return (
            [*facts, Treatment(event_date, event_date, source, classification.treatment)]
            if classification.treatment
            else facts
        )

    def read_device(self, resource: Device, source: str) -> list[Fact]:
        labels = (resource.manufacturer, *(name.name for name in resource.device_name or ()), resource.model_number)
        names = " ".join(filter(None, labels))
        treatment = self._get_product(bytes(resource.type), names or None).treatment
        if resource.status in IGNORED_STATUSES["Device"] or not treatment:
            return []
        # R4 gives a Device no dates of use. Counting it throughout would put today's pump into every past quarter.
        updated = _get_update_date(resource)
        start = parse_event_date(resource.manufacture_date) or updated
        if start is None:
            return [_exclude_undated(source, treatment)]
        end = parse_end_date(resource.expiration_date) or date.max
        stops: list[Fact] = []
        if resource.status == "inactive":
            # The expiration date is only an upper bound: the device may have been withdrawn at any earlier time.
            if updated is None:
                return [_exclude_ended(source, start, start, treatment)]
            end = min(end, updated - _ONE_DAY)
            stops.append(TreatmentStop(end + _ONE_DAY, updated, source, treatment))
        return [Treatment(start, start, source, treatment, end), *stops] if start <= end else stops

    def _classify_product(self, raw: bytes, name: str | None) -> CodeClassification:
        code = decode_concept(raw)
        return CodeClassification((), self._terms.find_concept(TREATMENTS, code, [name]), self._terms.get_token(code))

    def _classify_procedure(self, raw: bytes) -> CodeClassification:
        # Names are not matched: "insulin pump education" is no evidence of pump use.
        code = decode_concept(raw)
        return CodeClassification(
            (), next(iter(self._terms.find_concepts(TREATMENTS, code)), None), self._terms.get_token(code)
        )


def build_prescription_facts(order: PrescriptionRecord, medications: Mapping[str, CodeClassification]) -> list[Fact]:
    medication = medications.get(order.medication) if order.medication else order.classification
    treatment = (medication and medication.treatment) or order.classification.treatment
    if order.event_date is None or order.available_date is None:
        return [_exclude_undated(order.source, treatment)] if treatment else []
    facts: list[Fact] = []
    if treatment and order.end_unknown:
        facts.append(_exclude_ended(order.source, order.event_date, order.available_date, treatment))
    elif treatment and order.event_date <= (order.end or order.event_date):
        facts.append(Treatment(order.event_date, order.available_date, order.source, treatment, order.end))
        if order.stop_date:
            available_date = max(order.stop_date, order.available_date)
            facts.append(TreatmentStop(order.stop_date, available_date, order.source, treatment))
    elif medication is None and not treatment:
        reason = f"{order.medication} is not in the chart"
        facts.append(
            ExcludedRecord(
                order.event_date, order.available_date, order.source, reason, ExclusionReason.MISSING_MEDICATION
            )
        )
    if medication and medication.token:
        facts.append(CodedEvent(order.event_date, order.available_date, order.source, "medication", medication.token))
    return facts


def exclude_migrated_stops(parts: dict[type, list[Any]], chart: RecordColumns) -> None:
    """In `parts`, exclude each stopped device or order whose only end date is that of a data migration."""
    update_times = dict(zip(chart.sources, chart.updated, strict=True))
    for stop in list(parts[TreatmentStop]):
        update_time = update_times.get(stop.source)
        if not update_time or parse_event_date(update_time) != stop.event_date:
            continue  # the record has an end date of its own
        old_sources = [
            item.source for item in parts[EncounterEvent] if stop.event_date - item.end_date > _MAX_EDIT_DELAY
        ]
        rewritten_count = sum(parse_event_date(update_times.get(source)) == stop.event_date for source in old_sources)
        if rewritten_count >= max(len(old_sources) / 2, _MIN_REWRITTEN_COUNT):
            start = next((item.event_date for item in parts[Treatment] if item.source == stop.source), stop.event_date)
            parts[TreatmentStop].remove(stop)
            parts[Treatment] = [item for item in parts[Treatment] if item.source != stop.source]
            parts[ExcludedRecord].append(_exclude_ended(stop.source, start, start, stop.concept))


def _get_update_date(resource: ClinicalResource) -> date | None:
    return parse_event_date(resource.meta.last_updated) if resource.meta else None


def _exclude_undated(source: str, treatment: str) -> ExcludedRecord:
    return ExcludedRecord(
        UNDATED, UNDATED, source, "it has no usable date", ExclusionReason.UNDATED_TREATMENT, treatment
    )


def _exclude_ended(source: str, start: date, available_date: date, treatment: str) -> ExcludedRecord:
    reason = "it is no longer in use, and the record has no end date"
    return ExcludedRecord(start, available_date, source, reason, ExclusionReason.UNKNOWN_END_DATE, treatment)


def _get_order_period(resource: MedicationRequest) -> Period:
    for dosage in resource.dosage_instruction or ():
        if dosage.timing and dosage.timing.repeat and dosage.timing.repeat.bounds_period:
            return dosage.timing.repeat.bounds_period
    return (resource.dispense_request and resource.dispense_request.validity_period) or Period()
