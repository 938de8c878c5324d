"""Exact Shapley values by enumerating all coalitions."""

from functools import cache
from math import comb

import numpy as np

from models.arrays import Floats, Mask


@cache
def build_coalitions(player_count: int) -> Mask:
    """Return the membership matrix: player p is in coalition c if bit p of c is set."""
    return (np.arange(2**player_count)[:, None] >> np.arange(player_count) & 1).astype(bool)


@cache
def build_shapley_weights(player_count: int) -> Floats:
    """Return the matrix that maps coalition values to each player's Shapley value."""
    members = build_coalitions(player_count)
    others = members.sum(axis=1, keepdims=True) - members
    weights = np.array([1 / (player_count * comb(player_count - 1, size)) for size in range(player_count)])
    return np.asarray(np.where(members, 1, -1) * weights[others])
