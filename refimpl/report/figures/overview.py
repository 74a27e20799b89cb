"""The figures that the papers lack: the claims, the held-out scores behind a recommendation, and gains."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..claims import Assessment, Verdict
from ..comparisons import collect_grouped_scores, find_best_baseline
from ..page import Picture
from ..recommendation import COVERAGE, Recommendation
from ..results import METRICS, collect_task_scores
from ..statistics import Difference, compute_difference
from ..studies import Study
from .canvas import CONTRAST_COLOR, PAPER_COLOR, PRIMARY_COLOR, create_panels, label_rows, render_picture, shorten_label

_VERDICT_COLORS = {Verdict.HELD: "#1d7a3e", Verdict.NOT_CONFIRMED: "#5b6675", Verdict.FAILED: "#b3261e"}


def _compute_margin(difference: Difference) -> float:
    margin = difference.interval[1] - difference.mean
    return margin if math.isfinite(margin) else math.nan


def draw_claims(assessments: Sequence[Assessment]) -> Picture:
    """Return the deciding difference of each of `assessments` that has evidence, beside the paper's."""
    return render_picture("claims", "Each claim's deciding difference", _plot_claims, assessments)


def _plot_claims(assessments: Sequence[Assessment]) -> Figure:
    evidence = [assessment.evidence[0] for assessment in assessments if assessment.evidence]
    figure, (axes,) = create_panels(1, 1, 10.5, 1.1 + 0.28 * len(evidence))
    for row, item in enumerate(evidence):
        color = _VERDICT_COLORS[item.verdict]
        face_color = "white" if item.is_stand_in else color
        axes.errorbar(
            item.difference.mean, row, xerr=_compute_margin(item.difference), fmt="o", color=color, mfc=face_color
        )
        if item.published is not None:
            axes.scatter(item.published, row, 80, PAPER_COLOR, marker="*", zorder=3)
    handles = {"measured, with its 95% interval": axes.errorbar([], [], xerr=[], fmt="o", color="0.3")}
    if any(item.is_stand_in for item in evidence):
        handles["on a stand-in"] = axes.errorbar([], [], xerr=[], fmt="o", color="0.3", mfc="white")
    if any(item.published is not None for item in evidence):
        handles["in the paper"] = axes.scatter([], [], 80, PAPER_COLOR, marker="*")
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.grid(axis="y", color="0.92")
    axes.set(xlabel="difference in accuracy, percentage points; a claim holds right of 0", axisbelow=True)
    label_rows(axes, [f"{item.data_label}: {item.comparison}" for item in evidence])
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=3, frameon=False)
    return figure


def draw_held_out_scores(name: str, recommendation: Recommendation) -> Picture:
    """Return the picture `name` of each method's score in each held-out domain behind `recommendation`."""
    return render_picture(name, "Each method on the held-out domains", _plot_held_out_scores, recommendation)


def _plot_held_out_scores(recommendation: Recommendation) -> Figure:
    scores = recommendation.scores
    assert scores is not None
    labels = list(scores.utility.mean().sort_values(ascending=False, kind="stable").index)
    figure, (axes,) = create_panels(1, 1, 9.5, 1.1 + 0.28 * len(labels))
    handles = {}
    for row, label in enumerate(labels):
        values = scores.regular[label]
        jitter = np.linspace(-0.2, 0.2, len(values))
        handles["a held-out domain"] = axes.scatter(values, row + jitter, 10, "0.6", linewidths=0)
        handles["mean"] = axes.scatter(values.mean(), row, 45, PRIMARY_COLOR, zorder=3)
        if label in scores.skewed:
            handles["mean when skewed"] = axes.scatter(
                scores.skewed[label].mean(), row, 35, CONTRAST_COLOR, marker="x", zorder=4
            )
        if label == recommendation.label and recommendation.interval:
            lower, upper = recommendation.interval
            bar = axes.barh(row, upper - lower, 0.7, left=lower, color="#d5ecee", zorder=0)
            handles[f"{COVERAGE:.0%} prediction interval"] = bar
    axes.use_sticky_edges = False
    axes.set_xlabel(METRICS[scores.metric].title + ("" if scores.metric == "rmse" else ", %"))
    label_rows(axes, [shorten_label(label) for label in labels])
    axes.get_yticklabels()[labels.index(recommendation.label)].set_fontweight("bold")
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=4, frameon=False)
    return figure


def generate_gain_figures(study: Study) -> Iterator[Picture]:
    """Yield each method's gain over the best simple baseline, if `study` is a series of tasks or of tables."""
    method_names = {
        record["config"]["title"]: record["config"]["method"]
        for record in study.records
        if not record["config"]["variant"]
    }
    if study.is_grouped_benchmark:
        scores = collect_grouped_scores(study.records, "overall").groupby("table").mean()
        unit = "table"
    else:
        scores = collect_task_scores(study.problems).filter(method_names)
        unit = "task"
    if len(scores.columns) > 1 and (baseline := find_best_baseline(scores, method_names)):
        gains = {label: scores[label] - scores[baseline] for label in scores if label != baseline}
        yield render_picture(
            "gains", f"Gain over {baseline}, the best simple baseline", _plot_gains, gains, baseline, unit
        )


def _plot_gains(gains: Mapping[str, pd.Series], baseline: str, unit: str) -> Figure:
    labels = sorted(gains, key=lambda label: -gains[label].mean())
    figure, (axes,) = create_panels(1, 1, 8, 1.1 + 0.3 * len(labels))
    handles = {}
    for row, label in enumerate(labels):
        values = gains[label]
        handles[f"one {unit}"] = axes.scatter(
            values, row + np.linspace(-0.2, 0.2, len(values)), 10, "0.6", linewidths=0
        )
        if difference := compute_difference(values, 0 * values):
            handles["mean, with its 95% interval"] = axes.errorbar(
                difference.mean, row, xerr=_compute_margin(difference), fmt="o", color=PRIMARY_COLOR
            )
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_xlabel(f"target accuracy minus that of {baseline}, percentage points")
    label_rows(axes, labels)
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=2, frameon=False)
    return figure
