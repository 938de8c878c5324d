"""The plots of the patient page."""

import math
from collections.abc import Callable, Sequence
from datetime import date

from markupsafe import Markup

from cds_service.web.smart.patient_page import svg
from cds_service.web.smart.patient_page.svg import LinearScale, SvgPlot
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment.display import CGM_TRENDS
from models.assessment.results import Assessment
from models.features.cgm import get_cgm_series
from models.inference.manifest import CURVE_DAYS, HORIZON_DAYS

_MAX_CGM_POINTS = 120
_MONTH_STEPS = (1, 2, 3, 6, 12, 24, 60, 120)


def plot_hba1c(snapshot: PatientSnapshot, target: float) -> Markup | None:
    if not (results := snapshot.hba1c):
        return None
    episodes = [*filter(None, [snapshot.onset_episode]), *snapshot.dka_episodes]
    first_date = min(
        results[0].event_date, *(episode.event_date for episode in (*episodes, *snapshot.possible_dka)), snapshot.as_of
    )
    unit = snapshot.hba1c_unit
    target_level = formatting.convert_hba1c_level(target, unit)
    values = [target_level, *(formatting.convert_hba1c(result, unit) for result in results)]
    step, suffix = (2, "%") if unit == "%" else (20, "")
    low, high = step * math.floor(min(values) / step - 0.3), step * math.ceil(max(values) / step + 0.2)
    step *= 1 if high - low <= 7 * step else 2
    plot = SvgPlot(
        f"HbA1c in {unit} from {first_date:%B %Y}, with DKA admissions and visits."
        " The table that follows has the values.",
        _create_date_scale_factory(first_date, max(snapshot.as_of, results[-1].event_date)),
        LinearScale(low, high, {tick: f"{tick}{suffix}" for tick in range(low, high + 1, step)}),
    )
    target_label = f"Target {formatting.format_hba1c_level(target, unit)}"
    plot.add_markers("target", svg.render_reference_line, [(first_date.toordinal(), target_level, target_label)])
    visits = sorted({visit.event_date for visit in snapshot.visits if visit.event_date >= first_date})
    plot.add_markers("visits", svg.render_rug_mark, _build_event_points(visits, low, "Visit"))
    plot.add_markers(
        "admissions",
        svg.render_event_line,
        _build_event_points([episode.event_date for episode in episodes], low, "DKA admission"),
    )
    if possible_dates := [episode.event_date for episode in snapshot.possible_dka]:
        plot.add_markers(
            "admissions possible", svg.render_event_line, _build_event_points(possible_dates, low, "Possible DKA")
        )
    plot.add_line(
        "main",
        [
            (mean.event_date.toordinal(), formatting.convert_hba1c(mean, unit))
            for mean in snapshot.get_daily_means("hba1c")
        ],
    )
    points = [
        (
            result.event_date.toordinal(),
            formatting.convert_hba1c(result, unit),
            f"{formatting.format_hba1c(result, unit)} on {result.event_date:%d %b %Y}",
        )
        for result in results
    ]
    plot.add_markers("main", svg.render_dot, points)
    latest = snapshot.get_daily_means("hba1c")[-1]
    label = formatting.format_hba1c(latest, unit).removesuffix(" mmol/mol")  # the margin fits only the number
    callout = (latest.event_date.toordinal(), formatting.convert_hba1c(latest, unit), label)
    plot.add_markers("callout", svg.render_callout, [callout])
    return plot.render()


def plot_cgm(snapshot: PatientSnapshot) -> Markup | None:
    """Plot time in range and sensor wear up to `snapshot.as_of`, so that a CGM gone silent shows as a gap."""
    in_range, wear = (get_cgm_series(snapshot, series)[-_MAX_CGM_POINTS:] for series in CGM_TRENDS)
    if not (dates := [result.event_date for result in (*in_range, *wear)]):
        return None
    plot = SvgPlot(
        f"CGM time in range and wear from {min(dates):%B %Y}. The table that follows has the values.",
        _create_date_scale_factory(min(dates), max(snapshot.as_of, *dates)),
        LinearScale(0, 100, {tick: f"{tick}%" for tick in range(0, 101, 25)}),
    )
    admissions = [episode.event_date for episode in snapshot.dka_episodes if episode.event_date >= min(dates)]
    plot.add_markers("admissions", svg.render_event_line, _build_event_points(admissions, 0, "DKA admission"))
    series = (("second", svg.render_square, "Wear", wear), ("main", svg.render_dot, "Time in range", in_range))
    for css_class, marker, label, results in series:
        points = [
            (
                result.event_date.toordinal(),
                result.value,
                f"{label} {result.value:.0f}% on {result.event_date:%d %b %Y}",
            )
            for result in results
        ]
        plot.add_line(css_class, [(x, y) for x, y, _ in points])
        plot.add_markers(css_class, marker, points)
    callouts = [(result.event_date.toordinal(), result.value, f"{result.value:.0f}%") for result in in_range[-1:]]
    plot.add_markers("callout", svg.render_callout, callouts)
    return plot.render()


def plot_past_risk(quarters: Sequence[Assessment], threshold: float) -> Markup | None:
    """Plot the risk by quarter, with a gap for an unscored quarter. Return None if fewer than two are scored."""
    scored = [(quarter.as_of, quarter.dka) for quarter in quarters if quarter.dka]
    if len(scored) < 2:
        return None
    first_date, (last_date, latest) = scored[0][0], scored[-1]
    tree_points = [
        (as_of.toordinal(), dka.risk, f"{formatting.format_risk(dka.risk)} on {as_of:%d %b %Y}")
        for as_of, dka in scored
    ]
    lstm_points = [
        (
            as_of.toordinal(),
            dka.lstm_risk,
            f"Second opinion {formatting.format_risk(dka.lstm_risk)} on {as_of:%d %b %Y}",
        )
        for as_of, dka in scored
        if dka.lstm_risk is not None
    ]
    plot = SvgPlot(
        f"The {HORIZON_DAYS}-day risk at each quarter from {first_date:%B %Y}. The table that follows has the values.",
        _create_date_scale_factory(first_date, last_date),
        _build_risk_scale(max(threshold, *(risk for _, risk, _ in tree_points + lstm_points))),
    )
    plot.add_markers(
        "target",
        svg.render_reference_line,
        [(first_date.toordinal(), threshold, f"Alert level {formatting.format_risk(threshold)}")],
    )
    admissions = [
        episode.event_date
        for episode in quarters[-1].snapshot.dka_episodes
        if first_date <= episode.event_date <= last_date
    ]
    plot.add_markers("admissions", svg.render_event_line, _build_event_points(admissions, 0, "DKA admission"))
    series = [(quarter.as_of.toordinal(), quarter.dka) for quarter in quarters if quarter.as_of >= first_date]
    plot.add_line("second", [(as_of, dka.lstm_risk if dka else None) for as_of, dka in series])
    plot.add_markers("second", svg.render_square, lstm_points)
    plot.add_line("main", [(as_of, dka.risk if dka else None) for as_of, dka in series])
    plot.add_markers("main", svg.render_dot, tree_points)
    plot.add_markers(
        "callout", svg.render_callout, [(last_date.toordinal(), latest.risk, formatting.format_risk(latest.risk))]
    )
    return plot.render()


def plot_cumulative_risk(curve: Sequence[tuple[int, float]]) -> Markup:
    risk_by_day = dict(curve)
    labels: dict[float, str] = {
        0: "Today",
        90: "90",
        HORIZON_DAYS: f"{HORIZON_DAYS} days",
        270: "270",
        CURVE_DAYS: "365",
    }
    plot = SvgPlot(
        "The chance of a DKA admission by each day of the next year. The table that follows has the values.",
        lambda _max_ticks: LinearScale(0, CURVE_DAYS + 4, labels),
        _build_risk_scale(risk_by_day[CURVE_DAYS]),
    )
    plot.add_line("ahead", curve[::5])
    callouts = [
        (day_count, risk_by_day[day_count], formatting.format_risk(risk_by_day[day_count]))
        for day_count in (HORIZON_DAYS, CURVE_DAYS)
    ]
    plot.add_markers("callout ahead", svg.render_callout, callouts)
    return plot.render()


def _build_event_points(event_dates: Sequence[date], y: float, label: str) -> list[tuple[float, float, str]]:
    return [(event_date.toordinal(), y, f"{label} on {event_date:%d %b %Y}") for event_date in event_dates]


def _build_risk_scale(max_risk: float) -> LinearScale:
    """Return a scale from zero to at least 10%, so that a small risk is not exaggerated."""
    step = next(step for step in (2, 5, 10, 20) if 110 * max_risk <= 5 * step or step == 20)
    top = min(100, max(10, step * math.ceil(110 * max_risk / step)))
    return LinearScale(0, top / 100, {tick / 100: f"{tick}%" for tick in range(0, top + 1, step)})


def _create_date_scale_factory(first_date: date, last_date: date) -> Callable[[int], LinearScale]:
    margin = max((last_date - first_date).days // 40, 10)
    low, high = first_date.toordinal() - margin, last_date.toordinal() + margin
    months = range(12 * first_date.year + first_date.month - 1, 12 * last_date.year + last_date.month)

    def build_scale(max_ticks: int) -> LinearScale:
        step = next((step for step in _MONTH_STEPS if len(months) / step <= max_ticks - 1), len(months))
        tick_dates = [date(month // 12, month % 12 + 1, 1) for month in months if month % step == 0]
        tick_dates = [tick_date for tick_date in tick_dates if tick_date.toordinal() >= low] or [first_date]
        return LinearScale(
            low,
            high,
            {
                tick_date.toordinal(): f"{tick_date:%Y}" if step >= 12 else f"{tick_date:%b %Y}"
                for tick_date in tick_dates
            },
        )

    return build_scale
