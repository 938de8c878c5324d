"""The note for a child who is a priority among those with no DKA after onset."""

from cds_service.config.settings import EhrConfig, Settings
from cds_service.store import Store
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from models import formatting
from models.assessment.display import describe_model_priority
from models.assessment.results import Assessment


def describe_first_admission_priority(
    assessment: Assessment, ehr: EhrConfig | None, settings: Settings, store: Store
) -> str | None:
    """Use the latest saved run if it ranks the patient, and else the model's own cut-off."""
    snapshot = assessment.snapshot
    # The chart may show an admission that the saved run did not.
    if assessment.status != "assessed" or snapshot.dka_episodes or snapshot.possible_dka:
        return None
    saved = store.runs.get_latest_row(ehr.fhir_server, assessment.patient, RunMetadata, OutreachRow) if ehr else None
    if saved and (rank := saved[1].first_admission_rank):
        metadata = saved[0]
        if rank > settings.outreach.first_admission_capacity:
            return None
        list_date = formatting.format_date(metadata.as_of, assessment.as_of)
        simulated = ", simulated model" if metadata.simulated and not assessment.simulated else ""
        return f"number {rank} among the clinic's children with no DKA after onset (list of {list_date}{simulated})"
    return describe_model_priority(assessment)
