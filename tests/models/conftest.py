from dataclasses import replace

import msgspec
import pytest

from cds_service.demo.simulator import Clinic, write_clinic
from fhir_mapping.clinical.timeline import InMemoryCohort
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.inputs import ALL_TYPES
from fhir_mapping.mapping.mapper import Mapper
from models.inference.pack import load_pack, write_pack
from models.training.fitting import fit_model
from models.training.rows import build_rows
from models.validation.patient_description import describe_patient
from tests.models.patient_builders import AS_OF


@pytest.fixture(scope="session")
def starter():
    return load_pack("starter")


@pytest.fixture(scope="session")
def changed_pack(starter, tmp_path_factory):
    """Return a function that writes the starter pack with replaced manifest or model fields."""

    def write_changed_pack(model=None, **manifest):
        manifest = msgspec.structs.replace(starter.manifest, **manifest)
        return write_pack(tmp_path_factory.mktemp("pack"), manifest, replace(starter.model, **(model or {})))

    return write_changed_pack


@pytest.fixture(scope="session")
def clinic():
    return Clinic(seed=8101, end=AS_OF, notes=True)


@pytest.fixture(scope="session")
def clinic_files(clinic, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinic")
    write_clinic(clinic, 300, directory)
    return directory


@pytest.fixture(scope="session")
def timelines(clinic_files):
    with read_cohort([clinic_files], Mapper(types=ALL_TYPES)) as cohort:
        return sorted(
            (timeline for batch in cohort.map(list) for timeline in batch),
            key=lambda timeline: timeline.demographics.id,
        )


@pytest.fixture(scope="session")
def rows(timelines):
    return build_rows(InMemoryCohort(timelines), AS_OF, describe=describe_patient)


@pytest.fixture(scope="session")
def fitted(rows):
    return fit_model(rows, seed=3, fold_count=3, min_lstm_event_patient_count=20)
