import json
import os
import secrets
import shutil
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from itertools import islice
from pathlib import Path
from uuid import uuid4

import pytest

from cds_service.config.settings import build_sandbox_settings
from cds_service.demo.simulator import Clinic
from cds_service.web.app import create_app
from cds_service.web.components import get_components

HARNESS = Path(__file__).with_name("server")


@pytest.fixture(scope="session")
def hapi(tmp_path_factory):
    """The base URL of the server named in the environment, or else of one that is built and started here."""
    if url := os.environ.get("T1D_CDS_HAPI_URL"):
        yield url.rstrip("/")
        return
    if not (shutil.which("mvn") and shutil.which("java")):
        pytest.fail("install Maven and Java 17, or name a running server in T1D_CDS_HAPI_URL")
    subprocess.run(["mvn", "--batch-mode", "--quiet", "compile"], cwd=HARNESS, check=True)
    classpath = os.pathsep.join([str(HARNESS / "target/classes"), (HARNESS / "target/classpath.txt").read_text()])
    jvm_options = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    log = tmp_path_factory.mktemp("hapi") / "hapi.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            ["java", "-Xmx2g", *jvm_options, "-cp", classpath, "harness.Hapi"],
            stdin=subprocess.PIPE,  # the server exits when this closes, even if the tests are killed
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as server,
    ):
        url = server.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), log.read_text()[-5000:]
        yield url


@pytest.fixture(scope="session")
def run_hapi_command():
    def run_hapi_command(*arguments):
        result = subprocess.run(
            [sys.executable, "-m", "cds_service", *map(str, arguments)], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_hapi_command


def survives_seeding(patient):
    """A stopped treatment with no end date ends at `meta.lastUpdated`, which the server overwrites."""
    return not any("lastUpdated" in resource.get("meta", {}) for resource in patient.resources())


@dataclass
class SeededClinic:
    directory: Path
    charts: dict[str, list[dict]]
    group: str


@pytest.fixture(scope="session")
def seeded(hapi, run_hapi_command, tmp_path_factory):
    """A Group of two recently admitted patients and one never admitted."""
    # A shared server needs ids that are unique to the run.
    seed = secrets.randbelow(10**9) if os.environ.get("T1D_CDS_HAPI_URL") else 1
    today = date.today()
    clinic = Clinic(seed=seed, end=today, notes=True, leavers=False)
    patients = [clinic.child(number) for number in range(200)]
    admitted = [
        patient for patient in patients if patient.admissions and 30 < (today - patient.admissions[-1]).days < 300
    ]
    never_admitted = (patient for patient in patients if not patient.admissions)
    selected = [*islice(filter(survives_seeding, admitted), 2), next(filter(survives_seeding, never_admitted))]
    charts = {patient.id: patient.resources() for patient in selected}
    group = {
        "resourceType": "Group",
        "id": f"sim{seed}-clinic",
        "meta": selected[0].resources()[0]["meta"],
        "type": "person",
        "actual": True,
        "member": [{"entity": {"reference": f"Patient/{patient_id}"}} for patient_id in charts],
    }
    directory = tmp_path_factory.mktemp("clinic")
    resources = [group, *(resource for chart in charts.values() for resource in chart)]
    (directory / "clinic.ndjson").write_text("".join(f"{json.dumps(resource)}\n" for resource in resources))
    run_hapi_command("seed", directory, "--fhir", hapi)
    return SeededClinic(directory, charts, group["id"])


@pytest.fixture(scope="session")
def app(hapi, tmp_path_factory):
    app = create_app(
        build_sandbox_settings("http://127.0.0.1:8000", [hapi], tmp_path_factory.mktemp("service"), deadline_seconds=60)
    )
    yield app
    get_components(app).close()


@pytest.fixture(scope="session")
def get_cards(app):
    def get_cards(patient, hook="dka-risk", **fields):
        context = {"patientId": patient, "userId": "Practitioner/simulated"}
        call = {"hook": "patient-view", "hookInstance": str(uuid4()), "context": context} | fields
        response = app.test_client().post(f"/cds-services/{hook}", json=call)
        assert response.status_code == 200, response.text
        return response.json["cards"]

    return get_cards
