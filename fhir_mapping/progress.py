"""The progress callback of long-running operations."""

from collections.abc import Callable

#: Called with the step's name, the completed count and the total count (None if unknown).
Progress = Callable[[str, float, float | None], None]


def ignore_progress(step: str, done: float, total: float | None) -> None:
    """The default callback, which reports nothing."""
