"""Real TLS, with a certificate made for the test."""

import select
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from pytest_httpserver import HTTPServer

from fhir_mapping.client import connections
from fhir_mapping.client.search import Deadline, FetchError, FhirClient


@pytest.fixture(scope="module")
def tls_server(tmp_path_factory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.DNSName("ehr.example")]), critical=False
    )
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    pem.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with HTTPServer("127.0.0.1", ssl_context=context) as server:
        server.expect_request("/metadata").respond_with_data("hello")
        yield server.port, pem
    connections._load_ssl_context.cache_clear()


@pytest.mark.parametrize(
    ("host", "trusted", "failure"),
    [("localhost", True, None), ("localhost", False, "self.signed"), ("127.0.0.1", True, "mismatch")],
)
def test_certificate_is_verified(tls_server, monkeypatch, host, trusted, failure):
    port, pem = tls_server
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem) if trusted else "")
    connections._load_ssl_context.cache_clear()
    client = FhirClient(f"https://{host}:{port}")
    if failure:
        with pytest.raises(FetchError, match=failure):
            client.request("GET", "metadata", Deadline.after(60))
    else:
        assert client.request("GET", "metadata", Deadline.after(60)).body == b"hello"


def test_https_proxy_variable_is_used(tls_server, monkeypatch):
    (port, pem), connect_requests = tls_server, []

    def run_tunnel():
        with listener.accept()[0] as client_socket, socket.create_connection(("127.0.0.1", port)) as server_socket:
            connect_requests.append(client_socket.recv(4096))
            client_socket.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([client_socket, server_socket], [], [])[0][0]).recv(4096):
                (server_socket if ready is client_socket else client_socket).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run_tunnel, daemon=True).start()
        monkeypatch.setenv("https_proxy", f"me:pw@127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "other.example")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
        connections._load_ssl_context.cache_clear()
        client = FhirClient("https://ehr.example").with_token("secret-token")
        assert client.request("GET", "metadata", Deadline.after(60)).body == b"hello"
    assert connect_requests[0].startswith(b"CONNECT ehr.example:443")
    assert b"bWU6cHc=" in connect_requests[0]
    assert b"secret-token" not in connect_requests[0]
