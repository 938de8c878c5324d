"""Concurrent requests on daemon threads. An executor's threads would delay Ctrl-C until a request times out."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.pool import IMapIterator, ThreadPool
from threading import Thread
from typing import Generic, TypeVar

from fhir_mapping.client.http import Deadline, FetchError, FhirClient, build_timeout_error

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 64


@dataclass(frozen=True, slots=True)
class FetchResults(Generic[R]):
    results: dict[str, R]
    errors: dict[str, FetchError]

    def require_all(self) -> dict[str, R]:
        """Return `results`, or raise the first of `errors`."""
        if self.errors:
            raise next(iter(self.errors.values()))
        return self.results


def run_fetches(
    jobs: Mapping[str, Callable[[], R]], client: FhirClient, deadline: Deadline, max_thread_count: int = _MAX_THREADS
) -> FetchResults[R]:
    """Run `jobs` in parallel on the server's own thread slots, so that a slow server delays only its own callers."""
    return start_fetches(jobs, client, deadline, max_thread_count)()


def start_fetches(
    jobs: Mapping[str, Callable[[], R]], client: FhirClient, deadline: Deadline, max_thread_count: int = _MAX_THREADS
) -> Callable[[], FetchResults[R]]:
    """Start `jobs` as `run_fetches` does, and return a function that waits for their results until `deadline`."""
    futures: dict[str, Future[R]] = {key: Future() for key in jobs}
    queue = deque(jobs)

    def run_queue() -> None:
        try:
            while True:
                try:
                    key = queue.popleft()
                except IndexError:
                    return
                try:
                    futures[key].set_result(jobs[key]())
                except Exception as error:
                    futures[key].set_exception(error)
        finally:
            client.thread_slots.release()

    for _ in range(min(len(jobs), max_thread_count)):
        if (
            not queue
            or deadline.remaining_seconds <= 0
            or not client.thread_slots.acquire(timeout=max(deadline.remaining_seconds, 0))
        ):
            break
        Thread(target=run_queue, daemon=True).start()

    def wait_for_results() -> FetchResults[R]:
        fetches: FetchResults[R] = FetchResults({}, {})
        try:
            for key, future in futures.items():
                try:
                    fetches.results[key] = future.result(max(deadline.remaining_seconds, 0))
                except FetchError as error:
                    fetches.errors[key] = error
                except TimeoutError:  # DNS lookup has no timeout.
                    fetches.errors[key] = build_timeout_error()
        finally:
            queue.clear()
        return fetches

    return wait_for_results


def map_in_threads(function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Iterator[R]:
    """Yield results in order. The first exception cancels the items that have not started."""
    with ThreadPool(thread_count) as pool:
        try:
            yield from _poll_results(pool.imap(function, items))
        except Exception:
            # Running calls must finish before the caller retries.
            pool.terminate()
            pool.join()
            raise


def _poll_results(results: "IMapIterator[R]") -> Iterator[R]:
    """Wait in short intervals, because a blocked wait misses a SIGINT that another thread receives."""
    while True:
        try:
            yield results.next(timeout=0.25)
        except multiprocessing.TimeoutError:
            continue
        except StopIteration:
            return
