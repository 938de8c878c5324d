"""Filter and sort options of the worklist. They are URL query parameters, so a view can be reloaded."""

from collections.abc import Callable, Iterable, Mapping
from datetime import date
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, urlencode

import msgspec

from cds_service.web.worklist.search import split_words
from cds_service.workflows.outreach_status import OutreachState, OutreachStatus
from cds_service.workflows.rank.rows import GROUPS, OutreachRow, RowGroup

MAX_ROWS = 1000

WorkView = Literal["due", "mine", "new", "unassigned"]
ListGroup = Literal[WorkView, RowGroup, "first_admission", "unknown_dka", "paused"]
SortColumn = Literal["rank", "name", "change", "hba1c", "dka", "seen", "due"]

WORK_VIEWS: dict[ListGroup, str] = {
    "due": "Due today",
    "mine": "My children",
    "new": "New this week",
    "unassigned": "Unassigned",
}
LIST_GROUPS: dict[ListGroup, str] = {
    "ranked": GROUPS["ranked"],
    "first_admission": "First admission",
    "paused": "Snoozed or closed",
    "not_seen": GROUPS["not_seen"],
    "not_scored": GROUPS["not_scored"],
    "unknown_dka": "DKA history unknown",
    "not_eligible": GROUPS["not_eligible"],
}
#: The `ListView` fields that narrow a group, with the value that disables each.
NO_FILTERS = dict.fromkeys(("search", "tier", "dka", "flag", "status", "assignee"), "")


def _get_name_key(row: OutreachRow) -> list[str]:
    """Runs of earlier releases have no `family_name`, so the last word stands in for it."""
    name = row.name or row.patient
    family_name = row.family_name or (name.partition(",")[0] if "," in name else name.rpartition(" ")[2])
    return ["".join(split_words(family_name)), *split_words(name)]


def _get_dka_key(row: OutreachRow) -> tuple[int, date] | None:
    return None if row.dka_episodes is None else (row.dka_episodes, row.latest_dka_date or date.min)


def _get_hba1c_key(row: OutreachRow) -> tuple[float, int] | None:
    return None if row.hba1c is None else (row.hba1c, {"<": -1, ">": 1}.get((row.hba1c_bound or "")[:1], 0))


#: The displayed value of each column, and whether its default order (most urgent first) is descending.
_SORT_KEYS: dict[SortColumn, tuple[Callable[[OutreachRow, OutreachStatus], Any], bool]] = {
    "rank": (lambda row, _: row.rank, False),
    "name": (lambda row, _: _get_name_key(row), False),
    "change": (lambda row, _: row.change, True),
    "hba1c": (lambda row, _: _get_hba1c_key(row), True),
    "dka": (lambda row, _: _get_dka_key(row), True),
    "seen": (lambda row, _: row.last_visit or row.last_seen or date.min, False),
    "due": (lambda _, status: None if status.is_closed else status.due_date or date.min, False),
}


class ListView(msgspec.Struct, frozen=True, omit_defaults=True):
    group: ListGroup = "ranked"
    search: Annotated[str, msgspec.Meta(max_length=200)] = ""  # covers every group
    tier: Literal["", "low", "medium", "high"] = ""
    dka: Literal["", "possible", "unknown"] = ""
    flag: str = ""  # a care flag's code, or "any"
    status: Literal["", OutreachState] = ""
    assignee: str = ""  # a staff reference, or "none"
    sort: SortColumn = "rank"
    reverse: bool = False
    rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)] | None = None  # None selects the group's default
    #: A POSIX time. Events from then on change a row's status but not its presence or position.
    pinned: Annotated[float, msgspec.Meta(ge=0, le=1e11)] | None = None

    @classmethod
    def parse_query(cls, query: Mapping[str, str]) -> "ListView":
        return msgspec.convert(dict(query), cls, strict=False)

    @classmethod
    def decode_state(cls, state: str) -> "ListView":
        """Parse the `list` parameter of a child's page. An invalid one selects the default view."""
        try:
            return cls.parse_query(dict(parse_qsl(state)))
        except msgspec.ValidationError:
            return cls()

    def build_query(self, **changes: object) -> dict[str, Any]:
        query: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(self, **changes))
        return query

    def encode_state(self, **changes: object) -> str:
        return urlencode(self.build_query(**changes))

    @property
    def is_search(self) -> bool:
        return bool(self.search.strip())

    @property
    def filter_count(self) -> int:
        return sum(bool(getattr(self, name)) for name in NO_FILTERS if name != "search")

    @property
    def is_filtered(self) -> bool:
        return self.is_search or self.filter_count > 0

    @property
    def is_descending(self) -> bool:
        """The displayed sort direction. Rank 1 has the highest risk, so rank order is descending."""
        return (_SORT_KEYS[self.sort][1] or self.sort == "rank") != self.reverse

    def matches_filters(self, row: OutreachRow, status: OutreachStatus, today: date) -> bool:
        return (
            self.tier in ("", row.tier)
            and (self.dka != "possible" or bool(row.possible_dka))
            and (self.dka != "unknown" or row.has_unknown_dka_history)
            and (not self.flag or any(self.flag in ("any", flag.code) for flag in row.care_flags))
            and (not self.status or self.status == status.get_state(today))
            and self.assignee in ("", status.assignee or "none")
        )

    def sort_rows(self, rows: Iterable[OutreachRow], get_status: Callable[[str], OutreachStatus]) -> list[OutreachRow]:
        """Rows without a value in the sort column come last in both directions."""
        get_value, is_descending = _SORT_KEYS[self.sort]
        keyed_rows = [(get_value(row, get_status(row.patient)), row) for row in rows]
        sorted_rows = sorted(
            (item for item in keyed_rows if item[0] is not None),
            key=lambda item: item[0],
            reverse=is_descending != self.reverse,
        )
        return [row for _, row in sorted_rows] + [row for value, row in keyed_rows if value is None]
