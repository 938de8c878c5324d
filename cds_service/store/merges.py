"""Merged Patient ids, so that records stored under a retired id follow the child."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from sqlalchemy import Connection, bindparam, select, text

from cds_service.errors import ServiceError
from cds_service.store.database import Database
from cds_service.store.tables import UtcDateTime, patient_merges

_UPSERT_MERGE = text(
    "INSERT INTO patient_merges (ehr, retired, survivor, at) VALUES (:ehr, :retired, :survivor, :at)"
    " ON CONFLICT (ehr, retired) DO UPDATE SET survivor = excluded.survivor, at = excluded.at"
).bindparams(bindparam("at", type_=UtcDateTime))


def write_merges(connection: Connection, ehr: str, merges: Mapping[str, Sequence[str]], now: datetime) -> None:
    """Record `merges`, the retired ids by surviving id."""
    rows = [
        {"ehr": ehr, "retired": retired, "survivor": survivor, "at": now}
        for survivor, retired_ids in merges.items()
        for retired in retired_ids
    ]
    if rows:
        # A fixed insertion order prevents deadlock between concurrent writers.
        connection.execute(_UPSERT_MERGE, sorted(rows, key=lambda row: str(row["retired"])))


def read_survivors(database: Database, ehr: str) -> dict[str, str]:
    """Return the surviving id by retired id. Of two merges that contradict each other, the later one applies."""
    query = select(patient_merges).filter_by(ehr=ehr).order_by(patient_merges.c.at.desc())
    survivors: dict[str, str] = {}

    def resolve_id(patient: str) -> str:
        while patient in survivors:
            patient = survivors[patient]
        return patient

    with database.open_read_connection() as connection:
        for merge in connection.execute(query):
            if resolve_id(merge.survivor) != merge.retired:
                survivors[merge.retired] = merge.survivor
    return {retired: resolve_id(retired) for retired in survivors}


def list_patient_ids(database: Database, ehr: str | None, patient: str) -> list[str]:
    """Return every id of the child that `patient` names. `ehr` may be None if the database has merges of one EHR."""
    if ehr is None:
        with database.open_read_connection() as connection:
            servers = connection.scalars(select(patient_merges.c.ehr).distinct()).all()
        if len(servers) > 1:
            raise ServiceError(f"the database has records of {len(servers)} EHRs; give --ehr with --patient")
        ehr = next(iter(servers), "")
    survivors = read_survivors(database, ehr)
    survivor = survivors.get(patient, patient)
    return [survivor, *sorted(retired for retired in survivors if survivors[retired] == survivor)]
