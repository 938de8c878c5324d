"""Format audit records and card rates for the `records` command."""

from collections.abc import Iterator, Mapping
from typing import Any

from cds_service.store.audit_queries import StoredAuditRecord
from cds_service.store.feedback import Feedback
from cds_service.store.rates import CardRates


def describe_rates(rates: CardRates) -> Iterator[str]:
    yield f"{rates.service} at {rates.ehr}, {_describe_model(rates.model, rates.simulated)}"
    if not rates.shown:
        yield "  Silent mode: no card was shown"
    yield _format_count("Calls", rates.calls)
    yield _format_count("Children", rates.children)
    if not rates.cards:
        return
    yield _format_count("Cards", rates.cards, rates.calls, "calls")
    yield _format_count("Warnings", rates.warnings, rates.calls, "calls")
    yield _format_count("Children with a warning", rates.children_warned, rates.children, "children")
    if not rates.shown:
        return
    yield _format_count("Lowered by an override", rates.lowered, rates.cards, "cards")
    yield _format_count("Accepted", rates.accepted, rates.cards, "cards")
    yield _format_count("Warnings overridden", rates.warnings_overridden, rates.warnings, "warnings")
    yield _format_count("Overridden", rates.overridden, rates.cards, "cards")
    for reason, count in rates.override_reasons.items():
        yield _format_count(f"  {reason}", count, rates.overridden, "overrides")


def describe_card(record: StoredAuditRecord, uuid: str) -> Iterator[str]:
    """Describe a card from its audit record alone, without reading the chart or the model."""
    card = next(card for card in record.cards if card["uuid"] == uuid)
    result = record.result or {}
    delivery = "Shown to" if record.shown else "Held back in silent mode from"
    yield f"{delivery} {record.user} on {record.at:%Y-%m-%d at %H:%M:%S} UTC"
    yield f"Patient/{record.patient} at {record.ehr}"
    yield f"{record.service}, {_describe_model(record.model, record.simulated)}; status {record.status}"
    yield from _format_section(
        f"Card ({card['indicator']}{', after an override' if record.lowered else ''})", _describe_card_content(card)
    )
    yield from _format_section("What made the risk, in log-odds", _describe_drivers(result.get("dka")))
    yield from _format_section("What the chart showed", _describe_timeline(result.get("timeline", {})))
    yield from _format_section("Inputs", _describe_inputs(record.inputs))
    yield from _format_section("Feedback", (_describe_feedback(item) for item in record.feedback if item.card == uuid))


def _format_count(label: str, count: int, total: int = 0, unit: str = "") -> str:
    return f"  {label:<26}{count:>9,}" + (f"  {count / total:6.1%} of {unit}" if total else "")


def _describe_model(model: str | None, simulated: bool) -> str:
    if model is None:
        return "no trained model"
    return f"model {model}" + (" (trained on simulated children)" if simulated else "")


def _format_section(title: str, lines: Iterator[str]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return ["", title, *body] if body else []


def _describe_card_content(card: Mapping[str, Any]) -> Iterator[str]:
    yield card.get("summary", "")
    yield from filter(None, card.get("detail", "").splitlines())
    yield from (f"Suggested: {suggestion['label']}" for suggestion in card.get("suggestions", ()))


def _describe_drivers(dka: Mapping[str, Any] | None) -> Iterator[str]:
    if not dka:
        return
    yield f"{dka['baseline_log_odds']:+.2f}  Baseline"
    yield from (f"{driver['shap']:+.2f}  {driver['label']}: {driver['value']}" for driver in dka["drivers"])
    total = dka["baseline_log_odds"] + sum(driver["shap"] for driver in dka["drivers"])
    yield f"{total:+.2f}  In all, a risk of {dka['risk']:.1%} in {dka['horizon_days']} days"
    if dka.get("risk_upper") is not None:
        yield f"Risk if each possible DKA was an admission: {dka['risk_upper']:.1%}"


def _describe_timeline(timeline: Mapping[str, Any]) -> Iterator[str]:
    if timeline.get("onset"):
        yield f"{timeline['onset']}  Onset{'' if timeline['onset_confirmed'] else ', not confirmed'}"
    for episode in timeline.get("dka_episodes", ()):
        yield f"{episode['date']}  DKA admission ({', '.join(episode['sources'])})"
    for episode in timeline.get("possible_dka", ()):
        yield f"{episode['date']}  Possible DKA ({', '.join(episode['sources'])})"
    for result in timeline.get("hba1c", ()):
        yield f"{result['date']}  HbA1c {result.get('bound', '')}{result['percent']}% ({result['source']})"
    for record in timeline.get("set_aside", ()):
        yield f"Excluded: {record['source']}, {record['reason']}"


def _describe_inputs(inputs: Mapping[str, object] | None) -> Iterator[str]:
    for name, value in (inputs or {}).items():
        yield f"{name}: {'not found' if value is None else f'{value:g}' if isinstance(value, float) else value}"


def _describe_feedback(item: Feedback) -> str:
    parts = [f"{item.at.isoformat(' ', 'seconds')}  {item.outcome}", item.reason, item.comment, *item.suggestions]
    return "; ".join(filter(None, parts))
