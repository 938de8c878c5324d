"""Read an Observation search that holds thousands of sensor readings within an interactive deadline.

Ninety days of CGM readings fill 130 pages, too many to read in sequence. Each strategy verifies that the server applied
its search parameters, since FHIR lets a server ignore them, and gives way to the next if it did not.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from itertools import pairwise

from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.paging import PAGE_SIZE, SearchPage, fetch_page, follow_next_links, search_pages
from fhir_mapping.client.threads import run_fetches
from fhir_mapping.clinical.facts import TREATMENT_EVIDENCE_TTL
from fhir_mapping.inputs import Query, escape_tokens
from fhir_mapping.mapping.dates import parse_event_date
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.mapping.status import RESULT_STATUSES
from fhir_mapping.parsing.documents import DECODE_ERRORS
from fhir_mapping.parsing.resources import Observation
from fhir_mapping.terminology.lookup import decode_concept

#: With more time than this, as in an export, pages are read in sequence, which loads the server least.
MAX_INTERACTIVE_SECONDS = 60
_MIN_DENSE_RESULT_COUNT = 10
_MIN_DENSE_SHARE = 0.75
_MIN_DENSE_RESULTS_PER_DAY = 10
_MAX_SEQUENTIAL_PAGE_COUNT = 5
_MAX_SAMPLE_WINDOW_COUNT = 8
_WINDOW_LENGTH = timedelta(days=3)
_WINDOWS_PER_SIDE = 32
_MAX_PARALLEL_REQUESTS = 32
_ADVICE = (
    "the search holds thousands of readings of one code, such as raw CGM values; raise deadline_seconds,"
    " prefetch every page, or list the other codes in mapping.observation_codes and train the model again"
)

_Window = tuple[date | None, date | None]  # the start is inclusive, the end exclusive; None is unbounded


class DenseSearchError(FetchError):
    """Paging stopped at a page that is dominated by `readings`, which share one code."""

    def __init__(self, pages: Sequence[SearchPage], readings: list[Observation]) -> None:
        super().__init__(_ADVICE)
        self.pages, self.readings = list(pages), readings


def check_density(mapper: Mapper, pages: Sequence[SearchPage]) -> None:
    """Raise DenseSearchError if the last of `pages` indicates a long run of sensor readings."""
    results, total = _list_results(pages[-1:]), pages[0].document.total
    if len(results) < _MIN_DENSE_RESULT_COUNT or (total and total <= _MAX_SEQUENTIAL_PAGE_COUNT * len(results)):
        return
    code, count = Counter(bytes(result.code) for result in results).most_common(1)[0]
    if count < _MIN_DENSE_SHARE * len(results):
        return
    readings = [result for result in results if bytes(result.code) == code and _get_date(result)]
    day_count = len(set(map(_get_date, readings)))
    # Hourly glucose checks during an admission are as dense as a sensor's readings, but end within a few pages.
    is_long_run = len(pages) >= _MAX_SEQUENTIAL_PAGE_COUNT and len(readings) >= _MIN_DENSE_RESULTS_PER_DAY * day_count
    if readings and (is_long_run or _is_cgm_reading(mapper, readings[0])):
        raise DenseSearchError(pages, readings)


@dataclass(frozen=True, slots=True)
class DenseSearch:
    client: FhirClient
    query: Query
    url: str
    mapper: Mapper
    deadline: Deadline

    def read_pages(self, dense_error: DenseSearchError) -> list[SearchPage]:
        """Return pages that give the same assessment as the complete search."""
        for strategy in (self._sample_readings, self._read_by_date):
            with suppress(FetchError):
                return [*dense_error.pages, *strategy(dense_error)]
        try:
            return search_pages(self.client, self.url, self.deadline)
        except FetchError as error:
            if error.status:
                raise
            raise FetchError(f"{error}: {_ADVICE}", kind=error.kind) from None

    def _sample_readings(self, dense_error: DenseSearchError) -> list[SearchPage]:
        """Fetch the other results with `code:not`, and only the readings that determine when a CGM was in use."""
        reading = dense_error.readings[0]
        _require_applicable(self._can_sample(reading))
        coding = next(item for item in decode_concept(bytes(reading.code)).coding or () if item.code)
        token = escape_tokens([f"{coding.system or ''}|{coding.code}"])
        url = f"{self.url}&code={token}"
        jobs = {
            "other": partial(self._search_pages, f"{self.url}&code:not={token}"),
            "sample": partial(self._fetch_endpoints, url, (None, None)),
        }
        pages = run_fetches(jobs, self.client, self.deadline).require_all()
        other_results = [result for result in _list_results(dense_error.pages) if result.code != reading.code]
        other_ids = _get_ids(pages["other"])
        # An empty result may mean that the server took `code:not` for an unknown code.
        _require_applicable(bool(other_ids) and all(result.id in other_ids for result in other_results))
        sample = _list_results(pages["sample"])
        _require_applicable(reading.code in [result.code for result in sample])
        dates = sorted(filter(None, map(_get_date, sample)))
        # A reading shows use for TREATMENT_EVIDENCE_TTL, so the first and last of each such window stand for all.
        window_count = (dates[-1] - dates[0]) // TREATMENT_EVIDENCE_TTL + 1
        _require_applicable(window_count <= _MAX_SAMPLE_WINDOW_COUNT)
        if window_count > 1:
            bounds = [None, *(dates[0] + index * TREATMENT_EVIDENCE_TTL for index in range(1, window_count)), None]
            jobs = {str(window): partial(self._fetch_endpoints, url, window) for window in pairwise(bounds)}
            pages |= run_fetches(jobs, self.client, self.deadline).require_all()
        return [page for group in pages.values() for page in group]

    def _can_sample(self, reading: Observation) -> bool:
        """Return whether readings like `reading` contribute nothing to an assessment but CGM use."""
        if self.query.model_inputs is None or not _is_cgm_reading(self.mapper, reading):
            return False
        observation_type = self.mapper.observations.get_type(bytes(reading.code))
        if observation_type.concept or reading.component or not observation_type.token:
            return False
        return not any(f"|{observation_type.token}|" in name for name in self.query.model_inputs)

    def _fetch_endpoints(self, url: str, window: _Window) -> list[SearchPage]:
        """Return the pages with the first and the last readings in `window`."""
        url = f"{url}{_format_window(window)}&_count={PAGE_SIZE}"
        oldest = fetch_page(self.client, f"{url}&_sort=date", self.deadline)
        if not oldest.document.next_url:
            return follow_next_links(oldest, "Observation", None, self.deadline)
        newest = fetch_page(self.client, f"{url}&_sort=-date", self.deadline)
        ascending, descending = _list_valid_dates(oldest), _list_valid_dates(newest)
        _require_applicable(bool(ascending and descending) and ascending[0] < descending[0])
        _require_applicable(ascending == sorted(ascending) and descending == sorted(descending, reverse=True))
        # One day's margin, because the server applies its own time zone.
        _require_applicable(window[0] is None or (window[0] - ascending[0]).days <= 1)
        _require_applicable(window[1] is None or descending[0] <= window[1])
        return [oldest, newest]

    def _read_by_date(self, dense_error: DenseSearchError) -> list[SearchPage]:
        """Fetch every result, in date windows that are read in parallel."""
        empty_window = _format_window((date(1900, 1, 1), date(1900, 1, 2)))
        parameters = {"empty": empty_window, "undated": "&date:missing=true", "count": "&_summary=count"}
        jobs = {
            key: partial(fetch_page, self.client, self.url + text, self.deadline) for key, text in parameters.items()
        }
        probes = run_fetches(jobs, self.client, self.deadline).results
        _require_applicable("empty" in probes and not _list_results([probes["empty"]]))
        pages = self._read_windows(dense_error, (None, None))
        read_ids = _get_ids(pages)
        _require_applicable(all(reading.id in read_ids for reading in dense_error.readings))
        # A result with no effective time matches no window.
        if "undated" in probes and not any(map(_get_date, _list_results([probes["undated"]]))):
            pages += follow_next_links(probes["undated"], "Observation", self.client, self.deadline)
        total = dense_error.pages[0].document.total or (probes["count"].document.total if "count" in probes else None)
        _require_applicable(len(_get_ids([*dense_error.pages, *pages])) >= (total or 0))
        return pages

    def _read_windows(self, dense_error: DenseSearchError, window: _Window) -> list[SearchPage]:
        """Split `window` around the date of `start.readings`. An outer part that is dense is split again."""
        center = _get_date(dense_error.readings[0]) or date.min
        _require_applicable(date(1900, 1, 1) < center < date(9000, 1, 1))
        cuts = (center + index * _WINDOW_LENGTH for index in range(-_WINDOWS_PER_SIDE, _WINDOWS_PER_SIDE + 1))
        inner_bounds = [cut for cut in cuts if (window[0] or date.min) < cut < (window[1] or date.max)]
        _require_applicable(bool(inner_bounds))
        windows = {_format_window(part): part for part in pairwise([window[0], *inner_bounds, window[1]])}
        jobs = {
            text: partial(self._search_pages, self.url + text, stop_if_dense=None in part)
            for text, part in windows.items()
        }
        fetches = run_fetches(jobs, self.client, self.deadline, _MAX_PARALLEL_REQUESTS)
        pages = [page for group in fetches.results.values() for page in group]
        for text, error in fetches.errors.items():
            if not isinstance(error, DenseSearchError):
                raise error
            pages += self._read_windows(error, windows[text])
        return pages

    def _search_pages(self, url: str, *, stop_if_dense: bool = True) -> list[SearchPage]:
        check_pages = partial(check_density, self.mapper) if stop_if_dense else None
        return search_pages(self.client, url, self.deadline, check_pages)


def _require_applicable(condition: bool) -> None:
    if not condition:
        raise FetchError("the search strategy does not apply to this server or code")


def _is_cgm_reading(mapper: Mapper, result: Observation) -> bool:
    try:
        return mapper.observations.get_type(bytes(result.code)).treatment == "cgm"
    except DECODE_ERRORS:
        return False


def _format_window(window: _Window) -> str:
    return "".join(f"&date={prefix}{bound}" for prefix, bound in zip(("ge", "lt"), window, strict=True) if bound)


def _list_results(pages: Sequence[SearchPage]) -> list[Observation]:
    return [resource for page in pages for resource in page.document.resources if isinstance(resource, Observation)]


def _get_ids(pages: Sequence[SearchPage]) -> set[object]:
    return {item.id for page in pages for item in page.document.resources if item.resource_type == "Observation"}


def _list_valid_dates(page: SearchPage) -> list[date]:
    return [
        result_date
        for result in _list_results([page])
        if result.status in RESULT_STATUSES and (result_date := _get_date(result))
    ]


def _get_date(result: Observation) -> date | None:
    period = result.effective_period
    return parse_event_date(
        result.effective_date_time or result.effective_instant or (period.start if period else None)
    )
