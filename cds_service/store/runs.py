"""Saved outreach runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Generic, Protocol, TypeVar
from uuid import uuid4

import msgspec
from sqlalchemy import Select, bindparam, select

from cds_service.store.database import Database
from cds_service.store.merges import write_merges
from cds_service.store.tables import encode_json, patient_merges, run_rows, runs

MetadataT = TypeVar("MetadataT")
RowT = TypeVar("RowT")

# SQLite allows one writer at a time, so short transactions keep a large run from blocking hook calls.
_BATCH_SIZE = 1000

_SELECT_LATEST_RUN = (
    select(runs)
    .where(runs.c.ehr == bindparam("ehr"), runs.c.complete, runs.c.as_of < bindparam("before"))
    .order_by(runs.c.as_of.desc(), runs.c.at.desc())
    .limit(1)
)
_SELECT_LATEST_ROW = (
    select(runs.c.detail, run_rows.c.detail)
    .join_from(runs, run_rows)
    .where(
        run_rows.c.run == _SELECT_LATEST_RUN.with_only_columns(runs.c.id).correlate(None).scalar_subquery(),
        run_rows.c.patient == bindparam("patient"),
    )
)


class PatientRow(Protocol):
    @property
    def patient(self) -> str: ...


@dataclass(frozen=True)
class SavedRun(Generic[MetadataT]):
    id: str
    ehr: str
    saved_at: datetime
    as_of: date
    metadata: MetadataT


class RunStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save_run(
        self,
        ehr: str,
        as_of: date,
        metadata: object,
        rows: Sequence[PatientRow],
        *,
        now: datetime,
        merges: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Store a run. It becomes visible to readers only after its last row is written.

        `merges` gives the retired ids by surviving id. An id that has its own row is no longer retired.
        """
        run_id = str(uuid4())
        run_record = {
            "id": run_id,
            "ehr": ehr,
            "at": now,
            "as_of": as_of,
            "complete": False,
            "detail": encode_json(metadata),
        }
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute(runs.insert(), run_record)
        for start in range(0, len(rows), _BATCH_SIZE):
            batch = [
                {"run": run_id, "position": position, "patient": row.patient, "detail": encode_json(row)}
                for position, row in enumerate(rows[start : start + _BATCH_SIZE], start)
            ]
            with self._database.begin_transaction(durable=False) as connection:
                connection.execute(run_rows.insert(), batch)
        is_listed = patient_merges.c.retired.in_(select(run_rows.c.patient).filter_by(run=run_id))
        with self._database.begin_transaction() as connection:
            connection.execute(patient_merges.delete().where(patient_merges.c.ehr == ehr, is_listed))
            write_merges(connection, ehr, merges or {}, now)
            connection.execute(runs.update().filter_by(id=run_id).values(complete=True))

    def find_latest_run(
        self, ehr: str, metadata_type: type[MetadataT], *, before: date = date.max
    ) -> SavedRun[MetadataT] | None:
        """Return the run with the latest as-of date earlier than `before`; ties go to the last one saved."""
        return next(iter(self._read_runs(_SELECT_LATEST_RUN, metadata_type, ehr=ehr, before=before)), None)

    def get_latest_run(
        self, ehr: str, metadata_type: type[MetadataT], row_type: type[RowT], *, before: date = date.max
    ) -> tuple[MetadataT, list[RowT]] | None:
        """Return the metadata and rows of the run that `find_latest_run` selects."""
        run = self.find_latest_run(ehr, metadata_type, before=before)
        return (run.metadata, self.get_rows(run.id, row_type)) if run else None

    def get_latest_row(
        self, ehr: str, patient: str, metadata_type: type[MetadataT], row_type: type[RowT]
    ) -> tuple[MetadataT, RowT] | None:
        """Return the latest run's metadata and its row for `patient`, by index."""
        with self._database.open_read_connection() as connection:
            details = connection.execute(
                _SELECT_LATEST_ROW, {"ehr": ehr, "before": date.max, "patient": patient}
            ).first()
        if details is None:
            return None
        return msgspec.json.decode(details[0], type=metadata_type), msgspec.json.decode(details[1], type=row_type)

    def list_runs(self, ehr: str | None, metadata_type: type[MetadataT]) -> list[SavedRun[MetadataT]]:
        """Return the runs of `ehr`, or of every EHR if it is None, by as-of date and then by time of saving."""
        query = select(runs).where(runs.c.complete).order_by(runs.c.as_of, runs.c.at)
        return self._read_runs(query if ehr is None else query.filter_by(ehr=ehr), metadata_type)

    def get_rows(self, run_id: str, row_type: type[RowT], patient_ids: Collection[str] | None = None) -> list[RowT]:
        """Return the rows of a run in their saved order: all of them, or those of `patient_ids`."""
        query = select(run_rows.c.detail).filter_by(run=run_id).order_by(run_rows.c.position)
        if patient_ids is not None:
            query = query.where(run_rows.c.patient.in_(patient_ids))
        decode = msgspec.json.Decoder(row_type).decode
        with self._database.open_read_connection() as connection:
            return [decode(detail) for detail in connection.scalars(query).all()]

    def _read_runs(
        self, query: Select[*tuple[Any, ...]], metadata_type: type[MetadataT], **parameters: object
    ) -> list[SavedRun[MetadataT]]:
        with self._database.open_read_connection() as connection:
            return [
                SavedRun(run.id, run.ehr, run.at, run.as_of, msgspec.json.decode(run.detail, type=metadata_type))
                for run in connection.execute(query, parameters)
            ]
