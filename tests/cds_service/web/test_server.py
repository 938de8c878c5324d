"""`t1d-cds serve` as a real process, with real workers."""

import json
import os
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
from werkzeug import Response

from fhir_mapping.temp_directory import create_temp_directory
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    PUBLIC_URL,
    QUERIES,
    MockCdsClient,
    build_high_risk_chart,
    build_hook_call,
    build_low_risk_chart,
    build_override_feedback,
    build_search_result,
)

SERVE = [sys.executable, "-m", "cds_service", "serve"]
CHART = build_high_risk_chart()


class ServerProcess:
    def __init__(self, process, port):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"
        self.lines, self._unread = [], queue.Queue()
        self.reader = threading.Thread(target=self._read_stderr)
        self.reader.start()

    def _read_stderr(self):
        for line in self.process.stderr:
            self.lines.append(line)
            self._unread.put(line)

    def logged(self, text):
        while text not in (line := self._unread.get(timeout=60)):
            pass
        return json.loads(line)

    def post(self, path, json, headers=None):
        return requests.post(self.url + path, json=json, headers=headers, timeout=60)


@contextmanager
def run_server_process(*options, within=(), **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*within, *SERVE, "--port", str(port), *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        server = ServerProcess(process, port)
        try:
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            server.reader.join()


@pytest.fixture
def slow_labs(httpserver):
    """A FHIR server that blocks each response until `may_respond` is set."""
    request_received, may_respond = threading.Semaphore(0), threading.Event()

    def respond(request):
        request_received.release()
        may_respond.wait(60)
        return Response(json.dumps(build_search_result(QUERIES[1], CHART)))

    httpserver.expect_request("/fhir/Observation").respond_with_handler(respond)
    yield httpserver.url_for("/fhir"), request_received, may_respond
    may_respond.set()


def test_workers_share_tokens_feedback_and_metrics(tmp_path, site_pack):
    ehr, config = MockCdsClient(tmp_path), tmp_path / "settings.toml"
    table = "\n".join(f'{key} = "{value}"' for key, value in ehr.build_table().items())
    config.write_text(f'public_url = "{PUBLIC_URL}"\nmodel = "{site_pack}"\n[[ehr]]\n{table}')
    with run_server_process("--config", config, "--workers", 2) as server, ThreadPoolExecutor(8) as clients:
        workers = {server.logged("Booting worker")["pid"] for _ in range(2)}
        single_use_headers = ehr.build_headers(DKA_PATH)
        responses = list(
            clients.map(lambda _: server.post(DKA_PATH, build_hook_call(CHART), single_use_headers), range(16))
        )
        assert sorted(response.status_code for response in responses) == [200] + [401] * 15
        (card,) = next(response for response in responses if response.ok).json()["cards"]
        assert ehr.post(server, f"{DKA_PATH}/feedback", build_override_feedback(card)).ok

        for pid in workers:
            os.kill(pid, signal.SIGKILL)
            server.logged("Booting worker")
        assert ehr.post(server, DKA_PATH, build_hook_call(CHART)).json()["cards"][0]["indicator"] == "info"

        def has_own_hba1c(number):
            hba1c = round(6 + number / 10, 1)
            response = ehr.post(server, DKA_PATH, build_hook_call(build_low_risk_chart(f"child-{number}", hba1c)))
            return f"{hba1c}%" in response.json()["cards"][0]["detail"]

        assert all(clients.map(has_own_hba1c, range(40)))
        metrics = requests.get(f"{server.url}/metrics", timeout=60).text
        counts = re.findall(rf't1d_cds_requests_total{{route="{DKA_PATH}",status="(\d+)"}} (\d+)', metrics)
        assert dict(counts) == {"200": "42", "401": "15"}


def test_server_survives_slow_fhir_and_killed_worker_then_shuts_down(slow_labs, tmp_path, tmp_path_factory):
    fhir, request_received, may_respond = slow_labs
    partial_call = build_hook_call(CHART, without=["labs"], fhirServer=fhir)
    config = tmp_path_factory.mktemp("config") / "settings.toml"
    config.write_text("deadline_seconds = 60")
    with (
        run_server_process("--sandbox", "--config", config, "--fhir", fhir, TMPDIR=str(tmp_path)) as server,
        ThreadPoolExecutor() as clients,
    ):
        worker = server.logged("Booting worker")["pid"]
        waiting = clients.submit(server.post, DKA_PATH, partial_call)
        assert request_received.acquire(timeout=60)
        assert requests.get(f"{server.url}/healthz", timeout=60).ok
        assert server.post(DKA_PATH, build_hook_call(CHART)).json()["cards"]
        broken_chunk = f"POST {DKA_PATH} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nchild-4711\r\n"
        for malformed_request in ("GET /child-4711\r\n\r\n", broken_chunk):
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(malformed_request.encode())
                assert b" 400 " in connection.recv(100)

        os.kill(worker, signal.SIGKILL)
        assert isinstance(waiting.exception(), requests.ConnectionError)
        may_respond.set()
        assert server.post(DKA_PATH, partial_call).json()["cards"]
        assert request_received.acquire(timeout=60)

        may_respond.clear()
        waiting = clients.submit(server.post, DKA_PATH, partial_call)
        assert request_received.acquire(timeout=60)
        server.process.terminate()
        server.logged("Handling signal: term")
        may_respond.set()
        assert waiting.result().json()["cards"]
        assert server.process.wait(60) == 0
    for line in server.lines:
        assert line.startswith("{"), line
        assert {"time", "level", "message"} <= json.loads(line).keys()
    assert "child-4711" not in "".join(server.lines)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give either --config FILE"),
        (["--sandbox", "--host", "0.0.0.0"], "loopback alone"),
        (["--sandbox", "--fhir", "http://fhir.example.org"], "https"),
        (["--config", "absent.toml"], "cannot read the settings file"),
        (["--sandbox", "--port", "{listener}"], "Address already in use"),
    ],
)
def test_startup_error_prints_one_line(options, message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [option.format(listener=listener.getsockname()[1]) for option in options]
        result = subprocess.run([*SERVE, *options], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


def test_full_disk_returns_503_and_kills_no_worker(tmp_path, ehr):
    disk = tmp_path / "disk"
    disk.mkdir()
    # The tmpfs is private to the server's mount namespace, and is removed with it.
    mount_command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a small file system")
    table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in ehr.build_table().items())
    config = tmp_path / "full.toml"
    config.write_text(f'public_url = "{PUBLIC_URL}"\ndatabase = "sqlite:///disk/t1d-cds.db"\n[[ehr]]\n{table}')

    def get_statuses():
        hook = server.post(DKA_PATH, build_hook_call(CHART), ehr.build_headers(DKA_PATH))
        probes = (requests.get(server.url + path, timeout=60) for path in ("/readyz", "/healthz", "/metrics"))
        return [response.status_code for response in (hook, *probes)]

    with run_server_process("--config", config, within=mount_command, TMPDIR=str(disk)) as server:
        server.logged("discovery is at")
        assert get_statuses() == [200, 200, 200, 200]
        filler = Path(f"/proc/{server.process.pid}/root{disk}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**21))
        # The replacement worker must create new metrics files.
        os.kill(server.logged('"request"')["pid"], signal.SIGKILL)
        server.logged("Booting worker")
        assert get_statuses() == [503, 503, 200, 200]
        filler.unlink()
        assert get_statuses() == [200, 200, 200, 200]


def test_killed_server_temp_directories_are_removed(tmp_path):
    def get_worker_state(server):
        """Return the worker's pid, and the directories of its database and metrics."""
        worker = server.logged("Booting worker")["pid"]
        assert server.post(DKA_PATH, build_hook_call(CHART)).ok
        mapped = re.findall(r"(/\S+)/(?:counter_\d+\.db|t1d-cds\.db-shm)", Path(f"/proc/{worker}/maps").read_text())
        directories = set(map(Path, mapped))
        assert len(directories) == 2
        return worker, directories

    with run_server_process("--sandbox", TMPDIR=str(tmp_path)) as first:
        worker, abandoned = get_worker_state(first)
        first.process.send_signal(signal.SIGSTOP)  # or it would replace the worker
        os.kill(worker, signal.SIGKILL)
        first.process.kill()
    with run_server_process("--sandbox", TMPDIR=str(tmp_path)) as second:
        _, in_use = get_worker_state(second)
        assert not any(directory.exists() for directory in abandoned)
        for directory in in_use:
            with create_temp_directory(directory.parent.parent):
                assert directory.exists()
        second.process.kill()  # the orphaned worker exits last and cleans up
    assert not any(directory.exists() for directory in in_use)
