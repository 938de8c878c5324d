"""Server subprocesses, and a low-overhead HTTP client."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from uuid import uuid4

import psutil
from joserfc import jwt
from joserfc.jwk import RSAKey

from benchmarks.harness import COMMAND, BenchmarkRun
from cds_service.config.settings import load_settings
from cds_service.store import open_store
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata

HEALTHCHAIN = "healthchain==0.16.1"
DKA_PATH = "/cds-services/dka-risk"
_ROOT = Path(__file__).parents[2]
_ISSUER, _PUBLIC_URL = "https://ehr.example.org", "https://cds.example.org"


@dataclass
class Server:
    pid: int
    port: int
    ready_seconds: float

    def connect(self) -> Callable[..., Any]:
        """Return a function that posts on one persistent connection and returns the response JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=300)

        def post(path: str, body: bytes, headers: dict[str, str] | None = None) -> Any:
            connection.request("POST", path, body, {"Content-Type": "application/json", **(headers or {})})
            response = connection.getresponse()
            response_body = response.read()
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {response_body[:300]!r}")
            return json.loads(response_body)

        return post

    def measure_worker_mb(self) -> float:
        """Resident memory of the largest worker, with the pages that it shares."""
        return max(worker.memory_info().rss for worker in psutil.Process(self.pid).children()) / 1e6


@contextmanager
def start_server(bench: BenchmarkRun, command: Sequence[object], cwd: Path = _ROOT) -> Iterator[Server]:
    """Run a command whose last argument is to be its port, and wait until it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, start_time = bench.directory / "servers.log", time.perf_counter()
    with log.open("ab") as output:
        process = subprocess.Popen([*map(str, command), str(port)], stdout=output, stderr=output, cwd=cwd)
    try:
        while not _is_ready(port):
            if process.poll() is not None:
                raise RuntimeError(f"a server did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.02)
        yield Server(process.pid, port, time.perf_counter() - start_time)
    finally:
        process.terminate()
        process.wait()


def _is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("GET", "/readyz")
        return bool(connection.getresponse().read())
    except ConnectionError:
        return False
    finally:
        connection.close()


def build_sandbox_command(*options: object) -> list[object]:
    """Return the command for the service with the starter model and auditing."""
    return [COMMAND, "serve", "--sandbox", *options, "--port"]


def build_production_command(
    bench: BenchmarkRun, key: RSAKey, *options: object, listed_ids: Sequence[str] = ()
) -> list[object]:
    """Return the command for the service with JWT authentication and a new database, whose list ranks `listed_ids`."""
    directory = Path(mkdtemp(prefix="service-", dir=bench.directory))
    (directory / "jwks.json").write_text(json.dumps({"keys": [key.as_dict(private=False)]}))
    (directory / "settings.toml").write_text(
        f'public_url = "{_PUBLIC_URL}"\nmodel = "starter"\n'
        f'[[ehr]]\nissuer = "{_ISSUER}"\njwks = "jwks.json"\nfhir_server = "{_ISSUER}/fhir"\n'
    )
    now = datetime.now(UTC)
    metadata = RunMetadata(as_of=now.date(), created_at=now, model="starter", simulated=True)
    rows = [
        OutreachRow(patient, "ranked", rank=rank, first_admission_rank=rank)
        for rank, patient in enumerate(listed_ids, 1)
    ]
    with closing(open_store(load_settings(directory / "settings.toml").database_url)) as store:
        store.runs.save_run(f"{_ISSUER}/fhir", metadata.as_of, metadata, rows, now=now)
    return [COMMAND, "serve", "--config", directory / "settings.toml", *options, "--port"]


def generate_key() -> RSAKey:
    return RSAKey.generate_key(2048, {"kid": "benchmark"})


def build_auth_header(key: RSAKey, path: str) -> dict[str, str]:
    now = int(time.time())
    claims = {"iss": _ISSUER, "aud": _PUBLIC_URL + path, "iat": now, "exp": now + 3600, "jti": str(uuid4())}
    return {"Authorization": f"Bearer {jwt.encode({'alg': 'RS384', 'kid': key.kid}, claims, key, ['RS384'])}"}


def build_module_command(name: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", f"benchmarks.hook_support.{name}", *arguments]


def build_healthchain_command() -> list[object]:
    """Return the HealthChain command. It is installed on first use, with uvicorn's fast parser and event loop."""
    environment = _ROOT / ".venv-healthchain"
    python, installed = environment / "bin" / "python", environment / HEALTHCHAIN
    if not installed.exists():
        xgboost = "xgboost" if sys.platform == "darwin" else "xgboost-cpu"
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", HEALTHCHAIN, xgboost, "uvicorn[standard]"], check=True)
        installed.touch()
    return [python, Path(__file__).with_name("healthchain_service.py")]
