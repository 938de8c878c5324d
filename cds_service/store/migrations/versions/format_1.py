"""Create the initial schema."""

from datetime import datetime

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Date, DateTime, Float, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None

_Serial = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    _create_audit_tables()
    _create_expiring_tables()
    _create_outreach_tables()


def _build_text_columns(*names: str) -> list[Column[str]]:
    return [Column(name, Text, nullable=False) for name in names]


def _build_timestamp_column(name: str, *, index: bool = False) -> Column[datetime]:
    return Column(name, DateTime(timezone=True), nullable=False, index=index)


def _create_audit_tables() -> None:
    op.create_table(
        "assessments",
        Column("id", _Serial, primary_key=True),
        _build_timestamp_column("at", index=True),
        *_build_text_columns("ehr", "service", "patient", "user_id"),
        Column("model", Text),
        Column("simulated", Boolean, nullable=False),
        *_build_text_columns("status"),
        Column("level", Text),
        Column("risk", Float),
        Column("last_episode", Date),
        Column("shown", Boolean, nullable=False),
        Column("lowered", Boolean, nullable=False),
        *_build_text_columns("detail"),
    )
    op.create_table(
        "cards",
        Column("uuid", Text, primary_key=True),
        Column("assessment", _Serial, ForeignKey("assessments.id", ondelete="CASCADE"), nullable=False, index=True),
        *_build_text_columns("indicator"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "feedback",
        Column("digest", LargeBinary, primary_key=True),
        Column("card", Text, ForeignKey("cards.uuid", ondelete="CASCADE"), nullable=False, index=True),
        *_build_text_columns("ehr", "patient", "user_id"),
        _build_timestamp_column("at"),
        *_build_text_columns("outcome", "detail"),
    )
    op.create_index("ix_feedback_child", "feedback", ["ehr", "patient", "user_id"])


def _create_expiring_tables() -> None:
    op.create_table(
        "claims",
        Column("digest", LargeBinary, primary_key=True),
        _build_timestamp_column("expires"),
        Column("result", Text),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "tickets",
        Column("digest", LargeBinary, primary_key=True),
        _build_timestamp_column("expires"),
        Column("sealed", LargeBinary, nullable=False),
    )


def _create_outreach_tables() -> None:
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        *_build_text_columns("ehr"),
        _build_timestamp_column("at"),
        Column("as_of", Date, nullable=False),
        Column("complete", Boolean, nullable=False),
        *_build_text_columns("detail"),
    )
    op.create_table(
        "run_rows",
        Column("run", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, primary_key=True),
        *_build_text_columns("detail"),
    )
    op.create_table(
        "contacts",
        Column("id", _Serial, primary_key=True),
        *_build_text_columns("ehr", "patient", "user_id"),
        _build_timestamp_column("at"),
        Column("contacted", Boolean, nullable=False),
    )
    op.create_index("ix_contacts_child", "contacts", ["ehr", "patient"])
