"""Mapping of public data sets: MIMIC, Synthea, CMS122 and the US Core examples."""

import gzip
import json
from datetime import date

from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.terminology.site import SiteMapping
from tests.fhir_builders import ICD9, ICD10CM

MIMIC = "http://mimic.mit.edu/fhir/mimic/CodeSystem/mimic-diagnosis-icd"
MIMIC_T1D = "bc2a74ce-4069-5983-9423-1c175f7854d9"


def read_snapshots(path, as_of=date(2027, 1, 2), **mapping):
    with read_cohort([path], Mapper(SiteMapping(**mapping))) as cohort:
        return {
            snapshot.demographics.id: snapshot.get_snapshot(as_of) for batch in cohort.map(list) for snapshot in batch
        }


def test_mimic(shared_data):
    snapshots = read_snapshots(
        shared_data / "fhir-mimic-iv-demo", date(2141, 1, 1), systems={f"{MIMIC}10": ICD10CM, f"{MIMIC}9": ICD9}
    )
    chart = snapshots[MIMIC_T1D]
    assert len(snapshots) == 100
    assert (chart.not_t1d_reason, chart.onset.event_date, chart.onset.confirmed) == (None, date(2137, 6, 19), False)
    assert [(str(episode.event_date), len(episode.sources)) for episode in chart.dka_episodes] == [
        ("2137-06-19", 1),
        ("2140-10-03", 2),
    ]


def test_mimic_without_mapping_recognizes_icd_codes_in_local_systems(shared_data):
    chart = read_snapshots(shared_data / "fhir-mimic-iv-demo", date(2141, 1, 1))[MIMIC_T1D]
    assert chart.not_t1d_reason is None
    assert [str(episode.event_date) for episode in chart.dka_episodes] == ["2137-06-19", "2140-10-03"]


def test_synthea(shared_data):
    snapshots = read_snapshots(shared_data / "fhir-synthea")
    expected = {}
    for path in (shared_data / "fhir-synthea").glob("*.json.gz"):
        resources = [entry["resource"] for entry in json.loads(gzip.decompress(path.read_bytes()))["entry"]]
        results = [
            record
            for record in resources
            if record["resourceType"] == "Observation" and record["code"]["coding"][0]["code"] == "4548-4"
        ]
        values = {(record["effectiveDateTime"][:10], record["valueQuantity"]["value"]) for record in results}
        expected[resources[0]["id"]] = {(event_date, value) for event_date, value in values if value >= 3}
    assert {
        id: {(str(result.event_date), result.value) for result in chart.hba1c} for id, chart in snapshots.items()
    } == expected
    assert sum(map(bool, expected.values())) == 5
    assert all(
        chart.not_t1d_reason and chart.visits and chart.get_latest_measurement("systolic")
        for chart in snapshots.values()
    )


def test_cms122(shared_data):
    chart = read_snapshots(shared_data / "fhir-cms122")["numer-CMS122"]
    assert [result.value for result in chart.hba1c] == [7.1, 9.1]
    assert (chart.onset.event_date, chart.demographics.race, chart.demographics.ethnicity) == (
        date(2009, 1, 16),
        "white",
        "not_hispanic",
    )


def test_us_core(shared_data):
    snapshots = read_snapshots(shared_data / "fhir-us-core")
    chart = snapshots["example"]
    assert not any(snapshot.hba1c for snapshot in snapshots.values())
    assert (chart.get_primary_insurance().kind, chart.demographics.race) == ("public", "multiple")
    assert {"height", "weight", "bmi"} <= set(chart.measurements)
    assert snapshots["deceased-example"].is_deceased
