"""Model explanation: SHAP values and main effects of the trees, and input importances of the LSTM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
import xgboost
from msgspec import Struct
from sklearn.ensemble import RandomForestClassifier

from models.arrays import Floats, Mask, split_batches
from models.features.catalogue import FEATURE_COLUMNS, LONG_AGO_DAYS, FeatureSpec
from models.inference.model import RiskModel
from models.training.predictions import encode_lstm_inputs
from models.training.rows import TrainingRows
from models.training.vocabulary import encode_rows
from models.validation.codes import format_token_label
from models.validation.context import ReportContext
from models.validation.main_effects import MainEffect, compute_main_effect
from models.validation.resampling import round_significant
from models.validation.tables import format_feature_title

_SHAP_ROWS = 3000
_INTERACTION_BATCH_SIZE = 200
_BEESWARM_ROWS = 700
_FOREST_ROWS = 1500  # of each outcome
_SHAPLEY_ROWS = 120
_MAX_PLOTTED_INPUTS = 12
_MAX_MAIN_EFFECTS = 6
# The XGBoost study's two main effects, shown whenever the trees use those features.
_STUDY_EFFECTS = (FEATURE_COLUMNS["duration"], FEATURE_COLUMNS["hba1c_12m"])


class ModelExplanation(Struct, frozen=True):
    """Importances are in descending order."""

    mean_absolute_shap: dict[str, float]
    main_effects: list[MainEffect]
    forest_importances: dict[str, float]
    lstm_mean_absolute_shapley: dict[str, float]


@dataclass(frozen=True)
class PlotData:
    """Row-level values, which are plotted and never written to report.json."""

    beeswarm: tuple[Floats, Floats, list[str]]  # SHAP values, inputs and their names
    linkage: Floats


def explain_model(
    model: RiskModel, data: TrainingRows, linkage: Floats, seed: int, *, lstm: bool, context: ReportContext
) -> tuple[ModelExplanation, PlotData]:
    rng, features = np.random.default_rng(seed), context.features
    all_rows = np.ones(len(data), bool)
    sample = data.take(_sample_mask(all_rows, _SHAP_ROWS, rng))
    values = model.explain(sample.current)[1]
    weight = np.abs(values).mean(axis=0)
    columns = sorted(model.used_columns, key=lambda column: -weight[column])
    plotted_columns = [column for column in columns if not np.isnan(sample.current[:, column]).all()][
        :_MAX_PLOTTED_INPUTS
    ]
    plotted_cells = np.ix_(rng.permutation(len(sample))[:_BEESWARM_ROWS], np.array(plotted_columns, int))
    names = [format_feature_title(features[column]) for column in columns]

    balanced = _sample_mask(data.label, _FOREST_ROWS, rng) | _sample_mask(~data.label, _FOREST_ROWS, rng)
    explanation = ModelExplanation(
        dict(zip(names, map(round_significant, weight[columns]), strict=True)),
        _compute_main_effects(model, sample, values, columns, features),
        _compute_forest_importances(model, data.take(balanced), seed, context) if lstm else {},
        _compute_shapley_importances(model, data.take(_sample_mask(all_rows, _SHAPLEY_ROWS, rng))) if lstm else {},
    )
    return explanation, PlotData(
        (
            values[plotted_cells],
            sample.current[plotted_cells],
            [format_feature_title(features[column]) for column in plotted_columns],
        ),
        linkage,
    )


def _sample_mask(candidates: Mask, max_count: int, rng: np.random.Generator) -> Mask:
    return np.isin(np.arange(len(candidates)), rng.permutation(np.flatnonzero(candidates))[:max_count])


def _compute_main_effects(
    model: RiskModel, sample: TrainingRows, shap_values: Floats, columns: list[int], features: Sequence[FeatureSpec]
) -> list[MainEffect]:
    booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(model.trees.booster_json))
    matrix = model.trees.to_booster_order(model.trees.impute_missing(sample.current))
    # Each feature's interactions with all the others. The whole tensor would take 100 MB, so it is read in batches.
    interactions = np.empty(matrix.shape)
    for batch in split_batches(len(matrix), _INTERACTION_BATCH_SIZE):
        data = xgboost.DMatrix(matrix[batch], nthread=1)
        pairs = booster.predict(data, pred_interactions=True)[:, :-1, :-1]  # without the bias
        interactions[batch] = pairs.sum(axis=2) - pairs.diagonal(axis1=1, axis2=2)
    effects = {}
    for column in columns:
        tree_interactions = interactions[:, model.trees.get_booster_index(column)]
        main_effect_values = shap_values[:, column] - model.calibration.slope * tree_interactions
        values = sample.current[:, column]
        if features[column].encodes_never:
            values = np.where(values == LONG_AGO_DAYS, np.nan, values)  # "never" is not a numeric value
        if effect := compute_main_effect(
            format_feature_title(features[column]), values, main_effect_values, sample.patient_index
        ):
            effects[column] = effect
    shown = sorted(effects, key=lambda column: column not in _STUDY_EFFECTS)[:_MAX_MAIN_EFFECTS]
    return [effect for column, effect in effects.items() if column in shown]


def _compute_forest_importances(
    model: RiskModel, sample: TrainingRows, seed: int, context: ReportContext
) -> dict[str, float]:
    """Return random-forest importances, summed over each series' latest period and mean."""
    encoder = model.lstm.encoder
    forest = RandomForestClassifier(100, min_samples_leaf=10, max_depth=8, max_samples=0.5, random_state=seed)
    forest.fit(encode_rows(encoder, sample).flatten_rows(np.arange(len(sample))), sample.label)
    importances, tokens = forest.feature_importances_, encoder.period_names
    # An unused code may be absent from the records, and the search for its name would read every file.
    is_used = importances[len(encoder.current) :].reshape(2, -1).any(axis=0)
    code_names = context.find_code_names(list(compress(tokens, is_used)))
    sequence_names = [format_token_label(token, code_names) for token in tokens]
    names = [context.features[FEATURE_COLUMNS[name]].label for name in encoder.current_names] + 2 * sequence_names
    return _select_largest(pd.Series(importances).groupby(np.array(names)).sum())


def _compute_shapley_importances(model: RiskModel, sample: TrainingRows) -> dict[str, float]:
    values: list[Mapping[str, float]] = [
        model.compute_lstm_shapley(*inputs)[1] for inputs in zip(*encode_lstm_inputs(model, sample), strict=True)
    ]
    return _select_largest(pd.DataFrame(values).abs().mean())


def _select_largest(values: "pd.Series[float]") -> dict[str, float]:
    return {str(name): round_significant(value) for name, value in values.nlargest(_MAX_PLOTTED_INPUTS).items()}
