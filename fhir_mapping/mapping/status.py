"""Resource statuses that decide whether a record counts."""

import re

from fhir_mapping.caching import cache_by_size
from fhir_mapping.terminology.lookup import decode_concept

ERROR = "entered-in-error"
MODIFIER_EXTENSION_REASON = "it has a modifierExtension, which may change its meaning"

IGNORED_STATUSES = {
    "Observation": {ERROR, "cancelled", "registered"},
    "Encounter": {ERROR, "cancelled", "planned"},
    "Condition": {ERROR, "refuted"},
    "Coverage": {ERROR, "draft"},
    "MedicationRequest": {ERROR, "cancelled", "draft"},
    "Procedure": {ERROR, "not-done", "preparation"},
    "Device": {ERROR},
    "QuestionnaireResponse": {ERROR},
    "DocumentReference": {ERROR, "superseded"},
}
RESULT_STATUSES = {"final", "amended", "corrected", "preliminary", "unknown", None}
FINISHED_STATUSES = {"finished", "completed", "discharged"}  # the last two are R5's
ATTENDED_STATUSES = {*FINISHED_STATUSES, "arrived", "triaged", "in-progress", "onleave", None}

# Other code systems, such as SNOMED CT, are read by their display. 415684004 is SNOMED CT's "Suspected".
_VERIFICATION_NAMES = {
    "refuted": re.compile(r"ruled out|excluded|not present|known absent"),
    "unconfirmed": re.compile(
        r"^415684004$|suspect|probabl|possibl|provisional|presum|uncertain|not confirmed|rule out|working"
    ),
}


@cache_by_size
def get_verification_status(raw: bytes) -> str | None:
    """Return the verification status that prevents a Condition from counting, or None."""
    status = decode_concept(raw)
    words = {word.strip().lower() for word in status.get_codes() | set(status.get_names())}
    if "confirmed" not in words:
        words |= {name for name, pattern in _VERIFICATION_NAMES.items() if any(map(pattern.search, words))}
    return min(
        words & IGNORED_STATUSES["Condition"] or words & {"provisional", "unconfirmed", "differential"}, default=None
    )
