"""Link one patient's Conditions and Encounters, and date each diagnosis.

A Condition gives one fact under its own dates, and one more for each other Encounter that references it. So a later
stay that references the problem list never changes what was known before it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, timedelta

from msgspec.structs import replace

from fhir_mapping.clinical.episodes import ONSET_DKA
from fhir_mapping.clinical.facts import (
    DKA_CONCEPTS,
    STAY_KINDS,
    TIME_ZONE_TOLERANCE,
    UNDATED,
    CodedEvent,
    Diagnosis,
    EncounterEvent,
    ExcludedRecord,
    ExclusionReason,
    Fact,
    Treatment,
)
from fhir_mapping.clinical.onset import ONSET_DKA_WINDOW
from fhir_mapping.mapping.appointments import build_planned_visit
from fhir_mapping.mapping.date_conflicts import (
    build_misdated_stay_evidence,
    drop_impossible_dates,
    is_stay_misdated,
    link_misdated_stay,
)
from fhir_mapping.mapping.dates import DateRange, get_midpoint
from fhir_mapping.mapping.records import CodeClassification, ConditionRecord, EncounterRecord
from fhir_mapping.mapping.status import MODIFIER_EXTENSION_REASON
from fhir_mapping.mapping.stays import resolve_encounters

# A DKA onset more than this before a stay refers to an earlier event.
_MAX_ONSET_TO_ADMISSION = timedelta(days=7)
# ICD-10 chapters E and R (metabolic disorders, symptoms) accompany DKA, so they are no other reason for a stay.
_ACCOMPANYING_CODE_PREFIXES = ("E", "R")


def link_diagnoses(
    conditions: Sequence[ConditionRecord],
    encounter_records: Sequence[EncounterRecord],
    sources: Collection[str],
    birth_date: date,
) -> Iterator[Fact]:
    """Yield the encounter and diagnosis facts. `sources` lists every record, including withdrawn ones."""
    encounter_records = sorted(encounter_records, key=lambda record: (record.start or UNDATED, record.source))
    withdrawn = {record.source: record.start for record in encounter_records if record.withdrawn}
    encounters = resolve_encounters(encounter_records, birth_date)
    # An Encounter's reason is a working diagnosis, which a refuted or unverified Condition overrides.
    unverified = [item for item in conditions if item.exclusion_reason and _get_dka_concept(item.classification)]
    conditions = [
        drop_impossible_dates(link_misdated_stay(item, encounter_records, birth_date), encounters, birth_date)
        if _get_dka_concept(item.classification)
        else item
        for item in conditions
        if not item.is_refuted
    ]
    diabetes_onsets = [
        item.onset
        for item in conditions
        if item.onset and "t1d" in item.classification.diagnoses and not _get_dka_concept(item.classification)
    ]
    conflicting_ends = {
        record.source: record.conflicting_end
        for record in encounter_records
        if record.conflicting_end and record.conflicting_end > birth_date
    }
    encounters_by_condition: dict[str, list[EncounterEvent]] = defaultdict(list)
    undated_encounters: dict[str, str] = {}
    non_diabetes_encounters = set()
    non_dka_conditions = {
        condition.source for condition in conditions if not _get_dka_concept(condition.classification)
    }
    for record in encounter_records:
        if record.withdrawn:
            if record.is_booking and record.start:
                yield build_planned_visit(record.start, record.source)
            continue
        source, encounter = record.source, encounters.get(record.source)
        if encounter is None:
            yield ExcludedRecord(
                UNDATED, UNDATED, source, "the encounter has no usable date", ExclusionReason.INVALID_DATE
            )
            undated_encounters |= {link.condition: source for link in record.links if link.condition}
        elif encounter.source == source:
            yield encounter
            if record.exclusion_reason:
                category = ExclusionReason.UNKNOWN_ENCOUNTER_KIND
                yield ExcludedRecord(
                    encounter.event_date, encounter.event_date, source, record.exclusion_reason, category
                )
        if record.reasons and not any(classification.diagnoses for classification in record.reasons):
            non_diabetes_encounters.add(source)
        if record.reasons or record.links:
            is_disputed = any(
                item.encounter == source or any(link.condition == item.source for link in record.links)
                for item in unverified
            )
            for fact in _build_encounter_diagnoses(record, encounter, sources, non_dka_conditions):
                if isinstance(fact, Diagnosis) and fact.concept == "dka":
                    if source in conflicting_ends:
                        yield build_misdated_stay_evidence(source, source, conflicting_ends[source])
                    if is_disputed:
                        qualifier = "the encounter's reason is DKA, but its DKA diagnosis is refuted or unverified"
                        fact = replace(fact, concept="suspected_dka", qualifier=qualifier)
                yield fact
        for link in record.links:
            if (
                encounter
                and link.condition
                and not link.is_modified
                and encounter not in encounters_by_condition[link.condition]
            ):
                encounters_by_condition[link.condition].append(encounter)

    possible_stays = [
        encounter for encounter in encounters.values() if encounter.may_hold_dka or encounter.kind == "unknown"
    ]
    other_cause_encounters = non_diabetes_encounters | {
        source
        for item in conditions
        if _is_unrelated_to_dka(item.classification)
        for source in (item.encounter, *(other.source for other in encounters_by_condition.get(item.source, ())))
        if source
    }
    for condition in conditions:
        referencing = encounters_by_condition.get(condition.source, [])
        onset = _get_onset(condition, birth_date)
        own_encounter = (
            encounters.get(condition.encounter)
            if condition.encounter
            else _find_own_encounter(condition, onset, possible_stays, referencing)
        )
        yield from _build_condition_facts(condition, onset, own_encounter, referencing, withdrawn)
        if concept := _get_dka_concept(condition.classification):
            if condition.source in undated_encounters:
                available_date = condition.recorded_date or UNDATED
                yield Diagnosis(
                    UNDATED, available_date, condition.source, concept, undated_encounters[condition.source]
                )
            has_diabetes_onset = onset is not None and any(
                first - ONSET_DKA_WINDOW <= onset[0] <= last + ONSET_DKA_WINDOW for first, last in diabetes_onsets
            )
            linked = [*filter(None, [own_encounter]), *referencing]
            if later := _build_later_event_evidence(condition, onset, has_diabetes_onset, possible_stays):
                yield later
                if has_diabetes_onset and not linked and not condition.encounter:
                    continue  # the onset is that of diabetes, so it is no evidence of DKA at onset
            yield from _list_misdated_stay_evidence(
                condition, None if has_diabetes_onset else onset, linked, conflicting_ends, birth_date
            )
            yield from _build_dka_evidence(
                condition,
                concept,
                onset,
                own_encounter,
                referencing,
                withdrawn,
                non_diabetes_encounters,
                other_cause_encounters,
            )
        elif condition.mentioned_dka:
            yield from _build_note_evidence(condition, own_encounter or next(iter(referencing), None))


def _is_unrelated_to_dka(classification: CodeClassification) -> bool:
    code = (classification.token or "").rpartition("|")[2]
    return not classification.diagnoses and not code.startswith(_ACCOMPANYING_CODE_PREFIXES)


def _build_later_event_evidence(
    condition: ConditionRecord, onset: DateRange | None, has_diabetes_onset: bool, stays: list[EncounterEvent]
) -> Diagnosis | None:
    """Return evidence at `recordedDate` if the onset may not date the DKA: a recurrence, or the onset of diabetes."""
    recorded = condition.recorded_date
    if recorded is None or (onset and recorded - onset[1] <= ONSET_DKA_WINDOW):
        return None
    stay = next((stay for stay in stays if _includes_date(stay, recorded) and stay.may_hold_dka), None)
    if stay and onset and stay.event_date - onset[1] <= _MAX_ONSET_TO_ADMISSION:
        return None
    if condition.is_recurrence and (onset or condition.encounter):
        qualifier = "the diagnosis is recorded as a recurrence"
    elif has_diabetes_onset and stay and (condition.abatement_date or recorded) >= stay.event_date:
        qualifier = "it was recorded during this stay, and its onset is that of diabetes"
    else:
        return None
    return Diagnosis(
        recorded, recorded, condition.source, "suspected_dka", stay.source if stay else None, qualifier=qualifier
    )


def _includes_date(stay: EncounterEvent, event_date: date) -> bool:
    return stay.event_date - TIME_ZONE_TOLERANCE <= event_date <= stay.last_possible_date + TIME_ZONE_TOLERANCE


def _list_misdated_stay_evidence(
    condition: ConditionRecord,
    onset: DateRange | None,
    linked: list[EncounterEvent],
    conflicting_ends: Mapping[str, date],
    birth_date: date,
) -> Iterator[Diagnosis]:
    for stay in linked:
        if stay.source in conflicting_ends:
            yield build_misdated_stay_evidence(condition.source, stay.source, conflicting_ends[stay.source])
    own_date = condition.recorded_date or (onset and onset[1])
    if own_date and linked and linked[0].may_hold_dka and is_stay_misdated(condition, own_date, linked[0], birth_date):
        yield build_misdated_stay_evidence(condition.source, linked[0].source, own_date)


def _build_note_evidence(condition: ConditionRecord, encounter: EncounterEvent | None) -> Iterator[Diagnosis]:
    """Yield the evidence of a Condition that names DKA only in its `note` or `evidence`."""
    concept = condition.mentioned_dka
    if concept == "undetermined_dka":  # outside a stay, such text is usually advice
        concept = "suspected_dka" if encounter and encounter.may_hold_dka else None
    if concept:
        event_date = encounter.event_date if encounter else condition.recorded_date or UNDATED
        yield Diagnosis(
            event_date,
            max(event_date, _get_available_date(condition.recorded_date, encounter)),
            condition.source,
            concept,
            encounter.source if encounter else None,
            qualifier=None if concept == ONSET_DKA else "DKA is named only in the note or evidence of a diagnosis",
        )


def _build_encounter_diagnoses(
    record: EncounterRecord,
    encounter: EncounterEvent | None,
    sources: Collection[str],
    non_dka_conditions: Collection[str],
) -> Iterator[Fact]:
    """Yield the facts from `reasonCode`, and from references that do not resolve to a matching Condition."""
    source = record.source
    event_date, available_date, encounter_source = (
        (encounter.event_date, _get_coding_date(encounter), encounter.source)
        if encounter
        else (UNDATED, UNDATED, source)
    )
    reasons = list(record.reasons)
    for link in record.links:
        is_missing = link.condition not in sources
        display_is_dka = bool(link.display and _get_dka_concept(link.display))
        if link.is_modified:
            if display_is_dka or link.condition not in non_dka_conditions:
                yield Diagnosis(
                    event_date,
                    available_date,
                    source,
                    "suspected_dka",
                    encounter_source,
                    qualifier=MODIFIER_EXTENSION_REASON,
                )
        elif is_missing and link.display:
            reasons.append(link.display)
        elif is_missing and (encounter.may_hold_dka if encounter else record.kind in STAY_KINDS):
            qualifier = f"its diagnosis {link.condition or 'resource'} is not in the chart"
            yield Diagnosis(
                event_date, available_date, source, "missing_diagnosis", encounter_source, qualifier=qualifier
            )
        elif display_is_dka and link.condition in non_dka_conditions:
            qualifier = f"its reference to {link.condition} names DKA, but that Condition does not"
            yield Diagnosis(event_date, available_date, source, "suspected_dka", encounter_source, qualifier=qualifier)
    for classification in reasons:
        yield from _build_facts(classification, event_date, available_date, source, encounter_source)
        if concept := _get_dka_concept(classification):
            yield Diagnosis(event_date, event_date, source, concept, encounter_source)


def _build_condition_facts(
    condition: ConditionRecord,
    onset: DateRange | None,
    own_encounter: EncounterEvent | None,
    referencing: list[EncounterEvent],
    withdrawn: Collection[str],
) -> list[Fact]:
    """Return the facts of a Condition, other than DKA evidence."""
    source, classification, recorded = condition.source, condition.classification, condition.recorded_date
    is_dka = _get_dka_concept(classification) is not None
    event_date = own_encounter.event_date if own_encounter else recorded or UNDATED
    if onset:
        event_date = get_midpoint(onset) if condition.onset else onset[0]
    available_date = max(onset[0] if onset else event_date, _get_available_date(recorded, own_encounter))
    if condition.exclusion_reason:
        if is_dka or not (classification.diagnoses or classification.treatment or classification.exclusion_reason):
            return []
        category = ExclusionReason.MODIFIER_EXTENSION if condition.is_modified else ExclusionReason.UNVERIFIED_DIAGNOSIS
        concept = next(iter(classification.diagnoses), classification.treatment)
        return [
            ExcludedRecord(
                min(event_date, available_date), available_date, source, condition.exclusion_reason, category, concept
            )
        ]
    date_range = onset if onset and onset[0] != onset[1] else None
    if date_range and (recorded or own_encounter):
        event_date = max(date_range[0], min(event_date, recorded or available_date))
    # The onset of a DKA code is that of the ketoacidosis, so it does not confirm the onset of diabetes.
    stated = (
        onset is not None
        and not is_dka
        and not (own_encounter and not date_range and own_encounter.event_date == event_date)
    )
    encounter_source = (
        own_encounter.source if own_encounter else None if condition.encounter in withdrawn else condition.encounter
    )
    # A problem-list entry applies until its abatement; an encounter diagnosis expires like a prescription.
    end_date = condition.abatement_date or (None if condition.encounter else date.max)
    facts = _build_facts(
        classification, event_date, available_date, source, encounter_source, stated, date_range, end_date
    )
    if (condition.onset or condition.onset_age_days) and not onset and "t1d" in classification.diagnoses:
        reason = "its onset is on or before the child's birth date"
        facts.append(ExcludedRecord(event_date, available_date, source, reason, ExclusionReason.BEFORE_BIRTH, "t1d"))
    for other in referencing:
        if other is not own_encounter:
            facts += _build_facts(
                classification, other.event_date, max(available_date, _get_coding_date(other)), source, other.source
            )
    return facts


def _build_dka_evidence(
    condition: ConditionRecord,
    concept: str,
    onset: DateRange | None,
    own_encounter: EncounterEvent | None,
    referencing: list[EncounterEvent],
    withdrawn: Mapping[str, date | None],
    non_diabetes_encounters: Collection[str],
    other_cause_encounters: Collection[str],
) -> Iterator[Diagnosis]:
    """Yield one fact per Encounter to which a DKA Condition applies, and one for an event outside all of them."""
    source, recorded, qualifier = condition.source, condition.recorded_date, condition.exclusion_reason
    if qualifier:
        concept = "suspected_dka"
    date_range = onset if onset and onset[0] != onset[1] else None
    min_available_date = max(onset[0] if onset else UNDATED, recorded or UNDATED)
    linked = [*filter(None, [own_encounter]), *(other for other in referencing if other is not own_encounter)]
    needs_own_fact = own_encounter is None and bool(onset or recorded or condition.encounter or not referencing)
    for encounter in linked:
        origin = onset[1] if onset else min(linked[0].end_date, recorded or date.max)
        is_stale = encounter.event_date - origin > _MAX_ONSET_TO_ADMISSION
        if condition.abatement_date:
            has_ended = encounter.event_date - condition.abatement_date > TIME_ZONE_TOLERANCE
        else:
            has_ended = is_stale and condition.is_resolved and encounter is own_encounter
        # A stay with no other reason may reuse the Condition of an earlier admission for a new one.
        is_reused = (
            encounter.may_hold_dka and encounter in referencing and encounter.source not in other_cause_encounters
        )
        if has_ended or (is_stale and not encounter.may_hold_dka and encounter.kind != "unknown"):
            needs_own_fact = needs_own_fact or encounter is linked[0]
            if not is_reused:
                continue
        linked_concept, linked_qualifier = concept, qualifier
        earlier_range = (onset or (origin, origin)) if is_stale and (onset or recorded) else None
        if condition.is_resolved and not (onset or condition.abatement_date or earlier_range):
            is_same_day = encounter.kind == "emergency" and encounter.end_date == encounter.event_date
            if condition.is_problem or is_same_day or encounter.source in other_cause_encounters:
                earlier_range = UNDATED, encounter.event_date  # any earlier episode may be the resolved one
        is_undated_problem = condition.is_problem and condition.is_resolved and not (onset or condition.abatement_date)
        if is_undated_problem and not encounter.may_hold_dka and encounter.kind != "unknown":
            linked_concept = "past_dka"
        elif (
            has_ended
            or (is_stale and (condition.is_problem or condition.is_resolved) and not condition.abatement_date)
            or (is_undated_problem and encounter.source in non_diabetes_encounters)
        ):
            linked_concept, linked_qualifier = "suspected_dka", "it may restate an earlier DKA"
            needs_own_fact = needs_own_fact or (is_stale and encounter is own_encounter)
        elif is_undated_problem and encounter.source in other_cause_encounters:
            # With a qualifier, a DKA code is counted only if a result of the stay shows acidosis.
            linked_qualifier = qualifier or "it may restate an earlier DKA"
        event_date = (
            max(onset[0], encounter.event_date - TIME_ZONE_TOLERANCE)
            if onset and not date_range
            else encounter.event_date
        )
        available_date = max(min_available_date, encounter.event_date if recorded else _get_coding_date(encounter))
        yield Diagnosis(
            min(event_date, available_date),
            available_date,
            source,
            linked_concept,
            encounter.source,
            date_range=earlier_range,
            qualifier=linked_qualifier,
        )
    if needs_own_fact:
        entry_date = (
            recorded
            or (own_encounter and own_encounter.event_date)
            or withdrawn.get(condition.encounter or "")
            or UNDATED
        )
        event_date = get_midpoint(onset) if onset else condition.abatement_date or entry_date
        if not onset and entry_date != UNDATED:
            event_date = min(event_date, entry_date)
        if date_range and entry_date != UNDATED:
            event_date = max(date_range[0], min(event_date, entry_date))
        if condition.is_resolved and not (onset or condition.abatement_date or qualifier) and condition.is_problem:
            concept = "past_dka"
        encounter_source = None if own_encounter or condition.encounter in withdrawn else condition.encounter
        available_date = max(onset[0] if onset else event_date, entry_date)
        stated = onset is not None or condition.has_unreadable_onset
        yield Diagnosis(event_date, available_date, source, concept, encounter_source, stated, date_range, qualifier)


def _get_dka_concept(classification: CodeClassification) -> str | None:
    for concept in classification.diagnoses:
        if concept in DKA_CONCEPTS:
            return concept
    return None


def _get_onset(condition: ConditionRecord, birth_date: date) -> DateRange | None:
    onset = condition.onset
    if not onset and condition.onset_age_days and birth_date != UNDATED:
        first, last = condition.onset_age_days
        onset = birth_date + timedelta(first), birth_date + timedelta(last)
    if onset is None or onset[1] < birth_date:
        return None
    # Systems that require an onset fill in the birth date, or age 0.
    is_placeholder = onset[0] == birth_date and (onset[1] == birth_date or not condition.onset)
    return (
        None
        if is_placeholder
        and ("t1d" in condition.classification.diagnoses or _get_dka_concept(condition.classification))
        else onset
    )


def _find_own_encounter(
    condition: ConditionRecord,
    onset: DateRange | None,
    possible_stays: list[EncounterEvent],
    referencing: list[EncounterEvent],
) -> EncounterEvent | None:
    """Return the Encounter of a Condition that references none."""
    event_date = onset[0] if onset else condition.recorded_date
    if event_date is None:
        # Any other undated Condition applies throughout, whether or not a later Encounter references it.
        return next(iter(referencing), None) if condition.is_encounter_diagnosis else None
    started = [encounter for encounter in referencing if encounter.event_date <= event_date]
    referencing_encounter = (
        started[-1] if started and (onset is None or event_date <= started[-1].last_possible_date) else None
    )
    is_exact = onset is None or onset[0] == onset[1]
    if (
        (referencing_encounter and referencing_encounter.may_hold_dka)
        or not is_exact
        or not _get_dka_concept(condition.classification)
    ):
        return referencing_encounter
    # The clinic visit that referred the patient to hospital may name the Condition too.
    overlapping_stays = [
        encounter for encounter in possible_stays if encounter.event_date <= event_date <= encounter.last_possible_date
    ]
    return min(overlapping_stays, key=lambda encounter: not encounter.may_hold_dka, default=referencing_encounter)


def _get_coding_date(encounter: EncounterEvent) -> date:
    return encounter.end_date if encounter.may_hold_dka and encounter.latest_end is None else encounter.event_date


def _get_available_date(recorded: date | None, own_encounter: EncounterEvent | None) -> date:
    if own_encounter is None or (recorded and recorded < own_encounter.event_date):
        return recorded or UNDATED
    return max(_get_coding_date(own_encounter), recorded or UNDATED)


def _build_facts(
    classification: CodeClassification,
    event_date: date,
    available_date: date,
    source: str,
    encounter: str | None,
    stated: bool = False,
    date_range: DateRange | None = None,
    end_date: date | None = None,
) -> list[Fact]:
    # Eligibility must not wait for the midpoint of a partial onset date. `find_onset` caps it at the as-of date.
    t1d_available_date, available_date = available_date, max(available_date, event_date)
    facts: list[Fact] = [
        Diagnosis(
            event_date,
            t1d_available_date if name == "t1d" else available_date,
            source,
            name,
            encounter,
            stated,
            date_range,
            name=classification.name,
        )
        for name in classification.diagnoses
        if name not in DKA_CONCEPTS
    ]
    if classification.exclusion_reason:
        facts.append(
            ExcludedRecord(
                event_date,
                available_date,
                source,
                classification.exclusion_reason,
                ExclusionReason.UNMAPPED_CODE,
                "t1d",
            )
        )
    if event_date != UNDATED:
        if classification.treatment:
            facts.append(Treatment(event_date, available_date, source, classification.treatment, end_date))
        if classification.token:
            facts.append(CodedEvent(event_date, available_date, source, "diagnosis", classification.token))
    elif classification.treatment:
        category = ExclusionReason.UNDATED_TREATMENT
        facts.append(
            ExcludedRecord(
                event_date, available_date, source, "it has no usable date", category, classification.treatment
            )
        )
    return facts
