"""The contents of report.json: aggregates only, never patient-level data."""

from datetime import date
from typing import Literal

from msgspec import Struct

from models.validation.admissions import AdmissionKind, AdmissionPerformance
from models.validation.characteristics import GroupComparison
from models.validation.ever_dka import StudyReplication
from models.validation.explanation import ModelExplanation
from models.validation.input_comparison import InputComparison
from models.validation.performance import SampleCounts, ValidationSplit
from models.validation.prior_influence import PriorInfluence
from models.validation.reference import TrainingReference
from models.validation.subgroups import Subgroup, TierRate, TierSummary

ReportKind = Literal["training", "evaluation", "recalibration"]


class CohortSummary(
    Struct,
    frozen=True,
    rename={
        "patient_count": "in_files",
        "exclusions": "left_out",
        "undated_insurance": "undated_cover",
        "uncertain_count": "in_doubt",
    },
):
    first_day: date  # the first and last landmark dates
    last_day: date
    data_end: date
    patient_count: int | None  # None, here and below, is a suppressed small count
    exclusions: dict[str, int | None]
    counts: SampleCounts
    undated_insurance: int | None
    uncertain_count: int | None  # patients with a possible DKA
    admitted_against_rest: GroupComparison | None


class LstmInputs(Struct, frozen=True):
    total: int
    learned: int  # site-specific codes, answers and words
    absent: int  # learned inputs that no patient in these records has


class ValidationResults(InputComparison, frozen=True, kw_only=True, rename={"splits": "designs"}):
    kind: ReportKind
    simulated_data: bool
    in_sample: bool  # whether these records are the pack's training data
    failures: dict[str, str]  # the models that are no better than chance, and why
    cohort: CohortSummary
    splits: dict[str, ValidationSplit]  # the first is the primary split, on which the fields below are measured
    ages: tuple[int, int]  # the pack's age range in years
    alert_threshold: float
    overall: Subgroup
    subgroups: dict[str, list[Subgroup]]
    admissions: dict[AdmissionKind, AdmissionPerformance]
    prior: PriorInfluence | None  # None for a format 1 pack
    outreach_start: date | None  # the first recorded contact, if any falls in the period of these records
    top_against_rest: GroupComparison | None
    tiers: list[TierSummary]  # the pack's own rules
    relearned_tiers: list[TierRate]  # in training: out of fold, by each fold's rules
    lstm_inputs: LstmInputs
    explanation: ModelExplanation
    ever_dka: StudyReplication | None
    reference: TrainingReference | None  # only in a pack's own report

    @property
    def primary_split(self) -> ValidationSplit:
        return next(iter(self.splits.values()))
