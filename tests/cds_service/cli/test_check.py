import re
import tomllib

from tests.cds_service import clinic
from tests.fhir_builders import (
    build_concept,
    build_condition,
    build_coverage,
    build_encounter,
    build_hba1c,
    build_observation,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
)

LOCAL = 'urn:local:"icd"'
CHART = [
    build_patient(),
    build_condition("c", "E109", system=LOCAL, onset="2021-03-04"),
    build_hba1c("a", "2026-11-02", 9),
    build_hba1c("b", "2026-08-02", 9, "pct"),
    build_hba1c("c", "2026-05-02", 9, code=build_concept("urn:lab", "77", "DCA Vantage A1c")),
    build_hba1c("d", "2026-02-02T10:00:00", 9),
    build_observation("w", "2026-11-02", "29463-7", 40, "kg", category=None),
    build_encounter("e", "2026-11-02", kind={"system": "urn:class", "code": "5", "display": "Appointment"}),
    build_coverage("v", "7"),
    build_patient("p2"),
    build_t1d_condition("t2", patient="p2"),
]


def test_suggested_settings_resolve_findings(run_command, write_chart, tmp_path):
    before = run_command("check", write_chart(CHART))
    assert before.returncode == 0
    for expected in (
        "1 of 2 can be assessed",
        "1  insufficient data: lacks: usable HbA1c",
        '"urn:local:\\"icd\\"" = "http://hl7.org/fhir/sid/icd-10-cm"',
        "too few events",
        "1  pct for hba1c",
        "1  weight",
        "https://nahdo.org/sopt|7",
        "Observation.effectiveDateTime",
        "chart.ndjson line 6",
        '"urn:class|5" = "clinic"',
    ):
        assert expected in before.stdout

    lines = before.stdout[before.stdout.index("# Lines for") :]
    (tmp_path / "site.toml").write_text(lines.replace("# hba1c =", "hba1c =").replace('# "pct"', '"pct"'))
    after = run_command("check", "chart.ndjson", "--config", "site.toml").stdout
    assert "1 of 2 can be assessed" in after
    assert "100%  confirmed onset" in after
    assert not any(mapped_term in after for mapped_term in ("pct", "Vantage", "urn:class", "urn:local"))


def test_invalid_json_line_is_listed_and_fails(run_command, write_chart, tmp_path):
    with (tmp_path / write_chart(CHART[:3])).open("a") as file:
        file.write('{"resourceType": "Obs\n')
    result = run_command("check", "chart.ndjson")
    assert result.returncode == 1
    assert "chart.ndjson line 4" in result.stdout
    assert "can be assessed" not in result.stdout


def test_unknown_resource_type_is_listed_in_c_locale(run_command, write_chart, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    others = [{"resourceType": name, "id": "x"} for name in ("Practitioner", "Observación")]
    output = run_command("check", write_chart([*CHART[:3], *others])).stdout
    assert "Invalid resources: 1\n" in output
    assert "'Observación' is not a FHIR R4 type" in output
    assert "chart.ndjson line 5" in output


def get_suggested_settings(output):
    return output[output.index("# Lines for") :]


def test_encounter_types_are_suggested_for_mixed_class(run_command, write_chart):
    support = {"system": "urn:class", "code": "13", "display": "Outpatient support"}
    encounters = [
        build_encounter("visit", "2026-06-01", kind=support, type=[{"text": "Office Visit"}]),
        build_encounter("refill", "2026-07-01", kind=support, type=[{"text": "Refill"}]),
        build_encounter("local", "2025-07-01", type=[build_concept("urn:type", "9", "Zebra")]),
        build_encounter("review", "2025-06-01", kind=support, type=[{"text": "Follow-up"}]),
        build_encounter("stay", "2025-01-01", "2025-01-03", "IMP", type=[{"text": "Follow-up"}]),
    ]
    lines = get_suggested_settings(
        run_command("check", write_chart([build_patient(), build_t1d_condition(), *encounters])).stdout
    )
    mapping = tomllib.loads(lines)["mapping"]
    assert mapping == {"encounter_classes": {}, "encounter_types": {"office visit": "clinic", "refill": "other"}}
    assert '# "urn:type|9" = "KIND"' in lines
    assert build_snapshot(*encounters, **mapping).visits[-1].source == "Encounter/visit"


def test_uncommented_suggestions_are_valid_toml(run_command, write_chart):
    results = [
        *(
            build_hba1c(f"a{code}", "2026-05-02", 9, code=build_concept("urn:lab", code, "DCA Vantage A1c"))
            for code in "12"
        ),
        *(build_hba1c(f"b{code}", "2026-05-02", 9, code=build_concept("urn:lab", code, "Zinc")) for code in "34"),
        build_hba1c("c", "2026-05-02", 9, "odd"),
        build_observation("w", "2026-11-02", "29463-7", 40, "odd"),
    ]
    lines = get_suggested_settings(
        run_command("check", write_chart([build_patient(), build_t1d_condition(), *results])).stdout
    )
    mapping = tomllib.loads(re.sub(r"^# (?=\S+ = )", "", lines, flags=re.MULTILINE))["mapping"]
    assert mapping["codes"] == {"hba1c": ["urn:lab|1", "urn:lab|2"], "CONCEPT": ["urn:lab|3", "urn:lab|4"]}
    assert list(mapping["units"]) == ["odd"]


def test_merges_and_possible_dka_are_reported(run_command, write_chart):
    retired = [
        build_patient(retired_id, link=[{"type": "replaced-by", "other": build_reference(f"Patient/{survivor}")}])
        for retired_id, survivor in (("old", "p1"), ("orphan", "absent"))
    ]
    dka = build_condition("dka", "E10.10", onset="2026-09-01", recorded="2026-09-01")
    output = run_command(
        "check", write_chart([build_patient(), *retired, build_t1d_condition(), build_hba1c("a", "2026-11-02", 9), dka])
    ).stdout
    assert re.search(r"Merged patients: 1\s+old merged into p1", output)
    assert re.search(r"not in the files: 1\s+orphan merged into absent", output)
    assert "Patients with possible DKA: 1." in output
    assert "1  DKA possible, such as" in output


def test_care_flag_frequencies_and_the_refusal_of_train_are_reported(run_command, tmp_path):
    resources = [resource for resource in clinic.build_resources() if resource["resourceType"] != "Appointment"]
    files = clinic.write_ndjson(tmp_path / "clinic.ndjson", resources)
    output = run_command("check", files, "--no-validate").stdout
    assert "Care flags: 3 of 5 children" in output
    assert re.search(r"3 +60%  High HbA1c \(hba1c_high\)", output)
    assert "Appointments were not read" in output
    assert "Training: too few events." in output
    [refusal] = re.findall(r"`train` would refuse: (.*)\.", output)
    assert refusal in run_command("train", files, "--out", "pack").stderr
