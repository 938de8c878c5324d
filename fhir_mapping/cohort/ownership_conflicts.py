"""Find the resources that appear under several owners, in a cohort that exceeds memory.

A later version may delete a resource or reassign it to another patient, and is then in another partition.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import numpy as np
from xxhash import xxh3_64_intdigest

_SLICE_BYTES = 16 << 20


def hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


@dataclass
class OwnershipIndex:
    """Hashes of sources and their owners. A hash collision only causes an extra comparison of records."""

    sources: "array[int]" = field(default_factory=lambda: array("Q"))
    owners: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def add(self, owner: int, sources: list[str]) -> None:
        self.sources.extend(map(xxh3_64_intdigest, map(str.encode, sources)))
        self.owners.append(owner)
        self.counts.append(len(sources))

    def save(self, directory: Path) -> None:
        if self.sources:
            sources = np.frombuffer(self.sources, np.uint64)
            order = np.argsort(sources)
            owners = np.repeat(np.array(self.owners, np.uint64), self.counts)
            np.save(directory / f"{uuid4().hex}.npy", np.stack([sources[order], owners[order]]))


def find_ownership_conflicts(directory: Path) -> dict[int, set[int]]:
    """Return, by owner hash, the hashes of the sources that another owner also has."""
    conflicts: dict[int, set[int]] = defaultdict(set)
    paths = list(directory.glob("*.npy"))
    # One range of hashes is processed at a time, to bound memory.
    slice_count = 1 + sum(path.stat().st_size for path in paths) // _SLICE_BYTES
    edges = np.array([(slice_index << 64) // slice_count for slice_index in range(1, slice_count)], np.uint64)
    cuts = [[0, *np.searchsorted(_load_row(path, 0), edges), None] for path in paths]

    def read_slice(row: int, slice_index: int) -> np.ndarray:
        return np.concatenate(
            [
                _load_row(path, row)[cut[slice_index] : cut[slice_index + 1]].copy()
                for path, cut in zip(paths, cuts, strict=True)
            ]
        )

    for slice_index in range(slice_count if paths else 0):
        sources = read_slice(0, slice_index)
        if np.diff(np.sort(sources)).all():
            continue
        order = np.argsort(sources)
        sources, owners = sources[order], read_slice(1, slice_index)[order]
        for index in np.flatnonzero((sources[1:] == sources[:-1]) & (owners[1:] != owners[:-1])):
            for owner in owners[index : index + 2].tolist():
                conflicts[owner].add(int(sources[index]))
    return conflicts


def _load_row(path: Path, row: int) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r")[row])
