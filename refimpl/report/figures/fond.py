"""The FOND paper's figures."""

__lazy_modules__ = ["sklearn.manifold"]

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from ...common.schema import Record
from ..page import Picture
from ..results import Problem
from ..statistics import Score
from .canvas import (
    CONTRAST_COLOR,
    PRIMARY_COLOR,
    create_panels,
    label_rows,
    read_encodings,
    render_folded_picture,
    render_picture,
    select_plotted_records,
    shorten_label,
)

MAX_LEGEND_CLASS_COUNT = 10
ScorePairs = Mapping[str, tuple[Score, Score]]  # method label -> shared and linked accuracy


def generate_fond_figures(problems: Sequence[Problem]) -> Iterator[Picture]:
    """Yield each figure that `problems`, which are of generalization, suffice for."""
    score_pairs = {problem.label: pairs for problem in problems if (pairs := _collect_score_pairs(problem))}
    if score_pairs:
        yield render_picture("fond_gap", "FOND, Figure 1b: linked and shared classes", _plot_gap, score_pairs)
        title = "FOND, Figures 3 and 6: linked against shared accuracy"
        yield render_folded_picture("fond_tradeoff", title, _plot_tradeoff, score_pairs)
    high_by_title = {problem.title: problem for problem in problems if problem.split == "high"}
    low_problems = [problem for problem in problems if problem.split == "low" and problem.title in high_by_title]
    if low_problems:
        title = "FOND, Figure 5: from Low to High, the change on the classes that are linked in both"
        pairs_of_splits = [(low, high_by_title[low.title]) for low in low_problems]
        yield render_folded_picture("fond_low_to_high", title, _plot_low_to_high, pairs_of_splits)
    for number, problem in enumerate([problem for problem in problems if problem not in low_problems], 1):
        if records := select_plotted_records(problem):
            title = f"FOND, Figures 4 and 7: t-SNE of the features on {problem.label}"
            yield render_folded_picture(f"fond_tsne{number}", title, _plot_tsne, records)


def _collect_score_pairs(problem: Problem) -> ScorePairs:
    return {
        label: (shared, linked)
        for label, results in problem.methods.items()
        if (shared := results.compute_score("shared")) and (linked := results.compute_score("linked"))
    }


def _plot_gap(score_pairs: Mapping[str, ScorePairs]) -> Figure:
    figure, panels = create_panels(len(score_pairs), 2, 5.6, 1.2 + 0.2 * max(map(len, score_pairs.values())))
    for axes, (title, pairs) in zip(panels, score_pairs.items(), strict=True):
        rows = range(len(pairs))
        shared, linked = np.array(list(pairs.values())).transpose(1, 2, 0)  # each [mean and error, methods]
        axes.hlines(rows, linked[0], shared[0], "0.85", zorder=0)
        for (means, errors), color, name in [(linked, CONTRAST_COLOR, "linked"), (shared, PRIMARY_COLOR, "shared")]:
            axes.errorbar(means, rows, xerr=errors, fmt="o", color=color, label=f"{name} classes, ± standard error")
        axes.set(title=shorten_label(title), xlim=(-2, 102), xlabel="accuracy on the unseen domain, %")
        label_rows(axes, list(pairs))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _plot_tradeoff(score_pairs: Mapping[str, ScorePairs]) -> Figure:
    labels = list(dict.fromkeys(label for pairs in score_pairs.values() for label in pairs))
    figure, panels = create_panels(len(score_pairs), 3, 4 if len(score_pairs) > 1 else 6, 3.6)
    handles = {}
    for axes, (title, pairs) in zip(panels, score_pairs.items(), strict=True):
        for label, (shared, linked) in pairs.items():
            index = labels.index(label)
            style = {"fmt": "osD^vP"[index % 6], "color": f"C{index}", "alpha": 0.85}
            handles[label] = axes.errorbar(
                shared.mean, linked.mean, linked.standard_error, shared.standard_error, **style
            )
        axes.set(title=shorten_label(title), xlabel="shared classes, %", ylabel="linked classes, %")
    figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
    return figure


def _plot_low_to_high(pairs_of_splits: Sequence[tuple[Problem, Problem]]) -> Figure:
    figure, panels = create_panels(len(pairs_of_splits), 3, 4, 3.4)
    for axes, (low, high) in zip(panels, pairs_of_splits, strict=True):
        classes = sorted(set(low.records[0]["linked_classes"]) & set(high.records[0]["linked_classes"]))
        labels = [label for label in low.methods if label in high.methods]
        for row, label in enumerate(labels):
            before = low.methods[label].get_breakdown("per_class").reindex(columns=classes).mean(axis=1)
            after = high.methods[label].get_breakdown("per_class").reindex(columns=classes).mean(axis=1)
            change = after - before
            axes.barh(
                row, change.mean(), xerr=change.sem(), color=PRIMARY_COLOR if change.mean() > 0 else CONTRAST_COLOR
            )
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set(title=low.title, xlabel="High minus Low, points ± standard error")
        label_rows(axes, labels or [""])
    return figure


def _plot_tsne(records: Mapping[str, Record]) -> Figure:
    figure, panels = create_panels(len(records), 4, 2.9, 2.9)
    for axes, (label, record) in zip(panels, records.items(), strict=True):
        domain, y, coordinates = read_encodings(record)
        tsne = TSNE(perplexity=min(20, (len(y) - 1) / 3), max_iter=400, init="random", random_state=0)
        points = tsne.fit_transform(coordinates)
        colors = np.array([f"C{index}" if index >= 0 else "0.6" for index in y])
        for index in np.unique(domain):
            style = {"marker": "x", "linewidths": 0.9}
            if index < record["encodings"]["sources"]:
                style = {"marker": "o^sDv"[index % 5], "alpha": 0.45, "linewidths": 0}
            axes.scatter(*points[domain == index].T, s=14, c=colors[domain == index], **style)
        axes.set(title=label, xticks=[], yticks=[])
    handles = {}
    if len(classes := record["encodings"]["classes"]) <= MAX_LEGEND_CLASS_COUNT:
        for index, name in enumerate(classes):
            suffix = " (linked)" if name in record["linked_classes"] else ""
            handles[shorten_label(name) + suffix] = axes.scatter([], [], color=f"C{index}")
    handles["unseen domain"] = axes.scatter([], [], color="k", marker="x")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(len(records), 4), frameon=False)
    return figure
