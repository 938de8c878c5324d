"""Replace contact marks with outreach events, index run rows by patient, and record merged patient ids."""

from alembic import op
from sqlalchemy import BigInteger, Column, DateTime, ForeignKey, Integer, LargeBinary, Text

revision = "2"
down_revision = "1"

_Serial = BigInteger().with_variant(Integer, "sqlite")

# A mark becomes an attempt that reached the family. An undo becomes a retraction of the mark before it.
_COPY_CONTACTS = """
INSERT INTO outreach_events (id, ehr, patient, user_id, at, kind, corrects, detail)
SELECT id, ehr, patient, user_id, at,
    CASE WHEN contacted THEN 'attempt' ELSE 'retraction' END,
    CASE WHEN NOT contacted THEN (
        SELECT max(mark.id) FROM contacts AS mark
        WHERE mark.ehr = contacts.ehr AND mark.patient = contacts.patient AND mark.contacted AND mark.id < contacts.id
    ) END,
    CASE WHEN contacted THEN '{"result": "reached"}' ELSE '{}' END
FROM contacts ORDER BY id
"""


def upgrade() -> None:
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    op.create_table(
        "outreach_events",
        Column("id", _Serial, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("ehr", "patient", "user_id")),
        Column("at", DateTime(timezone=True), nullable=False),
        Column("kind", Text, nullable=False),
        Column("corrects", _Serial, ForeignKey("outreach_events.id", ondelete="CASCADE"), index=True),
        Column("digest", LargeBinary, index=True, unique=True),
        Column("detail", Text, nullable=False),
    )
    op.create_index("ix_outreach_events_patient", "outreach_events", ["ehr", "patient"])
    op.execute(_COPY_CONTACTS)
    if not is_sqlite:
        op.execute("SELECT setval(pg_get_serial_sequence('outreach_events', 'id'), max(id)) FROM outreach_events")
    op.drop_table("contacts")

    op.add_column("run_rows", Column("patient", Text))
    # PostgreSQL refuses to parse JSON that holds an escaped NUL in any value.
    postgres_value = r"CAST(replace(detail, '\u0000', '\u0020') AS json) ->> 'patient'"
    value = "json_extract(detail, '$.patient')" if is_sqlite else postgres_value
    op.execute(f"UPDATE run_rows SET patient = {value}")
    op.create_index("ix_run_rows_patient", "run_rows", ["run", "patient"])

    op.create_table(
        "patient_merges",
        Column("ehr", Text, primary_key=True),
        Column("retired", Text, primary_key=True),
        Column("survivor", Text, nullable=False),
        Column("at", DateTime(timezone=True), nullable=False),
    )
