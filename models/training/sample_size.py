"""The data end date, and whether outcomes suffice for a model. Importable without the 'train' extra."""

from collections.abc import Iterable
from datetime import date, timedelta
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from fhir_mapping.clinical.timeline import Cohort, Timeline
from models.errors import ModelError
from models.features.periods import PERIOD_DAYS
from models.inference.manifest import Population
from models.training.landmarks import FollowUp, list_follow_ups
from models.training.outcomes import Outcomes, build_outcomes

#: With fewer admitted patients, the clinic's admission rate is uncertain by more than a factor of two.
MIN_EVENT_PATIENT_COUNT = 10
MIN_NON_EVENT_PATIENT_COUNT = 11
#: Records may stop this many days before the data end date.
GRACE_DAYS = 30

#: Relative to admitted patients. Above it, risks could be a sixth too low without validation detecting that.
_MAX_UNCERTAIN_RATIO = 0.2
# A few uncertain patients bias a small clinic's risks by less than their sampling error.
_TOLERATED_UNCERTAIN_COUNT = 3
# With this many expected admissions, the Poisson probability of none is under 1 in 100,000.
_MAX_EXPECTED_ADMISSIONS = 12

_OUTLIER_SHARE = 0.05
_END_DATE_MARGIN = timedelta(14)


class ModelRefusedError(ModelError):
    """The outcomes are sound and do not support a model, so the site's statistics can still be pooled."""


class TooFewEventsError(ModelRefusedError):
    pass


class Sufficiency(NamedTuple):
    population: Population
    refusal: str | None  # why `train` would refuse these outcomes, with the next step


def find_data_end(cohort: Cohort, today: date) -> date:
    return select_data_end(chain.from_iterable(cohort.map(partial(list_last_dates, not_after=today))), today)


def select_data_end(last_record_dates: Iterable[date], today: date) -> date:
    """Return the last date on which a cohort's records are complete.

    One outlying late record would add follow-up with false negative labels. The result is therefore at most two weeks
    after the 95th percentile of the patients' last record dates.
    """
    last_dates = sorted(last_record_dates)
    if not last_dates:
        return today
    limit = last_dates[-1 - int(_OUTLIER_SHARE * len(last_dates))] + _END_DATE_MARGIN
    return max(last_date for last_date in last_dates if last_date <= limit)


def list_last_dates(timelines: Iterable[Timeline], not_after: date) -> list[date]:
    return [last_date for timeline in timelines if (last_date := timeline.get_last_record_date(not_after))]


def collect_follow_ups(cohort: Cohort, end: date) -> list[FollowUp]:
    return list(chain.from_iterable(cohort.map(partial(list_follow_ups, end=end))))


def assess_sufficiency(follow_ups: list[FollowUp], end: date) -> Sufficiency:
    """Apply `train`'s own checks of the outcomes up to the data end date `end`, without computing features."""
    outcomes = build_outcomes(follow_ups, end)
    try:
        require_admissions_to_end(outcomes)
        require_sufficient_outcomes(outcomes)
    except ModelError as error:
        return Sufficiency(outcomes.population, str(error))
    return Sufficiency(outcomes.population, None)


def require_sufficient_outcomes(
    outcomes: Outcomes, action: str = "train", min_count: int = MIN_EVENT_PATIENT_COUNT
) -> None:
    require_sound_outcomes(outcomes, action)
    require_events(outcomes.population, min_count, action)


def require_sound_outcomes(outcomes: Outcomes, action: str) -> None:
    """Raise ModelError if the outcomes would bias any model, however many sites were pooled."""
    population, uncertain_count = outcomes.population, outcomes.uncertain_patient_count
    admitted_count = population.children_with_event
    if uncertain_count > max(_MAX_UNCERTAIN_RATIO * admitted_count, _TOLERATED_UNCERTAIN_COUNT):
        raise ModelError(
            f"cannot {action}: {uncertain_count} children have a DKA code that may or may not be an admission, beside"
            f" {admitted_count} with a confirmed admission, so risks would come out too low;"
            " t1d-cds check shows the codes and encounter classes to map"
        )
    if (non_event_count := population.children - admitted_count) < MIN_NON_EVENT_PATIENT_COUNT:
        raise ModelError(
            f"cannot {action}: {MIN_NON_EVENT_PATIENT_COUNT} children with follow-up and no DKA admission are needed,"
            f" and there are {non_event_count}; export the whole clinic, with at least two years of records"
        )


def require_events(population: Population, min_count: int, action: str) -> None:
    if population.children_with_event < min_count:
        raise TooFewEventsError(
            f"too few events to {action}: {min_count} children with a DKA admission after onset are needed, and"
            f" {population.children_with_event} of these {population.children} have one; export more years, combine"
            " sites with t1d-cds pool, or run t1d-cds rank without a model"
        )


def require_admissions_to_end(rows: Outcomes) -> None:
    """Raise ModelError if admissions stop well before the other records, which would produce false negative labels."""
    # Rows are one period apart, so within one period each admission, and each day at risk, counts once.
    days = np.minimum(rows.follow_up_days, PERIOD_DAYS)
    admitted = (rows.as_of + days)[rows.event & (rows.follow_up_days <= PERIOD_DAYS)]
    if not len(admitted):
        return
    last_admission_date: date = admitted.max().item()
    days_since = (rows.as_of + days - admitted.max()).astype(int).clip(0, days)
    expected = len(admitted) * days_since.sum() / days.sum()
    if expected > _MAX_EXPECTED_ADMISSIONS and (rows.end - last_admission_date).days > GRACE_DAYS:
        raise ModelError(
            f"no DKA admission is recorded after {last_admission_date}, where about {expected:.0f} would be expected"
            f" by {rows.end}; if hospital records or their codes stop there,"
            f" give --data-end {last_admission_date}, or else run t1d-cds check"
        )
