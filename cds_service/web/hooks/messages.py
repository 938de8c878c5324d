"""Parse and validate the bodies of hook calls and feedback calls."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from cds_service.errors import ServiceError
from fhir_mapping.parsing.documents import DECODE_ERRORS, Document, WellFormedDocument, build_document

T = TypeVar("T")
Prefetched = TypeVar("Prefetched", covariant=True)

# Epic's ids exceed FHIR's limit of 64 characters.
Id = Annotated[str, Meta(min_length=1, max_length=255, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]
Token = Annotated[str, Meta(pattern=r"\A[!-~]+\Z", max_length=16_384)]
MAX_FEEDBACK_ITEMS = 1000

_USER_REFERENCE = re.compile(
    r"(?:^|/)((?:Practitioner|PractitionerRole|Patient|RelatedPerson)/[^/]+)(?:/_history/[^/]+)?\Z"
)
_QUOTED_VALUE = re.compile(r"^Invalid enum value .*(?= - at )")


class MalformedRequestError(ServiceError):
    """The message repeats nothing that was sent, so it can be logged."""


class HookContext(Struct, rename="camel"):
    patient_id: Id
    user_id: Id

    def __post_init__(self) -> None:
        self.patient_id = self.patient_id.removeprefix("Patient/")
        if "/" in self.patient_id or not self.patient_id.strip(". "):
            raise ValueError("patientId must be a Patient's id")
        if not (user := _USER_REFERENCE.search(self.user_id)):
            raise ValueError("userId must name a Practitioner, PractitionerRole, Patient or RelatedPerson, as Type/id")
        self.user_id = user[1]

    @property
    def is_practitioner(self) -> bool:
        return self.user_id.startswith("Practitioner")


class FhirAuthorization(Struct):
    access_token: Token
    scope: Any = None  # only a hint: Epic's names its own APIs, not SMART scopes


class _GenericHookCall(Struct, Generic[Prefetched], rename="camel", frozen=True):
    hook: Literal["patient-view"]
    hook_instance: Id
    context: HookContext
    fhir_server: Annotated[str, Meta(max_length=2000, pattern=r"\A[^\x00-\x1f]*\Z")] | None = None
    fhir_authorization: FhirAuthorization | None = None
    prefetch: Mapping[str, Prefetched] | None = None

    def __post_init__(self) -> None:
        if self.fhir_authorization and not self.fhir_server:
            raise ValueError("fhirAuthorization needs fhirServer")

    @property
    def access_token(self) -> str | None:
        return self.fhir_authorization.access_token if self.fhir_authorization else None

    @property
    def granted_scope(self) -> str:
        scope = self.fhir_authorization.scope if self.fhir_authorization else None
        return scope if isinstance(scope, str) else ""


HookCall = _GenericHookCall[Document | Raw | None]


class ReasonCoding(Struct):
    code: Id | None = None


class OverrideReason(Struct, rename="camel"):
    reason: ReasonCoding | None = None
    user_comment: Annotated[str, Meta(max_length=10_000, pattern=r"\A[^\x00]*\Z")] | None = None


class AcceptedSuggestion(Struct):
    id: Id


class FeedbackItem(Struct, rename="camel"):
    card: Id
    outcome: Literal["accepted", "overridden"]
    outcome_timestamp: Annotated[datetime, Meta(tz=True)]
    accepted_suggestions: Annotated[list[AcceptedSuggestion], Meta(max_length=100)] | None = None
    override_reason: OverrideReason | None = None
    override_reasons: OverrideReason | None = None  # Epic's spelling

    def __post_init__(self) -> None:
        if self.outcome == "accepted" and not self.accepted_suggestions:
            raise ValueError("an accepted card needs acceptedSuggestions")
        if not 2000 <= self.outcome_timestamp.year <= 2999:
            raise ValueError("outcomeTimestamp is not a plausible time")

    @property
    def override_details(self) -> OverrideReason:
        return self.override_reason or self.override_reasons or OverrideReason()


class FeedbackCall(Struct):
    feedback: Annotated[list[FeedbackItem], Meta(max_length=MAX_FEEDBACK_ITEMS)]


_REGULAR_CALL_DECODER: msgspec.json.Decoder[_GenericHookCall[Any]] = msgspec.json.Decoder(
    _GenericHookCall[WellFormedDocument | None]
)
_RAW_CALL_DECODER = msgspec.json.Decoder(_GenericHookCall[Raw])
_FEEDBACK_DECODER = msgspec.json.Decoder(FeedbackCall)


def parse_hook_call(body: bytes) -> HookCall:
    """Decode in one pass. If that fails, keep each prefetch value as raw JSON, to be validated key by key."""
    with suppress(MalformedRequestError, *DECODE_ERRORS):
        call = _decode_body(body, _REGULAR_CALL_DECODER)
        documents = {key: value and build_document(value) for key, value in (call.prefetch or {}).items()}
        return msgspec.structs.replace(call, prefetch=documents)
    return _decode_body(body, _RAW_CALL_DECODER)


def parse_feedback_call(body: bytes) -> FeedbackCall:
    return _decode_body(body, _FEEDBACK_DECODER)


def _decode_body(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        # .NET clients write a byte order mark, which RFC 8259 lets a reader ignore.
        return decoder.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except msgspec.ValidationError as error:
        raise MalformedRequestError(
            f"The request is not valid: {_QUOTED_VALUE.sub('Unexpected value', str(error))}"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise MalformedRequestError(f"The body is not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise MalformedRequestError("The body is nested too deeply") from None
