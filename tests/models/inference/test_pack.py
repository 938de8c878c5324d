import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from models.assessment.assess import assess_patient
from models.errors import ModelError
from models.inference.lstm import Lstm
from models.inference.pack import MANIFEST, REQUIRED_FILES, STARTER_DIRECTORY, load_pack
from tests.models.patient_builders import AS_OF, build_high_risk_timeline

FORMAT_1 = Path(__file__).parents[1] / "format-1"


@pytest.fixture
def pack_directory(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "pack"))


def test_starter_is_simulated_and_validated(starter):
    assert (starter.trained_on, starter.id.partition("-")[0]) == ("simulated", "simulated")
    assert (starter.manifest.lstm_served, starter.manifest.uses_race) == (True, False)
    assert json.loads((STARTER_DIRECTORY / "report.json").read_bytes())["model"]["id"] == starter.id


@pytest.mark.parametrize("name", [*REQUIRED_FILES, "lstm.onnx", MANIFEST])
@pytest.mark.parametrize("damage", ["removed", "truncated", "emptied"])
def test_damaged_file_is_rejected(pack_directory, name, damage):
    file = pack_directory / name
    content = file.read_bytes()
    file.unlink()
    if damage != "removed":
        file.write_bytes(content[: len(content) // 2 if damage == "truncated" else 0])
    with pytest.raises(ModelError, match=name):
        load_pack(pack_directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3, "population": "another schema"}, "has format 3, and this version reads formats 1 to 2"),
        ({"trained_on": "site"}, "was changed after it was written"),
        ({"inputs": ["Patient"]}, "was changed after it was written"),
        ({"population": None}, "damaged"),
    ],
)
def test_newer_or_edited_manifest_is_rejected(pack_directory, change, message):
    manifest = pack_directory / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load_pack(pack_directory)


def test_invalid_onnx_is_rejected_on_load(starter, changed_pack):
    with pytest.raises(ModelError, match="cannot run"):
        changed_pack({"optional_lstm": Lstm(b"no network", starter.model.lstm.encoder)})


def test_pickled_pack_needs_no_files_and_is_decoded_once(pack_directory):
    pickled = pickle.dumps(load_pack(pack_directory))
    shutil.rmtree(pack_directory)
    assert pickle.loads(pickled) is pickle.loads(pickled)


def test_assessment_survives_pickling(starter):
    assessment = assess_patient(build_high_risk_timeline(), AS_OF, starter)
    assert pickle.loads(pickle.dumps(assessment)).to_json() == assessment.to_json()


def predict_risks(pack):
    risk = assess_patient(build_high_risk_timeline(), AS_OF, pack or load_pack("starter")).dka
    return risk.risk, risk.lstm_risk


def test_threads_and_forked_workers_predict_same_risks(starter):
    expected = predict_risks(starter)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(predict_risks, [starter] * 40)) == {expected}
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as forked:
        assert forked.submit(predict_risks, starter).result(timeout=60) == expected


def test_serving_loads_no_training_library_or_telemetry(tmp_path):
    script = """
import os, sys
from models.assessment import details
from models.inference import pack
pack.load_pack("starter")
print(*sorted({"xgboost", "torch", "pandas", "scipy", "sklearn", "models.training"} & set(sys.modules)), end="")
"""
    environment = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PYTHONPATH": str(STARTER_DIRECTORY.parents[1])}
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, env=environment
    )
    assert process.stdout == ""
    assert list(tmp_path.iterdir()) == []  # telemetry would have left a device id or a session file
