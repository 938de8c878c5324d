"""The backup and restore commands beside the production server."""

import shutil
import socket
import subprocess
import sys

import requests

from cds_service.store import open_store
from tests.cds_service.store.samples import add_shown_card
from tests.cds_service.store.test_backups import count_assessments
from tests.cds_service.web.smart.test_browser import wait_until_ready

COMMAND = [sys.executable, "-m", "cds_service"]


def run_command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)


def test_back_up_while_serving_then_stop_and_restore(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    config_path, database_path, backup_path = (tmp_path / name for name in ("site.toml", "t1d-cds.db", "backup.db"))
    config_path.write_text(f'public_url = "{url}"\n[[ehr]]\nfhir_server = "{url}/fhir"\n')
    arguments = ["serve", "--config", str(config_path), "--port", str(port), "--workers", "2"]
    with subprocess.Popen([*COMMAND, *arguments]) as server:
        try:
            assert wait_until_ready(server, url).ok
            store = open_store(f"sqlite:///{database_path}")
            add_shown_card(store)
            assert run_command("backup", "--config", config_path, "--out", backup_path).returncode == 0
            add_shown_card(store)
            store.database.close()  # without a checkpoint, which is left to the server
            refusal = run_command("restore", backup_path, "--config", config_path)
            assert (refusal.returncode, "in use" in refusal.stderr) == (1, True)
            assert requests.get(f"{url}/readyz").ok
        finally:
            server.terminate()
    assert not list(tmp_path.glob("*-wal"))
    assert count_assessments(shutil.copy(database_path, tmp_path / "copy.db")) == 2
    assert run_command("restore", backup_path, "--config", config_path).returncode == 0
    assert count_assessments(database_path) == 1
