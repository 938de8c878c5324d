"""The signals that terminate a job, handled so that its cleanup runs to completion."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_CLEANUP_TIMEOUT_SECONDS = 10


def install_exit_handlers() -> None:
    """Raise KeyboardInterrupt on SIGINT and SystemExit on SIGTERM or SIGHUP, so that `finally` blocks run.

    Further signals are dropped for _CLEANUP_TIMEOUT_SECONDS, because they would abort those blocks.
    """
    cleanup_deadline = 0.0

    def raise_exit(signal_number: int, _: object) -> None:
        nonlocal cleanup_deadline
        if monotonic() >= cleanup_deadline:
            cleanup_deadline = monotonic() + _CLEANUP_TIMEOUT_SECONDS
            raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)

    for signal_number in _TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as set by nohup
            signal.signal(signal_number, raise_exit)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver termination signals after the block. Processes started in it inherit them blocked."""
    pending_signals: list[int] = []
    try:
        with ExitStack() as stack:
            # A signal that another thread receives still runs its Python handler in the main thread.
            if threading.current_thread() is threading.main_thread():
                for signal_number in _TERMINATION_SIGNALS:
                    if callable(handler := signal.getsignal(signal_number)):
                        stack.callback(signal.signal, signal_number, handler)
                        signal.signal(signal_number, lambda number, _: pending_signals.append(number))
            if sys.platform != "win32":
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINATION_SIGNALS)
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
            yield
    finally:
        for pending_signal in pending_signals:
            signal.raise_signal(pending_signal)
