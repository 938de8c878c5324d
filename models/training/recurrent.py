"""Fit the LSTM. Periods stay sparse throughout."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.swa_utils import get_ema_multi_avg_fn

from models.arrays import Floats, Integers, Mask, split_batches
from models.errors import ModelError
from models.features.catalogue import ESTABLISHED_FEATURES
from models.features.periods import PERIOD_DAYS
from models.inference.encoder import LstmEncoder
from models.inference.lstm import Lstm
from models.inference.manifest import CURVE_DAYS, HORIZON_DAYS
from models.statistics import assign_grouped_folds
from models.training.network import WeibullLstm, compute_weibull_loss, export_onnx
from models.training.rows import TrainingRows
from models.training.term_selection import Term, evaluate_terms, sample_cases_and_controls, select_terms
from models.training.vocabulary import EncodedRows, encode_rows, fit_encoder

MAX_EPOCHS = 30
#: Training stops after this many epochs without improvement, or fewer if they have `_EARLY_STOPPING_STEPS` batches.
_EARLY_STOPPING_EPOCHS, _EARLY_STOPPING_STEPS = 8, 512
_TOLERATED_STANDARD_ERRORS = 1.5
_BATCH_SIZE, _PREDICTION_BATCH_SIZE = 256, 512
_TRAINING_CONTROLS_PER_CASE, _VALIDATION_CONTROLS_PER_CASE = 2, 8
_LEARNING_RATE = 0.01
_EMA_DECAY = 0.95
_INITIAL_RATE_SAMPLE_SIZE, _FINAL_RATE_SAMPLE_SIZE = 2000, 12_000
_WEIGHT_DECAY = 4.0
#: The group lasso's shrinkage of each input's weights per step.
_GROUP_LASSO_STEP = 0.3 * _LEARNING_RATE

_SEED_LOCK = threading.Lock()  # layers draw their initial weights from torch's global generator


@dataclass(frozen=True)
class LstmDataset:
    encoded: EncodedRows
    term_sum: Floats
    days: Integers
    event: Mask
    patient_index: Integers

    def predict(self, network: WeibullLstm, batch: Integers) -> tuple[Tensor, Tensor]:
        current, steps, periods = self.encoded
        return network.forward(
            torch.from_numpy(current[batch]), steps[periods[batch].T.ravel()], torch.from_numpy(self.term_sum[batch])
        )

    def draw_sample(
        self, indices: Integers, controls_per_case: int, rng: np.random.Generator
    ) -> tuple[Integers, Floats]:
        """Return all cases and `controls_per_case` controls for each, with inverse sampling weights."""
        cases, others = indices[self.event[indices]], indices[~self.event[indices]]
        drawn = rng.choice(others, min(controls_per_case * len(cases) + _BATCH_SIZE, len(others)), replace=False)
        sample = rng.permutation(np.concatenate([cases, drawn]))
        weights = np.where(self.event[sample], 1, len(others) / max(len(drawn), 1))
        return sample, (weights / weights.mean()).astype(np.float32)

    def iter_losses(self, network: WeibullLstm, sample: Integers, weights: Floats, batch_size: int) -> Iterator[Tensor]:
        """Yield the weighted loss per row, one batch at a time."""
        for part in split_batches(len(sample), batch_size):
            batch = sample[part]
            days, event = torch.from_numpy(self.days[batch]).float(), torch.from_numpy(self.event[batch])
            yield compute_weibull_loss(*self.predict(network, batch), days, event) * torch.from_numpy(weights[part])


class _AdamW:
    """torch's AdamW update. Constructing `torch.optim.AdamW` would import torch's compiler, which takes seconds."""

    def __init__(self, parameters: list[Tensor], weight_decay: float) -> None:
        self._parameters, self._weight_decay = parameters, weight_decay
        self._means, self._squares = ([torch.zeros_like(item) for item in parameters] for _ in range(2))
        self._step_counts = [torch.tensor(0.0) for _ in parameters]

    def step(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        adamw(
            self._parameters, gradients, self._means, self._squares, [], self._step_counts, fused=True, amsgrad=False,
            beta1=0.9, beta2=0.999, lr=_LEARNING_RATE, weight_decay=self._weight_decay, eps=1e-8, maximize=False,
        )  # fmt: skip


def fit_lstm(rows: TrainingRows, columns: Sequence[int], *, seed: int, learned: bool = True) -> Lstm:
    """Fit an LSTM on the catalogue features in `columns`. `learned` adds the site's codes, answers and words."""
    encoder = fit_encoder(rows, columns, learned=learned)
    network, data = fit_network(rows, encoder, seed=seed)
    steps = data.encoded.steps
    mean_period = np.ones(steps.shape[0], np.float32) @ steps / steps.shape[0]
    encoder.typical_period = tuple(mean_period.astype(float).round(5).tolist())
    return Lstm(export_onnx(network), encoder)


def fit_network(rows: TrainingRows, encoder: LstmEncoder, *, seed: int) -> tuple[WeibullLstm, LstmDataset]:
    # Follow-up is censored at the end of the risk curve.
    event, days = rows.event & (rows.follow_up_days <= CURVE_DAYS), np.minimum(rows.follow_up_days, CURVE_DAYS)
    if not event.any():
        raise ModelError(f"cannot fit the LSTM: the rows have no admission within {CURVE_DAYS} days")
    encoded = encode_rows(encoder, rows)
    # Rows are one period apart, so within one period each admission counts once.
    terms = _select_direct_terms(encoded, event & (days <= PERIOD_DAYS), encoder, seed)
    data = LstmDataset(encoded, compute_term_sum(encoded, terms), days, event, rows.patient_index)
    torch.set_num_threads(1)  # as fast at this size, and reproducible on any number of cores
    with _SEED_LOCK:
        torch.manual_seed(seed)
        network = WeibullLstm(encoder, terms)
    _match_observed_rate(network, data, _INITIAL_RATE_SAMPLE_SIZE)
    _train_network(
        network, data, assign_grouped_folds(rows.patient_index, event, 5, seed) == 0, np.random.default_rng(seed)
    )
    _match_observed_rate(network, data, _FINAL_RATE_SAMPLE_SIZE)
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ModelError(f"LSTM training diverged with seed {seed}; try another seed")
    return network.eval(), data


def _select_direct_terms(encoded: EncodedRows, is_case: Mask, encoder: LstmEncoder, seed: int) -> dict[Term, float]:
    sample = sample_cases_and_controls(is_case, seed)
    if not len(sample):
        return {}
    likely = [column for column, name in enumerate(encoder.current_names) if name in ESTABLISHED_FEATURES]
    return select_terms(encoded.flatten_rows(sample), is_case[sample], len(encoder.current), likely=likely)


def compute_term_sum(encoded: EncodedRows, terms: Mapping[Term, float]) -> Floats:
    """Return each row's weighted sum of `terms`, which index the columns of `encoded.flatten`."""
    # Only the features and tokens that the terms read are flattened.
    (row_count, feature_count), token_count = encoded.current.shape, encoded.steps.shape[1]
    columns = np.array([ramp.column for term in terms for ramp in term], int)
    features = np.unique(columns[columns < feature_count])
    tokens = np.unique((columns[columns >= feature_count] - feature_count) % token_count)
    kept = [*features, *(feature_count + tokens), *(feature_count + token_count + tokens)]
    if not kept:
        return np.zeros(row_count, np.float32)
    flat = EncodedRows(encoded.current[:, features], encoded.steps[:, tokens], encoded.periods).flatten_rows(
        np.arange(row_count)
    )
    renumbered = [tuple(ramp._replace(column=kept.index(ramp.column)) for ramp in term) for term in terms]
    return np.array(list(terms.values()), np.float32) @ evaluate_terms(renumbered, flat)


def _train_network(network: WeibullLstm, data: LstmDataset, is_validation: Mask, rng: np.random.Generator) -> None:
    """Train in place, keeping the earliest epoch whose validation loss is not significantly above the minimum."""
    training_indices, validation_sample = (
        np.flatnonzero(~is_validation),
        data.draw_sample(np.flatnonzero(is_validation), _VALIDATION_CONTROLS_PER_CASE, rng),
    )
    parameters: list[Tensor] = list(network.parameters())
    optimisers = (
        _AdamW([parameter for parameter in parameters if parameter.dim() > 1], _WEIGHT_DECAY),
        _AdamW([parameter for parameter in parameters if parameter.dim() <= 1], 0),
    )
    # With few events the gradients are noisy, so the weights are averaged over steps.
    average, update_average = deepcopy(network), get_ema_multi_avg_fn(_EMA_DECAY)  # type: ignore[no-untyped-call]
    averaged_parameters = list(average.parameters())
    states, patient_losses = [], []
    for epoch in range(MAX_EPOCHS):
        sample, weights = data.draw_sample(training_indices, _TRAINING_CONTROLS_PER_CASE, rng)
        for losses in data.iter_losses(network, sample, weights, _BATCH_SIZE):
            network.zero_grad()
            torch.autograd.backward(losses.sum() / _BATCH_SIZE)
            with torch.no_grad():
                torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
                for optimiser in optimisers:
                    optimiser.step()
                _shrink_weights(network.period_embedding.weight)
                _shrink_weights(network.current_embedding.weight)
                update_average(averaged_parameters, parameters, None)
        with torch.no_grad():
            validation_losses = torch.cat(list(data.iter_losses(average, *validation_sample, _PREDICTION_BATCH_SIZE)))
        states.append(deepcopy(average.state_dict()))
        patient_losses.append(np.bincount(data.patient_index[validation_sample[0]], validation_losses.numpy()))
        stale_epoch_count = epoch - np.argmin([epoch_losses.sum() for epoch_losses in patient_losses])
        if stale_epoch_count >= min(_EARLY_STOPPING_EPOCHS, _EARLY_STOPPING_STEPS * _BATCH_SIZE / len(sample)):
            break
    network.load_state_dict(states[_select_epoch(np.array(patient_losses))])


def _select_epoch(losses: Floats) -> int:
    """Select an epoch from `losses`, indexed by epoch and patient.

    With few events, a narrow late improvement is usually noise.
    """
    excess_loss = losses - losses[losses.sum(axis=1).argmin()]
    return int(
        np.argmax(excess_loss.sum(axis=1) <= _TOLERATED_STANDARD_ERRORS * np.sqrt(np.square(excess_loss).sum(axis=1)))
    )


@torch.no_grad()
def _match_observed_rate(network: WeibullLstm, data: LstmDataset, max_row_count: int) -> None:
    """Shift the log hazard so that expected events within the horizon equal observed events.

    Before training, this prevents divergence. After training, it removes the bias of case-control sampling, so that the
    networks of all folds can share one calibration.
    """
    is_case = data.event & (data.days <= HORIZON_DAYS)
    sample, expected = np.arange(0, len(is_case), len(is_case) // max_row_count + 1), 0.0
    for part in split_batches(len(sample), _PREDICTION_BATCH_SIZE):
        batch = sample[part]
        log_hazard, shape = (output.numpy() for output in data.predict(network, batch))
        expected += float(np.exp(log_hazard) @ (data.days[batch] / HORIZON_DAYS).clip(0, 1) ** shape)
    network.head.bias[0] += float(np.log(max(is_case.sum(), 0.5) / len(is_case) / (expected / len(sample))))


def _shrink_weights(weight: Tensor) -> None:
    """Apply the proximal step of the group lasso to each input's weights."""
    weight.mul_((1 - _GROUP_LASSO_STEP / weight.norm(dim=0).clamp(min=1e-12)).clamp(min=0))
