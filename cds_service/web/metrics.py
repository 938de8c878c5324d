"""Prometheus metrics. Every label takes its values from the settings or a short fixed list, never from a request."""

import logging
import math
import os
from datetime import datetime, time
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess, values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from cds_service.config.settings import Settings
from cds_service.store import Store, StoreError
from cds_service.web.clock import Clock
from cds_service.workflows.rank.rows import RunMetadata
from fhir_mapping.client.http import RequestEvent
from models.inference.manifest import PackManifest

log = logging.getLogger(__name__)

_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


def enable_multiprocess_metrics(directory: Path) -> None:
    """Store metrics in files under `directory`, so that any worker reports the sum over all workers."""
    os.environ[_DIRECTORY_VARIABLE] = str(directory)
    # The library selects its value class at import, which may already have happened.
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]


def remove_worker_gauges(pid: int) -> None:
    """Otherwise the calls that a killed worker was waiting on would be counted for ever."""
    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]


class RunAgeCollector(Collector):
    """Reads the database at each scrape, because another process saves the runs."""

    def __init__(self, settings: Settings, store: Store, clock: Clock) -> None:
        self._settings, self._store, self._clock = settings, store, clock

    def collect(self) -> list[GaugeMetricFamily]:
        ages = GaugeMetricFamily(
            "t1d_cds_last_run_age_seconds", "Time since the outreach list in use was saved.", labels=["ehr"]
        )
        data_ages = GaugeMetricFamily(
            "t1d_cds_last_run_data_age_seconds", "Time since the last day in that list's records.", labels=["ehr"]
        )
        try:
            for ehr in self._settings.ehr:
                if run := self._store.runs.find_latest_run(ehr.fhir_server, RunMetadata):
                    end_of_day = datetime.combine(run.metadata.data_end or run.as_of, time.max).astimezone()
                    now = self._clock.now()
                    ages.add_metric([ehr.fhir_server], (now - run.saved_at).total_seconds())
                    data_ages.add_metric([ehr.fhir_server], max((now - end_of_day).total_seconds(), 0))
                elif ehr.outreach_users:
                    ages.add_metric([ehr.fhir_server], math.inf)  # an alert on the age fires for a missing list too
                    data_ages.add_metric([ehr.fhir_server], math.inf)
        except StoreError as error:
            log.warning("the age of the last run could not be read: %s", error)
            return []
        return [ages, data_ages]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.requests = self._create_counter("requests", "HTTP requests answered.", "route", "status")
        self.assessments = self._create_counter("assessments", "Charts assessed, by result.", "service", "status")
        self.cards = self._create_counter("cards", "Cards made, by how they were shown.", "service", "shown")
        self.feedback = self._create_counter("feedback", "Feedback items, with repeats.", "service", "outcome")
        self.request_seconds = Histogram(
            "t1d_cds_request_seconds", "Time to answer.", ["route"], buckets=_LATENCY_BUCKETS, registry=self._registry
        )
        self._fhir_errors = self._create_counter("fhir_errors", "Failed requests to an EHR.", "ehr", "error")
        self._fhir_seconds = Histogram(
            "t1d_cds_fhir_request_seconds",
            "Duration of each request to an EHR.",
            ["ehr"],
            buckets=_LATENCY_BUCKETS,
            registry=self._registry,
        )
        self.waiting_calls = Gauge(
            "t1d_cds_waiting_calls",
            "Calls that are fetching a chart.",
            ["ehr"],
            registry=self._registry,
            multiprocess_mode="livesum",
        )
        self._model_info = Gauge(
            "t1d_cds_model_info",
            "The model pack in use.",
            ["id", "trained_on"],
            registry=self._registry,
            multiprocess_mode="max",
        )

    def observe_fhir_request(self, ehr: str, event: RequestEvent) -> None:
        self._fhir_seconds.labels(ehr).observe(event.seconds)
        if event.error:
            self._fhir_errors.labels(ehr, event.status or event.error).inc()

    def set_model(self, manifest: PackManifest | None) -> None:
        self._model_info.labels(*((manifest.id, manifest.trained_on) if manifest else ("none", "none"))).set(1)

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"t1d_cds_{name}", description, labels, registry=self._registry)

    def render_exposition(self) -> bytes:
        if _DIRECTORY_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        return generate_latest(multiprocess.MultiProcessCollector(None))  # type: ignore[no-untyped-call]
