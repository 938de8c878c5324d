import json
import math
from datetime import date

import pytest

from cds_service.api import Assessor, SourceError
from fhir_mapping.cohort import reader
from tests.fhir_builders import (
    build_bundle,
    build_dka_stay,
    build_hba1c,
    build_patient,
    build_reference,
    build_t1d_condition,
)

CHART = [
    build_patient(),
    build_t1d_condition(),
    build_hba1c("a9", "2026-11-02", 10.4),
    build_hba1c("a3", "2026-01-02", 9, "g/dL\x1b[2J"),
    *build_dka_stay("e7", "2026-08-14", "2026-08-16"),
    build_patient("p2"),
]
AS_OF = ("--as-of", "2027-01-02")


def test_json_has_one_line_per_patient(run_command, write_chart):
    result = run_command("assess", write_chart(CHART), *AS_OF, "--model", "starter", "--json")
    assessment, other = map(json.loads, result.stdout.splitlines())
    assert (assessment["status"], other["status"], "dka" in other) == ("assessed", "not_eligible", False)
    assert assessment["timeline"]["hba1c"] == [{"date": "2026-11-02", "percent": 10.4, "source": "Observation/a9"}]
    assert assessment["timeline"]["dka_episodes"] == [{"date": "2026-08-14", "sources": ["Encounter/e7"]}]
    dka = assessment["dka"]
    log_odds = dka["baseline_log_odds"] + sum(driver["shap"] for driver in dka["drivers"])
    assert 1 / (1 + math.exp(-log_odds)) == pytest.approx(dka["risk"])
    assert assessment["model"]["trained_on"] == "simulated"
    assert Assessor("starter").bundle(build_bundle(CHART), date(2027, 1, 2))[0].to_json()["dka"] == dka


def test_text_labels_simulated_model_and_escapes_control_characters(run_command, write_chart):
    output = run_command("assess", write_chart(CHART), *AS_OF, "--model", "starter", "--patient", "p1").stdout
    assert "simulated model" in output
    assert "DKA admission on 14 Aug" in output
    assert "Observation/a3: unit g/dL" in output
    assert "\x1b" not in output
    assert "p2" not in output


def test_unencodable_character_is_escaped(run_command, write_chart, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = run_command("assess", write_chart([*CHART, build_hba1c("odd", "2026-01-03", 9, "µmol")]), *AS_OF)
    assert (result.returncode, r"unit \xb5mol" in result.stdout) == (0, True)


def test_no_model_gives_no_risk(run_command, write_chart):
    assessment = json.loads(run_command("assess", write_chart(CHART[:-1]), *AS_OF, "--json").stdout)
    assert (assessment["status"], "dka" in assessment, assessment["model"]) == ("assessed", False, None)
    assert assessment["published"].items() >= {"dka_tier": None, "poor_control_probability": None}.items()
    text = " ".join(run_command("assess", write_chart(CHART[:-1]), *AS_OF).stdout.split())
    assert "Risk factors DKA admission on 14 Aug" in text
    assert "Registry rate 17.6 DKA admissions a year per 100 children" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.json"], "absent.json does not exist"),
        (["chart.ndjson", "--patient", "p9"], "no Patient with the id 'p9'"),
        (["chart.ndjson", "--model", "nowhere"], "nowhere"),
        (["chart.ndjson", "--as-of", "2/1/2027"], "expected a date such as"),
        (["chart.ndjson", "--jsn"], "--jsn"),
        ([], "give either files"),
    ],
)
def test_invalid_argument_prints_one_line(run_command, write_chart, arguments, message):
    write_chart(CHART)
    result = run_command("assess", *arguments)
    assert (result.returncode != 0, result.stdout) == (True, "")
    [line] = result.stderr.splitlines()
    assert message in line


def test_api_result_is_the_same_with_worker_processes(write_chart, tmp_path, monkeypatch):
    assessor, as_of = Assessor("starter"), date(2027, 1, 2)
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    from_files = assessor.files(tmp_path / write_chart(CHART), as_of)
    assert [assessment.to_json() for assessment in from_files] == [
        assessment.to_json() for assessment in assessor.bundle(build_bundle(CHART), as_of)
    ]


def test_api_rejects_incomplete_search_page():
    page = build_bundle(CHART) | {"link": [{"relation": "next", "url": "https://ehr.example.org/2"}]}
    with pytest.raises(SourceError, match="one page"):
        Assessor().bundle(page, date(2027, 1, 2))


def test_api_rejects_bundle_with_error_outcome():
    failed = {"resourceType": "OperationOutcome", "issue": [{"severity": "error"}]}
    with pytest.raises(SourceError, match="a server's error"):
        Assessor().bundle(build_bundle([*CHART, failed]), date(2027, 1, 2))


def test_retired_id_gives_surviving_patient_result(run_command, write_chart):
    retired = build_patient("old", link=[{"type": "replaced-by", "other": build_reference("Patient/p1")}])
    stay = build_dka_stay("e1", "2026-08-14", "2026-08-16", patient="old")
    path = write_chart([retired, *stay, build_patient(), build_t1d_condition(), build_hba1c("a", "2026-11-02", 10.4)])
    arguments = ("assess", path, "--as-of", "2027-01-02", "--model", "starter", "--json")
    output = run_command(*arguments, "--patient", "old").stdout
    assert output == run_command(*arguments).stdout
    assert [episode["date"] for episode in json.loads(output)["timeline"]["dka_episodes"]] == ["2026-08-14"]
