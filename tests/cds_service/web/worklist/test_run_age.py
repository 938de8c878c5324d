import math
from datetime import timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cds_service.workflows.rank.rows import RunMetadata
from tests.cds_service.web.worklist.pages import OTHER_EHR, save_rows


def test_run_age_is_that_of_list_in_use(site):
    save_rows(site, ["Ada One"])
    site.advance_clock(hours=30)
    now = site.components.clock.now()
    site.store.runs.save_run(site.ehr.fhir_url, now.date().replace(year=2020, day=1), "backfill", [], now=now)
    families = text_string_to_metric_families(site.app.test_client().get("/metrics").text)
    [ages] = [family for family in families if family.name == "t1d_cds_last_run_age_seconds"]
    assert {sample.labels["ehr"]: sample.value for sample in ages.samples} == {
        site.ehr.fhir_url: pytest.approx(30 * 3600, abs=600),
        OTHER_EHR: math.inf,
    }


def test_data_age_grows_when_stale_records_are_saved_again(site):
    now, today = site.components.clock.now(), site.components.clock.today()
    metadata = RunMetadata(as_of=today, created_at=now, model="m", simulated=False, data_end=today - timedelta(10))
    site.store.runs.save_run(site.ehr.fhir_url, today, metadata, [], now=now)
    families = text_string_to_metric_families(site.app.test_client().get("/metrics").text)
    days = {
        family.name: sample.value / 86400
        for family in families
        for sample in family.samples
        if sample.labels == {"ehr": site.ehr.fhir_url}
    }
    assert days["t1d_cds_last_run_age_seconds"] < 0.1
    assert days["t1d_cds_last_run_data_age_seconds"] == pytest.approx(9.5, abs=0.6)
