"""Compute a patient's status, risk and alert level."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from math import isnan

import numpy as np
from msgspec import structs

from fhir_mapping.clinical.timeline import PatientSnapshot, Timeline
from models.arrays import Floats
from models.assessment import data_quality
from models.assessment.drivers import Driver
from models.assessment.eligibility import get_assessment_status, list_missing_essentials
from models.assessment.options import DEFAULT_OPTIONS, AssessmentOptions
from models.assessment.results import Assessment, DkaRisk
from models.errors import ModelError
from models.features.catalogue import FEATURE_NAMES
from models.features.extraction import PatientFeatures, extract_features
from models.features.supplied import SuppliedAnswers, apply_supplied_answers
from models.inference.model import RiskModel
from models.inference.pack import Pack

# The models disagree when one gives twice the other's risk, and the gap is large enough to matter.
_DISAGREE_RATIO, _DISAGREE_GAP = 2, 0.05


def assess_patient(
    timeline: Timeline,
    as_of: date,
    pack: Pack | None,
    options: AssessmentOptions = DEFAULT_OPTIONS,
    *,
    live: bool = False,
    supplied: SuppliedAnswers | None = None,
) -> Assessment:
    """Assess one patient. Without `pack` there is no risk. `supplied` answers `features.supplied.QUESTIONS`."""
    snapshot = timeline.get_snapshot(as_of, live=live)
    if not supplied:
        return assess_snapshots([snapshot], pack, options)[0]
    return replace(
        assess_snapshots([apply_supplied_answers(snapshot, supplied)], pack, options)[0], supplied=dict(supplied)
    )


def assess_timelines(
    timelines: Iterable[Timeline],
    as_of: date,
    pack: Pack | None,
    options: AssessmentOptions = DEFAULT_OPTIONS,
    *,
    is_current: bool = False,
) -> list[Assessment]:
    snapshots = (timeline.get_snapshot(as_of, is_current=is_current) for timeline in timelines)
    return assess_snapshots(snapshots, pack, options)


def assess_snapshots(
    snapshots: Iterable[PatientSnapshot], pack: Pack | None, options: AssessmentOptions = DEFAULT_OPTIONS
) -> list[Assessment]:
    """Extract features one snapshot at a time, then run the models once on the whole batch."""
    assessments: list[Assessment] = []
    features_by_index: dict[int, PatientFeatures] = {}
    for index, snapshot in enumerate(snapshots):
        if snapshot.hba1c_unit != options.hba1c_unit:
            snapshot = replace(snapshot, hba1c_unit=options.hba1c_unit)
        assessments.append(assessment := _build_base_assessment(snapshot, pack, options))
        if pack and assessment.status == "assessed" and assessment.reason is None:
            features_by_index[index] = extract_features(snapshot, pack.inputs)
    if pack and features_by_index:
        for index, dka in zip(features_by_index, _predict_risks(list(features_by_index.values()), pack), strict=True):
            snapshot = assessments[index].snapshot
            assessments[index] = _attach_risk(assessments[index], _add_upper_risk(dka, snapshot, pack), pack)
    return assessments


def _build_base_assessment(snapshot: PatientSnapshot, pack: Pack | None, options: AssessmentOptions) -> Assessment:
    status, reason = get_assessment_status(snapshot)
    build_assessment = partial(Assessment, snapshot, status, model=pack.manifest if pack else None, options=options)
    if status == "not_eligible":
        return build_assessment(reason)
    if status != "assessed":
        return build_assessment(reason, missing=tuple(list_missing_essentials(snapshot)))
    if pack and not pack.model.supports_age(age := int(snapshot.age or 0)):
        reason = f"age {age} is outside the ages that the model was trained on, {pack.ages[0]} to {pack.ages[1]}"
    return build_assessment(reason, flags=tuple(data_quality.list_data_flags(snapshot)))


def _add_upper_risk(dka: DkaRisk, snapshot: PatientSnapshot, pack: Pack) -> DkaRisk:
    """Score `snapshot` again with every possible DKA counted as an admission."""
    if not snapshot.possible_dka:
        return dka
    (upper,) = _predict_risks([extract_features(snapshot.include_possible_dka(), pack.inputs)], pack)
    return structs.replace(
        dka,
        # Counting an admission also excludes its results from the features, which can lower the score.
        risk_upper=max(dka.risk, upper.risk),
        upper_above_threshold=dka.above_threshold or upper.above_threshold,
        tier_at_odds=dka.tier_at_odds or upper.tier_at_odds or upper.tier != dka.tier,
    )


def _attach_risk(assessment: Assessment, dka: DkaRisk, pack: Pack) -> Assessment:
    flags = [*assessment.flags, *data_quality.list_model_flags(assessment.snapshot)]
    if not pack.ages[0] <= int(assessment.snapshot.age or 0) <= pack.ages[1]:
        flags.append(f"the model was trained on ages {pack.ages[0]} to {pack.ages[1]}")
    return replace(
        assessment,
        dka=dka,
        level="warning" if dka.may_reach_threshold and not pack.simulated else "info",
        missing=tuple(data_quality.list_missing_inputs(dka)),
        flags=tuple(flags),
    )


def _predict_risks(batch: Sequence[PatientFeatures], pack: Pack) -> list[DkaRisk]:
    model = pack.model
    exact_matrix = np.array([patient_features.current for patient_features in batch], np.float64)
    matrix = exact_matrix.astype(np.float32)
    risks, shap = model.explain(matrix)
    lstm_risks = [None] * len(batch)
    if pack.manifest.lstm_served:
        encoder = model.lstm.encoder
        periods = encoder.encode_periods([patient_features.periods for patient_features in batch])
        lstm_risks = model.predict_lstm_risk(encoder.encode_current(matrix), periods).tolist()
    rows = zip(
        batch,
        model.trees.impute_missing(matrix).tolist(),
        _build_drivers(model, batch, matrix, shap),
        _name_inputs(model, exact_matrix),
        risks.tolist(),
        model.compute_risk_intervals(matrix, risks).tolist(),
        lstm_risks,
        strict=True,
    )
    return [_build_risk(model, *row) for row in rows]


def _build_drivers(
    model: RiskModel, batch: Sequence[PatientFeatures], matrix: Floats, shap: Floats
) -> Iterator[tuple[Driver, ...]]:
    """Yield each patient's drivers, by descending absolute SHAP value."""
    concepts = [(concept, features) for concept, (_, features) in model.concepts.items()]
    concept_shap, is_found = model.sum_by_concept(shap), model.sum_by_concept(~np.isnan(matrix)) > 0
    orders = (-np.abs(concept_shap)).argsort(axis=1, kind="stable").tolist()
    for item, order, values, found in zip(batch, orders, concept_shap.tolist(), is_found.tolist(), strict=True):
        snapshot, full_snapshot = item.snapshot, item.full_snapshot
        yield tuple(
            [Driver(concepts[i][0], values[i], found[i], snapshot, concepts[i][1], full_snapshot) for i in order]
        )


def _name_inputs(model: RiskModel, matrix: Floats) -> list[dict[str, float | None]]:
    """Return each row's model inputs by feature name, with None for a missing one."""
    names, inputs = [FEATURE_NAMES[column] for column in model.columns], matrix.take(model.columns, axis=1)
    values = inputs.astype(object)
    values[np.isnan(inputs)] = None
    return [dict(zip(names, row, strict=True)) for row in values.tolist()]


def _build_risk(
    model: RiskModel,
    patient_features: PatientFeatures,
    imputed_row: list[float],
    drivers: tuple[Driver, ...],
    inputs: dict[str, float | None],
    risk: float,
    interval: list[float],
    lstm_risk: float | None,
) -> DkaRisk:
    if isnan(risk) or isnan(lstm_risk or 0):
        raise ModelError("the model gave no finite risk for this chart")
    rule = model.tiers.get_rule(imputed_row)
    tier, above_threshold = rule.tier, risk >= model.alert_threshold
    return DkaRisk(
        risk=risk,
        risk_interval=(interval[0], interval[1]),
        lstm_risk=lstm_risk,
        tier=tier,
        tier_name=model.get_tier_name(rule, patient_features.current),
        tier_rate=model.tiers.rates[tier],
        clinic_average=model.clinic_average,
        baseline_log_odds=model.baseline,
        drivers=drivers,
        above_threshold=above_threshold,
        is_first_admission_priority=model.is_first_admission_priority(
            risk, has_earlier_dka=bool(patient_features.snapshot.dka_episodes)
        ),
        models_disagree=lstm_risk is not None and _is_disagreement(*sorted((risk, lstm_risk))),
        tier_at_odds=model.tiers.is_inconsistent(tier, risk) or (above_threshold and tier != "high"),
        features=inputs,
    )


def _is_disagreement(lower: float, higher: float) -> bool:
    return higher >= _DISAGREE_RATIO * lower and higher - lower >= _DISAGREE_GAP
