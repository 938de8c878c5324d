"""Read intake answers and notes. Only a pack that was trained with them uses them."""

import base64
import html
import re
from collections.abc import Iterator

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import CodedEvent, Fact, Note
from fhir_mapping.mapping.dates import parse_event_date
from fhir_mapping.mapping.local_inputs import build_local_facts
from fhir_mapping.mapping.observations import ObservationReader, ObservationType
from fhir_mapping.mapping.status import ERROR, IGNORED_STATUSES
from fhir_mapping.parsing.resources import (
    Attachment,
    CodeableConcept,
    Coding,
    DocumentReference,
    Observation,
    Quantity,
    QuestionnaireAnswer,
    QuestionnaireItem,
    QuestionnaireResponse,
)
from fhir_mapping.terminology.lookup import Terminology, decode_concept


class IntakeReader:
    def __init__(self, terms: Terminology, observations: ObservationReader) -> None:
        self._observations = observations
        self._terms = terms
        self._get_question_type = cache_by_size(self._classify_question)
        self._get_note_kind = cache_by_size(self._classify_note)

    def _classify_question(self, questionnaire_url: str, link_id: str) -> ObservationType:
        return self._observations.classify_code(CodeableConcept([Coding(questionnaire_url, link_id)]))

    def _classify_note(self, raw_type: bytes) -> str:
        return self._terms.get_token(decode_concept(raw_type)) or "|untyped"

    def read_answers(self, resource: QuestionnaireResponse, source: str) -> list[Fact]:
        event_date = parse_event_date(resource.authored)
        if resource.status in IGNORED_STATUSES["QuestionnaireResponse"] or event_date is None:
            return []
        questionnaire_url = (resource.questionnaire or "").partition("|")[0]  # a new version asks the same questions
        facts: list[Fact] = []
        for link_id, answer in _iter_answers(resource.item):
            question = self._get_question_type(questionnaire_url, link_id)
            number = _get_number(answer)
            if definitions := question.local_definitions:
                result = _build_observation(answer, number)
                result.value_boolean = answer.value_boolean
                facts += build_local_facts(self._terms, definitions, result, event_date, event_date, source)
            if question.concept:
                facts += self._observations.build_facts(
                    question, _build_observation(answer, number), event_date, event_date, source
                )
            elif question.token and number is not None:
                facts.append(CodedEvent(event_date, event_date, source, "answer", question.token, number))
            elif question.token and (choice := _get_choice(answer)):
                facts.append(CodedEvent(event_date, event_date, source, "answer", f"{question.token}={choice}"))
        return facts

    def read_note(self, resource: DocumentReference, source: str) -> list[Fact]:
        event_date = parse_event_date(resource.date)
        if (
            resource.status in IGNORED_STATUSES["DocumentReference"]
            or resource.doc_status == ERROR
            or event_date is None
        ):
            return []
        texts = (_decode_text(content.attachment) for content in resource.content or () if content.attachment)
        # Several attachments are one note in several formats.
        return [
            Note(
                event_date, event_date, source, self._get_note_kind(bytes(resource.type)), next(filter(None, texts), "")
            )
        ]


def _iter_answers(items: list[QuestionnaireItem] | None) -> Iterator[tuple[str, QuestionnaireAnswer]]:
    for item in items or ():
        for answer in item.answer or ():
            yield item.link_id or "", answer
            if answer.item:
                yield from _iter_answers(answer.item)
        if item.item:
            yield from _iter_answers(item.item)


def _get_number(answer: QuestionnaireAnswer) -> float | None:
    for value in (answer.value_decimal, answer.value_integer, answer.value_quantity and answer.value_quantity.value):
        if isinstance(value, (int, float)) and abs(value) < 1e15:
            return float(value)
    return None


def _get_choice(answer: QuestionnaireAnswer) -> str | None:
    if answer.value_boolean is not None:
        return str(answer.value_boolean).lower()
    return answer.value_coding.code if answer.value_coding else None


def _build_observation(answer: QuestionnaireAnswer, number: float | None) -> Observation:
    return Observation(
        value_quantity=answer.value_quantity or Quantity(number),
        value_string=answer.value_string or _get_choice(answer),
        value_codeable_concept=CodeableConcept([answer.value_coding]) if answer.value_coding else None,
    )


def _decode_text(attachment: Attachment) -> str:
    content_type = (attachment.content_type or "text/plain").partition(";")[0].strip()
    if content_type not in ("text/plain", "text/html"):
        return ""
    text = base64.b64decode(attachment.data or "").decode(errors="replace")
    return html.unescape(re.sub(r"<[^<>]*>", " ", text)) if content_type == "text/html" else text
