"""Owner-only temporary directories. A lock file marks one as in use, so that a later run removes it after SIGKILL."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fhir_mapping.signals import defer_signals

_PREFIX = "t1d-cds-temp-"
_RANDOM_BYTE_COUNT = 8
_NAME_PATTERN = _PREFIX + "[0-9a-f]" * 2 * _RANDOM_BYTE_COUNT
_LOCK_NAME = ".lock"


@contextmanager
def create_temp_directory(parent: Path | str | None = None, *, hidden: bool = False) -> Iterator[Path]:
    """Yield an empty directory under `parent` (default: TMPDIR), and remove it on exit.

    Forked workers inherit the lock and unwind the same stack, so the last process to exit removes it.
    """
    parent = Path(parent or tempfile.gettempdir()).absolute()
    remove_abandoned_directories(parent)
    locks = ExitStack()
    try:
        with defer_signals():
            root = _create_locked_directory(parent, "." * hidden + _PREFIX, locks)
        (directory := root / "files").mkdir()
        yield directory
    finally:
        with defer_signals():
            locks.close()
            remove_abandoned_directories(parent)


def remove_abandoned_directories(parent: Path | str | None = None) -> None:
    """Remove the temporary directories under `parent` (default: TMPDIR) whose lock no process holds."""
    with suppress(OSError):  # no usable TMPDIR
        parent = Path(parent or tempfile.gettempdir())
        for root in (*parent.glob(_NAME_PATTERN), *parent.glob(f".{_NAME_PATTERN}")):
            with suppress(OSError):  # locked, another user's, or removed concurrently
                if not root.is_symlink():
                    _remove_if_unlocked(root)


def _create_locked_directory(parent: Path, prefix: str, locks: ExitStack) -> Path:
    while True:
        root = parent / f"{prefix}{secrets.token_hex(_RANDOM_BYTE_COUNT)}"
        root.mkdir(mode=0o700)
        # Until it is locked, a concurrent sweep can remove the directory; then retry with a new name.
        with suppress(FileNotFoundError, BlockingIOError):
            locks.enter_context(_acquire_lock(root))
            if (root / _LOCK_NAME).exists():
                return root


if sys.platform == "win32":

    @contextmanager
    def _acquire_lock(root: Path) -> Iterator[None]:
        with (root / _LOCK_NAME).open("wb"):
            yield

    def _remove_if_unlocked(root: Path) -> None:
        (root / _LOCK_NAME).unlink()  # fails while a process has it open
        shutil.rmtree(root)

else:
    import fcntl

    @contextmanager
    def _acquire_lock(root: Path) -> Iterator[None]:
        # NFS shares a lock between hosts only on a regular file that is open for writing.
        descriptor = os.open(root / _LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)  # LOCK_UN would also release it for forked workers

    def _remove_if_unlocked(root: Path) -> None:
        with _acquire_lock(root):
            shutil.rmtree(root, ignore_errors=True)
        root.rmdir()  # NFS keeps an unlinked file until it is closed
