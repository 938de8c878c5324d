"""CGM summaries in three forms: components of one panel, a panel with `hasMember`, and single results."""

from cds_service.demo.simulator.chart.codes import LABORATORY, LOINC, Json, build_concept, build_quantity
from cds_service.demo.simulator.chart.writer import ChartWriter, Resource, build_reference, format_ordinal
from cds_service.demo.simulator.trajectory import SimulatedCgmSummary

_PERIOD_DAYS = 14
_SUMMARY = build_concept(LOINC, "107931-8", "CGM summary")
_RANGES_PANEL = build_concept(LOINC, "106793-3", "Times in glucose ranges")
_RANGES = (
    build_concept(LOINC, "104642-4", "Time very low"),
    build_concept(LOINC, "104641-6", "Time low"),
    build_concept(LOINC, "97510-2", "Time in range"),
    build_concept(LOINC, "104640-8", "Time high"),
    build_concept(LOINC, "104639-0", "Time very high"),
)

#: An Observation code and its quantity.
_CodedQuantity = tuple[Json, Json]


def write_cgm_summaries(writer: ChartWriter) -> None:
    form = writer.rng.choice(("components", "members", "single"))  # one device vendor per patient
    for summary in writer.trajectory.cgm_summaries:
        ranges = [(code, build_quantity(percent, "%")) for code, percent in zip(_RANGES, summary.ranges, strict=True)]
        metrics = _build_metrics(writer, summary)
        if form == "components":
            for _ in range(2 if writer.draw_bernoulli(0.03) else 1):  # an upload that is sent twice
                _add_result(writer, summary, _SUMMARY, component=_build_components([*ranges, *metrics]))
        elif form == "members":
            members = [_add_result(writer, summary, _RANGES_PANEL, component=_build_components(ranges))]
            members += [_add_result(writer, summary, code, valueQuantity=value) for code, value in metrics]
            _add_result(writer, summary, _SUMMARY, hasMember=[build_reference(member) for member in members])
        else:
            for code, value in [*ranges, *metrics]:
                result = _add_result(writer, summary, code, valueQuantity=value)
                result["effectiveDateTime"] = result.pop("effectivePeriod")["end"]


def _build_metrics(writer: ChartWriter, summary: SimulatedCgmSummary) -> list[_CodedQuantity]:
    glucose = summary.mean_glucose
    metrics: list[tuple[str, str, float, str]] = [
        ("Mean sensor glucose", "105273-7", round(glucose / 18.016, 1), "mmol/L")
        if writer.trajectory.ifcc
        else ("Mean sensor glucose", "97507-8", glucose, "mg/dL"),
        ("Sensor time active", "104637-4", summary.wear, "%"),
    ]
    optional_metrics = [
        ("GMI", "97506-0", round(3.31 + 0.02392 * glucose, 1), "%"),
        ("Glucose variation", "104638-2", summary.variation, "%"),
        ("Days of wear", "104636-6", max(round(_PERIOD_DAYS * summary.wear / 100), 1), "d"),
    ]
    metrics += [metric for metric in optional_metrics if writer.draw_bernoulli(0.9)]
    return [(build_concept(LOINC, code, name), build_quantity(value, unit)) for name, code, value, unit in metrics]


def _build_components(results: list[_CodedQuantity]) -> list[Json]:
    return [{"code": code, "valueQuantity": value} for code, value in results]


def _add_result(writer: ChartWriter, summary: SimulatedCgmSummary, code: Json, **fields: object) -> Resource:
    period = {"start": format_ordinal(summary.ordinal - _PERIOD_DAYS + 1), "end": format_ordinal(summary.ordinal)}
    return writer.add(
        "Observation",
        status="final",
        category=LABORATORY,
        code=code,
        subject=writer.subject,
        effectivePeriod=period,
        **fields,
    )
