"""Serialize an assessment as a FHIR RiskAssessment."""

import json
import uuid
from datetime import datetime, timedelta

from fhir.resources.R4B.riskassessment import RiskAssessment

from fhir_mapping.clinical.facts import Episode, Onset
from fhir_mapping.mapping.patients import SIMULATED_TAG
from models import formatting
from models.assessment.drivers import Driver
from models.assessment.results import Assessment, DkaRisk
from models.inference.manifest import PackManifest

IDENTIFIER_SYSTEM = "urn:ietf:rfc:3986"

_NAMESPACE = uuid.UUID("5b0f6d0e-7c57-4a0c-9d3c-1f4e0c2d8a61")
_OUTCOME = "Admission with diabetic ketoacidosis"
_TIER_CODES = {"low": "low", "medium": "moderate", "high": "high"}


def build_identifier(assessment: Assessment, fhir_server: str) -> str:
    """Return a deterministic UUID URN of the server, patient, date, model, result and source records."""
    dka, model = _require_model_result(assessment)
    components = [fhir_server, assessment.patient, str(assessment.as_of), model.id, _to_percentage(dka.risk), dka.tier]
    if dka.risk_upper is not None:
        components.append(_to_percentage(dka.risk_upper))
    return uuid.uuid5(_NAMESPACE, json.dumps([*components, _list_basis_references(assessment)])).urn


def build_risk_assessment(assessment: Assessment, fhir_server: str, user: str, now: datetime) -> bytes:
    dka, model = _require_model_result(assessment)
    trained_on = "simulated children; not for clinical use" if model.simulated else "this site's records"
    resource = {
        "meta": {"tag": [{"system": SIMULATED_TAG[0], "code": SIMULATED_TAG[1]}]} if model.simulated else None,
        "identifier": [{"system": IDENTIFIER_SYSTEM, "value": build_identifier(assessment, fhir_server)}],
        "status": "final",
        "method": {"text": f"t1d-cds gradient-boosted trees, model {model.id}, trained on {trained_on}"},
        "code": {"text": f"Risk of admission with diabetic ketoacidosis within {dka.horizon_days} days"},
        "subject": {"reference": f"Patient/{assessment.patient}"},
        "occurrenceDateTime": now.replace(microsecond=0),
        "performer": {"reference": user},
        "basis": [{"reference": source} for source in _list_basis_references(assessment)] or None,
        "prediction": _build_predictions(assessment, dka),
        "note": [{"text": text} for text in _build_notes(assessment, dka)],
    }
    return RiskAssessment.model_validate(resource).model_dump_json().encode()


def _require_model_result(assessment: Assessment) -> tuple[DkaRisk, PackManifest]:
    if assessment.supplied or not (assessment.dka and assessment.model):
        raise ValueError("only a model's result from the recorded chart can be saved")
    return assessment.dka, assessment.model


def _to_percentage(risk: float) -> float:
    """R4 says of `probability[x]` that "decimal values are expressed as percentages"."""
    return round(100 * risk, 2)


def _build_predictions(assessment: Assessment, dka: DkaRisk) -> list[dict[str, object]]:
    """Return the prediction of `dka.risk`, then that of `dka.risk_upper` if there is a possible DKA."""
    tier = {"system": "http://terminology.hl7.org/CodeSystem/risk-probability", "code": _TIER_CODES[dka.tier]}
    positive_drivers = [driver.phrase for driver in dka.drivers if driver.found and driver.shap > 0][:3]
    prediction: dict[str, object] = {
        "outcome": {"text": _OUTCOME},
        "probabilityDecimal": _to_percentage(dka.risk),
        "qualitativeRisk": None if dka.tier_at_odds else {"coding": [tier], "text": f"“{dka.tier_name}” tier"},
        "whenPeriod": {"start": assessment.as_of, "end": assessment.as_of + timedelta(days=dka.horizon_days)},
        "rationale": f"Associated with a higher risk: {'; '.join(positive_drivers)}" if positive_drivers else None,
    }
    if dka.risk_upper is None:
        return [prediction]
    possible = formatting.describe_possible_dka(assessment.snapshot)
    upper_prediction = {
        "outcome": {"text": f"{_OUTCOME}, counting {possible}"},
        "probabilityDecimal": _to_percentage(dka.risk_upper),
        "whenPeriod": prediction["whenPeriod"],
        "rationale": formatting.describe_upper_risk(dka.risk_upper, assessment.snapshot),
    }
    return [prediction | {"outcome": {"text": f"{_OUTCOME}, not counting {possible}"}}, upper_prediction]


def _build_notes(assessment: Assessment, dka: DkaRisk) -> list[str]:
    risk = f"Risk {formatting.format_risk(dka.risk)} in {dka.horizon_days} days"
    if dka.risk_upper is not None:
        risk += f"; {formatting.describe_upper_risk(dka.risk_upper, assessment.snapshot)}"
    notes = [f"{risk}. The probability is given as a percentage."]
    notes.append(f"95% interval: {formatting.format_risk_interval(dka.risk_interval)}.")
    if dka.lstm_risk is not None:
        notes.append(f"Second opinion, from a sequence model: {formatting.format_risk(dka.lstm_risk)}.")
    if assessment.missing:
        notes.append(f"Not found: {', '.join(assessment.missing)}.")
    if assessment.flags:
        notes.append(f"Take care: {'; '.join(assessment.flags)}.")
    return notes


def _list_basis_references(assessment: Assessment) -> list[str]:
    snapshot, (dka, _) = assessment.snapshot, _require_model_result(assessment)
    episodes = [*snapshot.dka_episodes, *snapshot.possible_dka]
    cited: list[Onset | Episode | Driver] = [*filter(None, [snapshot.onset]), *episodes, *dka.drivers]
    return sorted({snapshot.hba1c[-1].source, *(source for item in cited for source in item.sources)})
