import pytest

from tests.fhir_builders import LOINC, SNOMED, build_concept, build_hba1c, build_observation, build_snapshot

DAY = "2026-11-02"


def get_percent_values(*resources, **options):
    return [result.value for result in build_snapshot(*resources, **options).hba1c]


def get_exclusion_reasons(*resources):
    return [record.reason for record in build_snapshot(*resources).excluded_records]


@pytest.mark.parametrize(
    ("loinc", "value", "unit", "percent"),
    [
        ("4548-4", 8.25, "%", 8.25),
        ("17856-6", 8.2, "%{Hb}", 8.2),
        ("4548-4", 8.2, "Percent", 8.2),
        ("4548-4", 48, "mmol/mol", 6.5),
        ("59261-8", 58, "mmol/mol{Hb}", 7.5),
        ("59261-8", 75, "mmol/mol Hb", 9.0),
        ("59261-8", 108, "mmol/mol", 12.0),
        ("59261-8", 8.2, "%", 8.2),
        ("4548-4", 8.2, None, 8.2),
        ("59261-8", 8.2, None, 8.2),
        ("59261-8", 58, None, 7.5),
        ("71875-9", 0.075, None, 7.5),
        ("71875-9", 0.075, "1", 7.5),
        ("71875-9", 7.5, "%", 7.5),
        ("62388-4", 7.1, "%", 7.4),
        ("41995-2", 8.2, "%", 8.2),
        ("4548-4", 3, "%", 3),
        ("4548-4", 25, "%", 25),
        ("4548-4", "8,2", "%", 8.2),
    ],
)
def test_value_is_converted_by_unit(loinc, value, unit, percent):
    assert get_percent_values(build_hba1c("a", DAY, value, unit, loinc)) == [percent]


@pytest.mark.parametrize(
    ("loinc", "value", "unit", "reason"),
    [
        ("4548-4", 58, "%", "outside the plausible"),
        ("4548-4", 2.9, "%", "outside the plausible"),
        ("4548-4", 8.2, "mmol/mol", "outside the plausible"),
        ("4548-4", 58, None, "no unit"),
        ("59261-8", 22, None, "no unit"),
        ("4548-4", 8.2, "g/dL", "unit g/dL is not an HbA1c unit"),
        ("41995-2", 8.2, "g/dL", "not an HbA1c unit"),
        ("55454-3", 8.2, None, "no unit"),
        ("4548-4", None, None, "no value"),
        ("4548-4", "haemolysed", "%", "not a number"),
        ("4548-4", "8.2-9.0", "%", "not a number"),
        ("4548-4", "8,200", "%", "decimals or thousands"),
    ],
)
def test_unusable_result_is_excluded_with_reason(loinc, value, unit, reason):
    chart = build_snapshot(build_hba1c("bad", DAY, value, unit, loinc), build_hba1c("good", "2026-01-05", 9))
    assert [result.value for result in chart.hba1c] == [9]
    [record] = chart.excluded_records
    assert record.source == "Observation/bad"
    assert reason in record.reason


@pytest.mark.parametrize(
    ("fields", "value", "bound"),
    [
        ({"valueQuantity": {"value": 14, "comparator": ">", "unit": "%"}}, 14, ">"),
        ({"valueQuantity": {"value": 14, "comparator": ">=", "unit": "%"}}, 14, ">"),
        ({"valueQuantity": {"value": 14, "comparator": "=", "unit": "%"}}, 14, None),
        ({"valueString": ">14"}, 14, ">"),
        ({"valueString": " > 14.0 % "}, 14, ">"),
        ({"valueString": "8.2 %"}, 8.2, None),
        ({"valueString": "8,2"}, 8.2, None),
        ({"valueString": "58 mmol/mol"}, 7.5, None),
        ({"valueCodeableConcept": {"text": "<4"}}, 4, "<"),
        ({"valueInteger": 9}, 9, None),
    ],
)
def test_comparators_and_text_values_are_parsed(fields, value, bound):
    [result] = build_snapshot(build_hba1c("a", DAY, None, **fields)).hba1c
    assert (result.value, result.bound) == (value, bound)


def test_hl7_v2_comparator_is_excluded():
    result = build_hba1c("a", DAY, None, valueQuantity={"value": 9, "comparator": "<>", "unit": "%"})
    assert get_percent_values(result) == []
    assert "comparator" in get_exclusion_reasons(result)[0]


def test_same_date_values_are_deduplicated_and_averaged():
    chart = build_snapshot(
        build_hba1c("a", DAY, 9), build_hba1c("b", f"{DAY}T15:00:00Z", 75, "mmol/mol"), build_hba1c("c", DAY, 9.4)
    )
    assert [(result.value, result.source) for result in chart.hba1c] == [(9, "Observation/a"), (9.4, "Observation/c")]
    assert [result.value for result in chart.get_daily_means("hba1c")] == [9.2]
    assert chart.get_latest_measurement("hba1c").value == 9.2


@pytest.mark.parametrize(
    ("code", "unit", "counts"),
    [
        (build_concept("urn:lab", "1", "HGBA1C"), "%", True),
        ({"text": "Hemoglobin A1C"}, "%", True),
        ({"text": "POCT HbA1c"}, "%", True),
        ({"text": "Glycated haemoglobin"}, "%", True),
        (build_concept(SNOMED, "43396009"), "%", True),
        (build_concept("urn:oid:2.16.840.1.113883.6.1", "4548-4"), "%", True),
        ({"coding": [{"system": "urn:lab", "code": "1"}, {"system": LOINC, "code": "4548-4"}]}, "%", True),
        (build_concept(LOINC, "4548-4", "HbA1c with estimated average glucose"), "%", True),
        ({"text": "Hemoglobin A1c with eAG"}, "%", True),
        (build_concept(LOINC, "4548-4", "Hemoglobin A1c (goal <7%)"), "%", True),
        ({"coding": [{"system": LOINC, "code": "112870-1"}, {"system": LOINC, "code": "4548-4"}]}, "%", True),
        (build_concept(LOINC, "112870-1", "HbA1c panel"), "%", False),
        ({"text": "Hemoglobin A1C"}, "g/dL", False),
        ({"text": "Hemoglobin A1C"}, None, True),
        ({"text": "Mother's HbA1c"}, None, False),
        (build_concept(LOINC, "41995-2"), None, False),
        ({"text": "Hemoglobin"}, "%", False),
        ({"text": "Hemoglobin A2"}, "%", False),
        ({"text": "HbA1c goal"}, "%", False),
        ({"text": "Estimated A1c"}, "%", False),
        ({"text": "Mother's HbA1c"}, "%", False),
        (build_concept("urn:lab", "4548-4"), "%", False),
        (build_concept(LOINC, "97506-0", "HbA1c"), "%", False),
        (build_concept(LOINC, "86910-7", "HbA1c"), "%", False),
        (build_concept(LOINC, "27353-2", "HbA1c"), "%", False),
        (build_concept(LOINC, "4547-6", "HbA1c"), "%", False),
        (build_concept(LOINC, "4548-4", "HbA1c target"), "%", False),
    ],
)
def test_hba1c_is_identified_by_code_or_name(code, unit, counts):
    assert get_percent_values(build_hba1c("a", DAY, 8.2, unit, code=code)) == ([8.2] if counts else [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.2 H", [8.2]),
        ("8.2% (High)", [8.2]),
        ("8.2*", [8.2]),
        ("58 mmol/mol H", [7.5]),
        ("58 H", []),
        ("8.2 g/L", []),
    ],
)
def test_abnormal_flag_in_a_text_value_is_no_unit(text, expected):
    assert get_percent_values(build_hba1c("a", DAY, None, valueString=text)) == expected


@pytest.mark.parametrize(("name", "expected"), [("HbA1c (mmol/mol)", [7.5]), ("HbA1c IFCC", [7.5]), ("HbA1c", [])])
def test_name_gives_the_scale_of_a_value_with_no_unit(name, expected):
    assert get_percent_values(build_hba1c("a", DAY, 58, None, code={"text": name})) == expected


def test_ambiguous_name_is_excluded():
    assert "not plainly HbA1c" in get_exclusion_reasons(build_hba1c("a", DAY, 8.2, code={"text": "DCA Vantage A1c"}))[0]


def test_panel_component_is_read():
    part = {"code": build_concept(LOINC, "4548-4"), "valueQuantity": {"value": 8.2, "unit": "%"}}
    panel = build_observation("a", DAY, "112870-1", None, None, component=[part])
    assert get_percent_values(panel) == [8.2]
    assert get_exclusion_reasons(panel) == []


@pytest.mark.parametrize(
    ("status", "counts", "shown"),
    [
        ("final", True, False),
        ("corrected", True, False),
        ("preliminary", True, False),
        ("entered-in-error", False, False),
        ("cancelled", False, False),
        ("registered", False, False),
        ("made-up", False, True),
    ],
)
def test_status_decides_whether_result_counts(status, counts, shown):
    chart = build_snapshot(build_hba1c("a", DAY, 8.2, status=status))
    assert (bool(chart.hba1c), bool(chart.excluded_records)) == (counts, shown)


@pytest.mark.parametrize(
    ("fields", "event_date"),
    [
        ({"effectiveDateTime": "2026-11-02T23:30:00-08:00"}, "2026-11-02"),
        ({"effectiveDateTime": "2026-11-02T00:30:00+13:00"}, "2026-11-02"),
        ({"effectiveDateTime": "2026-11-02T10:00:00"}, "2026-11-02"),
        ({"effectiveDateTime": "2026-11"}, "2026-11-15"),
        ({"effectiveInstant": "2026-11-02T10:00:00Z"}, "2026-11-02"),
        ({"effectivePeriod": {"start": "2026-11-02", "end": "2026-11-03"}}, "2026-11-02"),
        ({"effectivePeriod": {"end": "2026-11-03"}}, "2026-11-03"),
        ({"effectiveTiming": {"event": ["2026-11-02T10:00:00Z"]}}, "2026-11-02"),
        ({"issued": "2026-11-04T10:00:00Z"}, "2026-11-04"),
        ({}, None),
        ({"effectiveDateTime": "2026"}, None),
        ({"effectiveDateTime": "2026-02-30"}, None),
        ({"effectiveDateTime": "11/02/2026"}, None),
        ({"effectiveDateTime": "1900-01-01"}, None),
    ],
)
def test_event_date_is_calendar_date_as_written(fields, event_date):
    chart = build_snapshot(build_hba1c("a", None, 8.2, **fields))
    assert [str(result.event_date) for result in chart.hba1c] == ([event_date] if event_date else [])
    assert len(chart.excluded_records) == (0 if event_date else 1)


@pytest.mark.parametrize(
    ("issued", "as_of", "live", "expected"),
    [
        (None, "2026-11-02", False, True),
        (None, "2026-11-01", False, False),
        (None, "2026-11-01", True, True),
        (None, "2026-10-31", True, False),
        ("2026-11-05T08:00:00Z", "2026-11-04", False, False),
        ("2026-11-05T08:00:00Z", "2026-11-05", False, True),
        ("2026-10-01T08:00:00Z", "2026-11-01", False, False),
    ],
)
def test_available_date_is_later_of_issued_and_effective(issued, as_of, live, expected):
    assert bool(get_percent_values(build_hba1c("a", DAY, 8.2, issued=issued), as_of=as_of, live=live)) == expected
