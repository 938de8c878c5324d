"""The report that `train` writes, on a small simulated clinic."""

import base64
import json
import re
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from jinja2 import Environment, PackageLoader

from models.errors import ModelError
from models.inference.manifest import HORIZON_DAYS, TIERS
from models.reporting.formats import FILTERS
from models.training.fitting import fit_model
from models.training.pipeline import train_from_rows
from models.training.predictions import predict_rows
from models.validation.resampling import Estimate
from models.validation.splits import split_in_time
from models.validation.training import validate_temporally, validate_training

MARKUP = "<script>alert(1)</script>$x^$"


@pytest.fixture(scope="module")
def pack_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pack")


@pytest.fixture(scope="module")
def trained(rows, pack_directory):
    return train_from_rows(rows, pack_directory, mapping={})


def test_training_labels_end_before_temporal_cutoff(rows):
    earlier, cutoff = split_in_time(rows, seed=0)
    assert (earlier.as_of + earlier.follow_up_days < np.datetime64(cutoff)).all()
    assert (earlier.as_of[earlier.labelled] + HORIZON_DAYS < np.datetime64(cutoff)).all()
    there_before = set(rows.patient_index[rows.as_of < np.datetime64(cutoff) - 1])
    assert 0.65 < len(set(earlier.patient_index)) / len(there_before) < 0.85


def test_json_has_all_splits_and_consistent_totals(trained, pack_directory, rows):
    report = json.loads((pack_directory / "report.json").read_text())
    cohort, splits = report["cohort"], report["designs"]
    assert report["model"] == {"id": trained.pack.id, "trained_on": "simulated"}
    assert list(splits) == ["unseen", "later", "later_same", "later_unseen", "without_leavers"]
    assert list(splits["later"]["models"]) == ["xgboost", "lstm", "logistic", "hba1c_alone"]
    assert cohort["in_files"] == 300 == cohort["counts"]["children"] + sum(cohort["left_out"].values())
    assert cohort["counts"]["children_with_event"] == rows.population.children_with_event
    assert sum(tier["share"] for tier in report["tiers"]) == pytest.approx(1, abs=1e-3)
    top, rest = (middle for _, middle, _ in report["top_against_rest"]["quartiles"]["Last HbA1c, %"])
    assert 14 > top > rest > 7
    assert sum(tier["share"] for tier in report["relearned_tiers"]) == pytest.approx(1, abs=1e-3)
    assert trained.pack.manifest.validation[0].value == splits["unseen"]["models"]["xgboost"]["auroc"]["value"]


def test_tier_statistics_match_pack_rules(trained, rows):
    rows = rows.take(rows.labelled)
    given = predict_rows(trained.pack.model, rows).tier
    for tier in trained.report.results.tiers:
        assert tier.share == pytest.approx((given == TIERS.index(tier.name)).mean(), abs=1e-4)
        assert tier.observed.value == pytest.approx(rows.label[given == TIERS.index(tier.name)].mean(), abs=1e-4)
        assert len(tier.rule_names) == len(tier.rules)


def test_vocabulary_gain_is_reported(trained, pack_directory):
    results = trained.report.results
    gain = results.splits["later"].vocabulary_gain
    assert -0.1 < gain.low < gain.high < 0.1
    assert 200 < results.lstm_inputs.learned < results.lstm_inputs.total
    assert "also fitted without them" in (pack_directory / "report.html").read_text()


def test_temporal_validation_is_withheld_for_short_records(rows):
    subset = replace(rows, has_uncertain_dka=np.zeros(len(rows), bool)).take(rows.patient_index < 150)
    fitted = fit_model(subset, seed=0, fold_count=2, min_lstm_event_patient_count=len(rows))
    recent = rows.take(rows.as_of > np.datetime64(rows.end) - 400)
    (split,) = validate_temporally(recent, fitted, seed=0, use_race=False).values()
    assert split.withheld.startswith("Too few children had an admission before")
    assert "no pack" not in split.withheld


def test_report_has_no_patient_level_data(trained, pack_directory):
    page, results = (pack_directory / "report.html").read_text(), (pack_directory / "report.json").read_text()
    plot_data = [base64.b64decode(data).decode() for data in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    assert not any("sim8101" in text for text in (page, results, *plot_data))
    # A list, or a figure's markup, with a point for each child would run to hundreds.
    lengths = []
    json.loads(results, object_hook=lambda part: lengths.extend(len(v) for v in part.values() if isinstance(v, list)))
    assert max(lengths) <= 128
    assert all(drawing.count("<use") < 200 and "Simulated data" in drawing for drawing in plot_data)
    assert len(plot_data) >= 6
    assert len(page) < 600_000


def test_site_text_is_escaped(trained, tmp_path):
    results = trained.report.results
    explanation = msgspec.structs.replace(results.explanation, forest_importances={MARKUP: 1.0})
    cohort = msgspec.structs.replace(results.cohort, exclusions={MARKUP: 20})
    report = replace(trained.report, results=msgspec.structs.replace(results, explanation=explanation, cohort=cohort))
    report.write(tmp_path, trained.pack.manifest)
    page = (tmp_path / "report.html").read_text()
    plot_data = "".join(base64.b64decode(data).decode() for data in re.findall(r'svg\+xml;base64,([^"]+)', page))
    for text in (page, plot_data):
        assert "&lt;script&gt;alert(1)&lt;/script&gt;$x^$" in text
        assert "<script" not in text


@pytest.mark.parametrize(
    ("estimate", "shown"),
    [
        (Estimate(3, 2, 5), "2.0 to 5.0"),
        (Estimate(3, 2, None), "2.0 or more"),
        (Estimate(3, None, None), "3.0"),
        (None, "–"),
    ],
)
def test_estimate_cell_handles_missing_limits(estimate, shown):
    cells = Environment(loader=PackageLoader("models.validation"))
    cells.filters.update(FILTERS)
    assert shown in cells.get_template("cells.html").module.render_estimate(estimate, 1)


def test_page_is_self_contained_and_model_facts_fit_one_sheet(trained, pack_directory, chromium):
    with chromium.new_page(viewport={"width": 390, "height": 800}) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((pack_directory / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("[...document.querySelectorAll('nav a')].every(a => document.querySelector(a.hash))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("main > :first-child").inner_text().startswith("Simulated data.")
        assert not re.search(r"\b(nan|None(?! (is|left|stated)))\b", page.inner_text("main"))

        # Inside the margins: A4 is the narrower sheet, and Letter the shorter.
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 680, "height": 935})
        assert page.locator("#facts").bounding_box()["height"] < 935


def test_report_from_ten_admitted_children_is_whole(rows, tmp_path):
    admitted = np.unique(rows.patient_index[rows.labelled & rows.label])
    small = rows.take(~np.isin(rows.patient_index, admitted[10:]) & (rows.patient_index < admitted[25]))
    train_from_rows(replace(small, has_uncertain_dka=np.zeros(len(small), bool)), tmp_path, mapping={})
    report, page = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.html").read_text()
    assert report["cohort"]["counts"]["children_with_event"] == 10
    assert report["prior"]["share"] > 0.5
    assert report["cohort"]["admitted_against_rest"] is None
    assert not any(report["subgroups"].values())
    assert all(kind["withheld"] for kind in report["admissions"].values())
    assert any("exact probability" in use for use in report["not_fit_for"])
    assert "came from the prior" in page and "Cannot tell" in page
    assert not re.search(r"[>(]([\d.]+%) to \1[<)]", page)


def test_random_outcomes_are_rejected(rows):
    shuffled = np.random.default_rng(0).permutation(len(rows))
    follow_up = (np.datetime64(rows.end) - rows.as_of).astype(np.int32)
    event = rows.label[shuffled]
    unrelated = replace(rows, event=event, follow_up_days=np.minimum(follow_up, np.where(event, 90, 181)))
    with pytest.raises(ModelError, match=r"no better than chance: its AUROC of 0\.[45]\d"):
        validate_training(
            unrelated, fit_model(unrelated, seed=0, fold_count=3, min_lstm_event_patient_count=len(rows)), seed=0
        )
