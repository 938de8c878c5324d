"""Detect a corrupt SQLite file for the readiness probe, without making the probe slow."""

import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

_PROBE_TIMEOUT_SECONDS = 0.5
_FIRST_PROBE_TIMEOUT_SECONDS = 4  # there is no previous result to return yet
# A check that takes longer than this is followed by an idle interval, which keeps checking to 1% of the time.
_FAST_CHECK_SECONDS = 0.05
_IDLE_FACTOR = 100


def is_corruption(error: BaseException | None) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class IntegrityMonitor:
    """Runs `PRAGMA quick_check` on a background thread. Corruption, once detected, is reported until restart."""

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.as_uri()}?mode=rw"
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._next_check_time: float | None = None
        self._is_corrupt = False

    def record_error(self, error: BaseException | None) -> None:
        if is_corruption(error):
            self._is_corrupt = True

    def detect_corruption(self) -> bool:
        """Start a check if one is due. If it outlasts the probe's timeout, return the previous result."""
        with self._lock:
            timeout = _FIRST_PROBE_TIMEOUT_SECONDS if self._thread is None else _PROBE_TIMEOUT_SECONDS
            is_running = self._thread is not None and self._thread.is_alive()
            is_due = self._next_check_time is None or time.monotonic() >= self._next_check_time
            if is_due and not (is_running or self._is_corrupt):
                self._thread = threading.Thread(target=self._run_check, name="integrity", daemon=True)
                self._thread.start()
        if self._thread:
            self._thread.join(timeout)
        return self._is_corrupt

    def _run_check(self) -> None:
        start_time = time.monotonic()
        try:
            # A pooled connection would check its page cache instead of the file.
            with closing(sqlite3.connect(self._uri, uri=True)) as connection:
                if connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                    self._is_corrupt = True
        except sqlite3.Error as error:
            self.record_error(error)
        duration = time.monotonic() - start_time
        self._next_check_time = time.monotonic() + (duration - _FAST_CHECK_SECONDS) * _IDLE_FACTOR
