"""Public documents that an EHR fetches without authentication: the JWK Set and the code systems that cards name."""

from pathlib import Path
from typing import Any

from flask import Blueprint, Response
from werkzeug.exceptions import NotFound

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.web.hooks.cards import OVERRIDE_REASONS
from cds_service.web.responses import build_json_response
from fhir_mapping.client.authorization import load_signing_key
from fhir_mapping.client.http import FHIR_JSON

JWKS_PATH = "/.well-known/jwks.json"

CODE_SYSTEMS: dict[str, dict[str, Any]] = {
    "override-reason": {
        "name": "T1dCdsOverrideReason",
        "title": "Reasons for overriding a t1d-cds card",
        "content": "complete",
        "concept": [{"code": code, "display": display} for code, display in OVERRIDE_REASONS.items()],
    },
    "topic": {
        "name": "T1dCdsTopic",
        "title": "Topics of t1d-cds cards",
        # The codes hold counts and dates, so they cannot be enumerated.
        "content": "not-present",
        "description": (
            "Alphanumeric codes that change when a card's content does. A DKA card's code is `dka`, its level (`Info`"
            " or `Warning`), `Episodes` and the number of DKA admissions, then `Last` and the latest admission's date"
            " as YYYYMMDD, as in `dkaWarningEpisodes2Last20260814`. Possible DKA adds `Possible`, a count, `Last`"
            " and a date. A glycaemic control card's code is `GlycaemicControl` and the band of measured control."
        ),
    },
}


def create_blueprint(settings: Settings) -> Blueprint:
    public_url = settings.get_public_url()
    blueprint = Blueprint("publications", __name__)
    key_set = build_key_set(settings)

    @blueprint.get(JWKS_PATH)
    def get_key_set() -> Response:
        return build_json_response(key_set)

    @blueprint.get("/CodeSystem/<name>")
    def get_code_system(name: str) -> Response:
        if name not in CODE_SYSTEMS:
            raise NotFound(f"Unknown code system; expected {' or '.join(CODE_SYSTEMS)}")
        identity = {"resourceType": "CodeSystem", "id": name, "url": f"{public_url}/CodeSystem/{name}"}
        response = build_json_response(identity | {"status": "active", "caseSensitive": True} | CODE_SYSTEMS[name])
        response.mimetype = FHIR_JSON
        return response

    @blueprint.after_request
    def allow_any_origin(response: Response) -> Response:
        response.access_control_allow_origin = "*"
        return response

    return blueprint


def build_key_set(settings: Settings) -> dict[str, Any]:
    """Return the public part of each `private_key`, under the `kid` that client assertions name."""
    keys: dict[str, dict[str, Any]] = {}
    for ehr in settings.ehr:
        if not ehr.private_key:
            continue
        try:
            signing_key = load_signing_key(Path(ehr.private_key), ehr.key_id)
        except OSError as error:
            raise ServiceError(f"cannot read the private_key {ehr.private_key}: {error.strerror}") from None
        public_key = signing_key.export_public_jwk()
        if keys.setdefault(signing_key.key_id, public_key) != public_key:
            raise ServiceError(f"two different private keys have the key_id {signing_key.key_id!r}; give each its own")
    return {"keys": list(keys.values())}
