"""Verify that each search saved as Bundles in files includes all its pages."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.documents import Document

_log = logging.getLogger(__name__)


@dataclass
class _SavedSearch:
    """The saved pages that share one `self` link. Epic repeats the first page's link on every page."""

    next_urls: set[str] = field(default_factory=set)
    match_counts: dict[object, int] = field(default_factory=dict)  # by a page's first id, so that a copy counts once
    total: int = 0
    has_last_page: bool = False

    def merge(self, other: "_SavedSearch") -> None:
        self.next_urls |= other.next_urls
        self.match_counts |= other.match_counts
        self.total = max(self.total, other.total)
        self.has_last_page |= other.has_last_page


@dataclass
class SavedPageTracker:
    next_paths: dict[str, Path] = field(default_factory=dict)  # each `next` URL, with the file that names it
    searches: dict[str, _SavedSearch] = field(default_factory=dict)  # by `self` URL
    last_urls: set[str] = field(default_factory=set)  # of Bundles that may end a longer search; "" if they give none

    def add(self, document: Document, path: Path) -> None:
        if document.resource_type != "Bundle":
            return
        self_url, next_url = unquote(document.links.get("self", "")), unquote(document.next_url or "")
        if next_url:
            self.next_paths[next_url] = path
        elif not self_url or "previous" in document.links or "prev" in document.links:
            self.last_urls.add(self_url)
        if self_url:
            counts: dict[object, int] = {item.id: len(document.resources) for item in document.resources[:1]}
            search = _SavedSearch({next_url} - {""}, counts, document.total or 0, has_last_page=not next_url)
            self.searches.setdefault(self_url, _SavedSearch()).merge(search)

    def merge(self, other: "SavedPageTracker") -> None:
        self.next_paths |= other.next_paths
        self.last_urls |= other.last_urls
        for self_url, search in other.searches.items():
            self.searches.setdefault(self_url, _SavedSearch()).merge(search)

    def check(self) -> None:
        unmatched = {url: path for url, path in self.next_paths.items() if url not in self.searches}
        unverified_paths, last_urls = [], set(self.last_urls)
        for self_url, search in self.searches.items():
            if search.has_last_page and (urls := search.next_urls & unmatched.keys()):
                path = min([unmatched.pop(url) for url in urls])
                last_urls.discard(self_url)
                if (match_count := sum(search.match_counts.values())) < search.total:
                    raise SourceError(
                        f"{path} is one page of a search whose saved pages hold {match_count:,} of {search.total:,}"
                        " records; save every page, or use t1d-cds export"
                    )
                if not search.total:
                    unverified_paths.append(path)
        # Not every server gives a page the URL by which it was requested.
        if unmatched and last_urls <= self.next_paths.keys():
            raise SourceError(
                f"{min(unmatched.values())} is one page of a search, and its next page is not among the files;"
                " save every page, or use t1d-cds export"
            )
        if paths := [*unmatched.values(), *unverified_paths]:
            _log.warning("%s is one page of a search; the links do not show that all its pages are here", min(paths))
