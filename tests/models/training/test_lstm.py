from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import pytest
import torch
from sklearn.metrics import roc_auc_score

from fhir_mapping.clinical.facts import Note
from fhir_mapping.clinical.timeline import InMemoryCohort
from models.errors import ModelError
from models.features.catalogue import ESTABLISHED_FEATURES, FEATURE_COLUMNS
from models.inference.encoder import get_token_kind
from models.inference.lstm import Lstm
from models.training.network import clamp_weibull_parameters, compute_weibull_loss, export_onnx
from models.training.predictions import encode_lstm_inputs, predict_lstm_scores
from models.training.recurrent import compute_term_sum, fit_lstm, fit_network
from models.training.rows import build_rows
from models.training.term_selection import Ramp
from models.training.vocabulary import MIN_PATIENT_COUNT, fit_encoder
from tests.models.patient_builders import AS_OF

ESTABLISHED_COLUMNS = [FEATURE_COLUMNS[name] for name in ESTABLISHED_FEATURES]


def compute_loss(raw, days, event):
    return compute_weibull_loss(*clamp_weibull_parameters(raw[..., 0], raw[..., 1]), days, event)


def test_weibull_loss_and_gradient_are_finite_at_extremes():
    cases = torch.tensor(list(product([-1e9, -14, 0, 3, 1e9], [-1e9, 0, 1e9], [0, 1, 2, 180, 365, 4000], [0, 1])))
    raw = cases[:, :2].clone().requires_grad_()
    losses = compute_loss(raw, cases[:, 2], cases[:, 3] == 1)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert raw.grad.isfinite().all()


def test_weibull_probabilities_sum_to_one():
    raw, days = torch.tensor([-0.5, 0.4], dtype=torch.float64), torch.arange(1.0, 366, dtype=torch.float64)
    admitted = compute_loss(raw, days, days > 0).neg().exp().sum()
    assert float(admitted + compute_loss(raw, days[-1], torch.tensor(False)).neg().exp()) == pytest.approx(1)


@pytest.mark.parametrize(("log_hazard", "shape"), [(-2.0, 0.7), (-0.5, 1.8)])
def test_weibull_parameters_are_recovered_under_censoring(log_hazard, shape):
    rng = np.random.default_rng(0)
    time = np.ceil(180 * (rng.exponential(size=30_000) / np.exp(log_hazard)) ** (1 / shape))
    censored = rng.integers(0, 365, len(time))
    days, event = torch.tensor(np.minimum(time, censored)).float(), torch.tensor(time <= censored)
    raw = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.LBFGS([raw], line_search_fn="strong_wolfe")

    def compute_gradient():
        optimiser.zero_grad()
        (mean := compute_loss(raw, days, event).mean()).backward()
        return mean.detach()

    optimiser.step(compute_gradient)
    assert [value.item() for value in clamp_weibull_parameters(*raw)] == pytest.approx([log_hazard, shape], abs=0.04)


def test_onnx_matches_torch_at_any_batch_size(fitted, rows):
    encoder = fitted.model.lstm.encoder
    rows = rows.take(rows.patient_index < 100)
    network, data = fit_network(rows, encoder, seed=0)
    # A term on each part of the flattened inputs: a feature, the latest period and the mean period.
    feature_count, token_count = len(encoder.current), len(encoder.vocabulary)
    latest = feature_count + encoder.period_names.index("level|hba1c")
    mean = feature_count + token_count + encoder.period_names.index("encounter|clinic")
    network.terms = {(Ramp(4, -1, 1),): 0.5, (Ramp(latest, 1, -1), Ramp(5, -1, 2)): 0.7, (Ramp(mean, 0, 2),): -0.4}
    data = replace(data, term_sum=compute_term_sum(data.encoded, network.terms))
    # Large weights, so that a fault in the recurrent path could not hide beside the direct one.
    for parameter in (network.period_embedding.weight, network.head.weight, *network.lstm.parameters()):
        torch.nn.init.normal_(parameter, std=0.2)
    onnx.checker.check_model(export_onnx(network), full_check=True)
    lstm = Lstm(export_onnx(network), encoder)
    for size in (1, 300):
        batch = np.arange(size) * 3
        inputs = encode_lstm_inputs(fitted.model, rows.take(batch))
        with torch.no_grad():
            expected = data.predict(network, batch)
        np.testing.assert_allclose(lstm.predict_weibull(*inputs), expected, atol=1e-4)
    assert expected[1].std() > 0.01


def test_rows_without_events_are_rejected(fitted, rows):
    with pytest.raises(ModelError, match="no admission"):
        fit_network(rows.take(~rows.event), fitted.model.lstm.encoder, seed=0)


def simulate_outcomes(rows, hazard):
    time = np.ceil(np.random.default_rng(0).exponential(365 / hazard)).astype(np.int32)
    return replace(rows, follow_up_days=np.minimum(time, 365), event=time <= 365)


def get_token_series(rows, token):
    return rows.steps[:, [rows.tokens.index(token)]].toarray().ravel()[rows.periods]


def measure_held_out_auroc(rows, hazard):
    rows, is_held_out = simulate_outcomes(rows, hazard), rows.patient_index % 3 == 0
    scores = predict_lstm_scores(fit_lstm(rows.take(~is_held_out), ESTABLISHED_COLUMNS, seed=0), rows.take(is_held_out))
    return roc_auc_score(rows.label[is_held_out], scores), roc_auc_score(rows.label[is_held_out], hazard[is_held_out])


def test_predictive_word_is_selected_among_noise(fitted, rows):
    words = [name for name in fitted.model.lstm.encoder.period_names if get_token_kind(name) == "word"]
    has_word = min(
        (get_token_series(rows, word)[:, -1] > 0 for word in words), key=lambda has_word: abs(has_word.mean() - 0.15)
    )
    learned_auroc, true_auroc = measure_held_out_auroc(rows, np.where(has_word, 0.8, 0.08))
    assert learned_auroc > true_auroc - 0.04 > 0.65


def test_recurrent_path_learns_temporal_order(rows):
    # The direct path sees the newest period and the mean of all seven, but not which of two came first.
    visits = get_token_series(rows, "encounter|clinic")
    learned_auroc, true_auroc = measure_held_out_auroc(rows, 0.4 * np.exp(1.5 * np.sign(visits[:, -2] - visits[:, -3])))
    assert learned_auroc > true_auroc - 0.05 > 0.65


def test_vocabulary_excludes_rare_tokens_and_names(fitted, rows, clinic):
    encoder = fitted.model.lstm.encoder
    names = encoder.period_names
    assert {"diagnosis", "procedure", "medication", "result", "answer", "note", "word", "pair"} < set(
        map(get_token_kind, names)
    )
    assert len(names) > 300
    for name in (name for name in names[::10] if get_token_kind(name) in ("diagnosis", "medication", "word", "answer")):
        assert len(set(rows.patient_index[get_token_series(rows, name).any(axis=1)])) >= MIN_PATIENT_COUNT
    nicknames = {clinic.find_patient(id).nickname.lower() for id in rows.patient_ids}
    assert not nicknames & {word for name in names for word in name.partition("|")[2].split()}


def test_vocabulary_excludes_frequent_proper_names(timelines):
    text = "Signed by SMITH, JOHN. Dr McDonald saw no DKA. Patel agrees. seen by dr okafor. Ketones low. no ketones"
    signed = [
        replace(
            timeline,
            notes=[
                Note(encounter.event_date, encounter.event_date, "note", "x", text) for encounter in timeline.encounters
            ],
        )
        for timeline in timelines
    ]
    names = fit_encoder(build_rows(InMemoryCohort(signed[:60]), AS_OF), ESTABLISHED_COLUMNS).period_names
    words = {
        word for name in names if get_token_kind(name) in ("word", "pair") for word in name.partition("|")[2].split()
    }
    assert words == {"by", "saw", "no", "dka", "agrees", "seen", "dr", "ketones", "low"}
    assert "plain" not in map(get_token_kind, names)


def test_encoder_depends_only_on_training_patients(rows, timelines):
    alone = build_rows(InMemoryCohort(timelines[:80]), rows.end)
    assert fit_encoder(rows.take(rows.patient_index < len(alone.patient_ids)), ESTABLISHED_COLUMNS) == fit_encoder(
        alone, ESTABLISHED_COLUMNS
    )


def test_missing_hba1c_is_imputed_with_age_median(fitted):
    encoder = fitted.model.lstm.encoder
    unmeasured, median = {"level|age_without_hba1c": 15.7}, {"level|hba1c": encoder.hba1c_by_age[15]}
    encoded = encoder.encode_periods([[unmeasured] * 7, [median] * 7])
    assert encoded.any()
    assert (encoded[0] == encoded[1]).all()
