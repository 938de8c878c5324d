"""Read the lists, cards and contacts of one EHR from the store."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from sys import intern

from cds_service.config.outreach import OutreachSection
from cds_service.store import Store
from cds_service.store.audit_queries import AuditFilter, StoredAuditRecord, iter_audit_records
from cds_service.store.merges import read_survivors
from cds_service.store.outreach import OutreachEvent
from cds_service.store.runs import SavedRun
from cds_service.workflows.outreach_status import compute_status, select_within_capacity
from cds_service.workflows.rank.rows import PUBLISHED_MODEL_ID, OutreachRow, RunMetadata
from models.inference.pack import Pack
from models.monitoring.programme import ContactAttempt, ProgrammeRecord, ServedList, ServedPrediction

_DKA_SERVICE = "dka-risk"


def read_programme_record(store: Store, ehr: str, pack: Pack | None, outreach: OutreachSection) -> ProgrammeRecord:
    record = ProgrammeRecord(
        outreach.capacity, outreach.first_admission_capacity, survivors=read_survivors(store.database, ehr)
    )
    latest_rows: dict[str, OutreachRow] = {}
    closure_histories = {
        patient: events
        for patient, events in store.outreach.get_histories(ehr).items()
        if any(event.kind == "closure" for event in events)
    }
    for retired, survivor in record.survivors.items():  # earlier lists have the retired id
        if survivor in closure_histories:
            closure_histories[retired] = closure_histories[survivor]
    for run in store.runs.list_runs(ehr, RunMetadata):
        rows = store.runs.get_rows(run.id, OutreachRow)
        open_rows = _filter_open(rows, closure_histories, run.saved_at)
        selected_ids = {row.patient for row in select_within_capacity(open_rows, outreach)}
        _add_list(record, run, rows, {row.patient for row in open_rows}, selected_ids)
        latest_rows |= {row.patient: row for row in rows if row.group == "ranked"}
    for patient, row in latest_rows.items():
        record.attributes[patient] = {
            **{name: getattr(row, name) for name in ("sex", "race", "ethnicity", "insurance", "language")},
            **{f"local:{name}": group for name, group in (row.subgroups or {}).items()},
        }
    for audit_record in iter_audit_records(store.database, AuditFilter(ehr=ehr)):
        if audit_record.service == _DKA_SERVICE and audit_record.cards:
            _add_card(record, audit_record, pack)
    record.attempts = [
        ContactAttempt(event.patient, event.event_date, event.user, event.method or "not recorded", event.is_reached)
        for event in store.outreach.list_attempts(ehr)
    ]
    return record


def _filter_open(
    rows: Sequence[OutreachRow], histories: Mapping[str, Sequence[OutreachEvent]], cutoff: datetime
) -> list[OutreachRow]:
    """Omit the children who were closed on the worklist at `cutoff`."""

    def is_closed(row: OutreachRow) -> bool:
        events = [event for event in histories[row.patient] if event.at < cutoff]
        return compute_status(events, row.latest_dka_date).is_closed

    return [row for row in rows if row.patient not in histories or not is_closed(row)]


def _add_list(
    record: ProgrammeRecord,
    run: SavedRun[RunMetadata],
    rows: list[OutreachRow],
    open_ids: set[str],
    selected_ids: set[str],
) -> None:
    metadata, list_index = run.metadata, len(record.lists)
    eligible_count = max(sum(row.group != "not_eligible" for row in rows), 1)
    patient_counts = metadata.inputs.patient_counts if metadata.inputs else {}
    input_shares = {name: count / eligible_count for name, count in patient_counts.items()}
    record.lists.append(ServedList(run.as_of, run.saved_at.astimezone().date(), metadata.model, input_shares))
    if metadata.simulated:
        record.simulated_models.add(metadata.model)
    record.known_admissions.update((row.patient, row.last_dka) for row in rows if row.last_dka)
    rank = 1
    for row in (row for row in rows if row.group == "ranked"):
        record.predictions.append(
            ServedPrediction(
                intern(row.patient),  # nightly lists repeat each id hundreds of times
                run.as_of,
                "lists",
                metadata.model,
                row.risk,
                row.score,
                is_alert=row.above_threshold,
                is_selected=row.patient in selected_ids,
                has_earlier_dka=row.latest_dka_date is not None,
                list_index=list_index,
                rank=rank,
            )
        )
        rank += row.patient in open_ids


def _add_card(record: ProgrammeRecord, card: StoredAuditRecord, pack: Pack | None) -> None:
    counts, outcomes, result = record.cards, {item.outcome for item in card.feedback}, card.result or {}
    counts.shown += card.shown
    counts.silent += not card.shown
    counts.accepted += "accepted" in outcomes
    counts.overridden += "overridden" in outcomes
    if card.last_episode:
        record.known_admissions.add((card.patient, card.last_episode))
    score = None if card.model else result.get("published", {}).get("risk_factors", {}).get("score")
    if card.risk is None and score is None:
        return
    model, is_alert = card.model or PUBLISHED_MODEL_ID, card.level == "warning" or card.lowered
    if card.simulated:
        record.simulated_models.add(model)
        # A simulated pack's cards stay at `info`, whatever the risk.
        is_alert = pack is not None and pack.id == model and (card.risk or 0) >= pack.alert_threshold
    record.predictions.append(
        ServedPrediction(
            card.patient,
            card.at.astimezone().date(),
            "cards" if card.shown else "silent_cards",
            model,
            card.risk,
            score,
            is_alert=is_alert,
            is_selected=is_alert,
            has_earlier_dka=bool(card.last_episode or result.get("timeline", {}).get("possible_dka")),
        )
    )
