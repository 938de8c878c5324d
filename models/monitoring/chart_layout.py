"""The coordinates of a control chart. The template draws it as SVG, so the report needs no plotting library."""

from datetime import date
from math import ceil, floor, log10
from typing import NamedTuple

from models.monitoring.control_charts import ChartPoint, ControlChart

_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 452, 22, 186
_MAX_Y_TICK_COUNT, _MAX_DATE_TICK_COUNT = 5, 5


class ChartLayout(NamedTuple):
    points: list[tuple[float, float, ChartPoint]]
    limit_polygon: list[tuple[float, float]]
    centre_y: float
    y_ticks: list[tuple[float, float]]  # coordinate and value
    date_ticks: list[tuple[float, date]]
    marker_x: float | None
    box: tuple[int, int, int, int] = (_LEFT, _RIGHT, _TOP, _BOTTOM)


def lay_out_chart(chart: ControlChart, marker_date: date | None = None) -> ChartLayout:
    first_date, last_date = chart.points[0].first_date, chart.points[-1].last_date
    maximum = max(max(point.value, point.high) for point in chart.points) or 0.01
    magnitude = 10.0 ** floor(log10(maximum / _MAX_Y_TICK_COUNT))
    step = next(size * magnitude for size in (1, 2, 5, 10) if maximum <= size * magnitude * _MAX_Y_TICK_COUNT)
    tick_count = ceil(maximum / step)

    def scale_date(value: date) -> float:
        return round(_LEFT + 8 + (_RIGHT - _LEFT - 16) * (value - first_date).days / (last_date - first_date).days, 1)

    def scale_value(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / (tick_count * step), 1)

    if first_date == last_date:
        last_date = date.fromordinal(last_date.toordinal() + 1)
    spans = [(scale_date(limit), point) for point in chart.points for limit in (point.first_date, point.last_date)]
    month_indices = range(first_date.year * 12 + first_date.month, last_date.year * 12 + last_date.month)
    months = [date(index // 12, index % 12 + 1, 1) for index in month_indices]
    return ChartLayout(
        points=[
            ((scale_date(point.first_date) + scale_date(point.last_date)) / 2, scale_value(point.value), point)
            for point in chart.points
        ],
        limit_polygon=[
            *((x, scale_value(point.high)) for x, point in spans),
            *((x, scale_value(point.low)) for x, point in reversed(spans)),
        ],
        centre_y=scale_value(chart.centre),
        y_ticks=[(scale_value(index * step), index * step) for index in range(tick_count + 1)],
        date_ticks=[(scale_date(month), month) for month in months[:: ceil(len(months) / _MAX_DATE_TICK_COUNT) or 1]],
        marker_x=scale_date(marker_date) if marker_date and first_date < marker_date < last_date else None,
    )
