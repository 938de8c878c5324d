import sys
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest
from pytest_httpserver import HTTPServer

from cds_service.cli.main import main
from fhir_mapping.client.http import FhirClient
from tests.fhir_mapping.client.server import FhirServer, build_patient_resources


@pytest.fixture(scope="session")
def listeners():
    with HTTPServer("127.0.0.1", threaded=True) as primary, HTTPServer("127.0.0.1", threaded=True) as other:
        yield primary, other


@pytest.fixture
def server(listeners):
    """A FHIR server with one patient, p1."""
    listeners[0].clear()
    server = FhirServer(listeners[0])
    server.resources = build_patient_resources()
    return server


@pytest.fixture
def other_server(listeners):
    listeners[1].clear()
    return FhirServer(listeners[1])


@pytest.fixture
def client(server):
    return FhirClient(server.base, initial_backoff_seconds=0).with_token("secret-token")


@pytest.fixture
def delays(monkeypatch):
    """Record the client's delays instead of sleeping."""
    recorded_delays = []
    for module in ("client.http", "export.bulk_job"):
        monkeypatch.setattr(f"fhir_mapping.{module}.sleep", recorded_delays.append)
    return recorded_delays


@pytest.fixture
def run_cli(monkeypatch, capsys, delays):
    """Run the command line; return its output, or its error message if `fails`."""

    def run_cli(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["t1d-cds", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        assert "\n" not in str(exit_info.value.code)
        return exit_info.value.code if fails else capsys.readouterr().out

    return run_cli


@pytest.fixture
def start_socket_server():
    """Start a server for malformed HTTP. `respond` receives the socket's output stream once per request."""
    servers = []

    def start_server(respond):
        class Handler(StreamRequestHandler):
            def handle(self):
                listener.connections += 1
                with suppress(OSError):
                    for line in self.rfile:
                        if line == b"\r\n" and respond(self.wfile) == "close":
                            return

        listener = ThreadingTCPServer(("127.0.0.1", 0), Handler)
        listener.daemon_threads, listener.connections = True, 0
        listener.base = f"http://127.0.0.1:{listener.server_address[1]}/fhir"
        threading.Thread(target=listener.serve_forever, args=[0.02]).start()
        servers.append(listener)
        return listener

    yield start_server
    for listener in servers:
        listener.shutdown()
        listener.server_close()
