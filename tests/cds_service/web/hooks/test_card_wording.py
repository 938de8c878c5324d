"""What the cards say, and in how many words."""

import re
from dataclasses import replace
from datetime import date
from statistics import median

import msgspec
import pytest

from cds_service.config.settings import Settings
from cds_service.demo.simulator import Clinic
from cds_service.web.components import get_components
from cds_service.web.hooks.dka_card import build_dka_card
from cds_service.web.hooks.glycaemic_card import build_glycaemic_card
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from models.assessment.assess import assess_patient, assess_timelines
from models.inference.pack import load_pack
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    GLYCAEMIC_PATH,
    build_high_risk_chart,
    build_low_risk_chart,
    format_card_date,
    format_days_ago,
)

CLINIC_END = date(2027, 1, 1)


def count_words(card):
    return sum(bool(re.search(r"\w", word)) for word in f"{card.summary} {card.detail}".split())


def build_card(chart, **risk_changes):
    assessment = assess_patient(fhir_builders.build_timeline(chart), date.today(), load_pack("starter"))
    return build_dka_card(replace(assessment, dka=msgspec.structs.replace(assessment.dka, **risk_changes)))


@pytest.fixture(scope="module")
def timelines():
    children = map(Clinic(seed=17, end=CLINIC_END).child, range(1, 31))
    return [fhir_builders.build_timeline(list(child.resources()), child.id) for child in children]


def test_card_states_a_visit_gap_and_no_shows_once(timelines):
    assessments = [item for item in assess_timelines(timelines, CLINIC_END, load_pack("starter")) if item.dka]
    details = [build_dka_card(assessment).detail for assessment in assessments]
    overdue_details = [detail for detail in details if "No clinic visit since" in detail]
    assert overdue_details
    assert not any(re.search("Data gaps.*no clinic visit for", detail) for detail in overdue_details)
    assert not any("missed appointments in the past year" in detail and "in 12 months" in detail for detail in details)
    assert not any("CGM summary" in item.missing and "time in range" in item.missing for item in assessments)


@pytest.mark.parametrize("model", ["starter", None])
def test_usual_card_has_at_most_70_words_and_no_id_or_jargon(timelines, model):
    assessments = assess_timelines(timelines, CLINIC_END, model and load_pack(model))
    eligible = [assessment for assessment in assessments if assessment.status != "not_eligible"]
    dka_cards = [build_dka_card(assessment) for assessment in eligible]
    glycaemic_cards = [build_glycaemic_card(assessment, Settings()) for assessment in eligible]
    assert median(map(count_words, dka_cards)) <= 70
    assert max(map(count_words, glycaemic_cards)) <= 70
    for card in (*dka_cards, *glycaemic_cards):
        jargon = r"sim17|Sequence model|LSTM|cluster|(high|medium|low) tier|, the last \d"
        assert not re.search(jargon, card.summary + card.detail)


def test_second_opinion_appears_only_when_it_disagrees():
    chart = build_high_risk_chart()
    disagreeing = build_card(chart, lstm_risk=0.91, models_disagree=True).detail
    assert re.search(r"Second opinion disagrees.*91%", disagreeing)
    assert "91%" not in build_card(chart, lstm_risk=0.91, models_disagree=False).detail


@pytest.mark.parametrize(
    ("interval", "expected"), [((0.1, 0.45), "10% to 45%"), ((0.02, 0.09), "2% to 9%"), ((0.3, 0.42), None)]
)
def test_interval_appears_only_when_wide(interval, expected):
    match = re.search(
        r"could be (.*) \(95% interval\)", build_card(build_high_risk_chart(), risk_interval=interval).detail
    )
    assert (match and match[1]) == expected


def test_card_names_only_exclusions_that_could_change_the_result(start_app, ehr):
    unusable = [fhir_builders.build_hba1c(f"bad{days}", format_days_ago(days), 58) for days in (5, 50, 900)]
    irrelevant = fhir_builders.build_observation("lipid", format_days_ago(4), "2093-3", 9, "furlongs")
    detail = ehr.fetch_card(start_app(), [*build_low_risk_chart(), *unusable, irrelevant])["detail"]
    assert f"excluded: HbA1c of {format_card_date(5)} and 1 more" in detail
    assert not re.search("Observation/|cholesterol", detail)
    assert "excluded" not in ehr.fetch_card(start_app(), [*build_low_risk_chart(), unusable[2]])["detail"]


def test_restated_dka_code_casts_no_doubt_on_counted_admissions(start_app, ehr):
    restated = fhir_builders.build_condition("again", "E10.10", onset=format_days_ago(41), recorded=format_days_ago(30))
    client = start_app(model="starter")
    cards = [ehr.fetch_card(client, [*build_high_risk_chart(), *extra]) for extra in ([], [restated])]
    assert "excluded" not in cards[1]["detail"].lower()
    assert cards[0]["summary"] == cards[1]["summary"]


def test_card_without_model_gives_a_registry_rate_and_risk_factors(start_app, ehr):
    detail = ehr.fetch_card(start_app(), build_high_risk_chart())["detail"]
    assert re.search(r"Registry rate, not this child's probability:\*\* 17.6 .*\(DPV registry", detail)
    assert re.search(r"risk factors:\*\*.*age 15", detail)


def test_card_gives_the_first_care_flag_and_unread_types(start_app, ehr):
    client = start_app()
    detail = ehr.fetch_card(client, build_high_risk_chart(), without=["appointments"])["detail"]
    assert "Care flag:** No visit since DKA discharge" in detail
    assert "not read: appointments" in detail
    assert not re.search("not read|Care flag", ehr.fetch_card(client, build_low_risk_chart())["detail"])


@pytest.mark.parametrize(
    ("chart", "rank", "is_noted"),
    [(build_low_risk_chart(), 10, True), (build_low_risk_chart(), 11, False), (build_high_risk_chart(), 1, False)],
    ids=["within capacity", "beyond capacity", "admitted since the run"],
)
def test_first_admission_note_follows_the_saved_run(start_app, ehr, chart, rank, is_noted):
    client = start_app()
    components = get_components(client.application)
    now, today = components.clock.now(), components.clock.today()
    metadata = RunMetadata(as_of=today, created_at=now, model="m", simulated=False)
    rows = [OutreachRow("p1", "ranked", first_admission_rank=rank)]
    components.store.runs.save_run(ehr.fhir_server, today, metadata, rows, now=now)
    assert (f"First-admission priority:** number {rank} " in ehr.fetch_card(client, chart)["detail"]) == is_noted


def test_cards_use_mmol_per_mol_and_extensions_keep_percent(start_app, ehr):
    # 59 mmol/mol is 7.5%, which converts back to the target's 58.
    chart = [*build_low_risk_chart(), fhir_builders.build_hba1c("ifcc", format_days_ago(2), 59, "mmol/mol")]
    client = start_app(model="starter", hba1c_unit="mmol/mol", hba1c_target=7.5)
    dka_card, glycaemic_card = ehr.fetch_card(client, chart), ehr.fetch_card(client, chart, GLYCAEMIC_PATH)
    assert "HbA1c 59 mmol/mol" in dka_card["detail"]
    assert re.fullmatch(
        "HbA1c 59 mmol/mol on .*, above the 58 mmol/mol target; trend rising", glycaemic_card["summary"]
    )
    assert "51 → 51 → 51 → 59 mmol/mol" in glycaemic_card["detail"]
    assert not re.search(r"\d\.\d%", dka_card["detail"] + glycaemic_card["detail"])
    assert glycaemic_card["extension"]["t1d-cds"]["latest_hba1c"] == 7.5


@pytest.mark.parametrize(
    ("percents", "trend"),
    [
        ((8.0, 8.2, 8.4, 8.6), "rising"),
        ((9.7, 9.0, 10.2, 10.8), "rising"),
        ((9.0, 8.4, 8.5, 8.0), "falling"),
        ((7.0, 7.3, 6.9, 7.2), "steady"),
        ((13.5, 13.8, 16.4, 14.1), "variable"),
    ],
)
def test_glycaemic_summary_names_the_trend(start_app, ehr, percents, trend):
    results = [
        fhir_builders.build_hba1c(f"a{index}", format_days_ago(300 - 90 * index), percent)
        for index, percent in enumerate(percents)
    ]
    card = ehr.fetch_card(start_app(), [*build_low_risk_chart()[:2], *results], GLYCAEMIC_PATH)
    assert card["summary"].endswith(f"trend {trend}")
