"""Collect what a validation report needs from the settings, the database and the source files."""

import logging
from collections.abc import Collection, Sequence
from contextlib import closing
from datetime import date
from pathlib import Path

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.store.database import Database, get_sqlite_path
from cds_service.store.outreach import OutreachLog, apply_corrections
from cds_service.store.upgrade import check_format
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.code_names import CodeNameReader
from models.features.catalogue import label_features
from models.validation.codes import CODE_KINDS
from models.validation.context import ReportContext

_log = logging.getLogger(__name__)


def build_report_context(paths: Sequence[Path | str], settings: Settings, mapper: Mapper) -> ReportContext:
    reader = CodeNameReader(paths, mapper.terms)

    def find_code_names(tokens: Collection[str]) -> dict[str, str]:
        parts = {token: token.split("|") for token in tokens}
        codes = {token: "|".join(fields[1:3]) for token, fields in parts.items() if fields[0] in CODE_KINDS}
        names = reader.find_names(codes.values())
        return {token: names[code] for token, code in codes.items() if code in names}

    return ReportContext(
        features=label_features(mapper.site.features),
        subgroups=mapper.site.subgroups,
        model_facts=settings.model_facts.model_dump(exclude_none=True),
        contact_dates=_read_contact_dates(settings),
        find_code_names=find_code_names,
    )


def _read_contact_dates(settings: Settings) -> list[date]:
    """Return the dates of contact attempts and accepted outreach suggestions. The database is never migrated.

    An analyst's machine may have no access to it. The report then says that outreach may have been running.
    """
    try:
        if (path := get_sqlite_path(settings.database_url)) and not path.exists():
            return []
        with closing(Database(settings.database_url, create=False)) as database:
            check_format(database)
            events = apply_corrections(OutreachLog(database).list_events())
    except ServiceError:
        _log.warning("outreach contacts were not read: the database is unreachable, or not yet in this format")
        return []
    return [event.event_date for event in events if event.kind in ("attempt", "request")]
