import pytest

from cds_service.config.settings import Settings
from cds_service.workflows.check.findings import check_files
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.mapping.mapper import Mapper
from models.training.sample_size import assess_sufficiency, collect_follow_ups, find_data_end
from tests.cds_service import clinic


@pytest.mark.parametrize("latest_patient_days", [45, 0])
def test_sufficiency_uses_the_data_end_of_training(tmp_path, latest_patient_days):
    """One patient's records 45 days after all others move the as-of date, but not the end of training."""
    charts = [clinic.build_chart(f"p{index}", "Child", last_seen_days=45) for index in range(24)]
    charts.append(clinic.build_chart("latest", "Child", last_seen_days=latest_patient_days))
    paths = [clinic.write_ndjson(tmp_path / "clinic.ndjson", [item for chart in charts for item in chart])]

    result = check_files(paths, Settings(), today=clinic.TODAY, validate=False)

    with read_cohort(paths, Mapper()) as cohort:
        end = find_data_end(cohort, clinic.TODAY)
        assert result.sufficiency == assess_sufficiency(collect_follow_ups(cohort, end), end)
    assert (result.as_of - end).days == 45 - latest_patient_days
