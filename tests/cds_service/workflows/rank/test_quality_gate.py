from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from cds_service.config.settings import Settings
from cds_service.demo.simulator import Clinic
from cds_service.errors import ServiceError
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.rank.quality_gate import find_input_problems
from cds_service.workflows.rank.ranking import RankingRun
from models.inference.pack import load_pack
from tests import fhir_builders
from tests.cds_service.clinic import TODAY, write_ndjson

CHARTS = [Clinic(seed=3, end=TODAY).child(number).resources() for number in range(20)]
RESOURCES = [resource for chart in CHARTS for resource in chart]


@pytest.fixture
def save_run(tmp_path):
    settings = Settings.model_validate({"ehr": [{"fhir_server": "https://ehr.example.org/fhir"}]}, context=tmp_path)

    def save_run(resources, as_of=TODAY, **options):
        path = write_ndjson(tmp_path / "clinic.ndjson", resources)
        out, now = tmp_path / "list.csv", datetime.now(UTC)
        return rank_files([path], settings, now=now, as_of=as_of, save=True, out=out, **options)

    return save_run


def drop_resources(resource_type, step=1):
    return [item for index, item in enumerate(RESOURCES) if item["resourceType"] != resource_type or index % step]


def add_results(patient_count, unit, **fields):
    patient_ids = [chart[0]["id"] for chart in CHARTS[:patient_count]]
    results = [fhir_builders.build_hba1c(f"{id}-new", str(TODAY), 9, unit, patient=id, **fields) for id in patient_ids]
    return [*RESOURCES, *results]


LOCAL_CODE = fhir_builders.build_concept("urn:lab", "X77")


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (drop_resources("Observation", 2), "usable Observation records"),
        (drop_resources("Coverage"), "0 usable Coverage records"),
        (drop_resources("Condition"), "children have a rank"),
        ([resource for chart in CHARTS[:3] for resource in chart], "ranked in the last run are not in the files"),
        (add_results(15, "%", code=LOCAL_CODE), r"unmapped result code urn:lab\|X77"),
        (add_results(10, "furlongs"), "excluded record of hba1c"),
    ],
)
def test_degraded_run_is_refused_unless_forced(save_run, tmp_path, resources, expected):
    save_run(RESOURCES)
    good_list = (tmp_path / "list.csv").read_bytes()
    for _ in range(2):  # a refused run must not become the reference
        with pytest.raises(ServiceError, match=expected):
            save_run(resources)
    assert (tmp_path / "list.csv").read_bytes() == good_list
    assert any("--force" in note for note in save_run(resources, force=True).notes)


def test_normal_changes_are_accepted(save_run):
    for days in (365, 90, 30, 1):
        save_run(RESOURCES, as_of=TODAY - timedelta(days))
    assert "urn:lab|X77" in " ".join(save_run(add_results(2, "%", code=LOCAL_CODE)).notes)
    save_run([resource for chart in CHARTS[1:] for resource in chart])
    save_run(RESOURCES, as_of=TODAY - timedelta(700))
    save_run(RESOURCES, model="starter")


def test_run_of_the_previous_release_is_a_reference(save_run):
    good = save_run(RESOURCES)
    baseline = RankingRun(msgspec.structs.replace(good.metadata, inputs=None), good.rows)
    assert find_input_problems(good, baseline, None, {}) == []
    assert find_input_problems(save_run(drop_resources("Observation"), force=True), baseline, None, {})


def test_first_run_is_compared_with_a_site_pack(save_run):
    manifest = msgspec.structs.replace(load_pack("starter").manifest, trained_on="site")
    assert find_input_problems(save_run(RESOURCES), None, manifest, {}) == []
    [problem] = find_input_problems(save_run(drop_resources("Coverage"), force=True), None, manifest, {})
    assert problem.startswith("0% of children have Coverage records")
