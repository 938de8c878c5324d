"""A map of 64-bit digests that takes 16 bytes per entry, so that millions of row keys fit in memory."""

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]


class DigestIndex:
    def __init__(self) -> None:
        # Sorted keys and their values. Runs of similar size are merged, so each entry moves O(log n) times.
        self._runs: list[tuple[Digests, Digests]] = []

    def find_values(self, keys: Digests) -> tuple[NDArray[np.bool_], Digests]:
        """Return whether each key is present, and its value if so."""
        is_present, values = np.zeros(len(keys), bool), np.zeros_like(keys)
        for run_keys, run_values in self._runs:
            positions = np.minimum(np.searchsorted(run_keys, keys), len(run_keys) - 1)
            matches = run_keys[positions] == keys
            is_present |= matches
            values[matches] = run_values[positions[matches]]
        return is_present, values

    def add_entries(self, keys: Digests, values: Digests) -> tuple[NDArray[np.bool_], Digests]:
        """Add the first occurrence of each absent key. Return which entries were added, and each key's stored value."""
        unique_keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        is_present, stored_values = self.find_values(unique_keys)
        new_indices = first_indices[~is_present]
        stored_values[~is_present] = values[new_indices]
        run = keys[new_indices], values[new_indices]
        while self._runs and len(self._runs[-1][0]) <= 2 * len(run[0]):
            merged_keys, merged_values = map(np.concatenate, zip(self._runs.pop(), run, strict=True))
            order = np.argsort(merged_keys, kind="stable")
            run = merged_keys[order], merged_values[order]
        if len(run[0]):
            self._runs.append(run)
        is_added = np.zeros(len(keys), bool)
        is_added[new_indices] = True
        return is_added, stored_values[inverse]
