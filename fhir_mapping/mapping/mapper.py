"""Map FHIR resources to timelines. Training, hooks, the app and ranking all use this mapper."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import msgspec

from fhir_mapping.clinical.facts import UNDATED, Demographics, ExcludedRecord, ExclusionReason
from fhir_mapping.clinical.scope import ChartScope
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.inputs import BEST_EFFORT_TYPES, DEFAULT_TYPES, REQUIRED_TYPES, add_referenced_types
from fhir_mapping.mapping import status
from fhir_mapping.mapping.appointments import AppointmentReader
from fhir_mapping.mapping.conditions import ConditionReader
from fhir_mapping.mapping.coverage import read_coverage
from fhir_mapping.mapping.encounters import EncounterReader
from fhir_mapping.mapping.extract_periods import SignalCounts
from fhir_mapping.mapping.intake import IntakeReader
from fhir_mapping.mapping.malformed import read_malformed_resource
from fhir_mapping.mapping.merging import (
    MedicationIndex,
    Ownership,
    build_timeline,
    check_absent_subjects,
    exclude_unowned,
    group_owners,
    log_omitted_patients,
)
from fhir_mapping.mapping.observations import ObservationReader, read_report
from fhir_mapping.mapping.patient_index import PatientIndex
from fhir_mapping.mapping.patients import decode_list, read_links, read_patient
from fhir_mapping.mapping.record_columns import PatientIdentity, RecordColumns, RecordsByOwner
from fhir_mapping.mapping.records import SHARED_OWNER
from fhir_mapping.mapping.treatments import TreatmentReader
from fhir_mapping.mapping.versions import remove_superseded
from fhir_mapping.parsing import resources as fhir
from fhir_mapping.parsing.references import (
    IDENTIFIED_TYPES,
    Owner,
    get_owner_key,
    get_target,
    has_logical_reference,
    list_tokens,
    parse_owner,
)
from fhir_mapping.parsing.resources import Resource, UnparsedResource
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.site import SiteMapping

#: Takes a resource and its source, and returns the parts of its record.
_Reader = Callable[[Any, str], list[Any]]

_NO_META = fhir.Meta()
#: The types whose reader handles `modifierExtension` itself.
_MODIFIER_AWARE_TYPES = ("Observation", "Condition", "Encounter")
_SHARED_KEY = Owner(id=SHARED_OWNER).key


class Mapper:
    """Reads the resource types named in `types`. Reuse an instance, because it caches code classifications."""

    def __init__(self, site: SiteMapping | None = None, types: Collection[str] = DEFAULT_TYPES) -> None:
        self.site = site or SiteMapping()
        self.types = tuple(dict.fromkeys((*REQUIRED_TYPES, *types)))
        self.terms = terms = Terminology(self.site)
        self.observations = ObservationReader(terms)
        self.conditions = ConditionReader(terms)
        self.encounters = EncounterReader(terms, self.conditions)
        treatments, intake = TreatmentReader(terms), IntakeReader(terms, self.observations)
        readers: dict[type, _Reader] = {
            fhir.Patient: partial(read_patient, terms),
            fhir.Observation: self.observations.__call__,
            fhir.DiagnosticReport: partial(read_report, self.observations),
            fhir.Encounter: self.encounters.__call__,
            fhir.Condition: self.conditions.__call__,
            fhir.Coverage: partial(read_coverage, terms),
            fhir.MedicationRequest: treatments.read_medication_request,
            fhir.Medication: treatments.read_medication,
            fhir.Procedure: treatments.read_procedure,
            fhir.Device: treatments.read_device,
            fhir.Appointment: AppointmentReader(terms).__call__,
            fhir.QuestionnaireResponse: intake.read_answers,
            fhir.DocumentReference: intake.read_note,
        }
        self._read_malformed = partial(read_malformed_resource, terms)
        self._read_types = {*add_referenced_types(self.types), "DiagnosticReport"}
        self._readers = {view: read for view, read in readers.items() if view.__name__ in self._read_types}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_mapper, (pickle.dumps((self.site, self.types)),)

    def get_scope(self, found_types: Collection[str]) -> ChartScope:
        """`found_types` are those of the resources in the input, and those that a search showed to have none."""
        unread_types = tuple(
            name
            for name in DEFAULT_TYPES
            if name not in self.types or (name in BEST_EFFORT_TYPES and name not in found_types)
        )
        return ChartScope(unread_types, self.site.features, self.site.subgroups)

    def build_timeline(
        self, resources: Sequence[Resource], patient_id: str, searched_types: Collection[str] = ()
    ) -> Timeline:
        """Return the timeline of one patient on one server. A retired `patient_id` gives the surviving patient's."""
        charts = RecordsByOwner(RecordColumns)
        # A server's prefetch, pages and references may each use a different base URL.
        for key, chart in self.map_resources(_drop_copies(resources)).items():
            charts[parse_owner(key)._replace(server="", subject_server="").key].extend(chart)
        index = PatientIndex(
            msgspec.structs.replace(patient, server="") for chart in charts.values() for patient in chart.patients
        )
        patient_id = index.resolve_id(patient_id)
        ownership = group_owners(index, charts)
        [timeline] = build_timelines(charts, replace(ownership, groups={patient_id: ownership.groups[patient_id]}))
        return replace(timeline, scope=self.get_scope({*searched_types, *list_resource_types(resources)}))

    def build_timelines(self, resources: Sequence[Resource], as_of: date = date.max) -> list[Timeline]:
        """Return one timeline for each surviving Patient, in order of id. Their scope ignores records after `as_of`."""
        charts = self.map_resources(resources)
        index = PatientIndex(patient for chart in charts.values() for patient in chart.patients)
        ownership = group_owners(index, charts)
        log_omitted_patients(index, ownership)
        signals = SignalCounts()
        signals.add(charts)
        scope = signals.restrict_scope(self.get_scope(list_resource_types(resources)), as_of)
        return [replace(timeline, scope=scope) for timeline in build_timelines(charts, ownership)]

    def find_missing_medications(self, resources: Sequence[Resource]) -> list[str]:
        """Return the references of counted MedicationRequests whose Medication is not in `resources`."""
        required, present = {}, set()
        for resource in resources:
            if type(resource) is fhir.MedicationRequest:
                reference = resource.medication_reference
                if reference and resource.status not in status.IGNORED_STATUSES["MedicationRequest"]:
                    required[get_target(reference, "Medication")] = reference.reference or ""
            elif type(resource) is not fhir.Observation and resource.resource_type == "Medication":
                present.add(f"Medication/{resource.id}")
        return sorted(
            reference_text
            for name, reference_text in required.items()
            if name and name not in present and "/" in reference_text
        )

    def map_resources(self, resources: Iterable[Resource], default_server: str = "") -> RecordsByOwner:
        """Read each resource alone, so that this step can be spread over processes."""
        resources_by_view: dict[type, list[Any]] = defaultdict(list)
        for view, run in groupby(resources, type):
            resources_by_view[view] += run
        for appointment in resources_by_view.get(fhir.Appointment, ()):
            appointment.subject = next(iter(appointment.list_patients()), None)
        charts = RecordsByOwner(RecordColumns)
        for view, read in self._readers.items():
            if view in resources_by_view:
                self._add_records(charts, view.__name__, read, resources_by_view[view], default_server)
        for resource in resources_by_view.get(UnparsedResource, ()):
            if resource.named_type in self._read_types:
                self._add_records(charts, resource.named_type, self._read_malformed, [resource], default_server)
        return charts

    def _add_records(
        self, charts: RecordsByOwner, type_name: str, read: _Reader, resources: list[Any], default_server: str
    ) -> None:
        is_patient, is_clinical = type_name == "Patient", type_name not in ("Patient", "Medication")
        excludes_modified = is_clinical and type_name not in _MODIFIER_AWARE_TYPES
        is_identified = type_name in IDENTIFIED_TYPES and read is not self._read_malformed
        subject, server = None, None
        for resource in resources:
            # Consecutive resources usually have the same owner.
            if not is_clinical or resource.server != server or resource.subject != subject:
                if is_clinical:
                    owner_key = get_owner_key(subject := resource.subject)
                else:
                    owner_key = Owner(id=str(resource.id)).key if is_patient else _SHARED_KEY
                server = resource.server
                chart = charts[(server or default_server) + owner_key]
            source = f"{type_name}/{resource.id}"
            try:
                parts = read(resource, source)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:  # in a field that is decoded late
                fields = msgspec.json.decode(msgspec.json.encode(resource), type=dict[str, msgspec.Raw])
                unparsed = UnparsedResource(id=resource.id, named_type=type_name, fault=str(error), fields=fields)
                parts = self._read_malformed(unparsed, source)
            if excludes_modified and resource.modifier_extension and parts:
                reason = status.MODIFIER_EXTENSION_REASON
                parts = [ExcludedRecord(UNDATED, UNDATED, source, reason, ExclusionReason.MODIFIER_EXTENSION)]
            meta = resource.meta or _NO_META
            chart.add(source, meta.version_id, meta.last_updated, parts)
            if is_identified:
                if resource.identifier is not fhir.NULL:
                    chart.identifiers.append((source, bytes(resource.identifier)))
                chart.has_logical_references |= has_logical_reference(resource.get_references())
            elif is_patient:
                chart.patients.append(_read_identity(resource, server or default_server, parts))


@lru_cache(maxsize=2)
def _restore_mapper(arguments: bytes) -> Mapper:
    """Give all of a worker's tasks one instance, so that each code is classified once per process."""
    return Mapper(*pickle.loads(arguments))


def _drop_copies(resources: Iterable[Resource]) -> list[Resource]:
    """A chart's searches overlap, and mapping a copy and then comparing versions costs far more than this."""
    first_by_id: dict[object, Resource] = {}
    return [item for item in resources if (first := first_by_id.setdefault(item.id, item)) is item or first != item]


def list_resource_types(resources: Iterable[Resource]) -> set[str]:
    return {view.__name__ for view in set(map(type, resources))}


def build_timelines(charts: Mapping[str, RecordColumns], ownership: Ownership) -> list[Timeline]:
    """Return one timeline per patient. Records with no subject are listed as excluded if there is only one patient."""
    charts = remove_superseded(charts)
    check_absent_subjects(ownership, lambda keys: ((key, charts[key]) for key in keys if key in charts))
    excluded = exclude_unowned(charts[key] for key in ownership.unowned_keys)
    medications = MedicationIndex(
        record
        for key, chart in charts.items()
        if parse_owner(key).id == SHARED_OWNER
        for record in chart.to_records(key)
    )
    groups = ownership.groups.values()
    return [build_timeline(group, charts, medications, excluded if len(groups) == 1 else None) for group in groups]


def _read_identity(patient: fhir.Patient | UnparsedResource, server: str, parts: list[Any]) -> PatientIdentity:
    meta = patient.meta or _NO_META
    if isinstance(patient, UnparsedResource):  # its links still apply
        identifier, link = (patient.fields.get(name, fhir.NULL) for name in ("identifier", "link"))
        patient = fhir.Patient(id=patient.id, identifier=identifier, link=link)
    demographics = next((part for part in parts if type(part) is Demographics), None)
    birth_order = bytes(patient.multiple_birth_integer)
    return PatientIdentity(
        str(patient.id),
        server,
        meta.version_id,
        meta.last_updated,
        birth_date=demographics.birth_date if demographics else None,
        name=demographics.name if demographics else None,
        tokens=tuple(list_tokens(decode_list(patient.identifier, fhir.Identifier))),
        links=tuple(read_links(patient)),
        is_active=patient.active is not False,
        is_deleted=demographics is None,
        sex=demographics.sex if demographics else None,
        birth_order=birth_order.decode() if birth_order.isdigit() else None,
    )
