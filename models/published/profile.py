"""A patient's glycaemic profile: measured control and the published models' predictions."""

from dataclasses import dataclass
from datetime import date
from math import inf

from fhir_mapping.clinical.facts import Episode, Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.published import groups, predictors
from models.published.classification import CandidateValues, GroupAssignment, assign_group
from models.published.measured import DEFAULT_TARGET, MeasuredControl, compute_measured_control
from models.published.predictors import QUESTIONS, compute_poor_control_probability

EQUATION_PREDICTORS = ("onset_hba1c", "income", "cholesterol", "onset_bmi")


@dataclass(frozen=True, slots=True)
class ModifiableFactors:
    """The latest values of the risk factors that the study considers modifiable."""

    cholesterol: Measurement | None
    triglycerides: Measurement | None
    bmi: Measurement | None
    bmi_z: float | None
    dka_episodes: tuple[Episode, ...]


@dataclass(frozen=True, slots=True)
class GlycaemicProfile:
    as_of: date
    measured: MeasuredControl
    probability: tuple[float, float] | None
    tree: GroupAssignment
    cluster: GroupAssignment
    modifiable_factors: ModifiableFactors
    answers: dict[str, str | None]  # to the QUESTIONS, from the chart or the clinician
    supplied: tuple[str, ...]  # the predictors that came from the clinician
    unknown: tuple[str, ...]  # predictors
    duration_months: float | None
    seen_from: date | None  # where onset is not confirmed
    possible_dka: str  # display text; empty if there is none


def build_glycaemic_profile(snapshot: PatientSnapshot, *, target: float = DEFAULT_TARGET) -> GlycaemicProfile:
    measured = compute_measured_control(snapshot, target)
    answers = {name: predictors.get_answer(snapshot, name) for name in QUESTIONS}
    candidates = _list_candidate_values(snapshot, answers)
    unknown = [name for name, values in candidates.items() if len(values) > 1]
    if predictors.get_onset_bmi_z(snapshot) is None:
        unknown.append("onset_bmi")
    bmi = snapshot.get_latest_measurement("bmi")
    source_facts = {
        **{name: snapshot.get_latest_finding(name) for name in QUESTIONS},
        **{name: snapshot.get_latest_measurement(name) for name in ("cholesterol", "triglycerides")},
        "onset_hba1c": snapshot.get_onset_measurement("hba1c"),
    }
    return GlycaemicProfile(
        as_of=snapshot.as_of,
        measured=measured,
        probability=compute_poor_control_probability(snapshot),
        tree=assign_group(groups.find_leaf, groups.TREE_PREDICTORS, candidates, measured),
        cluster=assign_group(groups.find_cluster, groups.CLUSTER_PREDICTORS, candidates, measured),
        modifiable_factors=ModifiableFactors(
            snapshot.get_latest_measurement("cholesterol"),
            snapshot.get_latest_measurement("triglycerides"),
            bmi,
            snapshot.compute_bmi_z(bmi),
            tuple(snapshot.dka_episodes),
        ),
        answers=answers,
        supplied=tuple(name for name, fact in source_facts.items() if fact and fact.source == "supplied"),
        unknown=tuple(unknown),
        duration_months=predictors.get_duration_months(snapshot),
        seen_from=snapshot.onset.event_date if snapshot.onset and not snapshot.onset.confirmed else None,
        possible_dka=formatting.describe_possible_dka(snapshot),
    )


def _list_candidate_values(snapshot: PatientSnapshot, answers: dict[str, str | None]) -> CandidateValues:
    flags = {
        "dka": predictors.has_dka_after_onset(snapshot),
        "cholesterol": predictors.has_high_cholesterol(snapshot),
        "triglycerides": predictors.has_high_triglycerides(snapshot),
        "onset_hba1c": predictors.has_high_onset_hba1c(snapshot),
    }
    months = predictors.get_duration_months(snapshot) or 0
    # One duration for each of the tree's bands that the child could be in.
    durations = [upper_bound for upper_bound in (*groups.DURATION_CUTS, inf) if months <= upper_bound]
    return {
        **{name: [value] if value else list(QUESTIONS[name].choices) for name, value in answers.items()},
        **{name: [False, True] if flag is None else [flag] for name, flag in flags.items()},
        "duration": durations[:1] if snapshot.onset and snapshot.onset.confirmed else durations,
    }
