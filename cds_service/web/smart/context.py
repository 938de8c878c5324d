"""The URL segment that identifies an EHR."""

from hashlib import sha256

from flask import request

from cds_service.config.settings import EhrConfig, Settings


def get_site_key(ehr: EhrConfig) -> str:
    """Page URLs include this key, because patient ids are unique only within one EHR."""
    return sha256(ehr.fhir_server.encode()).hexdigest()[:12]


def get_requested_ehr(settings: Settings) -> EhrConfig | None:
    site_key = (request.view_args or {}).get("site")
    return next((ehr for ehr in settings.ehr if get_site_key(ehr) == site_key), None)
