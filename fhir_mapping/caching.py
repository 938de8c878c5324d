"""Caching for the hot path: a chart repeats a few codes, units and dates thousands of times."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar, cast

F = TypeVar("F", bound=Callable[..., object])

MAX_CACHED_CHARACTERS = 4_000_000
_ENTRY_OVERHEAD = 100


def cache_by_size(function: F) -> F:
    """Return `functools.cache(function)`, cleared whenever its arguments exceed `MAX_CACHED_CHARACTERS` in total.

    `lru_cache` limits only the number of keys, and a request chooses their size. A cache hit runs no Python code.
    """
    total_size = 0

    @cache
    def call_function(*args: Hashable) -> object:
        nonlocal total_size
        if total_size > MAX_CACHED_CHARACTERS:
            call_function.cache_clear()
            total_size = 0
        total_size += _ENTRY_OVERHEAD + len(repr(args))
        return function(*args)

    return cast(F, call_function)
