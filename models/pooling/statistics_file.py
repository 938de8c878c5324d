"""The schema of statistics.json: a summary of each site's likelihood, which `pool` and `train --prior` read."""

from collections.abc import Sequence
from datetime import date
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from models.errors import ModelError
from models.inference.pack import MANIFEST, load_pack

STATISTICS_FILE = "statistics.json"
FORMAT = 1
INTERCEPT = "intercept"
#: The keys of `SiteStatistics.groups`, beside the tier names. "latest" is the clinic's list on the data end date.
ALL_ROWS, LATEST, LATEST_WITHOUT_DKA = "all_rows", "latest", "latest_without_dka"

_ABOUT = (
    "Aggregates for t1d-cds pool; no row describes one child.",
    "Each term is an input of a logistic regression for DKA admission within 180 days. `estimate` is a log odds ratio;"
    " `score` and `information` are the slope and curvature of the site's log-likelihood there.",
    "A count of 1 to 10 children is null. A term or group that describes 1 to 10 children is omitted, and an entry"
    " for a pair of terms that 1 to 10 children share holds the value expected if the terms were independent.",
    "If fewer than 11 children were admitted, estimates are the published ones, scores carry random noise, and"
    " `weight` discounts them for it.",
)


class TermStatistics(Struct, frozen=True):
    label: str
    estimate: float
    score: float
    information: dict[str, float]  # with this and each earlier term
    covariance: dict[str, float]  # likewise, of the terms' values over all rows


class GroupStatistics(Struct, frozen=True):
    """The distribution of the log-odds that the terms' estimates give in a group of rows."""

    rows: int
    mean: float
    standard_deviation: float
    skewness: float
    term_means: dict[str, float]


class SiteStatistics(Struct, frozen=True, kw_only=True):
    name: str = ""  # set by `pool`, from the directory name
    simulated: bool
    children: int
    children_with_event: int | None
    events: int | None
    first_day: date
    last_as_of: date
    last_day: date
    ages: tuple[int, int]
    held_by: dict[str, float]
    weight: float
    withheld_terms: list[str]
    terms: dict[str, TermStatistics]  # the intercept first
    ramp_means: dict[str, tuple[float, float]]  # see `LinearModel`
    groups: dict[str, GroupStatistics]
    buckets: list[int]  # see `CohortFingerprint`


class _StatisticsHeader(Struct):
    format: int


class _StatisticsFile(Struct):
    format: int
    about: tuple[str, ...]
    checksum: str
    sites: tuple[SiteStatistics, ...]


def write_statistics(directory: Path, sites: Sequence[SiteStatistics]) -> None:
    document = _StatisticsFile(FORMAT, _ABOUT, _compute_checksum(sites), tuple(sites))
    (directory / STATISTICS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")


def read_statistics(directory: Path) -> list[SiteStatistics]:
    """Return the sites of an output directory of `train` or `pool`. Raise ModelError if the file is damaged."""
    path = directory / STATISTICS_FILE
    if not path.is_file():
        raise ModelError(f"{directory} has no {STATISTICS_FILE}; run this version's t1d-cds train at that site")
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_StatisticsHeader).format) != FORMAT:
            raise ModelError(f"{path} has format {version}, and this version reads format {FORMAT}; upgrade t1d-cds")
        document = msgspec.json.decode(content, type=_StatisticsFile)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} is damaged: {error}; ask the site for a new copy") from None
    if document.checksum != _compute_checksum(document.sites):
        raise ModelError(f"{path} was changed after it was written; ask the site for a new copy")
    is_simulated = any(site.simulated for site in document.sites)
    if (directory / MANIFEST).is_file() and load_pack(directory).simulated and not is_simulated:
        raise ModelError(f"{path} does not belong to the pack beside it; ask the site for a new copy")
    return list(document.sites)


def _compute_checksum(sites: Sequence[SiteStatistics]) -> str:
    return sha256(msgspec.json.encode(list(sites))).hexdigest()
