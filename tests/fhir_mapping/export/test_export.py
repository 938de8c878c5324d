import gzip
import json
import signal
import subprocess
import sys
import threading
import time
import zlib
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from werkzeug import Response

from fhir_mapping.client.threads import map_in_threads
from fhir_mapping.errors import SourceError
from fhir_mapping.export import patient_export
from fhir_mapping.export.cohort_export import export_cohort
from fhir_mapping.inputs import REQUIRED_TYPES
from fhir_mapping.parsing.files import read_raw_resources
from tests import fhir_builders
from tests.fhir_mapping.client.server import (
    GLARGINE,
    MAPPER,
    QUERIES,
    build_outcome,
    build_patient_resources,
    build_prescription,
    build_response,
    group_by_type,
    to_ndjson,
)

COHORT = [*build_patient_resources("p1"), *build_patient_resources("p2"), *build_patient_resources("p3")]
FILES = group_by_type(COHORT)
ANSWERS = {"resourceType": "QuestionnaireResponse", "id": "q", "subject": fhir_builders.build_reference("Patient/p1")}


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def export(run_cli, server, output_directory, monkeypatch):
    server.resources = list(COHORT)
    monkeypatch.setenv("T1D_CDS_FHIR_TOKEN", "secret-token")
    return partial(run_cli, "export", "--fhir", server.base, "--out", output_directory, "--workers", 1)


def sort_by_id(resources):
    return sorted(resources, key=lambda resource: resource["id"])


def read_exported(directory):
    return sort_by_id(json.loads(text) for _, text in read_raw_resources([directory]))


def assert_unusable(directory):
    with pytest.raises(SourceError, match=r"(?i)incomplete|unfinished|did not finish"):
        read_exported(directory)


def test_bulk_export(server, export, output_directory, delays):
    results = FILES["Observation"]
    server.mock_export({**FILES, "Observation": results[:4], "Observation-2": results[4:]})
    server.add_responses(
        "GET /files/Patient",
        Response(gzip.compress(to_ndjson(FILES["Patient"]).encode()), 200, {"Content-Encoding": "gzip"}),
    )
    waits = [
        build_response(None, 202, {"Retry-After": "120"}),
        build_response(None, 503),
        build_response(None, 429, {"Retry-After": "9"}),
    ]
    server.add_responses("GET /jobs", *waits, build_response(build_outcome(code="transient"), 500), times=6)
    assert export("--group", "kids").startswith(f"Exported 3 patients to {output_directory}, by Bulk Data.\n")
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert {120, 9} < set(delays)
    (start,) = server.find_requests(r"GET /fhir/Group/kids/\$export")
    assert start.headers["Prefer"] == "respond-async"
    assert "Observation?category=laboratory" in start.args.getlist("_typeFilter")
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer secret-token"}
    assert server.find_requests("DELETE /jobs/1")
    assert not any(path.stat().st_mode & 0o077 for path in (output_directory, *output_directory.glob("*.ndjson")))


def test_version_4_uses_post_and_paged_manifest(server, export, output_directory):
    link = [{"relation": "next", "url": f"{server.origin}/more"}]
    outcome_files = [
        {"url": server.serve_file("remarks", [build_outcome("information", "informational", "All is well")])}
    ]
    manifest = server.mock_export(FILES)
    server.add_responses("GET /jobs", manifest | {"output": manifest["output"][:1], "link": link})
    server.add_responses("GET /more", manifest | {"output": manifest["output"][1:], "outcome": outcome_files})
    server.add_responses(r"GET .*\$export", build_response(None, 405))
    assert "server-messages.txt" in export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert {"name": "_type", "valueString": "Condition"} in server.find_requests("POST")[0].json["parameter"]
    assert "All is well" in (output_directory / "server-messages.txt").read_text()


def test_oracle_health(server, other_server, export, output_directory):
    """Oracle Health exports no Medication, takes one filter per type, and redirects downloads to a file store."""
    server.resources += [GLARGINE]
    server.mock_export(FILES | {"MedicationRequest": [build_prescription()]})
    server.add_responses(
        r"\$export.*(Medication\b|_typeFilter.*_typeFilter)", build_response(build_outcome(code="not-supported"), 400)
    )
    server.add_responses(
        "/files/Patient", build_response(None, 307, {"Location": other_server.serve_file("signed", FILES["Patient"])})
    )
    export("--group", "kids")
    assert read_exported(output_directory) == sort_by_id([*COHORT, build_prescription(), GLARGINE])
    assert "Authorization" not in other_server.requests[0].headers


def test_public_files_get_no_token(server, export):
    server.mock_export(FILES, requiresAccessToken=False)
    export()
    assert [request.headers.get("Authorization") for request in server.find_requests("/files")] == [None] * len(FILES)


def test_another_host_gets_the_token_only_when_trusted(server, other_server, export, output_directory):
    server.mock_export({}, output=[{"type": name, "url": other_server.serve_file(name, FILES[name])} for name in FILES])
    assert f"--trust {other_server.origin}" in export(fails=True)
    assert not other_server.requests
    export("--trust", other_server.origin)
    assert other_server.requests[0].headers["Authorization"] == "Bearer secret-token"
    assert read_exported(output_directory) == sort_by_id(COHORT)


@pytest.mark.parametrize("key", ["error", "outcome"])
@pytest.mark.parametrize("message", [build_outcome(), build_outcome("warning", "incomplete"), {"what": "is this"}])
def test_partial_export_fails(server, export, output_directory, key, message):
    server.mock_export(FILES, **{key: [{"type": "OperationOutcome", "url": server.serve_file("errors", [message])}]})
    assert "errors" in export(fails=True)
    assert_unusable(output_directory)


@pytest.mark.parametrize(
    "failure",
    [
        build_response(None, 500),
        build_response(None, 403),
        Response(to_ndjson(FILES["Condition"])[:-20]),
        Response(to_ndjson(FILES["Condition"][:-1])),
        Response("<html>Sign in</html>"),
        Response(to_ndjson([build_outcome()] * 6)),
    ],
)
def test_failed_download_is_resumed(server, export, output_directory, failure):
    server.mock_export(FILES)["output"][1]["count"] = len(FILES["Condition"])
    server.add_responses("/files/Condition", failure)
    assert "cannot be downloaded" in export(fails=True)
    assert_unusable(output_directory)
    server.serve_file("Condition", FILES["Condition"])
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert len(server.find_requests(r"\$export")) == len(server.find_requests("/files/Patient")) == 1


def test_expired_links_are_renewed(server, export, output_directory):
    manifest = server.mock_export(FILES)
    server.add_responses(
        "GET /jobs", manifest, manifest | {"output": [f | {"url": f["url"] + "?new"} for f in manifest["output"]]}
    )
    server.add_responses(r"/files/Condition\?$", build_response(None, 403))
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert len(server.find_requests("/files/Patient")) == 1


def test_expired_job_restarts_without_its_files(server, export, output_directory):
    server.mock_export(FILES)
    server.add_responses("/files/Condition", build_response(None, 500))
    export(fails=True)
    server.mock_export(group_by_type(build_patient_resources("p2")))
    server.add_responses("GET /jobs", build_response(None, 404), times=1)
    export()
    assert read_exported(output_directory) == sort_by_id(build_patient_resources("p2"))


def test_job_with_deleted_files_restarts(server, export):
    server.mock_export(FILES)
    server.add_responses(
        "/files/Condition", lambda _: build_response(None, 410) if len(server.find_requests(r"\$export")) == 1 else None
    )
    export(fails=True)
    assert "Exported 3 patients" in export()


def test_missing_medications_are_reported(server, export, output_directory):
    server.mock_export(FILES | {"MedicationRequest": [build_prescription()]})
    assert "server-messages.txt" in export()
    assert "Medications not found: 1" in (output_directory / "server-messages.txt").read_text()


def test_silently_omitted_type_is_reported(server, export, output_directory):
    server.mock_export(FILES | {"Encounter": []})
    assert "holds no Encounter" in export(fails=True)
    assert_unusable(output_directory)
    server.mock_export(FILES)
    assert "server-messages.txt" in export()
    assert "Device, Appointment, QuestionnaireResponse" in (output_directory / "server-messages.txt").read_text()


def test_failed_job_reports_diagnostics(server, export, output_directory):
    server.mock_export(FILES)
    server.add_responses("GET /jobs", build_response(build_outcome(code="processing", text="Disk\nfull"), 500))
    assert "Disk\\nfull" in export(fails=True)
    assert_unusable(output_directory)


@pytest.mark.parametrize(
    "change", [{"output": []}, {"output": [{"type": "../up", "url": "x"}]}, {"transactionTime": None}]
)
def test_invalid_manifest_is_rejected(server, export, output_directory, change):
    server.mock_export(FILES, **change)
    export(fails=True)
    assert_unusable(output_directory)


def test_deleted_records_are_removed(server, export, output_directory):
    server.mock_export(FILES | {"Observation-2": [fhir_builders.build_hba1c("gone", "2020-01-01", 9)]})
    export()
    deletion = {"resourceType": "Bundle", "entry": [{"request": {"method": "DELETE", "url": "Condition/p1-stay-dka"}}]}
    server.mock_export(FILES, deleted=[{"type": "Bundle", "url": server.serve_file("deleted", [deletion])}])
    export()
    assert read_exported(output_directory) == sort_by_id(item for item in COHORT if item["id"] != "p1-stay-dka")


def test_failed_replacement_keeps_earlier_export(server, export, output_directory):
    server.mock_export(FILES)
    export()
    server.mock_export(group_by_type(build_patient_resources("p2")))
    server.add_responses("/files/Observation", build_response(None, 500))
    assert "earlier export" in export(fails=True)
    assert read_exported(output_directory) == sort_by_id(COHORT)


def test_failed_publish_is_marked_and_resumed(server, export, output_directory, monkeypatch):
    server.mock_export(FILES)
    export()
    server.mock_export(group_by_type(build_patient_resources("p2")))
    replace = Path.replace

    def fail_with_full_disk(path, target):
        if target.name.startswith("Encounter"):
            raise OSError(28, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_with_full_disk)
        assert "No space" in export(fails=True)
    assert_unusable(output_directory)
    server.requests.clear()
    export()
    assert read_exported(output_directory) == sort_by_id(build_patient_resources("p2"))
    assert not server.requests


def test_killed_export_resumes(server, export, output_directory):
    download_started, killed = threading.Event(), threading.Event()

    def stream_and_block():
        yield to_ndjson(FILES["Observation"][:2])
        download_started.set()
        killed.wait(120)

    server.mock_export(FILES)
    server.add_responses("/files/Observation", Response(stream_and_block()), times=1)
    command = [
        sys.executable,
        "-m",
        "cds_service",
        "export",
        "--fhir",
        server.base,
        "--out",
        output_directory,
        "--workers",
        "1",
    ]
    with subprocess.Popen(command) as process:
        try:
            assert download_started.wait(120)
            assert "another export is writing" in export(fails=True)
        finally:
            process.kill()
    killed.set()
    assert_unusable(output_directory)
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert len(server.find_requests(r"\$export")) == len(server.find_requests("/files/Patient")) == 1


def test_sigint_interrupts_blocked_crawl(server, output_directory):
    requested, released = threading.Event(), threading.Event()
    server.add_responses("Condition", lambda _: (requested.set(), released.wait(120), None)[-1])
    command = [
        sys.executable,
        "-m",
        "cds_service",
        "export",
        "--fhir",
        server.base,
        "--out",
        output_directory,
        "--method",
        "crawl",
    ]
    # A test run in the background passes on an ignored SIGINT.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=reset_sigint) as process:
        try:
            assert requested.wait(120)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            released.set()
    assert process.returncode
    assert_unusable(output_directory)


def test_unsupported_bulk_data_falls_back_to_crawl(server, export, output_directory):
    server.page_size = 2
    server.resources += [build_prescription(), GLARGINE]
    assert "refused" in export("--method", "bulk", fails=True)
    assert export() == f"Exported 3 patients to {output_directory}, one by one.\n"
    assert read_exported(output_directory) == sort_by_id(server.resources)


def test_forbidden_export_has_no_fallback(server, export):
    server.add_responses(r"\$export", build_response(None, 403))
    message = export(fails=True)
    assert "403" in message
    assert "--no-answers" not in message
    assert server.requests == server.find_requests(r"\$export")


def test_crawl_resumes(server, export, output_directory, monkeypatch):
    monkeypatch.setattr(patient_export, "CHARTS_PER_PART", 1)
    server.add_responses("Condition.*p3", build_response(None, 403), times=1)
    assert "'p3' is incomplete; conditions" in export(fails=True)
    assert_unusable(output_directory)
    server.requests.clear()
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert server.find_requests("p3") == server.requests


def test_stale_crawl_restarts(server, client, export, output_directory, monkeypatch):
    monkeypatch.setattr(patient_export, "CHARTS_PER_PART", 1)
    server.add_responses("Condition.*p3", build_response(None, 403), times=1)
    with pytest.raises(SourceError, match="'p3' is incomplete"):
        export_cohort(client, QUERIES, MAPPER, output_directory, today=date.today() - timedelta(weeks=3), workers=1)
    server.resources += fhir_builders.build_dka_stay("since", "2026-12-20", "2026-12-22")
    export("--no-answers")
    assert read_exported(output_directory) == sort_by_id(server.resources)


def test_default_export_includes_training_types(server, export, output_directory):
    server.resources += [ANSWERS]
    export()
    assert read_exported(output_directory) == sort_by_id(server.resources)
    server.mock_export(FILES)
    export()
    assert "QuestionnaireResponse" in server.find_requests(r"\$export")[-1].args["_type"]


def test_pack_inputs_do_not_narrow_export(server, export, output_directory, monkeypatch):
    monkeypatch.setattr(
        "cds_service.config.site.load_pack", lambda _: SimpleNamespace(inputs=REQUIRED_TYPES, mapping={})
    )
    server.resources += [build_prescription(), GLARGINE]
    export("--model", "starter")
    assert read_exported(output_directory) == sort_by_id(server.resources)


@pytest.mark.parametrize(
    "refusals",
    [
        {"QuestionnaireResponse.*patient": 403},
        {"QuestionnaireResponse.*patient": 404},
        {"export.*QuestionnaireResponse": 403, "QuestionnaireResponse.*patient": 403},
        {"export.*QuestionnaireResponse": 400, "QuestionnaireResponse.*patient": 400},
    ],
)
def test_refused_answers_fail_export(server, export, output_directory, refusals):
    if any("export" in pattern for pattern in refusals):
        server.mock_export(FILES)
        server.add_responses(r"POST .*\$export", build_response(None, 405))
    for pattern, status in refusals.items():
        server.add_responses(pattern, build_response(build_outcome(code="not-supported"), status))
    assert export(fails=True).endswith("If the server cannot give QuestionnaireResponse, add --no-answers")
    assert_unusable(output_directory)
    server.requests.clear()
    export("--no-answers")
    assert read_exported(output_directory) == sort_by_id(COHORT)
    if len(refusals) > 1:
        assert not server.find_requests(r"\$export")  # the finished job is reused


def test_advice_names_only_optional_refused_types(server, export):
    server.add_responses("QuestionnaireResponse.*patient", build_response(None, 503))
    assert "If the server" not in export(fails=True)
    server.add_responses("(Coverage|QuestionnaireResponse).*patient", build_response(None, 403))
    assert "cannot give Coverage, list it under unavailable_types" in export(fails=True)
    assert "If the server" not in export("--model", "starter", fails=True)


def test_crawl_exports_active_group_members(server, export, output_directory):
    members = [{"entity": fhir_builders.build_reference(f"Patient/p{n}"), "inactive": n == 2} for n in (1, 2, 3)]
    server.resources += [{"resourceType": "Group", "id": "kids", "member": members}]
    server.add_responses("Patient/p3", build_response(None, 410))
    assert "Exported 1 patient " in export("--group", "kids", "--method", "crawl")
    assert read_exported(output_directory) == sort_by_id(build_patient_resources("p1"))
    assert "1 of the listed patients" in (output_directory / "server-messages.txt").read_text()


def test_patient_list_accepts_bom_and_crlf(export, output_directory, tmp_path):
    (ids := tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbfp2 \r\n\r\nPatient/p2\r\ntypo")
    assert "'typo' is incomplete" in export("--patients", ids, fails=True)
    ids.write_bytes(ids.read_bytes().removesuffix(b"typo"))
    export("--patients", ids)
    assert read_exported(output_directory) == sort_by_id(build_patient_resources("p2"))


def test_other_files_and_other_exports_are_never_overwritten(server, export, output_directory):
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("mine")
    assert "neither empty nor an earlier export" in export(fails=True)
    (output_directory / "notes.txt").unlink()
    server.mock_export(FILES)
    server.add_responses("/files/Condition", build_response(None, 500), times=5)
    export("--group", "a", fails=True)
    assert "--restart" in export("--group", "b", fails=True)
    export("--group", "b", "--restart")
    assert "another server or cohort" in export("--group", "a", "--restart", fails=True)
    assert read_exported(output_directory) == sort_by_id(COHORT)


def test_sigint_to_worker_thread_interrupts_main_thread():
    interrupted, timeouts = threading.Event(), []

    def send_sigint(_):
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        timeouts.append(not interrupted.wait(120))

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map_in_threads(send_sigint, [0], 1))
        assert not timeouts
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, previous_handler)


def mock_single_job(server, files=FILES):
    """Like Oracle Health, answer 429 to a kick-off until the previous job is deleted."""
    server.mock_export(files)
    server.add_responses(
        r"\$export",
        lambda _: (
            build_response(None, 429)
            if server.find_requests("GET /jobs") and not server.find_requests("DELETE")
            else None
        ),
    )


@pytest.mark.parametrize("truncation", ["trailer", "line_boundary", "empty"])
def test_truncated_gzip_download_fails(server, export, output_directory, truncation):
    compressor = zlib.compressobj(wbits=31)
    first_line = compressor.compress(to_ndjson(FILES["Condition"][:1]).encode()) + compressor.flush(zlib.Z_SYNC_FLUSH)
    complete = gzip.compress(to_ndjson(FILES["Condition"]).encode())
    body = {"trailer": complete[:-4], "line_boundary": first_line, "empty": b""}[truncation]
    server.mock_export(FILES)
    server.add_responses("/files/Condition", Response(body, 200, {"Content-Encoding": "gzip"}))
    assert "truncated" in export(fails=True)
    assert_unusable(output_directory)


@pytest.mark.parametrize("filler", [b"\n", b" "])
def test_download_limits(server, export, filler):
    server.mock_export(FILES)
    server.add_responses(
        "/files/Condition", Response(gzip.compress(filler * (40 << 20)), 200, {"Content-Encoding": "gzip"})
    )
    assert "limit of" in export(fails=True)


@pytest.mark.parametrize("pattern", [r"\$export", "GET /jobs", "/files/Condition"])
def test_export_survives_outage(server, export, output_directory, delays, pattern):
    server.mock_export(FILES)
    server.add_responses(pattern, lambda _: build_response(None, 502) if sum(delays) < 300 else None)
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)


@pytest.mark.parametrize("pattern", [r"\$export", "GET /jobs", "/files/Condition"])
def test_long_retry_after_is_reported(server, export, pattern):
    server.mock_export(FILES)
    server.add_responses(pattern, build_response(None, 503, {"Retry-After": "86400"}))
    assert "Retry-After 86,400 s" in export(fails=True)


def test_types_refused_in_type_parameter_are_searched(server, export, output_directory):
    coverage = {"resourceType": "Coverage", "id": "c", "beneficiary": fhir_builders.build_reference("Patient/p2")}
    server.resources += [coverage, ANSWERS]
    server.mock_export(FILES)
    server.add_responses(
        r"\$export.*(Coverage|Questionnaire|Medication\b|_typeFilter.*_typeFilter)",
        build_response(build_outcome(), 400),
    )
    assert "by Bulk Data" in export("--group", "kids")
    assert read_exported(output_directory) == sort_by_id(server.resources)
    assert "MedicationRequest" in server.find_requests(r"\$export")[-1].args["_type"]


def test_restart_deletes_running_job(server, export):
    mock_single_job(server)
    server.add_responses("GET /jobs", build_response(None, 403), times=1)
    export(fails=True)
    assert "Exported 3" in export("--restart")


@pytest.mark.parametrize(("days_since_poll", "kick_off_count"), [(1, 1), (4, 2)])
def test_old_job_is_resumed_only_if_recently_polled(
    server, client, output_directory, delays, days_since_poll, kick_off_count
):
    mock_single_job(server)
    start_date = date(2027, 1, 1)
    for day_offset in (0, 3, 6, 9):
        server.add_responses("GET /jobs", build_response(None, 202), build_response(None, 403), times=1)
        with pytest.raises(SourceError, match="403"):
            export_cohort(client, QUERIES, MAPPER, output_directory, today=start_date + timedelta(day_offset))
    export_cohort(client, QUERIES, MAPPER, output_directory, today=start_date + timedelta(9 + days_since_poll))
    assert len(server.find_requests(r"\$export")) == kick_off_count


def test_export_truncated_by_filter_is_retried_without_filters(server, export, output_directory):
    manifest = server.mock_export(FILES)
    truncated = manifest | {"output": [file for file in manifest["output"] if file["type"] < "Observation"]}
    server.add_responses(
        "GET /jobs", lambda _: truncated if "_typeFilter" in server.find_requests(r"\$export")[-1].args else manifest
    )
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert len(server.find_requests("DELETE")) == 2


@pytest.mark.parametrize("location", ["error", "output", "crawl"])
@pytest.mark.parametrize(("subtype", "fails"), [("Encounter Diagnosis", True), ("Genomics", False)])
def test_suppressed_results(server, export, location, subtype, fails):
    warning = build_outcome("warning", "suppressed", f"Client not authorized for Condition - {subtype}.")
    if location == "error":
        server.mock_export(FILES, error=[{"url": server.serve_file("errors", [warning])}])
    elif location == "output":
        server.mock_export(FILES | {"Condition": [*FILES["Condition"], warning]})
    else:
        server.add_responses("Condition.*p1", fhir_builders.build_bundle([warning], "searchset"))
    message = export(fails=fails)
    assert (subtype in message) == fails
    assert "--no-answers" not in message


@pytest.mark.parametrize("method", ["bulk", "crawl"])
def test_linked_patient_records_are_exported(server, export, output_directory, method):
    survivor, retired = build_patient_resources("p1"), build_patient_resources("old")
    survivor[0]["link"] = [{"type": "replaces", "other": fhir_builders.build_reference("Patient/old")}]
    group = {"resourceType": "Group", "id": "kids", "member": [{"entity": fhir_builders.build_reference("Patient/p1")}]}
    server.resources = [*survivor, *retired, group]
    server.mock_export(group_by_type(survivor))
    export("--group", "kids", "--method", method)
    assert {resource["id"] for resource in read_exported(output_directory)} == {
        resource["id"] for resource in survivor + retired
    }


def test_draft_state_without_newer_fields_resumes(server, export, output_directory):
    server.mock_export(FILES)
    server.add_responses("/files/Condition", build_response(None, 500), times=5)
    export(fails=True)
    state = json.loads((state_path := output_directory / ".export" / "state").read_text())
    del state["abandoned_status_url"]
    state["draft"] = {
        key: state["draft"][key] for key in ("request", "begun", "status_url", "patients", "ready", "found")
    }
    state_path.write_text(json.dumps(state))
    export()
    assert read_exported(output_directory) == sort_by_id(COHORT)
    assert len(server.find_requests(r"\$export")) == 1
