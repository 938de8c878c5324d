import json

import pytest
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.config.settings import Settings
from cds_service.config.site import load_site_config
from cds_service.errors import ServiceError
from fhir_mapping.inputs import REQUIRED_TYPES
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import build_low_risk_chart

TRAINED = {"systems": {"urn:local:icd": fhir_builders.ICD10CM}, "codes": {"hba1c": ["urn:lab|A1"]}}


@pytest.fixture(scope="module")
def pack(make_pack):
    return make_pack(mapping=TRAINED, inputs=(*REQUIRED_TYPES, "DocumentReference"))


def load_site(pack, **mapping):
    return load_site_config(Settings.model_validate({"mapping": mapping}), pack)


def test_pack_mapping_is_applied(pack):
    assert load_site(pack).mapping == load_site(pack, **TRAINED).mapping
    assert load_site(pack).mapping.codes == TRAINED["codes"]
    assert load_site(pack, **TRAINED).notice is None


def test_added_mapping_is_merged_and_reported(pack):
    extended = load_site(pack, codes={"hba1c": ["urn:lab|A2"]})
    assert extended.mapping.codes["hba1c"] == ["urn:lab|A1", "urn:lab|A2"]
    assert extended.notice == "The model was trained without these settings: mapping.codes.hba1c."


@pytest.mark.parametrize(
    "mapping",
    [
        {"systems": {"urn:local:icd": fhir_builders.ICD9}},
        {"codes": {"cholesterol": ["urn:lab|A1"]}},
        {"codes": {"ignore": ["urn:lab|A1"]}},
        {"observation_codes": ["http://loinc.org|4548-4"]},
    ],
)
def test_conflicting_mapping_is_rejected(pack, mapping):
    with pytest.raises(ServiceError, match="contradict the mapping that the model was trained with"):
        load_site(pack, **mapping)


def test_discovery_follows_pack_inputs(start_app, ehr, pack):
    services = start_app(model=pack).get("/cds-services", headers=ehr.build_headers("/cds-services")).json["services"]
    assert services[0]["prefetch"]["notes"] == "DocumentReference?patient={{context.patientId}}"
    assert "coverage" not in services[0]["prefetch"]


def test_unavailable_type_is_not_requested_and_is_shown_on_the_card(start_app, ehr):
    client = start_app(ehr=[ehr.build_table(unavailable_types=["Coverage"])])
    services = client.get("/cds-services", headers=ehr.build_headers("/cds-services")).json["services"]
    assert "coverage" not in services[0]["prefetch"]
    assert "not read: insurance" in ehr.fetch_card(client, build_low_risk_chart(), without=["coverage"])["detail"]


def test_model_that_needs_an_unavailable_type_fails_startup(start_app, ehr):
    for keys in ({"unavailable_types": ["Coverage"]}, {"ehr": [ehr.build_table(unavailable_types=["Coverage"])]}):
        with pytest.raises(ServiceError, match="trained with Coverage"):
            start_app(model="starter", **keys)


def test_queries_command_matches_discovery(sandbox):
    def run_queries(*options):
        return CliRunner().invoke(build_app(("queries",)), ["queries", "--model", "starter", *options]).stdout

    prefetch = sandbox.get("/cds-services").json["services"][0]["prefetch"]
    registration = json.loads(run_queries("--json"))
    assert registration["prefetch"] == prefetch
    assert {"patient/Observation.rs", "patient/Medication.rs"} <= set(registration["hook_scopes"]["v2"].split())
    assert set(prefetch.values()) <= set(run_queries().split())
