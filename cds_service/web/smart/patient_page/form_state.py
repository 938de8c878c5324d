"""Carry a submitted form through a redirect, so that no page in the browser's history is the response to a POST.

The state is encrypted into the URL with a key of the session. It is never stored, and logs cannot reveal it.
"""

import hmac
from base64 import urlsafe_b64encode

import msgspec
from cryptography.fernet import Fernet, InvalidToken

from cds_service.web.smart.sessions import SmartSession


class FormState(msgspec.Struct, frozen=True, omit_defaults=True):
    answers: dict[str, str] = {}
    panel: str | None = None  # the id of the what-if panel that was submitted
    save_error: str | None = None
    is_after_save: bool = False
    status: int = 200


def encode_form_state(state: FormState, session: SmartSession, patient: str) -> str:
    return _derive_cipher(session, patient).encrypt(msgspec.json.encode(state)).decode()


def decode_form_state(token: str, session: SmartSession, patient: str) -> FormState:
    """Return an empty state if `token` is empty, or was made for another session or patient."""
    try:
        return msgspec.json.decode(_derive_cipher(session, patient).decrypt(token.encode()), type=FormState)
    except InvalidToken:
        return FormState()


def _derive_cipher(session: SmartSession, patient: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(session.csrf.encode(), f"form state {patient}".encode(), "sha256")))
