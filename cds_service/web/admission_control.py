"""Admission control for one worker: limits on the memory, threads and sockets that each EHR's calls may hold."""

import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Lock

from cds_service.errors import ServiceError
from fhir_mapping.client.http import MAX_CONNECTIONS, Deadline

WORKER_THREAD_COUNT = 256
#: Calls that may wait on one FHIR server, and on all of them together.
MAX_WAITING_PER_SERVER = 64
MAX_WAITING_TOTAL = WORKER_THREAD_COUNT * 5 // 8
#: JSON that one EHR's calls may hold together, apart from the oldest call. Decoded, it takes about five times as much.
BYTE_BUDGET = 32 * 2**20
#: A call of at most this size never waits for the budget.
EXEMPT_BYTES = 512 * 2**10
#: Calls that may hold or wait for one budget. Each takes a thread.
MAX_RESERVATION_COUNT = 64
MAX_CLIENT_CONNECTIONS = 1000
_TARGET_OPEN_FILES = 10_240
_RESERVED_FILE_COUNT = 96  # for the database, key servers, metrics and logs


class ServiceBusyError(ServiceError):
    """A limit of this worker was reached; the request can be retried."""


class WaitingCalls:
    """Counts the calls that wait on each FHIR server."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._lock = Lock()

    @contextmanager
    def try_admit(self, fhir_server: str) -> Iterator[bool]:
        """A server never holds more slots than remain free, so several hanging servers leave slots for the others."""
        with self._lock:
            free_count = MAX_WAITING_TOTAL - self._counts.total()
            is_admitted = self._counts[fhir_server] < min(MAX_WAITING_PER_SERVER, free_count)
            self._counts[fhir_server] += is_admitted
        try:
            yield is_admitted
        finally:
            with self._lock:
                self._counts[fhir_server] -= is_admitted


class ByteBudget:
    """Bounds the request bodies and fetched pages that concurrent calls hold.

    The oldest call is not counted, so it can always finish and calls that grow page by page cannot deadlock.
    """

    def __init__(self) -> None:
        self._sizes: dict[Reservation, int] = {}  # oldest first; exempt calls are absent
        self._changed = Condition()

    @contextmanager
    def open_reservation(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            with self._changed:
                reservation.is_closed = True
                if self._sizes.pop(reservation, None) is not None:
                    self._changed.notify_all()

    def grow_reservation(self, reservation: "Reservation", byte_count: int, deadline: Deadline) -> None:
        def can_proceed() -> bool:
            if reservation.is_closed:  # by its call, while one of the call's fetch threads was still running
                return True
            oldest, *others = self._sizes
            other_byte_count = sum(self._sizes[other] for other in others if other is not reservation)
            return oldest is reservation or other_byte_count + reservation.size + byte_count <= BYTE_BUDGET

        with self._changed:
            if reservation.size + byte_count > EXEMPT_BYTES and not reservation.is_closed:
                if reservation not in self._sizes and len(self._sizes) >= MAX_RESERVATION_COUNT:
                    raise ServiceBusyError(
                        f"{MAX_RESERVATION_COUNT} large calls of this EHR are already running or queued"
                    )
                self._sizes.setdefault(reservation, 0)
                if not self._changed.wait_for(can_proceed, deadline.remaining_seconds):
                    raise ServiceBusyError(
                        f"other calls of this EHR hold the worker's budget of {BYTE_BUDGET // 2**20} MB"
                    )
            if reservation.is_closed:
                raise ServiceBusyError("the call has already ended")
            reservation.size += byte_count
            if reservation in self._sizes:
                self._sizes[reservation] = reservation.size


class Reservation:
    """One call's share of a ByteBudget."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self.size, self.is_closed = 0, False

    def add_bytes(self, byte_count: int, deadline: Deadline) -> None:
        """Block until `byte_count` more bytes fit in the budget. Raise ServiceBusyError at `deadline`."""
        self._budget.grow_reservation(self, byte_count, deadline)


def get_max_client_connections() -> int:
    """Inbound connections may take half of the open-file limit."""
    return min(MAX_CLIENT_CONNECTIONS, _get_open_file_limit() // 2)


def get_max_fhir_connections(ehr_count: int) -> int:
    """Return each FHIR server's equal share of the remaining file descriptors."""
    available_count = _get_open_file_limit() - get_max_client_connections() - _RESERVED_FILE_COUNT
    return max(1, min(MAX_CONNECTIONS, available_count // max(ehr_count, 1)))


def raise_open_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE, which is usually 1,024, towards the hard limit."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    target = _TARGET_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _TARGET_OPEN_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(target, _get_open_file_limit()), hard_limit))


def _get_open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
