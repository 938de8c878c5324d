"""The draft resources that a card suggests. The EHR creates one only if the clinician accepts it."""

from functools import cache
from typing import Any

from fhir.resources.R4B.servicerequest import ServiceRequest
from fhir.resources.R4B.task import Task

from cds_service.config.suggestions import (
    OutreachSuggestionSettings,
    SuggestionCoding,
    SuggestionSettings,
    SuggestionsSection,
)
from cds_service.web.hooks.cards import CardSuggestion, SuggestionKind
from models.assessment.results import Assessment

#: The `code.text` of the suggested resources, by which they are recognized in the EHR.
OUTREACH_CODE_TEXT, HBA1C_CODE_TEXT = "Diabetes team outreach", "HbA1c"
#: The label of the HbA1c suggestion if the EHR's orders could not be read.
UNVERIFIED_HBA1C_LABEL = "Order an HbA1c, unless one is already ordered"

_LABELS: dict[SuggestionKind, str] = {"outreach": "Ask the diabetes team for outreach", "hba1c": "Order an HbA1c"}
_RECENT_DKA_DAYS = 365
_PLACEHOLDER_SUBJECT = {"reference": "Patient/none"}
_DRAFT_PROPOSAL = {"status": "draft", "intent": "proposal"}
_HBA1C_CODE = SuggestionCoding(
    system="http://loinc.org", code="4548-4", display="Hemoglobin A1c/Hemoglobin.total in Blood"
)
_OUTREACH_INSTRUCTION = "Contact the family to review diabetes care and sick-day plans."


def build_suggestions(
    assessment: Assessment,
    user_id: str,
    settings: SuggestionsSection,
    hba1c_overdue_days: int,
    *,
    is_first_admission_priority: bool,
) -> list[CardSuggestion]:
    if assessment.status == "in_hospital":
        return []
    templates: dict[SuggestionKind, dict[str, Any]] = {}
    if settings.outreach.enabled and (reason := _get_outreach_reason(assessment, is_first_admission_priority)):
        templates["outreach"] = _build_outreach_request(settings.outreach, reason)
    hba1c = assessment.snapshot.hba1c
    if settings.hba1c.enabled and (not hba1c or (assessment.as_of - hba1c[-1].event_date).days > hba1c_overdue_days):
        templates["hba1c"] = _build_hba1c_order(settings.hba1c)
    # After a merge this is the surviving id, whichever id the call named.
    patient = {"reference": f"Patient/{assessment.patient}"}
    authorship = {"requester": {"reference": user_id}, "authoredOn": assessment.as_of.isoformat()}
    return [
        CardSuggestion(
            kind,
            _LABELS[kind],
            template | authorship | {"for" if template["resourceType"] == "Task" else "subject": patient},
        )
        for kind, template in templates.items()
    ]


def validate_templates(settings: SuggestionsSection) -> None:
    """Call at start-up: fhir.resources builds its validators on first use, which is slow."""
    _build_outreach_request(settings.outreach, "start-up")
    _build_hba1c_order(settings.hba1c)


def _get_outreach_reason(assessment: Assessment, is_first_admission_priority: bool) -> str | None:
    simulated = ", by a model trained on simulated children (not for clinical use)" if assessment.simulated else ""
    if assessment.dka and assessment.dka.may_reach_threshold:
        condition = "" if assessment.dka.above_threshold else " if the possible DKA on record was an admission"
        return f"Raised risk of admission for DKA{condition}{simulated}"
    episodes = assessment.snapshot.dka_episodes
    if episodes and (assessment.as_of - episodes[-1].event_date).days <= _RECENT_DKA_DAYS:
        return "Admitted for DKA within the past year"
    return f"High priority among children with no DKA after onset{simulated}" if is_first_admission_priority else None


# Each template is built and validated once; a call adds only the patient, the requester and the date.
@cache
def _build_outreach_request(settings: OutreachSuggestionSettings, reason: str) -> dict[str, Any]:
    code = _build_concept(settings.codes, OUTREACH_CODE_TEXT)
    if settings.resource_type == "ServiceRequest":
        return _build_service_request(code, reason, settings.owner, note=[{"text": _OUTREACH_INSTRUCTION}])
    task = _DRAFT_PROPOSAL | {
        "code": code,
        "description": _OUTREACH_INSTRUCTION,
        "performerType": [{"text": "Diabetes team"}],
        "reasonCode": {"text": reason},
        "owner": {"reference": settings.owner} if settings.owner else None,
    }
    return dict(Task.model_validate(task).model_dump(mode="json"))


@cache
def _build_hba1c_order(settings: SuggestionSettings) -> dict[str, Any]:
    code = _build_concept(settings.codes or (_HBA1C_CODE,), HBA1C_CODE_TEXT)
    return _build_service_request(code, "Type 1 diabetes with no recent HbA1c", settings.owner)


def _build_service_request(code: dict[str, Any], reason: str, owner: str | None, **elements: Any) -> dict[str, Any]:
    request = _DRAFT_PROPOSAL | {
        "code": code,
        "reasonCode": [{"text": reason}],
        "subject": _PLACEHOLDER_SUBJECT,
        "performer": [{"reference": owner}] if owner else None,
    }
    return dict(ServiceRequest.model_validate(request | elements).model_dump(mode="json"))


def _build_concept(codes: tuple[SuggestionCoding, ...], text: str) -> dict[str, Any]:
    return {"coding": [code.model_dump(exclude_none=True) for code in codes] or None, "text": text}
