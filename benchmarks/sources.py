"""`export`, `refresh`, `seed` and `assess --fhir`, against a server on loopback that answers from memory."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import parse_qsl, urlsplit

from benchmarks.harness import BenchmarkRun


def run_benchmark(bench: BenchmarkRun) -> None:
    for patients in (10,) if bench.quick else (100, 1_000):
        clinic, input_label = bench.simulate_clinic(patients), f"{patients:,} children"
        with _serve_clinic(clinic) as (url, patient):
            for method in ("bulk", "crawl"):
                with TemporaryDirectory(dir=bench.directory) as out:
                    timing = bench.time_command("export", "--fhir", url, "--method", method, "--out", out)
                    size = sum(file.stat().st_size for file in Path(out).glob("*.ndjson"))
                bench.record_timing(f"export --method {method}", input_label, timing, f"{size / 1e6:,.0f} MB written")
                _time_refresh(bench, url, method, input_label)
            bench.record_timing("seed", input_label, bench.time_command("seed", clinic, "--fhir", url))
            timing = bench.time_command("assess", "--fhir", url, "--patient", patient, "--model", "starter")
            bench.record_timing("assess --fhir", f"one of {input_label}", timing)


def _time_refresh(bench: BenchmarkRun, url: str, method: str, input_label: str) -> None:
    """Time the first run, and then one in which the server reports one chart as changed."""
    with TemporaryDirectory(dir=bench.directory) as directory:
        config = Path(directory, "settings.toml")
        config.write_text(f'model = "starter"\n[[ehr]]\nfhir_server = "{url}"\n[ehr.refresh]\nmethod = "{method}"\n')
        for kind in ("full", "incremental"):
            timing = bench.time_command("refresh", "--config", config)
            bench.record_timing(f"refresh by {method}, {kind}", input_label, timing)
        if "Making a full export" in (log := (bench.directory / "last-command.log").read_text()):
            raise RuntimeError(f"expected an incremental export:\n{log}")


def _index_resources(clinic: Path) -> tuple[dict[str, bytes], dict[tuple[str, ...], list[bytes]]]:
    """Return the resources by relative URL, and by type, patient and search token."""
    reads, searches = {}, defaultdict(list)
    for file in clinic.glob("*.ndjson"):
        for line in file.read_bytes().splitlines():
            record = json.loads(line)
            name = record["resourceType"]
            owner = record.get("subject") or record.get("patient") or record.get("beneficiary")
            actors = (participant["actor"] for participant in record.get("participant", ()))
            owner = owner or next((actor for actor in actors if "reference" in actor), None)
            if not owner:
                reads[f"{name}/{record['id']}"] = line
            owner_id = owner["reference"].rpartition("/")[2] if owner else record["id"]
            tokens = [""]
            if name == "Observation":
                tokens = [category["coding"][0]["code"] for category in record.get("category", ())]
                tokens += [
                    f"{coding.get('system')}|{coding.get('code')}" for coding in record["code"].get("coding", ())
                ]
            for token in tokens:
                searches[name, owner_id, token].append(line)
    return reads, searches


@contextmanager
def _serve_clinic(clinic: Path) -> Iterator[tuple[str, str]]:
    """Yield the server's URL and one patient's id. That Patient is always reported as changed."""
    reads, searches = _index_resources(clinic)
    patient_ids = [path.partition("/")[2] for path in reads if path.startswith("Patient/")]
    changed_line = reads[f"Patient/{patient_ids[0]}"]

    def search_resources(resource_type: str, query: dict[str, str]) -> list[bytes]:
        id_list = query.get("patient") or query.get("_id")
        tokens = (query.get("category") or query.get("code") or "").split(",")
        if "link" in query or query.get("_lastUpdated", "").startswith("ge2999"):
            return []
        lines = (
            line
            for owner_id in (id_list.split(",") if id_list else patient_ids)
            for token in tokens
            for line in searches.get((resource_type, owner_id, token), ())
        )
        return [line for line in dict.fromkeys(lines) if "_lastUpdated" not in query or line == changed_line]

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            address = urlsplit(self.path)
            path, query = address.path[1:], dict(parse_qsl(address.query))
            if path.endswith("$export"):
                self.send_body(b"", 202, f"{url}/job?types={'changes' if '_since' in query else query['_type']}")
            elif path == "job":
                names = [name for name in query["types"].split(",") if (clinic / f"{name}.ndjson").exists()]
                output = [{"type": name, "url": f"{url}/{name}.ndjson"} for name in names]
                if query["types"] == "changes":
                    output = [{"type": "Patient", "url": f"{url}/Patient/{patient_ids[0]}"}]
                manifest = {"transactionTime": "2026-12-31T00:00:00Z", "requiresAccessToken": False, "output": output}
                self.send_body(json.dumps(manifest).encode())
            elif path.endswith(".ndjson"):
                self.send_body((clinic / path).read_bytes())
            elif "/" in path:
                self.send_body(reads[path])
            else:
                matches = search_resources(path, query)
                entries = b"" if "_summary" in query else b",".join(b'{"resource":%s}' % line for line in matches)
                bundle = b'{"resourceType":"Bundle","type":"searchset","total":%d,"entry":[%s]}'
                self.send_body(bundle % (len(matches), entries))

        def do_POST(self) -> None:
            written = self.rfile.read(int(self.headers["Content-Length"])).count(b'"method":"PUT"')
            self.send_body(b'{"entry":[%s]}' % b",".join([b'{"response":{"status":"200 OK"}}'] * written))

        def do_DELETE(self) -> None:
            self.send_body(b"", 202)

        def send_body(self, body: bytes, status: int = 200, location: str = "") -> None:
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            if location:
                self.send_header("Content-Location", location)
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield url, patient_ids[0]
        finally:
            server.shutdown()
