"""Import warehouse tables with a site's settings."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path
from zoneinfo import ZoneInfo

from cds_service.config.settings import Settings
from fhir_mapping.progress import Progress, ignore_progress
from fhir_mapping.tables.importer import ImportResult, convert_tables


def import_tables(
    paths: Iterable[Path | str], out: Path, settings: Settings, *, today: date, progress: Progress = ignore_progress
) -> ImportResult:
    """Convert the tables in `paths` to NDJSON in `out`, which is a new directory or an earlier import."""
    zone = ZoneInfo(settings.mapping.time_zone) if settings.mapping.time_zone else None
    return convert_tables(map(Path, paths), out, settings.tables, today=today, zone=zone, progress=progress)
