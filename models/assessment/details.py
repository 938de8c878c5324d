"""Risk history, the LSTM curve and its explanation, for the patient page."""

from datetime import date, timedelta
from typing import NamedTuple

import numpy as np

from fhir_mapping.clinical.timeline import Timeline
from models.arrays import Floats
from models.assessment.assess import assess_snapshots
from models.assessment.options import DEFAULT_OPTIONS, AssessmentOptions
from models.assessment.results import Assessment
from models.errors import ModelError
from models.features import supplied
from models.features.extraction import extract_features
from models.features.periods import PERIOD_DAYS
from models.inference.manifest import CURVE_DAYS, HORIZON_DAYS
from models.inference.pack import Pack


class GroupContribution(NamedTuple):
    label: str
    shap: float


class LstmExplanation(NamedTuple):
    """The baseline plus the group contributions, largest first, is the log-odds of `lstm_risk`."""

    baseline_log_odds: float
    groups: list[GroupContribution]


def assess_past_quarters(
    timeline: Timeline, as_of: date, pack: Pack | None, quarters: int = 8, options: AssessmentOptions = DEFAULT_OPTIONS
) -> list[Assessment]:
    """Assess every 90 days up to `as_of`, oldest first, each time from the records available on that date."""
    days = (as_of - timedelta(quarter * PERIOD_DAYS) for quarter in range(quarters, -1, -1))
    return assess_snapshots(map(timeline.get_snapshot, days), pack, options)


def compute_lstm_curve(assessment: Assessment, pack: Pack) -> list[tuple[int, float]]:
    """Return (day, cumulative probability of admission) for the coming year.

    The Weibull scale is calibrated and the shape is kept, so the curve equals `lstm_risk` at the horizon.
    """
    inputs = _encode_lstm_inputs(assessment, pack)
    hazard = np.logaddexp(0, pack.model.predict_lstm_log_odds(*inputs)[0])
    days = np.arange(CURVE_DAYS + 1)
    curve = -np.expm1(-hazard * (days / HORIZON_DAYS) ** pack.model.lstm.predict_weibull(*inputs)[1][0])
    return list(zip(days.tolist(), curve.tolist(), strict=True))


def explain_lstm_risk(assessment: Assessment, pack: Pack) -> LstmExplanation:
    current, periods = _encode_lstm_inputs(assessment, pack)
    baseline, values = pack.model.compute_lstm_shapley(current[0], periods[0])
    return LstmExplanation(
        baseline, sorted(map(GroupContribution._make, values.items()), key=lambda group: -abs(group.shap))
    )


def list_unanswered_questions(assessment: Assessment) -> list[str]:
    """Return the keys of `features.supplied.QUESTIONS` that the chart does not answer."""
    return supplied.list_open_questions(assessment.snapshot)


def _encode_lstm_inputs(assessment: Assessment, pack: Pack) -> tuple[Floats, Floats]:
    if assessment.dka is None or assessment.dka.lstm_risk is None:
        raise ModelError("this assessment has no estimate from the sequence model")
    features, encoder = extract_features(assessment.snapshot, pack.inputs), pack.model.lstm.encoder
    return encoder.encode_current(np.array([features.current], np.float32)), encoder.encode_periods([features.periods])
