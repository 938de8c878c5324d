import pytest

from tests.fhir_builders import (
    ICD9,
    SNOMED,
    build_concept,
    build_condition,
    build_dka_stay,
    build_encounter,
    build_hba1c,
    build_observation,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
)


def build_antibody(event_date, result="Positive", id="gad"):
    return build_observation(id, event_date, "13926-1", None, None, valueString=result)


def build_recorded_diagnosis(event_date, id="later"):
    return build_t1d_condition(id, onset=None, recorded=event_date)


@pytest.mark.parametrize(
    ("resources", "event_date", "confirmed"),
    [
        ([build_t1d_condition(onset="2021-03-04", recorded="2023-01-01")], "2021-03-04", True),
        ([build_t1d_condition(onset=None, onsetPeriod={"start": "2021-03-04"})], "2021-03-04", True),
        ([build_t1d_condition(onset=None, onsetString="2021-03-04")], "2021-03-04", True),
        ([build_t1d_condition(onset=None, onsetAge={"value": 8, "code": "a"})], "2021-05-20", True),
        ([build_t1d_condition(onset=None, onsetAge={"value": 48, "unit": "months"})], "2017-05-20", True),
        (
            [
                build_t1d_condition(onset=None, onsetAge={"value": 8, "unit": "years old"}),
                build_recorded_diagnosis("2022-01-10"),
            ],
            "2022-01-10",
            True,
        ),
        ([build_recorded_diagnosis("2021-03-04")], "2021-03-04", False),
        ([build_recorded_diagnosis("2019", "first"), build_recorded_diagnosis("2026-01-01")], "2019-07-02", False),
        ([build_t1d_condition(), build_hba1c("a", "2016-02-20", None, valueString="<6.5")], "2021-03-04", True),
        (
            [build_recorded_diagnosis("2021-03-04"), build_observation("c", "2021-03-05", "1986-9", 0.1, None)],
            "2021-03-04",
            True,
        ),
        (
            [
                build_encounter("e", "2021-03-04", "2021-03-07", "IMP"),
                build_condition("c", "E10.10", encounter_id="e", onset="2021-03-05"),
            ],
            "2021-03-04",
            False,
        ),
        (
            [
                build_t1d_condition(onset=None, encounter_id="e", recorded="2021-04-01"),
                build_encounter("e", "2021-03-04"),
            ],
            "2021-03-04",
            False,
        ),
        ([build_t1d_condition(encounter_id="e"), build_encounter("e", "2021-03-04")], "2021-03-04", False),
        ([build_t1d_condition(encounter_id="e"), build_encounter("e", "2023-01-10")], "2021-03-04", True),
        ([build_encounter("e", "2021-03-04", reasonCode=[build_concept(SNOMED, "46635009")])], "2021-03-04", False),
        ([build_t1d_condition(), build_hba1c("a", "2021-02-20", 11)], "2021-02-20", True),
        ([build_t1d_condition(), build_hba1c("a", "2020-02-20", 6.5)], "2020-02-20", False),
        ([build_t1d_condition(), build_hba1c("a", "2020-02-20", 6.4)], "2021-03-04", True),
        (
            [
                build_t1d_condition(),
                build_encounter("e", "2020-06-01", kind="IMP"),
                build_condition("c", "E13.10", encounter_id="e"),
            ],
            "2020-06-01",
            False,
        ),
        ([build_t1d_condition(), build_condition("c", "E10.A1", onset="2019-01-01")], "2021-03-04", True),
        ([build_t1d_condition(onset="2019")], "2019-07-02", True),
        ([build_t1d_condition(onset="2019-03")], "2019-03-16", True),
        (
            [
                build_t1d_condition(onset="2019"),
                build_recorded_diagnosis("2019-11-05"),
                build_recorded_diagnosis("2019-12-01", "last"),
            ],
            "2019-11-05",
            True,
        ),
        ([build_t1d_condition(onset="2019"), build_recorded_diagnosis("2020-02-01")], "2019-07-02", True),
        ([build_t1d_condition(onset="2019", recorded="2019-02-10")], "2019-02-10", True),
        ([build_t1d_condition(onset="2027")], "2027-01-02", True),
        ([build_recorded_diagnosis("2021-03-04"), build_antibody("2021-04-03", "Negative")], "2021-03-04", True),
        ([build_recorded_diagnosis("2021-03-04"), build_antibody("2021-04-04")], "2021-03-04", False),
        (
            [build_recorded_diagnosis("2021-03-04"), build_observation("c", "2021-03-05", "1986-9", 0.3, "ng/mL")],
            "2021-03-04",
            True,
        ),
        ([build_t1d_condition(onset="1900-01-01", recorded="2021-03-04")], "2021-03-04", False),
        ([build_t1d_condition(onset=None, onsetString="in childhood", recorded="2021-03-04")], "2021-03-04", False),
    ],
)
def test_onset_date_and_confirmation(resources, event_date, confirmed):
    onset = build_snapshot(*resources).onset
    assert (str(onset.event_date), onset.confirmed) == (event_date, confirmed)


def test_undated_diagnosis_gives_no_onset():
    chart = build_snapshot(build_t1d_condition(onset=None), build_hba1c("a", "2026-01-01", 9))
    assert (chart.not_t1d_reason, chart.onset) == (None, None)


def test_diagnosis_is_unavailable_until_recorded():
    assert build_snapshot(build_t1d_condition(recorded="2023-01-10"), as_of="2023-01-09").not_t1d_reason
    assert not build_snapshot(build_t1d_condition(recorded="2023-01-10"), as_of="2023-01-10").not_t1d_reason


def test_later_stay_reference_does_not_delay_problem_list_entry():
    later = build_encounter(
        "e", "2026-01-05", "2026-01-08", "IMP", diagnosis=[{"condition": build_reference("Condition/t1d")}]
    )
    assert build_snapshot(build_t1d_condition(), later, as_of="2024-01-01") == build_snapshot(
        build_t1d_condition(), as_of="2024-01-01"
    )


@pytest.mark.parametrize(
    ("diagnosis", "admitted", "onset_dka", "later"),
    [
        (build_t1d_condition(), "2021-03-04", True, 0),
        (build_t1d_condition(), "2021-03-01", True, 0),
        (build_t1d_condition(), "2021-03-18", True, 0),
        (build_t1d_condition(), "2021-03-19", False, 1),
        (build_recorded_diagnosis("2021-03-04"), "2021-03-04", None, 1),
    ],
)
def test_dka_at_onset(diagnosis, admitted, onset_dka, later):
    chart = build_snapshot(diagnosis, *build_dka_stay("e", admitted, "2021-03-21"))
    assert (chart.onset_dka, len(chart.dka_episodes)) == (onset_dka, later)


@pytest.mark.parametrize(
    ("diagnosis", "tested", "value"),
    [
        (build_t1d_condition(), "2021-04-03", 11),
        (build_t1d_condition(), "2021-04-04", None),
        (build_recorded_diagnosis("2021-03-04"), "2021-03-04", None),
    ],
)
def test_values_at_onset(diagnosis, tested, value):
    result = build_snapshot(
        diagnosis, build_hba1c("a", tested, 11), build_hba1c("b", "2021-06-01", 7)
    ).get_onset_measurement("hba1c")
    assert (result and result.value) == value


@pytest.mark.parametrize(
    ("codes", "others", "is_t1d"),
    [
        (["E10.9"], [], True),
        (["O24.011"], [], True),
        (["E10.A1"], [], False),
        (["Z83.3", "E23.2", "R73.03"], [], False),
        (["E11.9"], [build_antibody("2021-01-01")], False),
        (["E10.9", "E11.9"], [], False),
        (["E10.9", "E10.65", "E11.9"], [], True),
        (["E10.9", "E11.9", "E13.9"], [build_antibody("2021-01-01")], True),
        (["E10.9", "E11.9"], [build_antibody("2021-01-01", "Negative")], False),
        (["E10.9"], [build_condition(index, f"250.0{index}", system=ICD9) for index in "02"], True),
        ([], [build_condition("c", "250.03", system=ICD9)], True),
        ([], [build_condition("c", "250.0", system=ICD9)], False),
        ([], [build_condition("c", "609562003", system=SNOMED)], False),
    ],
)
def test_type_of_diabetes(codes, others, is_t1d):
    conditions = [build_condition(f"c{index}", code, onset="2021-03-04") for index, code in enumerate(codes)]
    assert (build_snapshot(*conditions, *others).not_t1d_reason is None) == is_t1d


@pytest.mark.parametrize(
    ("born", "as_of", "whole_years"),
    [("2005-01-02", "2027-01-02", 22), ("2005-01-03", "2027-01-02", 21), ("2004-02-29", "2026-02-28", 21)],
)
def test_age_increments_on_birthday(born, as_of, whole_years):
    assert int(build_snapshot(build_patient(birth_date=born), as_of=as_of).age) == whole_years


@pytest.mark.parametrize(
    ("fields", "is_deceased"),
    [
        ({"deceasedBoolean": False}, False),
        ({"deceasedBoolean": True}, True),
        ({"deceasedDateTime": "2027-01-02T04:00:00Z"}, True),
        ({"deceasedDateTime": "2027-06-01"}, False),
    ],
)
def test_deceased_status(fields, is_deceased):
    assert build_snapshot(build_patient(**fields)).is_deceased == is_deceased
