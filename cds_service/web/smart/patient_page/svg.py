"""Line plots as inline SVG. Colours and fonts are set by the stylesheet."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from markupsafe import Markup, escape

#: Renders one point from its x and y in pixels, the width and height of the plot area, and its label.
Marker = Callable[[float, float, float, float, str], Markup]

# CSS class, width, height and maximum x tick count. The stylesheet shows one, so that text is not scaled down.
_LAYOUTS = (("wide", 530, 250, 9), ("narrow", 285, 215, 5))
_TOP_MARGIN, _BOTTOM_MARGIN, _RIGHT_MARGIN = 24, 28, 6
_CALLOUT_WIDTH = 34
_CHARACTER_WIDTH = 7


@dataclass(frozen=True, slots=True)
class LinearScale:
    low: float
    high: float
    tick_labels: Mapping[float, str] = field(default_factory=dict)

    def project(self, value: float, start: float, end: float) -> float:
        return round(start + (end - start) * (value - self.low) / (self.high - self.low), 1)


def _render_element(tag: str, content: str = "", **attributes: object) -> Markup:
    """Return one element. Attribute values, and `content` unless it is Markup, are escaped."""
    # A page has thousands of elements, and `Markup.format` takes several times as long.
    pairs = "".join(
        [f' {name.strip("_").replace("_", "-")}="{_escape_value(value)}"' for name, value in attributes.items()]
    )
    return Markup(f"<{tag}{pairs}>{escape(content)}</{tag}>")


def _escape_value(value: object) -> object:
    return value if isinstance(value, int | float) else escape(value)


def render_dot(x: float, y: float, _width: float, _height: float, _label: str) -> Markup:
    return _render_element("circle", cx=x, cy=y, r=3.2)


def render_square(x: float, y: float, _width: float, _height: float, _label: str) -> Markup:
    return _render_element("rect", x=round(x - 2.6, 1), y=round(y - 2.6, 1), width=5.2, height=5.2)


def render_event_line(x: float, _y: float, _width: float, height: float, _label: str) -> Markup:
    return _render_element("line", x1=x, x2=x, y1=0, y2=height) + _render_element("path", d=f"M{x} 0l-5.5-10h11z")


def render_rug_mark(x: float, _y: float, _width: float, height: float, _label: str) -> Markup:
    return _render_element("line", x1=x, x2=x, y1=height - 9, y2=height)


def render_reference_line(_x: float, y: float, width: float, _height: float, _label: str) -> Markup:
    return _render_element("line", x1=0, x2=width, y1=y, y2=y)


def render_callout(x: float, y: float, width: float, _height: float, label: str) -> Markup:
    """Put `label` to the right of a point near the right edge, and above any other point."""
    offset = {"dx": 8, "dy": 4.5} if x > 0.9 * width else {"dy": -11, "text_anchor": "middle"}
    return _render_element("circle", cx=x, cy=y, r=4.6) + _render_element("text", label, x=x, y=y, **offset)


class SvgPlot:
    def __init__(self, description: str, build_x_scale: Callable[[int], LinearScale], y_scale: LinearScale) -> None:
        """`build_x_scale` receives the maximum tick count of a layout."""
        self._description, self._build_x_scale, self._y_scale = description, build_x_scale, y_scale
        self._layers: list[Callable[[LinearScale, int, int], Markup]] = []

    def add_line(self, css_class: str, points: Sequence[tuple[float, float | None]]) -> None:
        """Add a line with a gap wherever y is None."""

        def render_layer(x_scale: LinearScale, width: int, height: int) -> Markup:
            coordinates = [
                "" if y is None else f"{x_scale.project(x, 0, width)} {self._y_scale.project(y, height, 0)}"
                for x, y in points
            ]
            path = " ".join(f"M{'L'.join(segment)}" for has_value, segment in groupby(coordinates, bool) if has_value)
            return _render_element("g", _render_element("path", d=path, fill="none"), class_=f"trace {css_class}")

        self._layers.append(render_layer)

    def add_markers(self, css_class: str, marker: Marker, points: Sequence[tuple[float, float, str]]) -> None:
        def render_layer(x_scale: LinearScale, width: int, height: int) -> Markup:
            content = Markup().join(
                _render_element(
                    "g",
                    _render_element("title", label)
                    + marker(x_scale.project(x, 0, width), self._y_scale.project(y, height, 0), width, height, label),
                )
                for x, y, label in points
            )
            return _render_element("g", content, class_=css_class)

        self._layers.append(render_layer)

    def render(self) -> Markup:
        return Markup().join(self._render_layout(*layout) for layout in _LAYOUTS)

    def _render_layout(self, css_class: str, svg_width: int, svg_height: int, max_ticks: int) -> Markup:
        x_scale = self._build_x_scale(max_ticks)
        left_margin = 14 + _CHARACTER_WIDTH * max(map(len, self._y_scale.tick_labels.values()))
        width, height = svg_width - left_margin - _RIGHT_MARGIN, svg_height - _TOP_MARGIN - _BOTTOM_MARGIN
        layers = [
            *self._render_ticks(x_scale, width, height),
            *(layer(x_scale, width, height) for layer in self._layers),
        ]
        content = _render_element("g", Markup().join(layers), transform=f"translate({left_margin} {_TOP_MARGIN})")
        view_box = f"0 0 {svg_width + _CALLOUT_WIDTH} {svg_height}"
        return _render_element(
            "svg", content, viewBox=view_box, role="img", aria_label=self._description, class_=f"chart {css_class}"
        )

    def _render_ticks(self, x_scale: LinearScale, width: int, height: int) -> Iterator[Markup]:
        for value, label in x_scale.tick_labels.items():
            x = x_scale.project(value, 0, width)
            text = _render_element("text", label, x=x, y=height + 4, dy="1em", text_anchor="middle")
            yield _render_element("g", _render_element("line", x1=x, x2=x, y1=0, y2=height + 4) + text, class_="tick x")
        for value, label in self._y_scale.tick_labels.items():
            y = self._y_scale.project(value, height, 0)
            text = _render_element("text", label, x=-8, y=y, dy="0.32em", text_anchor="end")
            yield _render_element("g", _render_element("line", x1=-4, x2=width, y1=y, y2=y) + text, class_="tick y")
