"""Figures of the study report."""

from itertools import count
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from models.reporting import formats
from models.reporting.figures import BLUE, GREY, ORANGE, EmbeddedImage, create_figure, embed_figure, use_report_style
from models.study.analysis import Study
from models.study.cart import CartNode
from models.study.clusters import Clustering
from models.study.performance import ClassifierMetrics, CrossValidatedMetrics

_CLASS_COLOURS = {"low": "#d9f2e8", "moderate": "#ffeec2", "high": "#fbdcc9"}


@use_report_style()
def draw_figures(study: Study, *, with_classes: bool) -> dict[str, EmbeddedImage]:
    images = {"roc": _draw_roc_curves(study), "tree": _draw_tree(study.models.tree.root, with_classes)}
    if clustering := study.models.clustering:
        images |= {"importance": _draw_importance(clustering), "criterion": _draw_criterion(clustering)}
    return images


def _draw_roc_curves(study: Study) -> EmbeddedImage:
    figure = create_figure(9.6, 4.4)
    models, validation = study.models, study.cross_validation
    panels: dict[str, tuple[ClassifierMetrics | CrossValidatedMetrics, ...]] = {
        "Apparent: on the rows that were fitted": (models.regression.apparent, models.tree.apparent),
        "Cross-validated: on held-out rows": (validation.regression, validation.tree),
    }
    for index, (title, results) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, 2, index, title=title, xlabel="1 − specificity", ylabel="Sensitivity")
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
        for name, result, line in zip(("Regression", "Tree"), results, ("-", "--"), strict=True):
            axes.plot(*np.transpose(result.roc), linestyle=line, label=f"{name}, AUROC {result.auroc:.2f}")
        axes.legend(loc="lower right")
    return embed_figure(figure, "ROC curves of the regression and the tree, apparent and cross-validated")


def _draw_tree(root: CartNode, with_classes: bool) -> EmbeddedImage:
    """Draw the tree from left to right, so that one with many leaves stays legible."""
    leaves = list(root.iter_leaves())
    levels = 1 + max(len(path) for _, path in leaves)
    figure = create_figure(1.95 * levels, 1.05 * len(leaves) + 0.1)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.5, levels - 0.5), ylim=(len(leaves) - 0.45, -0.55))
    figure.set_layout_engine("none")
    axes.set_axis_off()
    leaf_positions = count()

    def draw_subtree(node: CartNode, depth: int) -> float:
        heights = [draw_subtree(branch, depth + 1) for branch in node.branches]
        height = float(np.mean(heights)) if heights else next(leaf_positions)
        for other in heights:
            axes.plot([depth, depth + 0.5, depth + 0.5, depth + 1], [height, height, other, other], color=GREY, lw=1)
        _draw_node(axes, node, depth, height, with_class=with_classes and not node.branches)
        return height

    draw_subtree(root, 0)
    return embed_figure(figure, f"The pruned tree, with {len(leaves)} leaves; the table below lists them")


def _draw_node(axes: Axes, node: CartNode, depth: int, height: float, *, with_class: bool) -> None:
    condition = "\n".join(
        fill(phrase, 22, max_lines=2, placeholder="…") for phrase in (node.variable, node.side) if phrase
    )
    text = f"{condition}\n{node.events:,} of {node.rows:,} ({formats.format_percent(node.events / node.rows)})"
    colour = _CLASS_COLOURS[node.risk_class] if with_class else "white"
    box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": GREY, "linewidth": 0.8}
    label = f"{text}\n{node.risk_class} risk" if with_class else text
    axes.text(depth, height, label, ha="center", va="center", fontsize=9.5, bbox=box)


def _draw_importance(clustering: Clustering) -> EmbeddedImage:
    figure = create_figure(4.6, 2.7)
    axes = figure.add_subplot(title="Predictor importance", xlim=(0, 1.14), xticks=[0, 0.25, 0.5, 0.75, 1])
    names = [fill(name, 22, max_lines=2, placeholder="…") for name in clustering.importance]
    bars = axes.barh(range(len(names)), list(clustering.importance.values()), 0.6, color=BLUE, tick_label=names)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.invert_yaxis()
    return embed_figure(figure, "The importance of each variable to the clusters")


def _draw_criterion(clustering: Clustering) -> EmbeddedImage:
    figure = create_figure(4.6, 2.7)
    axes = figure.add_subplot(title=f"{clustering.criterion} by number of clusters", xlabel="Clusters")
    values = {solution.clusters: solution.criterion for solution in clustering.solutions}
    axes.plot(list(values), list(values.values()), marker=".")
    chosen = len(clustering.clusters)
    axes.plot(chosen, values[chosen], "o", color=ORANGE, markersize=9, label="Chosen")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return embed_figure(figure, f"{clustering.criterion} for each number of clusters; {chosen} were chosen")
