"""Card firing and override rates, computed from the audit log."""

from collections import Counter

import msgspec
from sqlalchemy import ColumnElement, exists, func, select

from cds_service.store.audit_queries import AuditFilter
from cds_service.store.database import Database
from cds_service.store.feedback import Feedback
from cds_service.store.tables import assessments, cards, feedback


class CardRates(msgspec.Struct, frozen=True):
    """Counts for one EHR, service and model. A card with several feedback items is counted once."""

    ehr: str
    service: str
    model: str | None
    simulated: bool
    shown: bool  # false for the cards suppressed by silent mode
    calls: int
    children: int
    cards: int
    warnings: int
    children_warned: int
    lowered: int  # cards downgraded to `info` by an earlier override
    accepted: int
    overridden: int
    warnings_overridden: int
    override_reasons: dict[str, int]


def compute_card_rates(database: Database, audit_filter: AuditFilter) -> list[CardRates]:
    group_columns = assessments.c["ehr", "service", "model", "simulated", "shown"].values()
    is_warning = cards.c.indicator == "warning"
    counts_query = select(
        *group_columns,
        func.count(assessments.c.id.distinct()).label("calls"),
        func.count(assessments.c.patient.distinct()).label("children"),
        func.count(cards.c.uuid).label("cards"),
        func.count().filter(is_warning).label("warnings"),
        func.count(assessments.c.patient.distinct()).filter(is_warning).label("children_warned"),
        func.count(cards.c.uuid).filter(assessments.c.lowered).label("lowered"),
        func.count().filter(_has_outcome("accepted")).label("accepted"),
        func.count().filter(_has_outcome("overridden")).label("overridden"),
        func.count().filter(is_warning, _has_outcome("overridden")).label("warnings_overridden"),
    ).outerjoin_from(assessments, cards)
    overrides_query = (
        select(*group_columns, feedback.c.detail)
        .select_from(assessments.join(cards).join(feedback))
        .where(feedback.c.outcome == "overridden", *audit_filter.build_conditions())
        .order_by(feedback.c.at)
    )
    with database.open_read_connection() as connection:
        rows = connection.execute(
            counts_query.where(*audit_filter.build_conditions()).group_by(*group_columns).order_by(*group_columns)
        ).all()
        last_reasons: dict[tuple[object, ...], dict[str, str]] = {}
        for *key, detail in connection.execute(overrides_query):
            item = msgspec.json.decode(detail, type=Feedback)
            last_reasons.setdefault(tuple(key), {})[item.card] = item.reason or "none given"
    reasons = {key: dict(Counter(by_card.values()).most_common()) for key, by_card in last_reasons.items()}
    return [CardRates(**row._asdict(), override_reasons=reasons.get(row[: len(group_columns)], {})) for row in rows]


def _has_outcome(outcome: str) -> ColumnElement[bool]:
    return exists().where(feedback.c.card == cards.c.uuid, feedback.c.outcome == outcome)
