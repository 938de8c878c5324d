"""A chart with raw CGM readings filed as laboratory results."""

from datetime import date, datetime, timedelta
from urllib.parse import urlencode

import msgspec
import pytest

from fhir_mapping.client import paging
from fhir_mapping.client.search import Deadline, IncompleteChartError, fetch_complete_chart
from fhir_mapping.inputs import DEFAULT_TYPES, build_queries
from fhir_mapping.terminology.site import SiteMapping
from tests import fhir_builders
from tests.fhir_mapping.client.server import (
    MAPPER,
    build_outcome,
    build_patient_resources,
    build_response,
    build_searchset,
)

CGM_TOKEN = f"{fhir_builders.LOINC}|99504-3"
ALL_FEATURES = {"code:not", "_sort", "date", "date:missing", "total"}
UNDATED_RESULT = fhir_builders.build_observation("undated", None, "2093-3", 170, "mg/dL", issued="2026-03-01T10:00:00Z")


def build_readings(day_count=90, per_day=8, end=datetime(2026, 12, 31), code="99504-3"):
    times = (end - timedelta(days=index / per_day) for index in range(day_count * per_day))
    return [
        fhir_builders.build_observation(f"g{at:%y%j%H%M}", f"{at:%FT%T}Z", code, 90 + at.hour, "mg/dL") for at in times
    ]


class LaboratorySearch:
    """Answers laboratory searches, applying the optional parameters in `features` and ignoring or refusing the rest."""

    def __init__(self, server, readings, features, *, is_strict=False, page_size=20):
        self.features, self.is_strict, self.page_size = features, is_strict, page_size
        self.resources = [*readings, UNDATED_RESULT, *build_patient_resources()]
        self.results = [item for item in self.resources if item["resourceType"] == "Observation"]
        server.add_responses("category=laboratory", self.respond)

    def respond(self, request):
        if self.is_strict and set(request.args) & (ALL_FEATURES - self.features):
            return build_response(build_outcome(code="not-supported"), 400)
        matches = self.results
        for name, value in request.args.items(multi=True):
            if name == "code" or name in self.features:
                matches = self.apply_parameter(matches, name, value)
        start = int(request.args.get("offset", 0))
        end = start + self.page_size
        parameters = [item for item in request.args.items(multi=True) if item[0] != "offset"]
        next_url = f"Observation?{urlencode([*parameters, ('offset', end)])}" if end < len(matches) else None
        return build_searchset(matches[start:end], next_url, len(matches) if "total" in self.features else None)

    def apply_parameter(self, results, name, value):
        if name == "_sort":
            return sorted(results, key=lambda item: item.get("effectiveDateTime", ""), reverse=value == "-date")
        if name == "date:missing":
            return [item for item in results if "effectiveDateTime" not in item]
        if name == "date":
            dated = (item for item in results if "effectiveDateTime" in item)
            return [item for item in dated if (item["effectiveDateTime"] >= value[2:]) == (value[:2] == "ge")]
        code = value.partition("|")[2]
        return [item for item in results if (item["code"]["coding"][0]["code"] == code) == (name == "code")]


def fetch_timeline(client, model_inputs=(), prefetch=None, seconds=60):
    chart_queries = build_queries(DEFAULT_TYPES, SiteMapping(), frozenset(model_inputs))
    deadline = Deadline.after(seconds)
    chart = fetch_complete_chart("p1", chart_queries, MAPPER, deadline=deadline, client=client, prefetch=prefetch)
    return MAPPER.build_timeline(chart.resources, "p1")


def list_cgm_use(timeline):
    snapshots = [timeline.get_snapshot(date(2022, 1, 1) + timedelta(days)) for days in range(0, 2500, 5)]
    return [bool(snapshot.get_active_treatment("cgm")) for snapshot in snapshots]


@pytest.fixture
def page_limit(monkeypatch):
    """Makes a sequential read of all readings fail, as the deadline would."""
    monkeypatch.setattr(paging, "MAX_PAGES", 10)


@pytest.mark.parametrize("has_earlier_use", [False, True])
def test_code_not_samples_readings_and_keeps_cgm_use(server, client, page_limit, has_earlier_use):
    earlier_readings = build_readings(20, end=datetime(2023, 3, 1)) if has_earlier_use else []
    search = LaboratorySearch(server, [*build_readings(), *earlier_readings], ALL_FEATURES)
    actual, expected = fetch_timeline(client), fhir_builders.build_timeline(search.resources)
    assert actual.measurements == expected.measurements
    assert list_cgm_use(actual) == list_cgm_use(expected)
    assert actual.treatments["cgm"][-1] == expected.treatments["cgm"][-1]
    assert len(server.find_requests("laboratory")) <= (9 if has_earlier_use else 4)


@pytest.mark.parametrize(("missing_feature", "is_strict"), [("code:not", True), ("code:not", False), ("_sort", False)])
def test_date_windows_read_every_result(server, client, page_limit, missing_feature, is_strict):
    search = LaboratorySearch(server, build_readings(), ALL_FEATURES - {missing_feature}, is_strict=is_strict)
    assert fetch_timeline(client) == fhir_builders.build_timeline(search.resources)


def test_readings_that_the_model_uses_are_not_sampled(server, client, page_limit):
    search = LaboratorySearch(server, build_readings(130, 4), ALL_FEATURES)
    assert fetch_timeline(client, [f"result|{CGM_TOKEN}|mg/dl"]) == fhir_builders.build_timeline(search.resources)


def test_unmapped_sensor_code_is_read_in_full(server, client, page_limit):
    search = LaboratorySearch(server, build_readings(6, 48, code="local"), ALL_FEATURES)
    assert fetch_timeline(client) == fhir_builders.build_timeline(search.resources)


@pytest.mark.parametrize("features", [set(), {"date", "total"}], ids=["no date search", "windows miss a result"])
def test_unsupported_server_is_read_in_sequence_or_names_settings(server, client, monkeypatch, features):
    search = LaboratorySearch(server, build_readings(30), features)
    assert fetch_timeline(client) == fhir_builders.build_timeline(search.resources)
    monkeypatch.setattr(paging, "MAX_PAGES", 10)
    with pytest.raises(IncompleteChartError, match=r"labs .*CGM.*deadline_seconds.*observation_codes"):
        fetch_timeline(client)


def test_prefetched_first_page_starts_the_strategy(server, client, page_limit):
    readings = build_readings()
    search = LaboratorySearch(server, readings, ALL_FEATURES)
    first_page = build_searchset(readings[:20], "https://internal.example/session/1")
    actual = fetch_timeline(client, prefetch={"labs": msgspec.json.encode(first_page)})
    assert actual.measurements == fhir_builders.build_timeline(search.resources).measurements


def test_export_deadline_reads_in_sequence(server, client):
    search = LaboratorySearch(server, build_readings(30), ALL_FEATURES)
    assert fetch_timeline(client, seconds=900) == fhir_builders.build_timeline(search.resources)
    assert not server.find_requests("Observation.*(date|code:not)")
