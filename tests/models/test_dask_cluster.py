from datetime import datetime, time

import pytest
from distributed import LocalCluster

from cds_service.config.settings import Settings
from cds_service.demo.simulator import Clinic, write_clinic
from cds_service.workflows.evaluate import evaluate_files
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.train import train_pack
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from models.training.sample_size import assess_sufficiency, collect_follow_ups
from tests.models.patient_builders import AS_OF


def test_train_evaluate_and_rank_run_on_a_dask_worker_process(tmp_path):
    write_clinic(Clinic(seed=8101, end=AS_OF), 80, tmp_path / "clinic")
    paths, pack, now = [tmp_path / "clinic"], tmp_path / "pack", datetime.combine(AS_OF, time(12)).astimezone()
    network = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, local_directory=tmp_path / "dask", **network) as cluster:
        options = {"today": AS_OF, "end": AS_OF, "scheduler": cluster.scheduler_address}
        trained = train_pack(paths, pack, Settings(), **options)
        evaluated = evaluate_files(paths, tmp_path / "report", Settings(), model="starter", **options)
        run = rank_files(paths, Settings(), now=now, model=pack, scheduler=cluster.scheduler_address)
        assert any("process_bucket" in name for name in list(cluster.scheduler.task_prefixes))

    with read_cohort(paths, Mapper()) as cohort:
        expected_population = assess_sufficiency(collect_follow_ups(cohort, AS_OF), AS_OF).population
    assert trained.pack.manifest.population == expected_population
    assert evaluated.report.results.cohort.counts.rows == expected_population.rows
    expected_risks = {row.patient: row.risk for row in rank_files(paths, Settings(), now=now, model=pack).rows}
    assert {row.patient: row.risk for row in run.rows} == pytest.approx(expected_risks)
