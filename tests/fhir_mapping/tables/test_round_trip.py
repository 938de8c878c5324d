"""The simulator's tables import to the same assessments as its FHIR form."""

from datetime import date

import pytest

from cds_service.api import Assessor, import_tables, load_settings
from cds_service.demo.simulator import Clinic, write_clinic
from cds_service.demo.simulator.table_output import write_clinic_tables
from fhir_mapping.tables.schema import TABLES

END = date(2026, 12, 31)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, clinic = tmp_path_factory.mktemp("clinic"), Clinic(seed=1, end=END)
    write_clinic(clinic, 40, directory / "fhir")
    counts = write_clinic_tables(clinic, 40, directory / "tables", compress=True)
    assert set(counts) == set(TABLES)
    assert (
        import_tables(directory / "tables", directory / "imported", load_settings(None), today=END).row_counts == counts
    )
    return directory


def drop_sources(value):
    """A panel's components and an Encounter's reason become resources with ids of their own."""
    if isinstance(value, dict):
        return {key: drop_sources(item) for key, item in value.items() if key not in ("source", "sources")}
    return list(map(drop_sources, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("as_of", [END, date(2024, 6, 1)])
def test_assessments_equal_those_from_fhir(directory, as_of):
    assessor = Assessor("starter")
    expected, actual = (assessor.files(directory / name, as_of) for name in ("fhir", "imported"))
    assert sum(bool(item.dka and item.snapshot.dka_episodes) for item in expected) >= 3
    for from_fhir, from_tables in zip(expected, actual, strict=True):
        assert from_tables.snapshot.demographics == from_fhir.snapshot.demographics
        assert drop_sources(from_tables.to_json()) == drop_sources(from_fhir.to_json())
