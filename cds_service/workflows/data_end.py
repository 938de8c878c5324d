"""The last date on which an export's records are complete."""

from datetime import date

from cds_service.errors import ServiceError
from fhir_mapping.clinical.timeline import Cohort
from models.training.sample_size import GRACE_DAYS, find_data_end


def resolve_data_end(cohort: Cohort, today: date, end: date | None) -> date:
    """Return `end` after checking it against the records, or the detected data end if `end` is None."""
    if end and end > today:
        raise ServiceError(
            f"the records cannot be whole up to {end}, which has not come yet; give an earlier --data-end"
        )
    detected_end = find_data_end(cohort, end or today)
    if end and (end - detected_end).days > GRACE_DAYS:
        raise ServiceError(
            f"the records end on {detected_end}, so the time up to {end} would pass as free of DKA; omit --data-end"
        )
    return end or detected_end
