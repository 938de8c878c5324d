"""The site's settings that affect an assessment. The settings module imports this, so it loads no model code."""

from dataclasses import dataclass, field

from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from models.assessment.care_flags import CareFlagThresholds


@dataclass(frozen=True)
class AssessmentOptions:
    hba1c_unit: Hba1cUnit = "%"
    care_flags: CareFlagThresholds = field(default_factory=CareFlagThresholds)


DEFAULT_OPTIONS = AssessmentOptions()
