"""The demo EHR and the service on separate origins, with two sample patients."""

import html
import io
import json
import re
from contextlib import ExitStack
from datetime import date, timedelta

from jinja2 import BytecodeCache
from werkzeug import Request, Response

from cds_service.config.settings import SandboxSettings, Settings
from cds_service.demo.ehr import DemoEhr, RegisteredClient, ResourceStore, create_ehr_app
from cds_service.demo.loopback_server import get_listener_origin, open_listener, serve_on_listener
from cds_service.web.app import create_app
from cds_service.web.components import get_components
from fhir_mapping.inputs import DEFAULT_TYPES
from tests import fhir_builders


def format_days_ago(days):
    return (date.today() - timedelta(days)).isoformat()


def build_patient_resources(id, name, hba1cs, dka_days_ago=()):
    """Return a chart with onset at the first HbA1c, then a visit and an HbA1c every 90 days until 30 days ago."""
    days = [30 + 90 * index for index in reversed(range(len(hba1cs)))]
    resources = [
        fhir_builders.build_patient(
            id, birth_date=format_days_ago(14 * 365 + 100), name=[{"given": [name], "family": "Testchild"}]
        ),
        fhir_builders.build_t1d_condition(f"{id}-t1d", onset=format_days_ago(days[0]), patient=id),
    ]
    for number, (day, percent) in enumerate(zip(days, hba1cs, strict=True)):
        resources.append(fhir_builders.build_hba1c(f"{id}-a{number}", format_days_ago(day), percent, patient=id))
        resources.append(
            fhir_builders.build_encounter(f"{id}-v{number}", format_days_ago(day), format_days_ago(day), patient=id)
        )
    for day in dka_days_ago:
        resources += fhir_builders.build_dka_stay(
            f"{id}-stay{day}", format_days_ago(day), format_days_ago(day - 2), patient=id
        )
    return resources


def build_clinic_resources():
    return [
        *build_patient_resources(
            "high", "Alpha", [12.1, 7.6, 8.0, 8.8, 9.3, 9.1, 9.9, 10.2, 9.8, 10.4, 10.9, 11.6], [400, 141]
        ),
        *build_patient_resources("low", "Bravo", [10.5, 6.9, 6.6, 6.8, 6.7, 6.9, 6.4]),
    ]


def build_sample_timeline(patient_id):
    """The app searches every type, so none is unread."""
    return fhir_builders.build_timeline(build_clinic_resources(), patient_id, searched_types=DEFAULT_TYPES)


class SharedBytecodeCache(BytecodeCache):
    """Each test has its own app, which would spend a quarter of the test on compiling templates."""

    def __init__(self):
        self._bytecode = {}

    def load_bytecode(self, bucket):
        bucket.code = self._bytecode.get((bucket.key, bucket.checksum))

    def dump_bytecode(self, bucket):
        self._bytecode[bucket.key, bucket.checksum] = bucket.code


BYTECODE_CACHE = SharedBytecodeCache()


class Deployment(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.requests_received = []
        self.interceptors = {}  # maps "METHOD /path" to a function (request, forward) that returns the response
        self._listener = self.enter_context(open_listener(0))
        self.url = get_listener_origin(self._listener)
        ehr_listener = self.enter_context(open_listener(0))
        origin = get_listener_origin(ehr_listener).replace("127.0.0.1", "localhost")
        self.ehr = DemoEhr(origin=origin, records=ResourceStore(build_clinic_resources()), clients=[])
        self.register_client()
        self._ehr_app = create_ehr_app(self.ehr)
        self.enter_context(serve_on_listener(ehr_listener, Request.application(self._handle_request)))

    def register_client(self, **client):
        launch_urls = [f"{self.url}/smart/launch", f"{self.url}/smart/launch/clinic"]
        self.ehr.clients = [
            RegisteredClient(redirect_uri=f"{self.url}/smart/callback", launch_urls=launch_urls, **client)
        ]

    def start(self, *, sandbox=True, ehr=None, others=(), **keys):
        table = {"fhir_server": self.ehr.fhir_url, "write_back": True, "outreach_users": ["Practitioner/demo"]}
        defaults = {"public_url": self.url, "model": "starter", "deadline_seconds": 60}
        values = defaults | {"ehr": [table | (ehr or {}), *others]} | keys
        self.app = create_app((SandboxSettings if sandbox else Settings).model_validate(values, context=self.directory))
        self.app.jinja_env.bytecode_cache = BYTECODE_CACHE
        self.components = get_components(self.app)
        self.callback(self.components.close)
        self.enter_context(serve_on_listener(self._listener, self.app))
        return self

    def launch(self, browser, patient="high", path="/smart/launch", **options):
        return browser.get(self.url + path, params=self.ehr.create_launch_parameters(patient), **options)

    def get_callback_url(self, browser, patient="high"):
        """Authorize a launch and return its callback URL without requesting it."""
        authorize = self.launch(browser, patient, allow_redirects=False).headers["Location"]
        return browser.get(authorize, allow_redirects=False).headers["Location"]

    def intercept_tokens(self, change):
        def interceptors(request, forward):
            response = forward()
            tokens = {key: value for key, value in change(response.json).items() if value is not None}
            return Response(json.dumps(tokens), response.status_code, mimetype="application/json")

        self.interceptors["POST /ehr/auth/token"] = interceptors

    def find_requests(self, call):
        return [request for request in self.requests_received if f"{request.method} {request.path}" == call]

    def advance_clock(self, **time):
        now = self.components.clock.now() + timedelta(**time)
        self.components.clock.now = lambda: now

    def list_risk_assessments(self, patient="high"):
        return self.ehr.records.search("RiskAssessment", {"patient": patient})

    def _handle_request(self, request):
        self.requests_received.append(request)
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())  # for both the EHR and the test to read
        interceptors = self.interceptors.get(f"{request.method} {request.path}", lambda request, forward: forward())
        return interceptors(request, lambda: Response.from_app(self._ehr_app, request.environ, buffered=True))


def get_visible_text(page, section=None):
    """Return the text of the page, or of the section with the id `section`."""
    markup = re.search(rf'<section[^>]* id="{section}".*?</section>', page.text, re.S)[0] if section else page.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def get_field_value(page, name):
    return re.search(rf'name="{name}" value="([^"]*)"', page.text)[1]


def submit_form(browser, page, **fields):
    return browser.post(page.url, {"csrf": get_field_value(page, "csrf"), **fields})
