"""A site's `[[features]]` and `[[subgroups]]`, from the settings to the pack and its drivers."""

import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from cds_service.config.settings import Settings
from cds_service.config.site import resolve_site_config
from cds_service.errors import ServiceError
from fhir_mapping.inputs import ALL_TYPES
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from models.assessment.assess import assess_patient
from models.features.catalogue import FEATURE_COLUMNS, FEATURE_NAMES, compute_current_features
from models.inference.pack import load_pack, write_pack
from models.inference.trees import TreeEnsemble
from tests import fhir_builders
from tests.models.patient_builders import AS_OF, build_regular_care, format_days_ago

DISTRESS = {"name": "distress", "label": "Diabetes distress", "codes": ["urn:lab|PAID"]}
TRANSPORT = {"name": "transport", "label": "No transport", "codes": ["urn:intake|q7"]}


def build_score(days, value, unit="{score}", **fields):
    code = fhir_builders.build_concept("urn:lab", "PAID")
    return fhir_builders.build_observation(f"s{days}", format_days_ago(days), "", value, unit, code=code, **fields)


def build_answer(**answer):
    fields = {"questionnaire": "urn:intake|2", "item": [{"linkId": "q7", "answer": [answer]}]}
    defaults = {"subject": fhir_builders.build_reference("Patient/p1"), "authored": format_days_ago(9)}
    return fhir_builders.build_resource("QuestionnaireResponse", "qr", defaults, fields)


def load_site(pack=None, **keys):
    return resolve_site_config(Settings.model_validate(keys), pack)


def build_timeline(site, *resources, **patient):
    chart = [fhir_builders.build_patient(**patient), fhir_builders.build_t1d_condition(), *build_regular_care()]
    document = read_document(json.dumps(fhir_builders.build_bundle([*chart, *resources])).encode())
    return Mapper(site.mapping, ALL_TYPES).build_timeline(document.resources, "p1")


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """The starter pack, with trees that split on `DISTRESS` alone."""
    xgboost = pytest.importorskip("xgboost")
    starter, matrix = load_pack("starter"), np.zeros((200, len(FEATURE_NAMES)), np.float32)
    matrix[:, FEATURE_COLUMNS["local_1"]] = scores = np.arange(200) / 2
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, xgboost.DMatrix(matrix, scores > 50), 2)
    trees = TreeEnsemble(bytes(booster.save_raw("json")), [0.0] * len(FEATURE_NAMES), FEATURE_NAMES)
    mapping = load_site(features=[DISTRESS]).mapping.model_dump(mode="json", exclude_defaults=True)
    manifest = msgspec.structs.replace(starter.manifest, mapping=mapping)
    return write_pack(tmp_path_factory.mktemp("pack"), manifest, replace(starter.model, trees=trees))


@pytest.mark.parametrize(
    ("feature", "resources", "expected"),
    [
        (DISTRESS, [build_score(100, 10), build_score(20, 62), build_score(-5, 99)], 62),
        (DISTRESS, [build_score(400, 10)], None),
        (DISTRESS | {"max_age_days": 500}, [build_score(400, 10)], 10),
        (DISTRESS, [build_score(20, 62, status="entered-in-error")], None),
        (DISTRESS | {"unit": "mg/dL"}, [build_score(30, 90, "mg/dL"), build_score(20, 5, "mmol/L")], 90),
        (DISTRESS | {"answers": {"High": 2}}, [build_score(20, None, valueString="HIGH")], 2),
        (TRANSPORT, [build_answer(valueBoolean=True)], 1),
        (TRANSPORT, [build_answer(valueInteger=0)], 0),
        (TRANSPORT | {"answers": {"never": 3}}, [build_answer(valueCoding={"code": "never"})], 3),
        (TRANSPORT, [build_answer(valueCoding={"code": "declined"})], None),
    ],
)
def test_feature_value(feature, resources, expected):
    snapshot = build_timeline(load_site(features=[feature]), *resources).get_snapshot(AS_OF)
    assert compute_current_features(snapshot).get("local_1") == expected


def test_pack_carries_its_definition_and_label(pack):
    site = load_site(pack)
    low, high = (assess_patient(build_timeline(site, build_score(10, score)), AS_OF, pack) for score in (20, 80))
    (driver,) = (driver for driver in high.dka.drivers if driver.label == "Diabetes distress")
    assert (driver.phrase, driver.sources) == ("Diabetes distress: 80 on 23 Dec", ["Observation/s10"])
    assert high.dka.risk > low.dka.risk
    assert "diabetes distress" in assess_patient(build_timeline(site), AS_OF, pack).missing
    assert [query.is_best_effort for query in site.queries if "PAID" in query.filter] == [False]


def test_settings_cannot_reorder_or_redefine_the_features_of_a_pack(pack):
    site = load_site(pack, features=[TRANSPORT, DISTRESS | {"label": "PAID"}])
    assert [feature.label for feature in site.mapping.features] == ["PAID", "No transport"]
    assert site.added_keys == ("features.transport",)
    with pytest.raises(ServiceError, match=r"features\.distress has another definition"):
        load_site(pack, features=[DISTRESS | {"codes": ["urn:lab|OTHER"]}])
    with pytest.raises(ServiceError, match="built-in feature"):
        load_site(features=[DISTRESS | {"name": "hba1c"}])


def test_subgroups_are_exposed_and_are_no_features():
    language = {"name": "language", "label": "Language", "answers": {"es": "Spanish"}}
    site = load_site(subgroups=[language, TRANSPORT])
    communication = [{"language": fhir_builders.build_concept("urn:ietf:bcp:47", "es-MX")}]
    snapshot = build_timeline(site, build_answer(valueBoolean=False), communication=communication).get_snapshot(AS_OF)
    assert snapshot.subgroups == {"language": "Spanish", "transport": "no"}
    assert "local_1" not in compute_current_features(snapshot)
    assert build_timeline(site).get_snapshot(AS_OF).subgroups == {"language": None, "transport": None}
