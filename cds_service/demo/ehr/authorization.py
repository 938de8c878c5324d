"""Endpoints and discovery documents of the authorization server."""

from collections.abc import Mapping
from typing import Any

from authlib.oauth2 import OAuth2Error
from flask import Blueprint, Response, render_template, request
from flask.typing import ResponseReturnValue

from cds_service.demo.ehr.accounts import AccessContext
from cds_service.demo.ehr.grants import SmartServer
from cds_service.demo.ehr.state import DemoEhr, get_public_keys
from cds_service.demo.ehr.summary import list_patients

_CAPABILITIES = (
    "launch-ehr", "launch-standalone", "client-public", "client-confidential-symmetric",
    "client-confidential-asymmetric", "sso-openid-connect", "context-ehr-patient", "context-standalone-patient",
    "context-banner", "permission-patient", "permission-user", "permission-online", "permission-offline",
)  # fmt: skip


def create_blueprint(ehr: DemoEhr) -> Blueprint:
    routes = Blueprint("authorization", __name__, url_prefix="/ehr")
    server = SmartServer(ehr)

    @routes.get("/.well-known/openid-configuration")
    @routes.get("/fhir/.well-known/smart-configuration")
    def get_configuration() -> dict[str, Any]:
        return _build_configuration(ehr)

    @routes.get("/auth/keys")
    def get_jwks() -> Mapping[str, Any]:
        return get_public_keys()

    @routes.route("/auth/authorize", methods=["GET", "POST"])
    def authorize() -> ResponseReturnValue:
        access = ehr.launches.get(request.values.get("launch", "")) or AccessContext(ehr.user)
        try:
            grant = server.get_consent_grant(end_user=access)
        except OAuth2Error as error:
            return server.handle_error_response(request, error)
        if access.patient is None and "launch/patient" in request.values["scope"].split():
            patients = list_patients(ehr)
            patient_id = request.form.get("patient")
            if patient_id not in [patient.id for patient in patients]:
                return render_template("choose.html", patients=patients)
            access = AccessContext(access.user, patient_id)
        return server.create_authorization_response(grant=grant, grant_user=access)

    @routes.post("/auth/token")
    def issue_token() -> Response:
        return server.create_token_response()

    return routes


def _build_configuration(ehr: DemoEhr) -> dict[str, Any]:
    return {
        "issuer": ehr.issuer,
        "jwks_uri": ehr.jwks_url,
        "authorization_endpoint": f"{ehr.issuer}/auth/authorize",
        "token_endpoint": ehr.token_url,
        "token_endpoint_auth_methods_supported": ["client_secret_basic", "private_key_jwt"],
        "token_endpoint_auth_signing_alg_values_supported": ["RS384", "ES384"],
        "id_token_signing_alg_values_supported": ["RS256"],
        "subject_types_supported": ["public"],
        "grant_types_supported": ["authorization_code"],
        "response_types_supported": ["code"],
        "code_challenge_methods_supported": ["S256"],
        "capabilities": [*_CAPABILITIES, *(f"permission-{version}" for version in ehr.scope_versions)],
    }
