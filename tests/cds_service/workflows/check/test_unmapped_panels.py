import pytest

from cds_service.config.settings import Settings
from cds_service.workflows.check.findings import check_files
from tests.cds_service import clinic
from tests.fhir_builders import build_observation, build_patient


@pytest.mark.parametrize(("code", "expected_codes"), [("107931-8", []), ("106793-3", []), ("2345-7", ["2345-7"])])
def test_cgm_panel_is_not_listed_as_unmapped(tmp_path, code, expected_codes):
    resources = [build_patient(), build_observation("o1", "2026-06-01", code, 1, "%")]
    path = clinic.write_ndjson(tmp_path / "clinic.ndjson", resources)
    result = check_files([path], Settings(), today=clinic.TODAY, validate=False)
    assert [item.code for item in result.files.unmapped_codes] == expected_codes
