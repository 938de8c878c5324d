"""The demo EHR and the service on different sites, and a browser."""

from datetime import UTC, datetime, timedelta

import pytest

from cds_service.demo.ehr import EhrUser
from cds_service.workflows.rank.job import rank_files
from tests.cds_service import clinic
from tests.cds_service.web.smart.deployment import Deployment
from tests.cds_service.web.worklist.pages import COLLEAGUE, NURSE, OTHER_EHR


@pytest.fixture
def page(chromium):
    with chromium.new_context() as context:
        blocked = []
        context.on(
            "console", lambda message: "Content Security Policy" in message.text and blocked.append(message.text)
        )
        yield context.new_page()
    assert blocked == []


@pytest.fixture
def site(tmp_path, files):
    with Deployment(tmp_path) as site:
        for resource in clinic.build_resources():
            site.ehr.records.add(resource)
        site.ehr.users = [EhrUser(NURSE, "Nora Nurse"), EhrUser(COLLEAGUE, "Carl Colleague")]
        for user in site.ehr.users:
            site.ehr.records.add(user.build_practitioner())
        site.ehr.user = site.ehr.users[0]
        site.start(
            sandbox=False,
            ehr={"outreach_users": [NURSE, COLLEAGUE]},
            others=[{"fhir_server": OTHER_EHR, "outreach_users": ["Practitioner/elsewhere"]}],
            outreach={"capacity": 4, "first_admission_capacity": 1},
        )

        def save_run(ehr=site.ehr.fhir_url, **options):
            return rank_files([files], site.components.settings, now=datetime.now(UTC), save=True, ehr=ehr, **options)

        site.save_run, site.store = save_run, site.components.store
        yield site


@pytest.fixture
def run(site):
    site.save_run(as_of=clinic.TODAY - timedelta(days=90))
    return site.save_run()
