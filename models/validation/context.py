"""What a report needs from the site's settings, files and database, beside the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date

from fhir_mapping.terminology.local_inputs import LocalSubgroup
from models.features.catalogue import FEATURES, FeatureSpec
from models.validation.codes import CodeNameFinder


@dataclass(frozen=True)
class ReportContext:
    features: Sequence[FeatureSpec] = FEATURES  # with the labels of the site's own
    subgroups: Sequence[LocalSubgroup] = ()
    model_facts: Mapping[str, str] = field(default_factory=dict)  # by key of `[model_facts]`
    contact_dates: Sequence[date] = ()  # of recorded outreach; none does not mean that there was none
    find_code_names: CodeNameFinder = lambda _: {}

    def find_outreach_start(self, first_date: date, last_date: date) -> date | None:
        """Return the date of the first recorded contact, if any contact falls between the two dates."""
        is_running = any(first_date <= contact_date <= last_date for contact_date in self.contact_dates)
        return min(self.contact_dates) if is_running else None


DEFAULT_CONTEXT = ReportContext()
