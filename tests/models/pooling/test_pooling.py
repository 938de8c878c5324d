"""Site statistics, `pool` and `train --prior`, on parts of one simulated clinic."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from cds_service.cli.main import build_app
from cds_service.workflows.pool import pool_directories
from models.assessment.assess import assess_patient
from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.pack import load_pack
from models.pooling.combination import combine_sites
from models.pooling.site_likelihood import PooledSite
from models.pooling.site_summary import summarise_site
from models.pooling.statistics_file import STATISTICS_FILE, read_statistics, write_statistics
from models.training.fitting import fit_model
from models.training.pipeline import _select_prior_sites, train_from_rows
from models.training.prior import build_design, build_literature_prior
from models.training.regression import fit_posterior
from tests.models.patient_builders import AS_OF, build_high_risk_timeline


def take_site(rows, index, site_count=3, **changes):
    site_rows = rows.take(rows.patient_index % site_count == index)
    return replace(site_rows, latest=rows.latest[index::site_count], **changes)


def write_site(directory, rows):
    directory.mkdir()
    write_statistics(directory, [summarise_site(rows)])
    return directory


@pytest.fixture(scope="module")
def directories(rows, tmp_path_factory):
    parent = tmp_path_factory.mktemp("sites")
    return [write_site(parent / f"site{index}", take_site(rows, index, simulated=False)) for index in range(3)]


def test_pooled_pack_matches_a_fit_to_all_rows(directories, rows, tmp_path):
    arguments = ["pool", *map(str, directories), "--out", str(tmp_path / "pack")]
    result = CliRunner().invoke(build_app(("pool",)), arguments, catch_exceptions=False)
    pack, labelled = load_pack(tmp_path / "pack"), rows.take(rows.labelled)
    assert (pack.id in result.stdout, pack.trained_on, pack.manifest.pooled_site_count) == (True, "site", 3)
    design, prior = build_design(labelled.current), build_literature_prior()
    expected = design @ fit_posterior(prior, design, labelled.label).mean
    error = pack.model.linear.predict_log_odds(labelled.current) - expected
    assert error.std() < 0.5 * (design @ prior.mean - expected).std()
    assert abs(error.mean()) < 0.15
    assert 0.02 < (pack.model.explain(rows.latest)[0] >= pack.alert_threshold).mean() < 0.09
    dka = assess_patient(build_high_risk_timeline(), AS_OF, pack).dka
    assert (dka.tier, dka.tier_name, dka.above_threshold) == ("high", "earlier DKA", True)


def test_site_with_a_different_rate_widens_the_spread(rows):
    sites = [take_site(rows, index) for index in range(3)]
    extra_events = np.random.default_rng(0).random(len(sites[0])) < 0.3
    days = np.where(extra_events, 100, sites[0].follow_up_days)
    outlier = replace(sites[0], event=sites[0].event | extra_events, follow_up_days=days)
    similar, different = (
        combine_sites([PooledSite(summarise_site(site)) for site in (first, *sites[1:])])
        for first in (sites[0], outlier)
    )
    assert different.intercept_variance > 3 * similar.intercept_variance


def test_sites_too_small_to_train_pool_without_disclosing_event_counts(rows, tmp_path):
    sites = [take_site(rows, index, 12) for index in range(12)]
    result = pool_directories([write_site(tmp_path / str(i), site) for i, site in enumerate(sites)], tmp_path / "pack")
    small = [
        statistics
        for statistics, site in zip(result.sites, sites, strict=True)
        if site.population.children_with_event < 11
    ]
    assert len(small) > 9
    assert {(site.children_with_event, site.events) for site in small} == {(None, None)}
    assert result.pack.clinic_average == pytest.approx(rows.label[rows.labelled].mean(), rel=0.4)
    assert result.pack.model.explain(rows.current)[0].mean() == pytest.approx(result.pack.clinic_average, rel=0.3)


def test_statistics_do_not_disclose_the_only_admitted_child(rows):
    site = take_site(rows, 0, 6).take_labelled()
    child = site.patient_index[site.label][0]
    site = replace(site, event=site.event & (site.patient_index == child))
    likelihood, design = PooledSite(statistics := summarise_site(site)).likelihood, build_design(site.current)
    # The score is the admitted rows' sum less its expectation, which the information's first row approximates.
    recovered = 2 * (likelihood.score + likelihood.information[0]) / statistics.weight
    is_shown = likelihood.information.diagonal() > 1e-6
    assert np.abs(recovered - design[site.label].sum(axis=0))[is_shown].mean() > 1


@pytest.mark.parametrize(("patient_count", "is_withheld"), [(0, False), (10, True), (11, False)])
def test_term_of_a_few_children_is_withheld(rows, patient_count, is_withheld):
    site = take_site(rows, 0).take_labelled()
    current = site.current.copy()
    current[:, FEATURE_COLUMNS["pump"]] = np.isin(site.patient_index, np.unique(site.patient_index)[:patient_count])
    statistics = summarise_site(replace(site, current=current))
    assert ("pump" in statistics.withheld_terms) == is_withheld
    assert ("pump" not in statistics.terms | statistics.groups["all_rows"].term_means) == is_withheld


def test_site_is_refused_twice_even_from_another_export_or_inside_a_pool(directories, rows, tmp_path):
    earlier = write_site(tmp_path / "earlier", take_site(rows, 0).censor_at(AS_OF.replace(year=AS_OF.year - 2)))
    pool_directories(directories[:2], tmp_path / "pool")
    for duplicate in (directories[0], earlier, tmp_path / "pool"):
        with pytest.raises(ModelError, match="give each site once"):
            pool_directories([directories[0], directories[2], duplicate], tmp_path / "pack")
    assert not (tmp_path / "pack").exists()
    assert len(pool_directories([tmp_path / "pool", directories[2]], tmp_path / "pack").sites) == 3


def test_simulated_site_keeps_its_label(directories, rows, tmp_path):
    simulated = write_site(tmp_path / "simulated", take_site(rows, 2))
    assert pool_directories([*directories[:2], simulated], tmp_path / "pack").pack.simulated
    with pytest.raises(ModelError, match="never a prior for real children"):
        _select_prior_sites(read_statistics(tmp_path / "pack"), read_statistics(directories[0])[0])
    document = json.loads((simulated / STATISTICS_FILE).read_text())
    document["sites"][0]["simulated"] = False
    (simulated / STATISTICS_FILE).write_text(json.dumps(document))
    with pytest.raises(ModelError, match="was changed after it was written"):
        read_statistics(simulated)


def test_clinic_adapts_a_pooled_prior(directories, rows, tmp_path):
    site, prior_sites = take_site(rows, 0), [read_statistics(directory)[0] for directory in directories]
    result = train_from_rows(site, tmp_path, mapping={}, prior_sites=prior_sites)
    without_pool = fit_model(site, seed=0, fold_count=3, min_lstm_event_patient_count=len(rows))
    prior = result.pack.manifest.prior
    assert (prior.source, prior.site_count, result.pack.simulated) == ("sites", 2, True)
    assert prior.share > without_pool.prior_share
    assert read_statistics(tmp_path) == [summarise_site(site)]


def test_prior_omits_the_training_site(directories):
    sites = [read_statistics(directory)[0] for directory in directories]
    assert _select_prior_sites(sites, sites[0]) == sites[1:]
    with pytest.raises(ModelError, match="only these same children"):
        _select_prior_sites(sites[:1], sites[0])


def test_pool_of_unrelated_outcomes_is_refused(rows, tmp_path):
    event = np.random.default_rng(0).random(len(rows)) < 0.08
    unrelated = replace(rows, event=event, follow_up_days=np.full(len(rows), 100))
    directories = [write_site(tmp_path / str(index), take_site(unrelated, index)) for index in range(3)]
    with pytest.raises(ModelError, match=r"no better than chance.*t1d-cds check"):
        pool_directories(directories, tmp_path / "pack")
