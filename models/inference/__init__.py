"""Load and run a model pack, with NumPy and onnxruntime and no training library."""

import os

# Unless this is set before it is imported, onnxruntime uploads usage events to Microsoft (see its Privacy.md), from a
# thread that also aborts forked workers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
