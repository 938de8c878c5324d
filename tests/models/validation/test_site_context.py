"""Reports reflect the site's subgroups, codes, outreach and latest records."""

import json
import re
from dataclasses import replace
from datetime import UTC, date, datetime

import msgspec
import numpy as np
import pytest

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.store import open_store
from cds_service.store.outreach import OutreachEvent
from cds_service.workflows.report_context import build_report_context
from cds_service.workflows.unpooled_report import require_unpooled_path
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.code_names import CodeNameReader
from fhir_mapping.parsing.files import BLOCK_BYTES
from fhir_mapping.terminology.local_inputs import LocalSubgroup
from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.calibration import LogisticRecalibration
from models.inference.pack import STARTER_DIRECTORY, load_pack
from models.reporting.formats import format_odds_ratio, format_percent_interval
from models.validation.admissions import measure_admission_kinds
from models.validation.cautions import iter_input_cautions
from models.validation.codes import compare_codes, format_token_label, select_common_codes
from models.validation.context import DEFAULT_CONTEXT, ReportContext
from models.validation.evaluation import evaluate_pack
from models.validation.groups import group_rows
from models.validation.input_comparison import compare_with_training
from models.validation.reference import read_stored_report
from models.validation.resampling import Resamples
from models.validation.subgroups import audit_subgroups


@pytest.fixture(scope="module")
def pack():
    starter = load_pack("starter")
    return replace(starter, manifest=msgspec.structs.replace(starter.manifest, lstm_served=False))


@pytest.fixture(scope="module")
def reference():
    return read_stored_report(STARTER_DIRECTORY).reference


def test_share_of_zero_has_exact_interval():
    estimate = Resamples(np.repeat(np.arange(11), 4), seed=0).estimate_share(np.zeros(44, bool))
    assert (estimate.value, estimate.low) == (0, 0)
    assert estimate.high == pytest.approx(1 - 0.025 ** (1 / 11), abs=1e-4)


def test_formats_avoid_equal_limits_and_huge_odds_ratios():
    assert format_percent_interval((0.001, 0.004)) == "0.1% to 0.4%"
    assert [format_odds_ratio(value) for value in (3e18, 2.5, 1e-9)] == ["over 1,000", "2.50", "under 0.001"]


def test_admission_kinds_are_measured_apart(make_row_table):
    rows = make_row_table(1500)
    is_first = rows["earlier_dka"] == 0
    rows.loc[is_first, "xgboost"] = np.random.default_rng(1).uniform(0.01, 0.02, is_first.sum())
    first, repeat = measure_admission_kinds(rows, 0.2, seed=0).values()
    assert first.auroc.high < 0.6 < repeat.auroc.low
    assert first.top_tenth_recall.high < 0.15 < repeat.top_tenth_recall.low
    assert first.recall.value == 0 < first.recall.high < repeat.recall.low
    assert first.observed_over_expected.low > 3 > repeat.observed_over_expected.high


def test_few_repeat_admissions_are_not_recoverable(make_row_table):
    rows = make_row_table().assign(earlier_dka=lambda table: (table["patient"] < 8).astype(int))
    first, repeat = measure_admission_kinds(rows, 0.2, seed=0).values()
    assert first.auroc and repeat.withheld
    assert first.counts is None and repeat.counts is None


def test_declared_subgroup_is_audited(make_row_table):
    rows = make_row_table(1500)
    languages = np.where(rows["patient"] % 3, "English", "Spanish").tolist()
    rows["local_subgroups"] = [
        {as_of: {"language": language}} for as_of, language in zip(rows["as_of"].dt.date, languages, strict=True)
    ]
    rows.loc[rows["patient"] % 3 == 0, "xgboost"] /= 2
    groups = group_rows(rows, [LocalSubgroup(name="language", label="Language")])
    english, spanish = audit_subgroups(rows, groups, 0.2, seed=0)["Language"]
    assert spanish.name == "Spanish"
    assert spanish.observed_over_expected.low > 1.5 > english.observed_over_expected.high


def test_drift_detects_results_that_stop_in_latest_180_days(pack, reference, rows):
    unchanged = compare_with_training(pack, reference, rows, None, DEFAULT_CONTEXT)
    assert not [shift.name for shift in unchanged.recent_drift if shift.size == "large"]
    latest, column = rows.latest.copy(), FEATURE_COLUMNS["days_since_hba1c"]
    latest[:, column] += 150
    inputs = compare_with_training(pack, reference, replace(rows, latest=latest), None, DEFAULT_CONTEXT)
    (shift,) = (shift for shift in inputs.drift if shift.dates == "latest" and shift.size == "large")
    assert shift.name.startswith("Time since the last HbA1c")
    assert shift.name in next(iter_input_cautions(inputs))


def test_changed_code_system_is_detected(rows):
    shares = select_common_codes(rows)
    same = compare_codes(rows, shares, 300, lambda _: {})
    assert same.expected_count and not (same.absent or same.new)
    recoded = replace(rows, tokens=[token.replace("http", "urn") for token in rows.tokens])
    comparison = compare_codes(recoded, shares, 300, lambda _: {})
    assert comparison.is_coded_differently and comparison.new


def test_code_names_come_from_coding_display(tmp_path):
    codings = [{"system": "urn:other", "display": "Another system"}, {"system": "urn:lab", "display": "Sodium"}]
    resources = [{"resourceType": "Observation", "code": {"coding": [{"code": "NA", **item}]}} for item in codings]
    (tmp_path / "Observation.ndjson").write_text("\n".join(map(json.dumps, resources)))
    context = build_report_context([tmp_path], Settings.model_validate({}, context=tmp_path), Mapper())
    tokens = ["result|urn:lab|NA|mmol/l", "result|urn:lab|K|mmol/l"]
    names = context.find_code_names(tokens)
    labels = [format_token_label(token, names) for token in tokens]
    assert labels == ["Sodium (urn:lab NA mmol/l)", "Result: K mmol/l (urn:lab)"]
    assert not list(tmp_path.glob("*.db"))


def test_code_name_is_found_late_in_a_file(tmp_path):
    def format_line(code, display):
        coding = {"system": "urn:lab", "code": code, "display": display}
        return json.dumps({"resourceType": "Observation", "code": {"coding": [coding]}}) + "\n"

    filler = format_line("NA", "Sodium")
    path = tmp_path / "Observation.ndjson"
    path.write_text(filler * (20 * BLOCK_BYTES // len(filler)) + format_line("K", "Potassium"))
    names = CodeNameReader([path], Mapper().terms).find_names(["urn:lab|NA", "urn:lab|K"])
    assert names == {"urn:lab|NA": "Sodium", "urn:lab|K": "Potassium"}


def test_over_prediction_during_outreach_is_not_recalibrated(pack, reference, rows, tmp_path):
    settings = Settings.model_validate({"model_facts": {"funding": "Grant <7>"}}, context=tmp_path)
    store = open_store(settings.database_url)
    at = datetime(2024, 3, 1, 12, tzinfo=UTC)
    store.outreach.add_events([OutreachEvent(ehr="e", patient="p", user="u", at=at, kind="attempt")])
    store.close()
    context = replace(build_report_context([], settings, Mapper()), find_code_names=ReportContext().find_code_names)
    line = pack.model.calibration
    model = replace(pack.model, calibration=LogisticRecalibration(line.slope, line.intercept + 1.2))
    evaluation = evaluate_pack(replace(pack, model=model), reference, rows, context=context)
    with pytest.raises(ModelError, match="effective outreach"):
        evaluation.recalibrate(tmp_path, {})

    report = evaluation.build_report()
    assert report.results.outreach_start == date(2024, 3, 1)
    assert any("too high" in line and "Outreach was running" in line for line in report.summary)
    assert not any("recalibrat" in line.lower() for line in report.summary)
    page = report.render_unpooled_page(pack.manifest)
    assert page.index("For internal review only") < page.index("Fit for") < page.index("Not fit for")
    assert "Grant &lt;7&gt;" in page
    assert not re.search(r"[>(]([\d.]+%) to \1[<)]", page)


def test_unpooled_report_is_refused_inside_pack(tmp_path):
    with pytest.raises(ServiceError, match="inside --out"):
        require_unpooled_path(tmp_path / "pack" / "internal.html", tmp_path / "pack")
