"""A mock CDS Hooks client: small charts dated relative to today, call bodies and signed JWTs."""

import json
import time
from datetime import date, timedelta
from uuid import uuid4

from joserfc import jwt
from joserfc.jwk import ECKey

from fhir_mapping.inputs import DEFAULT_TYPES, build_queries
from fhir_mapping.terminology.site import SiteMapping
from models.formatting import format_date
from tests import fhir_builders

PUBLIC_URL = "https://cds.example.org"
DKA_PATH = "/cds-services/dka-risk"
GLYCAEMIC_PATH = "/cds-services/glycaemic-control"
QUERIES = build_queries(DEFAULT_TYPES, SiteMapping())


def format_days_ago(days):
    return (date.today() - timedelta(days=days)).isoformat()


def format_card_date(days_ago):
    return format_date(date.today() - timedelta(days_ago), date.today())


def build_low_risk_chart(id="p1", hba1c=6.8):
    return [
        fhir_builders.build_patient(id, birth_date=format_days_ago(4000)),
        fhir_builders.build_t1d_condition(onset=format_days_ago(1500), patient=id),
        *(
            fhir_builders.build_hba1c(f"a{index}", format_days_ago(30 + 90 * index), hba1c, patient=id)
            for index in range(16)
        ),
        *(
            fhir_builders.build_encounter(f"v{index}", format_days_ago(30 + 90 * index), patient=id)
            for index in range(16)
        ),
    ]


def build_high_risk_chart(id="p1"):
    return [
        fhir_builders.build_patient(id, birth_date=format_days_ago(5800)),
        fhir_builders.build_t1d_condition(onset=format_days_ago(2000), patient=id),
        *(
            fhir_builders.build_hba1c(f"a{index}", format_days_ago(200 + 90 * index), 13.4 - index / 2, patient=id)
            for index in range(6)
        ),
        fhir_builders.build_encounter("v1", format_days_ago(200), patient=id),
        *(
            resource
            for days in (41, 150, 300)
            for resource in fhir_builders.build_dka_stay(
                f"s{days}", format_days_ago(days), format_days_ago(days - 2), patient=id
            )
        ),
    ]


def build_search_result(query, resources):
    """Return a FHIR server's response to `query`."""
    matches = [resource for resource in resources if resource["resourceType"] == query.resource_type]
    if query.resource_type == "Patient":
        return matches[0]
    if query.filter.startswith("category="):
        matches = [
            match for match in matches if query.filter == f"category={match['category'][0]['coding'][0]['code']}"
        ]
    return fhir_builders.build_bundle(matches, "searchset")


def build_hook_call(resources, *, user="Practitioner/7", without=(), **fields):
    return {
        "hook": "patient-view",
        "hookInstance": str(uuid4()),
        "context": {"patientId": resources[0]["id"], "userId": user},
        "prefetch": {query.key: build_search_result(query, resources) for query in QUERIES if query.key not in without},
    } | fields


def build_override_feedback(card, /, **fields):
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {"feedback": [{"card": card["uuid"], "outcome": "overridden", "outcomeTimestamp": now} | fields]}


class MockCdsClient:
    def __init__(self, directory, name="north", fhir_server=None):
        self.issuer = f"https://{name}.example.org"
        self.fhir_server = fhir_server or f"{self.issuer}/fhir"
        self.key_file = directory / f"{name}.json"
        self.set_key(ECKey.generate_key("P-384", {"kid": "first"}))

    def set_key(self, key):
        self.key = key
        self.key_file.write_text(json.dumps(self.jwks))

    @property
    def jwks(self):
        return {"keys": [self.key.as_dict(private=False)]}

    def build_table(self, **keys):
        return {"issuer": self.issuer, "jwks": str(self.key_file), "fhir_server": self.fhir_server} | keys

    def build_headers(self, path, *, key=None, header=None, **claims):
        key, now = key or self.key, int(time.time())
        header = {"alg": "ES384" if key.key_type == "EC" else "RS384", "kid": key.kid} | (header or {})
        claims = {
            "iss": self.issuer,
            "aud": PUBLIC_URL + path,
            "iat": now,
            "exp": now + 300,
            "jti": str(uuid4()),
        } | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return {"Authorization": f"Bearer {jwt.encode(header, claims, key, algorithms=[header['alg']])}"}

    def post(self, client, path, body):
        return client.post(path, json=body, headers=self.build_headers(path))

    def fetch_card(self, client, resources, path=DKA_PATH, **fields):
        response = self.post(client, path, build_hook_call(resources, **fields))
        assert response.status_code == 200, response.text
        (card,) = response.json["cards"]
        return card


def get_diagnostics(response, status):
    """Assert that `response` is an OperationOutcome with `status`, and return its diagnostics."""
    assert response.status_code == status, response.text
    outcome = json.loads(response.text)
    assert outcome.keys() == {"resourceType", "issue"}
    assert outcome["resourceType"] == "OperationOutcome"
    return outcome["issue"][0]["diagnostics"]
