"""The public Python API, listed in docs/python-api.md. Workflows are imported on first use."""

from collections.abc import Iterable
from datetime import date
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from cds_service.config.settings import Settings, load_settings
from cds_service.config.site import load_site_config
from cds_service.errors import ServiceError
from cds_service.workflows.arguments import convert_arguments
from cds_service.workflows.cohorts import assess_cohort, read_assessable_cohort
from cds_service.workflows.frames import AssessmentList
from fhir_mapping.clinical.timeline import Cohort, InMemoryCohort
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.documents import read_document
from fhir_mapping.parsing.withheld import describe_failure
from models.assessment.results import Assessment
from models.errors import ModelError

if TYPE_CHECKING:
    from cds_service.workflows.check.findings import check_files
    from cds_service.workflows.evaluate import evaluate_files
    from cds_service.workflows.features import load_features
    from cds_service.workflows.monitor import monitor_files
    from cds_service.workflows.pool import pool_directories
    from cds_service.workflows.rank.job import rank_files
    from cds_service.workflows.refresh import refresh_ehr
    from cds_service.workflows.study import study_files
    from cds_service.workflows.table_import import import_tables
    from cds_service.workflows.train import train_pack
    from models.study.options import Options

__all__ = [
    "Assessment", "AssessmentList", "Assessor", "ModelError", "Options", "ServiceError", "SourceError", "check_files",
    "evaluate_files", "import_tables", "load_features", "load_settings", "monitor_files", "pool_directories",
    "rank_files", "refresh_ehr", "study_files", "train_pack",
]  # fmt: skip

_LAZY_IMPORTS = {
    "import_tables": "cds_service.workflows.table_import",
    "check_files": "cds_service.workflows.check.findings",
    "rank_files": "cds_service.workflows.rank.job",
    "refresh_ehr": "cds_service.workflows.refresh",
    "monitor_files": "cds_service.workflows.monitor",
    "pool_directories": "cds_service.workflows.pool",
    "load_features": "cds_service.workflows.features",
    "train_pack": "cds_service.workflows.train",
    "evaluate_files": "cds_service.workflows.evaluate",
    "study_files": "cds_service.workflows.study",
    "Options": "models.study.options",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(_LAZY_IMPORTS[name]), name)
    # Cached, so that each access gives the same object.
    return globals().setdefault(name, value if isinstance(value, type) else convert_arguments(value))


class Assessor:
    """A loaded model and site mapping. Instances are reusable and thread-safe."""

    def __init__(self, model: Path | str | None = None, settings: Settings | None = None) -> None:
        settings = settings or load_settings(None)
        self._site, self._options = load_site_config(settings, model), settings.assessment_options

    @convert_arguments
    def bundle(self, bundle: dict[str, Any] | bytes | str, as_of: date) -> AssessmentList:
        """Return one assessment per Patient in a Bundle (a dict or JSON text), in order of id."""
        text = bundle.encode() if isinstance(bundle, str) else bundle
        document = read_document(text if isinstance(text, bytes) else _encoder.encode(text))
        if document.next_url:
            raise SourceError("the Bundle is one page of a search; join all its pages first")
        if failure := describe_failure(document.issues, self._site.mapper.types, self._site.mapping.accepted_withheld):
            raise SourceError(f"the Bundle holds a server's error, so records may be missing ({failure})")
        timelines = self._site.mapper.build_timelines(document.resources, as_of)
        if not timelines:
            raise SourceError("the Bundle holds no Patient")
        return self._assess_cohort(InMemoryCohort(timelines), as_of)

    @convert_arguments
    def files(self, paths: Iterable[Path | str], as_of: date) -> AssessmentList:
        """Return one assessment per Patient, in order of id. Each holds its chart; `rank_files` uses less memory."""
        with read_assessable_cohort(paths, self._site, as_of=as_of) as cohort:
            return self._assess_cohort(cohort, as_of)

    def _assess_cohort(self, cohort: Cohort, as_of: date) -> AssessmentList:
        return AssessmentList(assess_cohort(cohort, as_of, self._site.pack, lambda item: item, options=self._options))


# fhir.resources gives numbers as Decimal.
_encoder = msgspec.json.Encoder(decimal_format="number")
