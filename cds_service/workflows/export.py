"""Export a cohort from a FHIR server, with the resource types and credentials that the settings give."""

from collections.abc import Collection, Sequence
from datetime import date
from pathlib import Path

from cds_service.config.settings import Settings
from cds_service.config.site import load_site_config, resolve_site_config
from cds_service.errors import ServiceError
from cds_service.workflows.fhir_connection import connect_to_server
from cds_service.workflows.safe_output import escape_control_characters
from fhir_mapping.client.operation_outcomes import AccessRefusedError
from fhir_mapping.export.cohort_export import ExportMethod, ExportResult, export_cohort
from fhir_mapping.export.patient_export import get_input_name
from fhir_mapping.inputs import OPTIONAL_TYPES, build_queries, select_extra_types
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.progress import Progress


def export_from_server(
    url: str,
    out: Path,
    settings: Settings,
    *,
    today: date,
    model: str | None,
    group: str | None,
    patient_ids: Sequence[str],
    method: ExportMethod,
    answers: bool,
    notes: bool,
    restart: bool,
    workers: int,
    poll: float | None,
    trusted_urls: Sequence[str],
    progress: Progress,
    full_export_days: int | None = None,
) -> ExportResult:
    """With `full_export_days`, an earlier export is updated incrementally until its last full export is that old."""
    ehr = settings.find_ehr(url)
    site = load_site_config(settings, model, ehr)
    extra_types = select_extra_types(answers=answers, notes=notes)
    # One export serves both the current pack and the training of the next, which may read more types.
    types = list(dict.fromkeys((*resolve_site_config(settings, None, ehr).types, *site.types, *extra_types)))
    # Bulk Data does not read the Group, and one scope that is not granted can fail the whole token request.
    scopes = [*types, *(["Group"] if group is not None and method != "bulk" else [])]

    def report_retry(error: Exception, delay: float) -> None:
        progress(f"Retrying, because {escape_control_characters(str(error))}", 0, None)

    queries, mapper = build_queries(types, site.mapping), Mapper(site.mapping, types)
    best_effort_inputs = {get_input_name(query) for query in queries if query.is_best_effort}
    unread_types: set[str] = set()
    while True:
        read_scopes = [name for name in scopes if name not in unread_types]
        try:
            client = connect_to_server(url, settings, read_scopes, on_batch_retry=report_retry)
            return export_cohort(
                client.with_trusted_urls(trusted_urls), queries, mapper, out, today=today, group=group,
                patients=patient_ids, method=method, restart=restart and not unread_types, workers=workers, poll=poll,
                unread_types=unread_types, full_export_days=full_export_days, progress=progress,
            )  # fmt: skip
        except AccessRefusedError as error:
            refused_types = best_effort_inputs.intersection(error.types) - unread_types
            if not refused_types or set(error.types) - best_effort_inputs - set(extra_types):
                workaround = _suggest_workaround(error.types, site.pack.inputs if site.pack else ())
                raise ServiceError(f"{error}{workaround}") from None
            unread_types |= refused_types
            progress(f"Going on without {', '.join(sorted(refused_types))}, since the server refuses it", 0, None)


def _suggest_workaround(refused_types: Collection[str], required_types: Collection[str]) -> str:
    remedies = dict.fromkeys(OPTIONAL_TYPES, "list it under unavailable_types in the settings")
    remedies |= {"QuestionnaireResponse": "add --no-answers", "DocumentReference": "leave out --notes"}
    if any(name in required_types or name not in remedies for name in refused_types):
        return ""
    return "".join(f". If the server cannot give {name}, {remedies[name]}" for name in refused_types)


def read_patient_ids(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ServiceError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if ids := [line.strip().removeprefix("Patient/") for line in lines if line.strip()]:
        return ids
    raise ServiceError(f"{path} names no patients")
