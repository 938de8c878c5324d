"""The current schema. A change here needs a migration; a test compares the two."""

from datetime import UTC, datetime
from hashlib import sha256

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    DateTime,
    Dialect,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp stored in UTC, because SQLite discards the time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


# SQLite autoincrements a primary key only if its type is INTEGER.
_Serial = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

assessments = Table(
    "assessments",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("at", UtcDateTime, nullable=False, index=True),
    Column("ehr", Text, nullable=False),
    Column("service", Text, nullable=False),
    Column("patient", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("model", Text),
    Column("simulated", Boolean, nullable=False),
    Column("status", Text, nullable=False),
    Column("level", Text),
    Column("risk", Float),
    Column("last_episode", Date),
    Column("shown", Boolean, nullable=False),
    Column("lowered", Boolean, nullable=False),
    # JSON. It comes last, so that SQLite can read the other columns without it.
    Column("detail", Text, nullable=False),
)

cards = Table(
    "cards",
    metadata,
    Column("uuid", Text, primary_key=True),
    Column("assessment", _Serial, ForeignKey("assessments.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("indicator", Text, nullable=False),
    sqlite_with_rowid=False,
)

feedback = Table(
    "feedback",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("card", Text, ForeignKey("cards.uuid", ondelete="CASCADE"), nullable=False, index=True),
    # Denormalized from the assessment, so that the override query does not scan a patient's cards.
    Column("ehr", Text, nullable=False),
    Column("patient", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("at", UtcDateTime, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Index("ix_feedback_child", "ehr", "patient", "user_id"),
)

claims = Table(
    "claims",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("expires", UtcDateTime, nullable=False),
    Column("result", Text),
    sqlite_with_rowid=False,
)

tickets = Table(
    "tickets",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("expires", UtcDateTime, nullable=False),
    Column("sealed", LargeBinary, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("ehr", Text, nullable=False),
    Column("at", UtcDateTime, nullable=False),
    Column("as_of", Date, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("detail", Text, nullable=False),
)

run_rows = Table(
    "run_rows",
    metadata,
    Column("run", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("detail", Text, nullable=False),
    Column("patient", Text),
    Index("ix_run_rows_patient", "run", "patient"),
)

outreach_events = Table(
    "outreach_events",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("ehr", Text, nullable=False),
    Column("patient", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("at", UtcDateTime, nullable=False),
    Column("kind", Text, nullable=False),
    Column("corrects", _Serial, ForeignKey("outreach_events.id", ondelete="CASCADE"), index=True),
    Column("digest", LargeBinary, index=True, unique=True),  # of the idempotency key
    Column("detail", Text, nullable=False),
    Index("ix_outreach_events_patient", "ehr", "patient"),
)

patient_merges = Table(
    "patient_merges",
    metadata,
    Column("ehr", Text, primary_key=True),
    Column("retired", Text, primary_key=True),
    Column("survivor", Text, nullable=False),
    Column("at", UtcDateTime, nullable=False),  # when the merge was last observed
)


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def hash_key(*parts: object) -> bytes:
    """Return the SHA-256 of `parts`. JSON encoding distinguishes ("ab", "c") from ("a", "bc")."""
    return sha256(msgspec.json.encode(parts)).digest()
