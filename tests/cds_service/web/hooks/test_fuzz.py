"""A mutated request gets a valid response or a client error. Each test requires both outcomes to occur."""

import copy
import json
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode

from hypothesis import given
from hypothesis import strategies as st

from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    GLYCAEMIC_PATH,
    build_high_risk_chart,
    build_hook_call,
    build_override_feedback,
    format_days_ago,
)

CALL = build_hook_call(
    [
        *build_high_risk_chart()[:5],
        *fhir_builders.build_dka_stay("s", format_days_ago(40), format_days_ago(38)),
        fhir_builders.build_coverage("c", "2", format_days_ago(900)),
    ],
    hookInstance="instance",
)
CALL_BYTES = json.dumps(CALL).encode()
FEEDBACK = build_override_feedback(
    {"uuid": "a"}, acceptedSuggestions=[{"id": "b"}], overrideReason={"reason": {"code": "c"}}
)

EDGE_STRINGS = [
    "",
    "\x00",
    "\ud800",
    "0001-01-01",
    "9999-12-31",
    "9999-12-31T23:59:59-23:59",
    "2020",
    "2021-02-30",
    "NaN",
]
EDGE_VALUES = st.sampled_from([None, True, 0, -1, 1e308, 10**30, [], {}, [None], [{}], *EDGE_STRINGS]) | st.text(
    max_size=8
)


def list_paths(value, prefix=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, item in items for path in ((*prefix, key), *list_paths(item, (*prefix, key)))]


@st.composite
def mutate_json(draw, original):
    body = copy.deepcopy(original)
    for _ in range(draw(st.integers(1, 3))):
        *parent_path, last_key = draw(st.sampled_from(list_paths(body)))
        parent = body
        for key in parent_path:
            parent = parent[key]
        parent[last_key] = copy.deepcopy(draw(EDGE_VALUES))
    return json.dumps(body)


def classify_response(response):
    """Validate `response`, and return "risk", "card" or else its status."""
    if response.status_code != 200:
        assert response.status_code in (400, 412), response.text
        assert response.json["resourceType"] == "OperationOutcome"
    if not response.json.get("cards"):
        return response.status_code
    (card,) = response.json["cards"]
    assert len(card["summary"]) < 140
    extension = card.get("extension", {}).get("t1d-cds", {})
    assert all(0 < extension[name] < 1 for name in ("risk", "lstm_risk") if name in extension)
    return "risk" if "risk" in extension else "card"


def collect_outcomes(client, paths, bodies):
    outcomes = {path: set() for path in paths}

    @given(bodies)
    def post_body(body):
        for path in paths:
            outcomes[path].add(classify_response(client.post(path, data=body)))

    post_body()
    return outcomes.values()


def test_call_with_mutated_values(sandbox):
    dka_outcomes, glycaemic_outcomes = collect_outcomes(sandbox, [DKA_PATH, GLYCAEMIC_PATH], mutate_json(CALL))
    assert dka_outcomes >= {"risk", 400, 412}
    assert glycaemic_outcomes >= {"card", 400, 412}


def test_call_with_mutated_bytes(sandbox):
    def replace_byte(index, replacement):
        return CALL_BYTES[:index] + replacement + CALL_BYTES[index + 1 :]

    bodies = st.builds(replace_byte, st.integers(0, len(CALL_BYTES)), st.binary(max_size=3))
    (outcomes,) = collect_outcomes(sandbox, [DKA_PATH], bodies)
    assert outcomes >= {"risk", 400}


def test_invalid_utf8_in_each_string(sandbox):
    assert classify_response(sandbox.post(DKA_PATH, data=CALL_BYTES)) == "risk"
    outcomes = {
        classify_response(sandbox.post(DKA_PATH, data=CALL_BYTES.replace(text, text + b"\xe9")))
        for text in set(re.findall(rb'": "[^"]+', CALL_BYTES))
    }
    assert 400 in outcomes


def test_unknown_field_never_changes_the_card(sandbox):
    (expected,) = sandbox.post(DKA_PATH, json=CALL).json["cards"]

    @given(st.sampled_from([None, True, -1, 1e308, "", "NaN", [], {}, [{}]]))
    def post_with_extension(value):
        (card,) = sandbox.post(DKA_PATH, json=CALL | {"extension": value}).json["cards"]
        assert (card["detail"], card["extension"]) == (expected["detail"], expected["extension"])

    post_with_extension()


def test_feedback_with_mutated_values(sandbox):
    (outcomes,) = collect_outcomes(sandbox, [f"{DKA_PATH}/feedback"], mutate_json(FEEDBACK))
    assert outcomes == {200, 400}


def test_mutated_token_is_rejected_and_the_original_is_accepted(start_app, ehr):
    client, headers = start_app(), ehr.build_headers(DKA_PATH)
    header, claims, signature = headers["Authorization"].removeprefix("Bearer ").split(".")

    def mutate_segment(segment, **fields):
        texts = mutate_json(json.loads(urlsafe_b64decode(segment + "==")) | fields) | EDGE_VALUES.map(json.dumps)
        return texts.map(lambda text: urlsafe_b64encode(text.encode()).decode().rstrip("="))

    @given(
        st.tuples(mutate_segment(header, crit=["b64"], b64=True, jku=None), st.just(claims))
        | st.tuples(st.just(header), mutate_segment(claims, nbf=0))
    )
    def post_token(segments):
        token = ".".join([*segments, signature])
        assert client.post(DKA_PATH, headers={"Authorization": f"Bearer {token}"}).status_code == 401

    post_token()
    assert client.post(DKA_PATH, json=CALL, headers=headers).json["cards"]
