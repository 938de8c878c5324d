"""Matplotlib figures embedded as data URIs, so that a report is one file."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure

# The Okabe-Ito palette, which colour-blind readers can distinguish.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
GREY = "#7b8794"
INK = "#1f2933"

_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "text.color": INK,
    "text.parse_math": False,  # user labels may contain dollar signs
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the text, so labels in any script show
    "svg.hashsalt": "t1d-cds",  # makes the output reproducible
}


@dataclass(frozen=True)
class EmbeddedImage:
    uri: str
    alt: str


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report style while figures are drawn and embedded. Also usable as a decorator."""
    with matplotlib.rc_context(_STYLE):
        yield


def create_figure(width: float = 6.4, height: float = 3.6) -> Figure:
    """Create a figure. Sizes are in inches; the page is about 10 inches wide."""
    return Figure(figsize=(width, height), layout="constrained")


def embed_figure(figure: Figure, alt: str, *, kind: Literal["svg", "png"] = "svg") -> EmbeddedImage:
    """Encode the figure as a data URI. Use PNG for figures with thousands of points."""
    data = io.BytesIO()
    figure.savefig(data, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    media_type = "image/svg+xml" if kind == "svg" else "image/png"
    return EmbeddedImage(f"data:{media_type};base64,{base64.b64encode(data.getvalue()).decode()}", alt)
