"""The store's share of a hook, and `t1d-cds records`."""

import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

from msgspec.structs import replace

from benchmarks.harness import CLINIC_END, BenchmarkRun
from cds_service.store import AuditRecord, Store, open_store
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from models.assessment.assess import assess_timelines
from models.inference.pack import load_pack

NOW = datetime.now(UTC)
EHR = "https://ehr.example.org/fhir"


def run_benchmark(bench: BenchmarkRun) -> None:
    with read_cohort([bench.simulate_clinic(20)], Mapper()) as cohort:
        assessments = next(cohort.map(lambda timelines: assess_timelines(timelines, CLINIC_END, load_pack("starter"))))
    sample = next(assessment for assessment in assessments if assessment.dka)
    fields = {"inputs": sample.dka.features, "result": sample.to_json(), "status": sample.status}
    record = AuditRecord(at=NOW, ehr=EHR, service="dka-risk", patient="", user="Practitioner/1", **fields)
    for size in (1000,) if bench.quick else (1000, 100_000):
        with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
            _time_records(bench, Path(directory), record, size)


def _simulate_hook(store: Store, record: AuditRecord) -> str:
    uuid = str(uuid4())
    store.claims.record_token_use(EHR, uuid, now=NOW, until=NOW + timedelta(minutes=5))
    store.feedback.list_overrides(EHR, record.service, uuid[:3], record.user, since=NOW)
    store.audit.add_record(
        replace(record, patient=uuid[:3], cards=[{"uuid": uuid, "indicator": "info", "detail": "x" * 2000}])
    )
    return uuid


def _time_records(bench: BenchmarkRun, directory: Path, record: AuditRecord, size: int) -> None:
    input_label, config = f"SQLite, {size:,} assessments", directory / "settings.toml"
    config.touch()
    with closing(open_store(f"sqlite:///{directory}/t1d-cds.db")) as store:
        cards = [_simulate_hook(store, record) for _ in range(size)]
        bench.record_timing(
            "store: jti, override look-up and audit",
            input_label,
            *bench.time_calls(lambda: _simulate_hook(store, record)),
        )
    for name, options in (
        ("rates", ()),
        ("one card", ("--card", cards[0])),
        ("export", ("--out", directory / "a.ndjson")),
    ):
        bench.record_timing(
            f"records: {name}", input_label, bench.time_command("records", "--config", config, *options)
        )
