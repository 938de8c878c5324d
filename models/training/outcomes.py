"""The follow-up and label of each landmark. Importable without the 'train' extra, so that `check` shares it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

import numpy as np
from numpy.typing import NDArray

from models.arrays import Integers, Mask
from models.inference.manifest import HORIZON_DAYS, Population
from models.training.landmarks import FollowUp

DateArray = NDArray[np.datetime64]


@dataclass(frozen=True)
class Outcomes:
    """One row per patient and landmark, sorted by patient and then by date."""

    patient_index: Integers
    as_of: DateArray
    follow_up_days: Integers  # to the next episode, a possible DKA, death, departure or the data end date
    event: Mask  # whether follow-up ended in an episode
    has_uncertain_dka: Mask  # whether a possible DKA falls within the horizon
    departure: DateArray  # when the patient left the clinic; `date.max` if the patient did not
    end: date
    #: The `patient_index` and `as_of` of uncertain rows that `TrainingRows.take_labelled` dropped.
    dropped_uncertain: frozenset[tuple[int, date]] = field(default=frozenset(), kw_only=True)

    def __len__(self) -> int:
        return len(self.patient_index)

    @property
    def label(self) -> Mask:
        """Whether an episode is recorded within the horizon. Valid only where `labelled` is true."""
        return self.event & (self.follow_up_days <= HORIZON_DAYS)

    @property
    def labelled(self) -> Mask:
        """Whether the outcome within the horizon is known. The LSTM uses the other rows as censored."""
        return self._has_full_horizon & (self.label | ~self.has_uncertain_dka)

    @property
    def _has_full_horizon(self) -> Mask:
        # Keeping the events of incomplete windows, without their non-events, would bias risks upwards.
        return self.as_of + HORIZON_DAYS <= np.minimum(self.departure, np.datetime64(self.end))

    @property
    def population(self) -> Population:
        labelled, admitted = self.labelled, self.labelled & self.label
        return Population(
            children=len(np.unique(self.patient_index[labelled])),
            children_with_event=len(np.unique(self.patient_index[admitted])),
            rows=int(labelled.sum()),
            events=int(admitted.sum()),
            first_day=self.as_of.min().item() if len(self) else self.end,
            last_day=self.end,
        )

    @property
    def uncertain_patient_count(self) -> int:
        """The number of patients with a row that an uncertain DKA leaves unlabelled, from the first `as_of` on."""
        first_date = self.as_of.min().item() if len(self) else date.min
        return len({index for index, as_of in self._list_uncertain_rows() if as_of >= first_date})

    def _list_uncertain_rows(self) -> frozenset[tuple[int, date]]:
        uncertain = self._has_full_horizon & ~self.labelled
        return self.dropped_uncertain.union(
            zip(self.patient_index[uncertain].tolist(), self.as_of[uncertain].tolist(), strict=True)
        )


def build_outcomes(follow_ups: Sequence[FollowUp], end: date) -> Outcomes:
    """Combine the patients' follow-up, which must have been built with the same data end date `end`."""
    counts = np.array([len(patient.as_of) for patient in follow_ups], int)
    as_of = _convert_dates([as_of for patient in follow_ups for as_of in patient.as_of])
    episode = _convert_dates([value for patient in follow_ups for value in patient.next_episode])
    uncertain = _convert_dates([value for patient in follow_ups for value in patient.next_uncertain])
    departure = np.repeat(_convert_dates([patient.departure_date for patient in follow_ups]), counts)
    death = np.repeat(_convert_dates([patient.death_date for patient in follow_ups]), counts)
    stop = np.minimum(np.minimum(death, departure), np.datetime64(end))
    # Follow-up is censored at an uncertain DKA, unless a confirmed admission settles the label.
    stop = np.where(episode <= np.minimum(as_of + HORIZON_DAYS, stop), stop, np.minimum(stop, uncertain))
    return Outcomes(
        patient_index=np.repeat(np.arange(len(follow_ups)), counts),
        as_of=as_of,
        follow_up_days=(np.minimum(episode, stop) - as_of).astype(np.int32),
        event=episode <= stop,
        has_uncertain_dka=uncertain <= as_of + HORIZON_DAYS,
        departure=departure,
        end=end,
    )


def _convert_dates(dates: Sequence[date | None]) -> DateArray:
    return np.array([value or date.max for value in dates], "datetime64[D]")
