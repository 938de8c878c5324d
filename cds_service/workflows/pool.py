"""Pool several sites' statistics into one model pack. It needs the 'train' extra."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.output_paths import write_directory_atomically
from models.inference.manifest import ALERT_SHARE
from models.pooling.pooled_pack import PoolResult, pool_sites
from models.pooling.report import write_pool_report
from models.pooling.statistics_file import read_statistics


def pool_directories(
    directories: Iterable[Path | str], out: Path, settings: Settings | None = None, *, alert_share: float = ALERT_SHARE
) -> PoolResult:
    """Write the pooled pack and its report to the new directory `out` atomically.

    Each of `directories` is the output of `train`, whether or not it holds a model, or of an earlier `pool`.
    """
    if not 0 < alert_share < 1:
        raise ServiceError(f"alert_share must lie between 0 and 1, found {alert_share}")
    paths = [Path(directory) for directory in directories]
    names = [path.resolve().name for path in paths]
    sites = [
        replace(site, name=site.name or (name if names.count(name) == 1 else str(path)))
        for path, name in zip(paths, names, strict=True)
        for site in read_statistics(path)
    ]
    with write_directory_atomically(out) as temp_directory:
        result = pool_sites(sites, temp_directory, alert_share=alert_share)
        write_pool_report(result, temp_directory, (settings or Settings()).model_facts.model_dump(exclude_none=True))
    return result
