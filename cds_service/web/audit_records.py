"""Build the audit record of an assessment, for both cards and SMART app pages."""

from datetime import datetime

from cds_service.store import AuditRecord
from models.assessment.results import Assessment


def build_audit_record(
    assessment: Assessment, *, at: datetime, ehr: str, service: str, user: str, level: str | None
) -> AuditRecord:
    dka, episodes = assessment.dka, assessment.snapshot.dka_episodes
    is_eligible = assessment.status != "not_eligible"
    return AuditRecord(
        at=at,
        ehr=ehr,
        service=service,
        patient=assessment.patient,
        user=user,
        status=assessment.status,
        model=assessment.model.id if assessment.model else None,
        simulated=assessment.simulated,
        level=level,
        risk=dka.risk if dka else None,
        # Most opened charts belong to ineligible patients, whose clinical data must not be stored.
        last_episode=episodes[-1].event_date if episodes and is_eligible else None,
        merged_ids=assessment.snapshot.demographics.merged_ids if is_eligible else (),
        inputs=dka.features if dka else None,
        result=assessment.to_json() if is_eligible else {"status": assessment.status, "reason": assessment.reason},
    )
