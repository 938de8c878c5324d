"""Run the CPU-bound sections of a worker's hook calls one at a time, in order of arrival.

The GIL allows no parallelism, so this costs no throughput. It prevents a convoy: sqlite3 releases the GIL around each
statement, so a thread that holds the database's write lock would wait behind every runnable thread, many times over,
while the other workers wait for that lock.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Lock

#: How long a section may delay the next one. After that both run, so a large chart or a stalled call blocks no other.
TIME_SLICE_SECONDS = 0.05


class FifoScheduler:
    """This is no mutex: nothing may depend on it for correctness."""

    def __init__(self, time_slice_seconds: float) -> None:
        self._time_slice_seconds = time_slice_seconds
        self._last_section: tuple[Event, Event] | None = None
        self._lock = Lock()

    @contextmanager
    def enter_section(self) -> Iterator[Callable[[], None]]:
        """Wait for the earlier sections. Call the yielded function before network I/O, to let the next one start."""
        started, finished = Event(), Event()
        with self._lock:
            previous_section, self._last_section = self._last_section, (started, finished)
        try:
            if previous_section:
                previous_started, previous_finished = previous_section
                previous_started.wait()
                previous_finished.wait(self._time_slice_seconds)
            started.set()
            yield finished.set
        finally:
            started.set()
            finished.set()
