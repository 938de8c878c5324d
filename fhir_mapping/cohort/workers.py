"""Worker pools for cohort processing: local processes or a Dask cluster."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from fhir_mapping.errors import SourceError
from fhir_mapping.signals import defer_signals

if TYPE_CHECKING:
    import loky

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class WorkerPool:
    executor: Executor
    count: int

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Yield results in completion order. At most two tasks per worker are pending, to bound memory."""
        pending_tasks = iter(tasks)
        running: set[Future[R]] = set()
        try:
            while True:
                running |= {
                    self.executor.submit(function, task)
                    for task in islice(pending_tasks, 2 * self.count - len(running))
                }
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        except BrokenExecutor:
            raise SourceError("a worker process died, perhaps for lack of memory") from None


@contextmanager
def start_workers(scheduler: str | None = None) -> Iterator[WorkerPool]:
    if scheduler:
        from distributed import Client

        try:
            client = Client(scheduler, timeout=10, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise SourceError(f"no Dask scheduler answers at {scheduler} ({error})") from None
        with client:
            thread_count = sum(client.nthreads().values())  # type: ignore[no-untyped-call]
            if not thread_count:
                raise SourceError(f"the Dask cluster at {scheduler} has no workers")
            yield WorkerPool(client.get_executor(pure=False), thread_count)  # type: ignore[no-untyped-call]
        return
    # Unlike the standard library's pool, loky neither forks a threaded process nor runs the caller's script again.
    import loky

    count = loky.cpu_count()
    env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ExitStack() as stack:
        # Child processes inherit termination signals blocked, so only this process reacts to Ctrl-C or a hangup.
        with defer_signals():
            executor = loky.ProcessPoolExecutor(count, initializer=_initialize_worker, initargs=(os.getpid(),), env=env)
            stack.callback(_kill_workers, executor)
        # Starting loky's resource tracker, above, unblocks them. The workers start at the first task.
        with defer_signals():
            executor.submit(int)
        yield WorkerPool(executor, count)


def _kill_workers(executor: "loky.ProcessPoolExecutor") -> None:
    # An interrupted shutdown leaves workers running, and the interpreter then waits for them at exit.
    with defer_signals():
        executor.shutdown(kill_workers=True)


def _initialize_worker(parent_pid: int) -> None:
    """Make the worker exit if its parent is killed."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    gc.set_threshold(200_000)  # records form no cycles, and the default threshold costs a third of the run time
    threading.Thread(target=exit_with_parent, daemon=True).start()
