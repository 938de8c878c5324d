"""Frozen clinical facts, independent of FHIR. Each has its source record and two dates.

`event_date` is when the event occurred, and `available_date` is when the chart first showed it. Features use only facts
available on the as-of date; labels use `event_date`. Facts have no reference cycles, so `gc=False` is safe.
"""

from datetime import date, timedelta
from enum import StrEnum, auto
from typing import Literal

from msgspec import Struct

#: Both dates of a record that has no date, and so applies on every date.
UNDATED = date.min

#: Two systems can date one event this far apart.
TIME_ZONE_TOLERANCE = timedelta(days=1)

#: Validity of a prescription or encounter diagnosis with no end date: a yearly renewal plus a six-month margin.
TREATMENT_EVIDENCE_TTL = timedelta(days=548)

Bound = Literal["<", ">"] | None
Sex = Literal["female", "male"]
Insurance = Literal["public", "private", "self_pay"]
EncounterKind = Literal[
    "inpatient", "observation", "emergency", "clinic", "video", "home", "telephone", "no_show", "other", "unknown"
]
AppointmentStatus = Literal["booked", "attended", "missed", "cancelled"]
CodedEventKind = Literal["diagnosis", "procedure", "medication", "result", "answer"]

ANTIBODIES = ("gad_antibody", "ia2_antibody", "insulin_antibody", "znt8_antibody")
#: The metrics of a CGM summary.
CGM_CONCEPTS = frozenset({
    "time_in_range", "time_very_low", "time_low", "time_high", "time_very_high", "gmi", "cgm_glucose", "cgm_variation",
    "cgm_days_worn", "cgm_time_active",
})  # fmt: skip
STAY_KINDS = frozenset({"inpatient", "observation", "emergency"})
VISIT_KINDS = frozenset({"clinic", "video"})
#: Encounters at which the patient was not seen.
UNATTENDED_KINDS = frozenset({"telephone", "no_show", "other"})
#: Concepts of the diagnoses that are evidence of DKA. Only the first two can be counted as an episode.
DKA_CONCEPTS = frozenset(
    {
        "dka",
        "diabetic_coma",  # cause not stated
        "suspected_dka",  # provisional, modified or contradicted
        "past_dka",  # "history of DKA"
        "undetermined_dka",  # names DKA in text that cannot be interpreted
        "missing_diagnosis",  # a stay references a Condition that is not in the chart
    }
)


class Demographics(Struct, frozen=True, gc=False, array_like=True, tag=0):
    id: str
    birth_date: date | None = None
    sex: Sex | None = None
    race: str | None = None  # white, black, asian, american_indian, pacific_islander, other or multiple
    ethnicity: str | None = None  # hispanic or not_hispanic
    death_date: date | None = None  # UNDATED where the chart says only that the patient is dead
    name: str | None = None  # for display only; never written to a model, a log or a pack
    simulated: bool = False
    merged_ids: tuple[str, ...] = ()  # ids of the Patients merged into this one
    # Like `name`, these three are for display only.
    family_name: str | None = None
    mrn: str | None = None
    phone: str | None = None  # a guardian's, else the patient's own
    language: str | None = None  # the preferred language: a lower-case primary subtag such as "es", else its name


class Fact(Struct, frozen=True, gc=False, array_like=True):
    event_date: date
    available_date: date
    source: str  # such as "Observation/a9"


class Measurement(Fact, frozen=True, gc=False, tag=1):
    """A value in the concept's canonical unit. With a `bound`, the true value is below or above `value`."""

    concept: str
    value: float
    bound: Bound = None
    mmol_per_mol: float | None = None  # of an HbA1c, if it was reported in that unit


class CgmResult(Fact, frozen=True, gc=False, tag=20):
    """One metric of a CGM summary whose period ends on `event_date`.

    The Measurement of the same result is dated at the period's start, which is what stored packs were fitted to.
    """

    concept: str
    value: float
    period_days: int | None = None


class LocalValue(Fact, frozen=True, gc=False, tag=21):
    """A value of a site's declared feature or, if `value` is None, of its declared subgroup."""

    concept: str  # the declared name
    text: str
    value: float | None = None


class Finding(Fact, frozen=True, gc=False, tag=2):
    """A categorical result, such as a positive antibody or a rural home setting."""

    concept: str
    value: str


class Diagnosis(Fact, frozen=True, gc=False, tag=3):
    concept: str
    encounter: str | None = None  # the source of the Encounter that it is linked to
    stated: bool = False  # `event_date` comes from onset[x], and does not merely repeat the Encounter's date
    date_range: tuple[date, date] | None = None  # range of a partial date, or an onset long before the linked stay
    qualifier: str | None = None  # display text: why DKA evidence is uncertain
    name: str | None = None  # display text: the chart's own name for the diagnosis


class EncounterEvent(Fact, frozen=True, gc=False, tag=4):
    """An encounter from `event_date` to `end_date`. If the record has no end, `stays` assumes one."""

    kind: EncounterKind
    end_date: date
    admitted: bool = False  # not classed as a stay, but overnight or with admission details: a stay if DKA is coded
    latest_end: date | None = None  # upper bound of an assumed `end_date`; None if it is recorded
    is_open: bool = False  # a stay with no end and no finished status
    may_start_earlier: bool = False  # the start is in UTC, and may be on the previous local date
    has_unknown_parent: bool = False  # `partOf` references an Encounter that is missing or of unknown kind

    @property
    def last_possible_date(self) -> date:
        return self.latest_end or self.end_date

    def is_ongoing_stay(self, as_of: date) -> bool:
        if self.latest_end:
            return self.is_open and as_of <= self.latest_end and self.kind in STAY_KINDS
        return self.end_date > as_of and self.kind in STAY_KINDS

    @property
    def may_hold_dka(self) -> bool:
        return self.admitted or self.kind in STAY_KINDS


class Treatment(Fact, frozen=True, gc=False, tag=5):
    """Evidence that a device or insulin was in use from `event_date`, until `end_date` if one is recorded."""

    concept: str
    end_date: date | None = None


class TreatmentStop(Fact, frozen=True, gc=False, tag=22):
    """A device that was made inactive, or an order that was stopped, on `event_date`. Another may replace it."""

    concept: str


class AppointmentEvent(Fact, frozen=True, gc=False, tag=23):
    """An appointment on `event_date`, booked on `available_date`. Before its date, a snapshot shows it as booked."""

    status: AppointmentStatus
    cancelled_date: date | None = None  # UNDATED if it is cancelled and the record does not say when


class InsurancePeriod(Fact, frozen=True, gc=False, tag=6):
    kind: Insurance
    end_date: date | None = None
    order: int = 1  # 1 is the primary insurance


class CodedEvent(Fact, frozen=True, gc=False, tag=7):
    """A coded record as the site wrote it, for vocabularies that are learned from the site's data.

    `code` is "system|code". Each diagnosis, procedure, medication and intake answer is a coded event. A result is one
    if it has no concept, or its concept sets `keep_coded_event`. Its code ends in "|unit", so that units never mix. An
    answer's code ends in "=answer" unless it is a number. Free text is never part of a code.
    """

    kind: CodedEventKind
    code: str
    value: float | None = None


class Note(Fact, frozen=True, gc=False, tag=8):
    kind: str  # "system|code" of the note's type
    text: str


class ExclusionReason(StrEnum):
    """Why a record is excluded. Code branches on this, never on `ExcludedRecord.reason`."""

    UNOWNED = auto()
    UNREADABLE = auto()
    MODIFIER_EXTENSION = auto()
    INVALID_STATUS = auto()
    INVALID_DATE = auto()
    BEFORE_BIRTH = auto()
    UNUSABLE_VALUE = auto()
    UNMAPPED_CODE = auto()
    UNVERIFIED_DIAGNOSIS = auto()
    UNKNOWN_ENCOUNTER_KIND = auto()
    MISSING_MEDICATION = auto()
    UNDATED_TREATMENT = auto()
    UNKNOWN_END_DATE = auto()
    UNDATED_COVERAGE = auto()
    UNKNOWN_COVERAGE_TYPE = auto()
    DKA_EXPLAINED = auto()  # restates a listed episode, or is otherwise no new admission
    DKA_POSSIBLE = auto()  # listed in `PatientSnapshot.possible_dka`
    DKA_UNKNOWN = auto()  # makes the DKA history unknown


class ExcludedRecord(Fact, frozen=True, gc=False, tag=9):
    """A relevant record that is excluded from the timeline."""

    reason: str  # display text
    category: ExclusionReason
    concept: str | None = None  # terminology concept, such as "hba1c", "cgm", "insurance" or "dka", if identifiable

    @property
    def may_change_result(self) -> bool:
        """False if the record adds nothing to the timeline. Whether a model reads `concept` is not considered."""
        return self.category is not ExclusionReason.DKA_EXPLAINED

    @property
    def concerns_dka(self) -> bool:
        return self.concept in DKA_CONCEPTS


class Onset(Struct, frozen=True, gc=False):
    event_date: date
    confirmed: bool  # if not, the patient may have been diagnosed elsewhere and duration is a lower bound
    sources: tuple[str, ...]


class Episode(Struct, frozen=True, gc=False):
    """One admission for DKA, which may span several stays."""

    event_date: date
    end_date: date
    sources: tuple[str, ...]
