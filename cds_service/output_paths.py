"""Validation of the output paths that users name, before they are written atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cds_service.errors import ServiceError
from fhir_mapping.atomic_writes import write_atomically


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` unless the block raises."""
    if path.is_dir():
        raise ServiceError(f"{path} is a directory; name a file")
    with write_atomically(_create_parent(path)) as temp_path:
        yield temp_path


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory that becomes `path` unless the block raises. `path` must be absent or empty."""
    require_new_directory(path)
    with write_atomically(_create_parent(path)) as temp_path:
        temp_path.mkdir()
        yield temp_path


def require_new_directory(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ServiceError(f"{path} already exists and is not an empty directory; name a new one, or remove it")


def _create_parent(path: Path) -> Path:
    path = path.resolve()
    if path.parent.is_file():
        raise ServiceError(f"{path.parent} is a file, not a directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
