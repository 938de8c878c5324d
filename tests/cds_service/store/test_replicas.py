"""Two real servers on one database."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Semaphore

import pytest
import requests
from msgspec.structs import replace

from cds_service.cli import audit_format
from cds_service.store import open_store
from models.inference.pack import load_pack, write_pack
from tests.cds_service.store.samples import list_audit_records
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    PUBLIC_URL,
    MockCdsClient,
    build_high_risk_chart,
    build_hook_call,
    build_override_feedback,
)
from tests.cds_service.web.test_server import run_server_process

CHART = build_high_risk_chart()


@pytest.fixture
def ehr(tmp_path):
    return MockCdsClient(tmp_path)


@pytest.fixture
def config(tmp_path, url, ehr):
    # Only a site's own model may warn.
    starter, file = load_pack("starter"), tmp_path / "settings.toml"
    write_pack(tmp_path, replace(starter.manifest, trained_on="site"), starter.model)
    table = "\n".join(f'{key} = "{value}"' for key, value in ehr.build_table().items())
    file.write_text(f'public_url = "{PUBLIC_URL}"\nmodel = "."\ndatabase = "{url}"\n[[ehr]]\n{table}')
    return file


def test_replicas_share_state_and_survive_process_kill(config, url, ehr, tmp_path):
    options, temp_directory = ("--config", config), {"TMPDIR": str(tmp_path)}
    with (
        run_server_process(*options, **temp_directory) as one,
        run_server_process(*options, **temp_directory) as two,
        ThreadPoolExecutor(4) as clients,
    ):
        killed_replica = [one.process.pid, one.logged("Booting worker")["pid"]]
        two.logged("Booting worker")

        token = ehr.build_headers(DKA_PATH)
        answers = clients.map(
            lambda server: server.post(DKA_PATH, build_hook_call(CHART), token).status_code, [one, two] * 2
        )
        assert sorted(answers) == [200, 401, 401, 401]

        def request_card(user):
            return ehr.post(two, DKA_PATH, build_hook_call(CHART, user=user)).json()["cards"][0]

        cards = {user: request_card(user) for user in (f"Practitioner/{number}" for number in range(40))}
        assert {card["indicator"] for card in cards.values()} == {"warning"}
        acknowledged, progress = [], Semaphore(0)

        def dismiss(user):
            with suppress(requests.RequestException):
                if ehr.post(one, f"{DKA_PATH}/feedback", build_override_feedback(cards[user])).ok:
                    acknowledged.append(user)
            progress.release()

        sending = clients.map(dismiss, cards)
        for _ in range(10):
            progress.acquire()
        for pid in killed_replica:
            os.kill(pid, signal.SIGKILL)
        list(sending)

        assert len(acknowledged) >= 10
        assert {request_card(user)["indicator"] for user in acknowledged} == {"info"}
        assert request_card("Practitioner/another")["indicator"] == "warning"

    card = cards[acknowledged[0]]
    with closing(open_store(url)) as store:
        (record,) = list_audit_records(store, card=card["uuid"])
    explained = "\n".join(audit_format.describe_card(record, card["uuid"]))
    assert card["summary"] in explained
    assert f"a risk of {card['extension']['t1d-cds']['risk']:.1%}" in explained
    assert "DKA admission (Encounter/s41" in explained
