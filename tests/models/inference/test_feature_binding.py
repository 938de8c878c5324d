"""Packs bind features by name, so a changed catalogue does not change a stored pack's results.

format-1/expected.json holds the output of release be03a72 for the pack in that directory and `build_timelines`.
"""

import json
import os
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest

from models.assessment.assess import assess_timelines
from models.assessment.drivers import Driver
from models.errors import ModelError
from models.features.catalogue import FeatureSpec
from models.inference.manifest import PackManifest
from models.inference.pack import MANIFEST, REQUIRED_FILES, _compute_pack_id, load_pack, write_pack
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_high_risk_timeline,
    build_regular_care,
    build_timeline,
    build_visit,
)

ROOT = Path(__file__).parents[3]
FORMAT_1 = ROOT / "tests/models/format-1"
EXTRA_FEATURE = 'FeatureSpec("extra_{0}", "Extra", "extra_{0}", lambda c: 1e4, "mmHg"),\n'


def build_timelines():
    return [
        build_high_risk_timeline(),
        build_timeline(build_regular_care(7)),
        build_timeline(build_regular_care(10), build_dka_stay(900), age=9),
        build_timeline(build_visit(600), build_hba1c(600, 9)),
    ]


def predict_results(pack):
    return [
        {
            "tier": result.dka.tier,
            "risk": result.dka.risk,
            "lstm_risk": result.dka.lstm_risk,
            **{f"shap:{driver.concept}": driver.shap for driver in result.dka.drivers},
            **{f"feature:{name}": value for name, value in result.dka.features.items()},
        }
        for result in assess_timelines(build_timelines(), AS_OF, pack)
    ]


def copy_with_renamed_feature(directory, old_name, new_name):
    """Return a valid copy of the format 1 pack, as a version with a different catalogue would have written it."""
    shutil.copytree(FORMAT_1, directory, dirs_exist_ok=True)
    features = (directory / "features.json").read_bytes().replace(f'"{old_name}"'.encode(), f'"{new_name}"'.encode())
    assert new_name.encode() in features
    (directory / "features.json").write_bytes(features)
    manifest = msgspec.json.decode((directory / MANIFEST).read_bytes(), type=PackManifest)
    manifest.checksums["features.json"] = sha256(features).hexdigest()
    manifest = msgspec.structs.replace(manifest, id=_compute_pack_id(manifest))
    (directory / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    return directory


def test_format_1_pack_gives_results_of_release():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    for result, expected_result in zip(predict_results(load_pack(FORMAT_1)), expected, strict=True):
        assert result.keys() == expected_result.keys()
        for key, value in expected_result.items():
            assert result[key] == (pytest.approx(value, rel=1e-5) if isinstance(value, float) else value), key


def test_inserted_features_change_neither_results_nor_rewritten_pack(tmp_path):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    catalogue = tmp_path / "models/features/catalogue.py"
    source = catalogue.read_text()
    for index, anchor in enumerate(['FeatureSpec("dka_count"', 'FeatureSpec("hba1c_year"', 'FeatureSpec("pump"']):
        source = source.replace(anchor, EXTRA_FEATURE.format(index) + anchor)
    catalogue.write_text(source)
    script = """
import json, pathlib
from models.features.catalogue import FEATURE_NAMES
from tests.models.inference.test_feature_binding import FORMAT_1, load_pack, predict_results, write_pack
assert FEATURE_NAMES[0] == "extra_0" and "extra_2" in FEATURE_NAMES
packs = [load_pack("starter"), load_pack(FORMAT_1)]
write_pack(pathlib.Path(), packs[1].manifest, packs[1].model)
print(json.dumps([predict_results(pack) for pack in packs]))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert json.loads(output) == [predict_results(load_pack(path)) for path in ("starter", FORMAT_1)]
    for name in (*REQUIRED_FILES, "lstm.onnx", MANIFEST):
        assert (tmp_path / name).read_bytes() == (FORMAT_1 / name).read_bytes(), name


@pytest.mark.parametrize("name", ["days_since_dka", "cgm"], ids=["read by trees", "read by LSTM only"])
def test_pack_that_reads_unknown_feature_is_rejected_by_name(tmp_path, name):
    with pytest.raises(ModelError, match="does not compute: future_feature;"):
        load_pack(copy_with_renamed_feature(tmp_path, name, "future_feature"))


def test_unknown_feature_that_pack_does_not_read_is_ignored(tmp_path):
    pack = load_pack(copy_with_renamed_feature(tmp_path, "race_other", "future_feature"))
    assert predict_results(pack) == predict_results(load_pack(FORMAT_1))
    assert write_pack(tmp_path, pack.manifest, pack.model).id == pack.id


@pytest.mark.parametrize(
    ("value", "unit", "expected"), [(118.0, "mmHg", "118 mmHg"), (4.256, "%", "4.26%"), (False, "", "no")]
)
def test_concept_without_describer_gets_default_text(value, unit, expected):
    snapshot = build_timeline().get_snapshot(AS_OF)
    feature = FeatureSpec("extra", "Extra", "extra", lambda _: value, unit)
    driver = Driver("extra", 0.1, True, snapshot, [feature], snapshot)
    assert (driver.value, driver.phrase) == (expected, f"Extra: {expected}")
