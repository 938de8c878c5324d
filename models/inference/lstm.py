"""The LSTM, run by onnxruntime. It predicts a Weibull distribution of the time to the next admission."""

from functools import cached_property
from typing import TYPE_CHECKING

from models.arrays import Floats
from models.inference.encoder import LstmEncoder

if TYPE_CHECKING:
    import onnxruntime


class Lstm:
    def __init__(self, onnx: bytes, encoder: LstmEncoder) -> None:
        self.onnx = onnx
        self.encoder = encoder

    def __reduce__(self) -> tuple[type["Lstm"], tuple[bytes, LstmEncoder]]:
        return Lstm, (self.onnx, self.encoder)

    @cached_property
    def _session(self) -> "onnxruntime.InferenceSession":
        import onnxruntime  # here, because a ranking without an LSTM does not need it

        # With one thread it starts no pool, so a session is safe across a fork. Running it is thread-safe.
        onnxruntime.disable_telemetry_events()  # Windows ignores ORT_DISABLE_TELEMETRY
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # fatal only, because errors are also raised
        return onnxruntime.InferenceSession(self.onnx, options, providers=["CPUExecutionProvider"])

    def predict_weibull(self, current: Floats, periods: Floats) -> tuple[Floats, Floats]:
        """Return the log cumulative hazard at the horizon, and the Weibull shape."""
        log_hazard, shape = self._session.run(None, {"current": current, "periods": periods})
        return log_hazard, shape
