"""PostgreSQL connections with a client-side statement timeout."""

import time
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")


class StatementTimeoutError(psycopg.OperationalError):
    pass


class TimeoutConnection(psycopg.Connection[Any]):
    """A suspended server enforces no timeout, and TCP timeouts do not fire because its kernel still sends ACKs."""

    statement_timeout = float("inf")

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **options: Any) -> T:
        try:
            return super().wait(_enforce_deadline(time.monotonic() + self.statement_timeout, gen), *args, **options)
        except StatementTimeoutError:
            self.close()  # a connection interrupted mid-statement cannot be reused
            raise


def _enforce_deadline(deadline: float, generator: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    """Proxy `generator` until `deadline`. psycopg resumes it several times a second, even without input."""
    ready = None
    try:
        while ready is None or ready or time.monotonic() < deadline:
            ready = yield generator.send(ready)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise StatementTimeoutError("the server did not answer")


def connect_with_timeout(statement_timeout: float, **parameters: Any) -> TimeoutConnection:
    connection = TimeoutConnection.connect(**parameters)
    connection.statement_timeout = statement_timeout
    return connection
