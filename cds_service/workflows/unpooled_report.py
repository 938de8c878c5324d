"""Write the unpooled copy of a validation report, for internal review."""

from pathlib import Path
from typing import TYPE_CHECKING

from cds_service.errors import ServiceError
from cds_service.output_paths import write_file_atomically
from models.inference.pack import Pack

if TYPE_CHECKING:
    from models.validation.report import ValidationReport


def require_unpooled_path(path: Path | None, output_directory: Path) -> None:
    """The copy must stay out of `output_directory`, which sites send to each other."""
    if path and path.resolve().is_relative_to(output_directory.resolve()):
        raise ServiceError(f"--unpooled-report {path} is inside --out, which is made to be shared; name another file")
    if path and path.exists():
        raise ServiceError(f"--unpooled-report {path} already exists; name a new file, or remove it")


def write_unpooled_report(path: Path | None, report: "ValidationReport", pack: Pack) -> None:
    if path:
        with write_file_atomically(path) as temp_path:
            temp_path.touch(mode=0o600)
            temp_path.write_text(report.render_unpooled_page(pack.manifest), encoding="utf-8")
