"""The date on which a cohort's records end, robust to mistyped dates."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import pairwise

#: A record dated this far after today is today's in another time zone.
_TIME_ZONE_MARGIN = timedelta(days=1)
#: With quarterly visits, a cohort of _MIN_PATIENT_COUNT patients is very unlikely to have no record for this long.
_MAX_GAP = timedelta(days=60)
_MIN_PATIENT_COUNT = 20
#: At most one patient in this many can have outlying dates.
_PATIENTS_PER_OUTLIER = 100


@dataclass
class RecordDates:
    """The dates of a cohort's encounters, measurements and DKA diagnoses."""

    #: The owner key of the records on each date; None if there are several.
    owners_by_date: dict[date, str | None] = field(default_factory=dict)

    def add(self, owner_key: str | None, dates: Iterable[date]) -> None:
        for record_date in dates:
            if self.owners_by_date.setdefault(record_date, owner_key) != owner_key:
                self.owners_by_date[record_date] = None

    def merge(self, other: "RecordDates") -> None:
        for record_date, owner_key in other.owners_by_date.items():
            self.add(owner_key, [record_date])

    def get_end_date(self, today: date, patient_count: int) -> date:
        """Return the latest date up to `today`, ignoring future dates and a few patients' dates after a long gap."""
        dates = sorted(
            (record_date for record_date in self.owners_by_date if record_date - today <= _TIME_ZONE_MARGIN),
            reverse=True,
        )
        end_date = dates[0] if dates else today
        max_outlier_count = max(patient_count // _PATIENTS_PER_OUTLIER, patient_count >= _MIN_PATIENT_COUNT)
        outlier_keys = set()
        for later, earlier in pairwise(dates):
            outlier_keys.add(self.owners_by_date[later])
            if None in outlier_keys or len(outlier_keys) > max_outlier_count:
                break
            if later - earlier > _MAX_GAP:
                end_date = earlier
        return min(end_date, today)
