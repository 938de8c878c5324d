"""Run independent fits concurrently.

Threads share the training rows and the imported libraries, which take over 1 GB for a large clinic. NumPy, SciPy,
XGBoost and torch release the GIL for most of a fit.
"""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

# Each thread holds one fit's working arrays, and more threads would mostly wait for the GIL.
_THREAD_COUNT = 2
# With more rows, about 9,000 children, a second fit's arrays would bring training over 2 GB.
_MAX_CONCURRENT_ROW_COUNT = 150_000


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread, which is faster for these small matrices. Also usable as a decorator."""
    with threadpool_limits(1, "blas"):
        yield


@contextmanager
def start_threads(row_count: int) -> Iterator[Executor]:
    """Yield a thread pool for fits to `row_count` rows. On exit, as by Ctrl-C, waiting tasks are cancelled."""
    executor = ThreadPoolExecutor(_THREAD_COUNT if row_count <= _MAX_CONCURRENT_ROW_COUNT else 1)
    with limit_blas_threads():
        try:
            yield executor
        finally:
            executor.shutdown(cancel_futures=True)
