"""Atomic replacement of a file or directory, so that a reader never sees a partial write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fhir_mapping.temp_directory import create_temp_directory


@contextmanager
def write_atomically(path: Path, temp_parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory. It replaces `path` unless the block raises.

    `temp_parent` (default: the parent of `path`) must be on the same file system as `path`.
    """
    with create_temp_directory(temp_parent or path.parent, hidden=True) as directory:
        temp_path = directory / path.name
        yield temp_path
        sync_to_disk(temp_path)
        temp_path.replace(path)


def sync_to_disk(path: Path) -> None:
    """Flush a file's content or a directory's entries."""
    if os.name == "posix":  # Windows cannot flush a directory or a read-only descriptor.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
