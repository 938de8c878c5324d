"""Assemble the report sections that training, evaluation and recalibration share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from msgspec.structs import asdict

from fhir_mapping.progress import Progress
from models.arrays import Floats
from models.inference.model import RiskModel
from models.training.rows import TrainingRows
from models.training.threads import start_threads
from models.training.vocabulary import count_token_patients, is_learned
from models.validation import characteristics, ever_dka, subgroups, tables
from models.validation.acceptance import find_failures
from models.validation.admissions import measure_admission_kinds
from models.validation.context import ReportContext
from models.validation.explanation import explain_model
from models.validation.groups import group_rows
from models.validation.input_comparison import InputComparison
from models.validation.performance import ValidationSplit, count_sample
from models.validation.prior_influence import PriorInfluence
from models.validation.reference import TrainingReference, build_reference
from models.validation.report import ValidationReport
from models.validation.resampling import round_significant
from models.validation.results import CohortSummary, LstmInputs, ReportKind, ValidationResults
from models.validation.subgroups import measure_tier_rates, summarise_tiers
from models.validation.suppression import pool_counts, suppress_small_count

_NO_FOLLOW_UP = "No date with 180 days of records after it and a known outcome"


def assemble_report(
    kind: ReportKind,
    model: RiskModel,
    data: TrainingRows,
    rows: pd.DataFrame,
    splits: dict[str, ValidationSplit],
    *,
    linkage: Floats,
    exclusions: Mapping[str, int],
    earlier_reference: TrainingReference | None = None,
    inputs: InputComparison,
    prior: PriorInfluence | None,
    context: ReportContext,
    in_sample: bool = False,
    seed: int,
    progress: Progress,
) -> ValidationReport:
    """Build the report. `data` and `rows` are the labelled rows of the primary split.

    `earlier_reference` is the training reference of an existing pack.
    """
    with start_threads(len(data)) as executor:
        explaining = executor.submit(explain_model, model, data, linkage, seed, lstm="lstm" in rows, context=context)
        progress("Comparing subgroups", 0, None)
        groups = group_rows(rows, context.subgroups)
        subgroup_results = subgroups.audit_subgroups(rows, groups, model.alert_threshold, seed)
        progress("Repeating the XGBoost study", 0, None)
        replication = ever_dka.replicate_study(*tables.build_study_table(rows), seed)
        progress("Explaining the models", 0, None)
        explanation, plot_data = explaining.result()
    tier = model.tiers.assign_tiers(model.trees.impute_missing(data.current))
    results = ValidationResults(
        kind=kind,
        simulated_data=data.simulated,
        in_sample=in_sample,
        failures=find_failures(splits),
        cohort=_summarise_cohort(data, rows, groups, exclusions),
        splits=splits,
        ages=model.ages,
        alert_threshold=round_significant(model.alert_threshold),
        overall=subgroups.measure_subgroup("All children", rows, model.alert_threshold, seed),
        subgroups=subgroup_results,
        admissions=measure_admission_kinds(rows, model.alert_threshold, seed),
        prior=prior,
        outreach_start=context.find_outreach_start(rows["as_of"].min().date(), data.end),
        top_against_rest=characteristics.compare_top_risk(rows, groups),
        tiers=summarise_tiers(model.tiers, measure_tier_rates(tier, rows, seed)),
        relearned_tiers=measure_tier_rates(rows["tier"].to_numpy(), rows, seed) if kind == "training" else [],
        lstm_inputs=_count_lstm_inputs(model, data),
        explanation=explanation,
        ever_dka=replication,
        reference=None
        if kind == "evaluation"
        else build_reference(model, data, rows, earlier_reference, context.find_code_names),
        **asdict(inputs),
    )
    return ValidationReport(results, plot_data, context, rows, model.alert_threshold, seed)


def _summarise_cohort(
    data: TrainingRows, rows: pd.DataFrame, groups: pd.DataFrame, exclusions: Mapping[str, int]
) -> CohortSummary:
    counts = count_sample(rows)
    unlabelled = len(data.patient_ids) - counts.children - sum(exclusions.values())
    exclusion_counts = pool_counts({**data.exclusion_counts, _NO_FOLLOW_UP: unlabelled, **exclusions})
    return CohortSummary(
        first_day=rows["as_of"].min().date(),
        last_day=rows["as_of"].max().date(),
        data_end=data.end,
        patient_count=None if None in exclusion_counts.values() else len(data.descriptions),
        exclusions=exclusion_counts,
        counts=counts,
        undated_insurance=suppress_small_count(rows["patient"][rows["undated_insurance"]].nunique()),
        uncertain_count=suppress_small_count(data.uncertain_patient_count),
        admitted_against_rest=characteristics.compare_admitted(rows, groups),
    )


def _count_lstm_inputs(model: RiskModel, data: TrainingRows) -> LstmInputs:
    if model.optional_lstm is None:
        return LstmInputs(0, 0, 0)
    encoder = model.lstm.encoder
    learned = set(filter(is_learned, encoder.period_names))
    token_counts = count_token_patients(data)
    observed_tokens = {data.tokens[column] for column in np.flatnonzero(token_counts).tolist()}
    return LstmInputs(len(encoder.current) + len(encoder.vocabulary), len(learned), len(learned - observed_tokens))
