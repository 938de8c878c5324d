"""Options and size limits of the study."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Criterion = Literal["aic", "bic"]

ALPHA = 0.05
#: The published study's outcome, as it is named in the table of a FHIR cohort.
OUTCOME = "poor control"
#: A column of this name marks simulated rows, so that a saved table still says what it is.
SIMULATED = "simulated"
# The jackknife behind each BCa interval refits once for every row, so time grows with the square of the rows.
MAX_ROWS = 5_000
MAX_COLUMNS = 100
MAX_LEVELS = 12
#: Patients per outcome class, so that every cross-validation fold contains both classes.
MIN_CLASS_SIZE = 10


@dataclass(frozen=True)
class Options:
    outcome: str = OUTCOME
    positive: Sequence[str] = ()  # the outcome's values that are the event
    cut_off: float | None = None  # alternatively, the lowest value of a numeric outcome that is an event
    group: str | None = None  # the patient id column, if a patient has several rows
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()  # columns whose numbers are codes
    most_missing: float = 0.3  # a column with a larger missing fraction is excluded instead of its rows
    criterion: Criterion = "aic"
    clusters: int | None = None  # a fixed number, in place of the criterion's choice
    resamples: int = 10_000
    seed: int = 0


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    """Quote and join at most `max_count` names for a one-line error message."""
    quoted_names = [repr(name[:40]) for name in names]
    return ", ".join(quoted_names[:max_count]) + (
        f" and {len(quoted_names) - max_count} more" if len(quoted_names) > max_count else ""
    )
