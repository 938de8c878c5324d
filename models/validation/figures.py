"""The report's figures. All but the SHAP beeswarm and the dendrogram are drawn from aggregate results."""

from collections.abc import Mapping, Sequence
from math import ceil
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.cluster.hierarchy import dendrogram

from models.arrays import Floats
from models.reporting.figures import BLUE, GREEN, GREY, INK, ORANGE, create_figure
from models.validation.ever_dka import StudyReplication
from models.validation.main_effects import MainEffect
from models.validation.performance import MODEL_NAMES, SERVED_MODEL, ValidationSplit
from models.validation.resampling import Estimate

WIDTH = 9.6
# Colour, marker and line style per model, distinguishable in greyscale print.
_MODEL_STYLES = {
    SERVED_MODEL: (BLUE, "o", "-"),
    "lstm": (ORANGE, "s", "-"),
    "logistic": (GREEN, "^", "--"),
    "hba1c_alone": (GREY, "D", ":"),
}

_BRANCHES = 24


def _unpack_estimates(estimates: Sequence[Estimate | None]) -> Floats:
    """Return arrays of the values, lower limits and upper limits."""
    return np.array(
        [(estimate.value, estimate.low, estimate.high) if estimate else (None,) * 3 for estimate in estimates],
        dtype=float,
    ).T


def _compute_error_bars(value: Floats, low: Floats, high: Floats) -> Floats:
    return np.maximum([value - low, high - value], 0)


def _plot_curve(axes: Axes, model: str, x: Sequence[float], estimates: Sequence[Estimate | None]) -> None:
    colour, _, dashes = _MODEL_STYLES[model]
    value, low, high = _unpack_estimates(estimates)
    axes.plot(x, value, dashes, color=colour, label=MODEL_NAMES[model], zorder=3 if model == SERVED_MODEL else 2)
    if model == SERVED_MODEL:
        axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)


def _format_percent_axes(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def _add_legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)


def plot_discrimination(splits: Sequence[ValidationSplit]) -> Figure:
    figure = create_figure(WIDTH, 3.9)
    intervals, roc = figure.subplots(1, 2, width_ratios=(1.25, 1))
    for index, model in enumerate(splits[0].models):
        colour, marker, dashes = _MODEL_STYLES[model]
        value, low, high = _unpack_estimates(
            [split.models[model].auroc if model in split.models else None for split in splits]
        )
        heights = np.arange(len(splits)) + 0.16 * (index - 1.5)
        errors = _compute_error_bars(value, low, high)
        intervals.errorbar(value, heights, xerr=errors, fmt=marker, ms=4, color=colour, label=MODEL_NAMES[model])
        points = np.array([(0, 0), *splits[0].models[model].roc, (1, 1)])
        roc.plot(*points.T, dashes, color=colour, zorder=3 if model == SERVED_MODEL else 2)
    intervals.axvline(0.5, color=GREY, linewidth=0.8)
    intervals.set_yticks(
        range(len(splits)), [split.title.replace(", ", ",\n").replace(" lost", "\nlost") for split in splits]
    )
    intervals.set(
        title="AUROC by validation set", xlabel="0.5 is chance, and 1 is perfect", ylim=(len(splits) - 0.5, -0.5)
    )
    intervals.set_xlim(right=1)
    roc.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    roc.set(
        title=f"ROC: {splits[0].title.lower()}",
        xlabel="False positive rate",
        ylabel="Sensitivity",
        xlim=(0, 1),
        ylim=(0, 1),
    )
    _format_percent_axes(roc)
    _add_legend(figure, intervals)
    return figure


def plot_calibration(splits: Sequence[ValidationSplit]) -> Figure:
    figure = create_figure(WIDTH if len(splits) > 1 else WIDTH / 2, 3.8)
    for axes, split in zip(figure.subplots(1, len(splits), squeeze=False)[0], splits, strict=True):
        axis_limit = 0.0
        for model in [model for model in (SERVED_MODEL, "lstm") if model in split.models]:
            colour, marker, _ = _MODEL_STYLES[model]
            bands = split.models[model].calibration
            predicted, (value, low, high) = (
                [band.predicted for band in bands],
                _unpack_estimates([band.observed for band in bands]),
            )
            errors = _compute_error_bars(value, low, high)
            axes.errorbar(
                predicted, value, errors, fmt=f"{marker}-", ms=4, lw=1, color=colour, label=MODEL_NAMES[model]
            )
            axis_limit = np.nanmax([axis_limit, *predicted, *value, *high])
        axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8, label="Perfect calibration")
        # Most risks are low, so a square-root scale spreads them out.
        for scale in (axes.set_xscale, axes.set_yscale):
            scale("function", functions=(lambda risk: np.sqrt(np.maximum(risk, 0)), np.square))
        ticks = [0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8]
        axes.set(
            xticks=ticks, yticks=ticks, title=split.title, xlabel="Predicted risk", ylabel="Admitted within 180 days"
        )
        axes.set(xlim=(0, 1.08 * axis_limit), ylim=(0, 1.08 * axis_limit))
        _format_percent_axes(axes)
    _add_legend(figure, axes)
    return figure


def plot_precision_at_k(split: ValidationSplit) -> Figure:
    figure = create_figure(WIDTH, 3.3)
    precision, recall = figure.subplots(1, 2)
    for model, performance in split.models.items():
        depths = performance.precision_at_k
        shares = [depth.share for depth in depths]
        _plot_curve(precision, model, shares, [depth.precision for depth in depths])
        _plot_curve(recall, model, shares, [depth.recall for depth in depths])
    for axes, title in (
        (precision, "Precision: those contacted who were admitted"),
        (recall, "Recall: admissions reached"),
    ):
        axes.set(title=title, xlabel="Share of the list contacted, from the top", xscale="log", ylim=(0, None))
        axes.set_xticks(shares)
        axes.minorticks_off()
        _format_percent_axes(axes)
    _add_legend(figure, precision)
    return figure


def plot_net_benefit(split: ValidationSplit) -> Figure:
    figure = create_figure(WIDTH, 3.1)
    axes = figure.subplots()
    for model, performance in split.models.items():
        _plot_curve(axes, model, split.thresholds, performance.net_benefit)
    axis_limit = axes.get_ylim()[1]
    contact_all = _unpack_estimates(split.net_benefit_of_contacting_all)[0]
    axes.plot(split.thresholds, contact_all, "-.", color=INK, linewidth=0.9, label="Contact everyone")
    axes.axhline(0, color=INK, linewidth=0.9, label="Contact no one")
    axes.set(xlabel="Threshold probability", ylabel="Net benefit per 1,000")
    axes.set_ylim(-0.15 * abs(axis_limit) - 1e-4, abs(axis_limit) + 1e-4)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(lambda value, _: f"{1000 * value:g}")
    _add_legend(figure, axes)
    return figure


def plot_importances(panels: Mapping[str, Mapping[str, float]]) -> Figure:
    figure = create_figure(WIDTH, 4.6)
    for axes, (title, values) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        names = [fill(name, 38, max_lines=2, placeholder="…") for name in values]
        axes.barh(range(len(values)), list(values.values()), color=ORANGE, height=0.65, tick_label=names)
        axes.set_xlabel(title)
        axes.invert_yaxis()
    return figure


def plot_hba1c_gain(study: StudyReplication) -> Figure:
    figure = create_figure(WIDTH, 2.6)
    axes = figure.subplots()
    months = [step.month for step in study.steps]
    mean, deviation = np.array([step.auroc for step in study.steps]).T
    axes.errorbar(months, mean, deviation, fmt="o-", ms=4, color=BLUE)
    axes.set(xticks=months, xlabel="HbA1c results up to this many months after onset", ylabel="AUROC, ever admitted")
    return figure


def plot_beeswarm(values: Floats, inputs: Floats, names: Sequence[str]) -> Figure:
    """Plot one point per assessment. Embed it as PNG, so that row-level values cannot be read from markup."""
    import shap  # imported on use: it loads numba, which `pool` does not need

    figure = create_figure(WIDTH, 1 + 0.32 * len(names))
    axes = figure.subplots()
    explanation = shap.Explanation(values, data=inputs, feature_names=list(names))
    # shap jitters points with NumPy's global generator; seeding it makes the report reproducible.
    state = np.random.get_state()
    np.random.seed(0)
    shap.plots.beeswarm(explanation, max_display=len(names), ax=axes, plot_size=None, show=False, s=7)
    np.random.set_state(state)
    axes.set_xlabel("SHAP value: change in the log-odds of admission", fontsize=9.5)
    for part in figure.axes:
        part.tick_params(labelsize=9.5)
        part.yaxis.label.set_fontsize(9.5)
    return figure


def plot_main_effects(effects: Sequence[MainEffect]) -> Figure:
    row_count = ceil(len(effects) / 3)
    figure = create_figure(WIDTH, 2.4 * row_count)
    panels = figure.subplots(row_count, 3, sharey=True, squeeze=False)
    for axes in panels.flat[len(effects) :]:
        axes.remove()
    for axes, effect in zip(panels.flat, effects, strict=False):
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.plot(effect.values, effect.log_odds, "o-", ms=3, color=BLUE)
        axes.set_xlabel(effect.name)
        if effect.steep:
            axes.axvspan(*effect.steep, color=ORANGE, alpha=0.2, linewidth=0)
        axes.set_title(
            "Steep from {:g} to {:g}".format(*effect.steep) if effect.steep else "No steep range", fontsize=9.5
        )
    for axes in panels[:, 0]:
        axes.set_ylabel("Log-odds")
    return figure


def plot_dendrogram(linkage: Floats) -> Figure:
    """Plot the top of the dendrogram without cluster sizes, because its leaves are single assessments."""
    figure = create_figure(WIDTH, 2.6)
    axes = figure.subplots()
    cut = float(np.mean(linkage[-3:-1, 2]))
    colours = [BLUE if height < cut else GREY for height in linkage[:, 2]]
    leaves = len(linkage) + 1
    dendrogram(
        linkage, _BRANCHES, "lastp", link_color_func=lambda link: colours[link - leaves], no_labels=True, ax=axes
    )
    axes.axhline(cut, color=GREY, linestyle="--", linewidth=0.8)
    axes.set_ylabel("Ward distance")
    axes.spines["bottom"].set_visible(False)
    return figure


def plot_site_estimates(
    names: Sequence[str], aurocs: Sequence[Estimate | None], ratios: Sequence[Estimate | None]
) -> Figure:
    figure = create_figure(WIDTH, 1.2 + 0.3 * len(names))
    panels = figure.subplots(1, 2, sharey=True)
    series = (("Approximate AUROC", aurocs, 0.5), ("Observed ÷ expected", ratios, 1))
    for axes, (title, estimates, reference_value) in zip(panels, series, strict=True):
        value, low, high = _unpack_estimates(estimates)
        axes.errorbar(value, range(len(names)), xerr=_compute_error_bars(value, low, high), fmt="o", ms=4, color=BLUE)
        axes.axvline(reference_value, color=GREY, linewidth=0.8)
        axes.set(title=title, ylim=(len(names) - 0.5, -0.5))
    panels[0].set_yticks(range(len(names)), [name[-30:] for name in names])
    return figure


def label_simulated(figure: Figure, is_simulated: bool) -> Figure:
    """Label simulated data inside the image, so that copies of it keep the label."""
    if is_simulated:
        figure.suptitle("Simulated data", x=0.995, ha="right", fontsize=8.5, color="#8a5300", fontweight="bold")
    return figure
