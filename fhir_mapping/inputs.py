"""The resource types and queries that are read, declared once for prefetch, search, export and training."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from urllib.parse import quote

from fhir_mapping.clinical.facts import CGM_CONCEPTS
from fhir_mapping.terminology.site import SiteMapping
from fhir_mapping.terminology.tables import OBSERVATIONS, SYSTEM_URIS

#: Without these there is no assessment.
REQUIRED_TYPES = ("Patient", "Observation", "Encounter", "Condition")
#: Read unless the site says that it cannot grant them.
OPTIONAL_TYPES = ("Coverage", "MedicationRequest", "Procedure", "Device", "Appointment")
#: Optional types that need no setting: if the server refuses one, the result lists it as unread.
BEST_EFFORT_TYPES = ("Appointment",)
#: Read only for a pack that was trained with them.
EXTRA_TYPES = ("QuestionnaireResponse", "DocumentReference")
DEFAULT_TYPES = REQUIRED_TYPES + OPTIONAL_TYPES
ALL_TYPES = DEFAULT_TYPES + EXTRA_TYPES

# Epic refuses an Observation search that names neither a category nor a code.
OBSERVATION_CATEGORIES = {
    "labs": "laboratory",
    "vitals": "vital-signs",
    "social": "social-history",
    "surveys": "survey",
}

#: The prefetch keys of the searches by code for CGM summaries, and for a site's features and subgroups.
CGM_KEY, LOCAL_KEY = "cgm", "local"
_CGM_PANELS = ("107931-8", "106793-3")

_PREFETCH_KEYS = {
    "Encounter": "encounters",
    "Condition": "conditions",
    "Coverage": "coverage",
    "MedicationRequest": "medications",
    "Procedure": "procedures",
    "Device": "devices",
    "Appointment": "appointments",
    "QuestionnaireResponse": "answers",
    "DocumentReference": "notes",
}
# Oracle Health refuses an Appointment search with no date, and a date with no time.
_FILTERS = {"Appointment": "date=ge2000-01-01T00:00:00.000Z"}


@dataclass(frozen=True, slots=True)
class Query:
    key: str  # the prefetch key
    resource_type: str
    filter: str = ""  # an additional search parameter, already escaped
    #: The names of the model's time-series inputs. Sensor readings outside them may be sampled; None forbids sampling.
    model_inputs: frozenset[str] | None = None
    is_best_effort: bool = False  # the chart is complete without it

    def build_url(self, patient: str) -> str:
        """Return the URL relative to the FHIR base. `patient` is an escaped id or a prefetch token."""
        if self.resource_type == "Patient":
            return f"Patient/{patient}"
        return f"{self.resource_type}?patient={patient}" + (f"&{self.filter}" if self.filter else "")


def select_extra_types(*, answers: bool, notes: bool) -> list[str]:
    return [
        name for name, is_selected in (("QuestionnaireResponse", answers), ("DocumentReference", notes)) if is_selected
    ]


def add_referenced_types(types: Collection[str]) -> list[str]:
    """Return `types`, with Medication if they include MedicationRequest, which may reference it."""
    return [*types, "Medication"] if "MedicationRequest" in types else list(types)


def build_queries(types: Collection[str], site: SiteMapping, model_inputs: frozenset[str] | None = None) -> list[Query]:
    """Return the read and the searches that fetch one patient's resources of `types`."""
    if site.observation_codes:
        observations = [_build_code_query("observations", site.observation_codes)]
    else:
        observations = [Query(key, "Observation", f"category={name}") for key, name in OBSERVATION_CATEGORIES.items()]
        hba1c_scales = [name for name in OBSERVATIONS.rows if name.startswith("hba1c")]
        # A category is optional in FHIR, and a missed HbA1c would give a plausible wrong number.
        observations.append(_build_code_query("hba1c", _list_tokens(site, hba1c_scales)))
        observations.append(
            replace(_build_code_query(CGM_KEY, _list_tokens(site, CGM_CONCEPTS, _CGM_PANELS)), is_best_effort=True)
        )
    if local_tokens := [token for item in (*site.features, *site.subgroups) for token in item.codes]:
        observations.append(_build_code_query(LOCAL_KEY, list(dict.fromkeys(local_tokens))))
    observations = [replace(query, model_inputs=model_inputs) for query in observations]
    others = [
        Query(key, name, _FILTERS.get(name, ""), is_best_effort=name in BEST_EFFORT_TYPES)
        for name, key in _PREFETCH_KEYS.items()
        if name in types
    ]
    return [Query("patient", "Patient"), *observations, *others]


def escape_tokens(tokens: Collection[str]) -> str:
    """Return `tokens` as the value of one search parameter."""
    # In a search, a backslash keeps a comma or a dollar sign inside its code.
    return ",".join(quote(re.sub(r"([\\,$])", r"\\\1", token), safe=":/|") for token in tokens)


def _build_code_query(key: str, tokens: Collection[str]) -> Query:
    return Query(key, "Observation", f"code={escape_tokens(tokens)}")


def _list_tokens(site: SiteMapping, concepts: Collection[str], panel_codes: Collection[str] = ()) -> list[str]:
    names = [name for name in OBSERVATIONS.rows if name in concepts]
    codes = [*panel_codes, *(code for name in names for code in OBSERVATIONS.rows[name]["loinc"].split())]
    loinc = [f"{SYSTEM_URIS['loinc'][0]}|{code}" for code in codes]
    return [*loinc, *(token for name in names for token in site.codes.get(name, ()))]
