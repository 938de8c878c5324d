"""Tokens, launches, sessions and write-backs across workers."""

from sqlalchemy import select

from cds_service.store.tables import tickets
from tests.cds_service.store.samples import DAY, EHR, HOUR, NOW, OTHER_EHR, run_concurrently

KEY = ("write-back", EHR, "p1")


def test_jti_is_single_use_per_issuer_until_expiry(store, replica):
    def record_use(one, issuer=EHR, jti="j1", now=NOW):
        return one.claims.record_token_use(issuer, jti, now=now, until=now + HOUR)

    assert run_concurrently([store, replica], record_use).count(True) == 1
    assert record_use(store, issuer=OTHER_EHR)
    assert record_use(store, issuer=EHR + "j", jti="1")
    assert record_use(store, jti="\0" + "long" * 5000)
    assert not record_use(store, now=NOW + HOUR)
    assert record_use(store, now=NOW + DAY)


def test_claim_has_one_winner_and_shared_result(store, replica):
    assert (
        run_concurrently([store, replica], lambda one: one.claims.claim(KEY, now=NOW, until=NOW + HOUR)).count(True)
        == 1
    )
    assert replica.claims.get_result(KEY, now=NOW) is None
    store.claims.finish(KEY, "RiskAssessment/9", until=NOW + DAY)
    store.claims.release(KEY)
    assert not replica.claims.claim(KEY, now=NOW + 2 * HOUR, until=NOW + 3 * HOUR)
    assert replica.claims.get_result(KEY, now=NOW + 2 * HOUR) == "RiskAssessment/9"
    assert replica.claims.get_result(KEY, now=NOW + 2 * DAY) is None


def test_released_or_expired_claim_can_be_retaken(store):
    assert store.claims.claim(KEY, now=NOW, until=NOW + HOUR)
    store.claims.release(KEY)
    assert store.claims.claim(KEY, now=NOW, until=NOW + HOUR)
    assert store.claims.claim(KEY, now=NOW + DAY, until=NOW + 2 * DAY)


def test_launch_state_is_single_use_and_expires(store, replica):
    state = store.launches.create({"verifier": "v"}, until=NOW + HOUR)
    assert store.launches.take(state, dict, now=NOW + HOUR) is None
    assert store.sessions.get(state, dict, now=NOW) is None
    taken = run_concurrently([store, replica], lambda one: one.launches.take(state, dict, now=NOW))
    assert [data for data in taken if data] == [{"verifier": "v"}]


def test_session_is_shared_until_expiry_or_deletion(store, replica):
    session = store.sessions.create({"token": "old"}, until=NOW + HOUR)
    replica.sessions.update(session, {"token": "new"}, until=NOW + DAY)
    assert store.sessions.get(session, dict, now=NOW + 2 * HOUR) == {"token": "new"}
    assert store.sessions.get(session, dict, now=NOW + DAY) is None
    store.sessions.delete(session)
    replica.sessions.update(session, {"token": "late refresh"}, until=NOW + DAY)
    assert store.sessions.get(session, dict, now=NOW) is None


def test_database_holds_no_plaintext_session_id_or_token(store):
    session = store.sessions.create({"token": "secret-token"}, until=NOW + HOUR)
    with store.database.begin_transaction() as connection:
        stored = repr(connection.execute(select(tickets)).one())
    assert session not in stored
    assert "secret-token" not in stored
