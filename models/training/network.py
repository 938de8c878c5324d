"""The Weibull LSTM in torch, its loss, and its export to ONNX.

The log hazard is the sum of an LSTM's output and a linear model of forward-selected terms (the direct path). The LSTM's
output weights start at zero and early stopping limits their growth, so uninformative inputs add little noise.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from models.arrays import Floats
from models.features.periods import PERIOD_COUNT
from models.inference.encoder import LstmEncoder
from models.inference.manifest import HORIZON_DAYS
from models.training.term_selection import Ramp, Term

_HIDDEN_SIZE = 16

#: Bounds on both sides keep the loss and its gradient finite.
_LOG_HAZARD_BOUNDS = (-14.0, 3.0)
_MAX_LOG_SHAPE = 1.2  # limits the shape to 0.3 to 3.3


class _SparseLinear(torch.autograd.Function):
    """`inputs @ weight.T` for SciPy CSR `inputs`. Its backward pass is several times faster than `embedding_bag`'s."""

    @staticmethod
    def forward(context: Any, inputs: csr_array, weight: Tensor) -> Tensor:
        context.inputs = inputs
        return torch.from_numpy(inputs @ weight.detach().numpy().T)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, torch.from_numpy((context.inputs.T @ gradients[0].numpy()).T.copy())


class WeibullLstm(nn.Module):
    """Maps inputs to the log cumulative hazard at the horizon and the Weibull shape."""

    def __init__(self, encoder: LstmEncoder, terms: Mapping[Term, float]) -> None:
        super().__init__()
        self.terms = terms
        self.direct_strength = nn.Parameter(torch.tensor(0.9))  # the terms' own weights are fixed
        self.current_embedding = nn.Linear(len(encoder.current), _HIDDEN_SIZE)
        self.period_embedding = nn.Linear(len(encoder.vocabulary), _HIDDEN_SIZE, bias=False)
        self.lstm = nn.LSTM(_HIDDEN_SIZE, _HIDDEN_SIZE)
        self.head = nn.Linear(_HIDDEN_SIZE, 2)
        nn.init.zeros_(self.period_embedding.weight)
        nn.init.zeros_(self.head.weight)
        self.head.bias.data = torch.tensor([-4.0, 0.0])  # a rare event, at a constant hazard

    def forward(self, current: Tensor, periods: csr_array, term_sum: Tensor) -> tuple[Tensor, Tensor]:
        """`periods` holds every row's first period, then every row's second, and so on.

        `term_sum` is the weighted sum of `terms`, which is constant during training.
        """
        embedded = _SparseLinear.apply(periods, self.period_embedding.weight)
        _, (final_states, _) = self.lstm(
            embedded.view(PERIOD_COUNT, -1, _HIDDEN_SIZE) + self.current_embedding(current)
        )
        log_hazard, log_shape = self.head(final_states[0]).unbind(dim=1)
        return clamp_weibull_parameters(log_hazard + self.direct_strength * term_sum, log_shape)


def clamp_weibull_parameters(log_hazard: Tensor, log_shape: Tensor) -> tuple[Tensor, Tensor]:
    """Map unconstrained outputs to the log hazard and shape. A `log_shape` of 0 gives a constant hazard."""
    return log_hazard.clamp(*_LOG_HAZARD_BOUNDS), torch.exp(_MAX_LOG_SHAPE * torch.tanh(log_shape / _MAX_LOG_SHAPE))


def compute_weibull_loss(log_hazard: Tensor, shape: Tensor, days: Tensor, event: Tensor) -> Tensor:
    """Return each row's negative log-likelihood of an event on day `days` (from 1), or of censoring after it.

    The cumulative hazard is H(t) = exp(log_hazard) * (t / HORIZON_DAYS) ** shape.
    """
    clamped_days = days.clamp(min=1)
    log_cumulative_hazard = log_hazard + shape * torch.log(clamped_days / HORIZON_DAYS)
    # The share of the cumulative hazard on the last day. Day 1 is special-cased to avoid log(0).
    log_earlier = shape * torch.log1p(-1 / clamped_days.clamp(min=2))
    last_share = torch.where(clamped_days > 1, -torch.expm1(log_earlier), 1.0)
    last_day_hazard = torch.exp(log_cumulative_hazard) * last_share
    event_loss = torch.exp(log_cumulative_hazard) - last_day_hazard - torch.log(-torch.expm1(-last_day_hazard))
    return torch.where(event, event_loss, torch.exp(log_cumulative_hazard) * (days > 0))


#: `WeibullLstm.forward` for dense periods, and its `term_sum`, in ONNX text syntax.
_ONNX_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
weibull_lstm (float[rows, %d] current, float[rows, %d, %d] periods) => (float[rows] log_hazard, float[rows] shape) {
    first = Constant<value_int = 0>()
    last = Constant<value_int = -1>()
    zero = Constant<value_float = 0.0>()
    one = Constant<value_float = 1.0>()

    embedded_current = Gemm<transB = 1>(current, current_weight, current_bias)
    embedded_periods = MatMul(periods, period_weight)
    time_major = Transpose<perm = [1, 0, 2]>(embedded_periods)
    sequence = Add(time_major, embedded_current)
    states, final_states = LSTM<hidden_size = %d>(sequence, input_weight, recurrent_weight, lstm_bias)
    final_state = Gather(final_states, first)
    outputs = Gemm<transB = 1>(final_state, head_weight, head_bias)

    latest_period = Gather<axis = 1>(periods, last)
    mean_period = ReduceMean<axes = [1], keepdims = 0>(periods)
    flat = Concat<axis = 1>(current, latest_period, mean_period)
    selected = Gather<axis = 1>(flat, columns)
    shifted = Sub(selected, starts)
    scaled = Div(shifted, widths)
    ramps = Clip(scaled, zero, one)
    terms = ReduceProd<axes = [1], keepdims = 0>(ramps)
    term_sum = MatMul(terms, weights)
    direct = Mul(strength, term_sum)

    recurrent = Gather<axis = 1>(outputs, first)
    raw_log_hazard = Add(recurrent, direct)
    log_hazard = Clip(raw_log_hazard, min_log_hazard, max_log_hazard)
    raw_log_shape = Gather<axis = 1>(outputs, last)
    relative_log_shape = Div(raw_log_shape, max_log_shape)
    bounded = Tanh(relative_log_shape)
    log_shape = Mul(bounded, max_log_shape)
    shape = Exp(log_shape)
}
"""


def export_onnx(network: WeibullLstm) -> bytes:
    """Serialise the network as an ONNX model that accepts any batch size."""
    state = {name: tensor.numpy() for name, tensor in network.state_dict().items()}

    def reorder_gates(name: str) -> Floats:
        # torch orders the gates input, forget, cell, output; ONNX orders them input, output, forget, cell.
        gates = np.split(state[f"lstm.{name}_l0"], 4)
        return np.concatenate([gates[index] for index in (0, 3, 1, 2)])[None]

    constant = Ramp(0, -101, -100)  # 1 for any encoded input
    terms = network.terms or {(constant,): 0.0}
    columns, starts, stops = np.array([(*term, constant)[:2] for term in terms], np.float32).T
    initializers = {
        "current_weight": state["current_embedding.weight"],
        "current_bias": state["current_embedding.bias"],
        "period_weight": state["period_embedding.weight"].T,
        "input_weight": reorder_gates("weight_ih"),
        "recurrent_weight": reorder_gates("weight_hh"),
        "lstm_bias": np.hstack([reorder_gates("bias_ih"), reorder_gates("bias_hh")]),
        "head_weight": state["head.weight"],
        "head_bias": state["head.bias"],
        "columns": columns.astype(np.int64),
        "starts": starts,
        "widths": stops - starts,
        "weights": np.array(list(terms.values()), np.float32),
        "strength": state["direct_strength"],
        "min_log_hazard": np.float32(_LOG_HAZARD_BOUNDS[0]),
        "max_log_hazard": np.float32(_LOG_HAZARD_BOUNDS[1]),
        "max_log_shape": np.float32(_MAX_LOG_SHAPE),
    }
    sizes = network.current_embedding.in_features, PERIOD_COUNT, network.period_embedding.in_features, _HIDDEN_SIZE
    model = onnx.parser.parse_model(_ONNX_GRAPH % sizes)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items()
    )
    return bytes(model.SerializeToString())
