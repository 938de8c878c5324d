"""NumPy array type aliases, and batching."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]
Mask = NDArray[np.bool_]


def split_batches(count: int, batch_size: int) -> list[slice]:
    """Return the slices that divide `count` rows into batches of at most `batch_size`."""
    return [slice(start, start + batch_size) for start in range(0, count, batch_size)]
