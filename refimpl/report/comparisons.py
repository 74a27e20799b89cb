"""Paired differences between methods, and the tables of series of tasks."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from ..common import papers
from ..common.schema import Record
from .cells import build_mean_cell, build_notes, mark_best
from .formats import Cell, Row, Table, format_count
from .results import (
    METRICS,
    SIMPLE_BASELINES,
    MethodResults,
    Problem,
    collect_task_scores,
    get_method_rank,
    match_series,
    merge_methods,
)
from .statistics import compute_difference

# The methods that each method is meant to beat.
COMPARISON_BASELINES = {
    "fond": (*papers.FOND_BASELINES, "fond-f", "linear"),
    "fond-f": ("fond-fb",),
    "fond-fb": ("fond-fba",),
    "fond+": ("erm", *SIMPLE_BASELINES),
    "tsda": (*papers.TSDA_BASELINES, *SIMPLE_BASELINES),
    "tsda+": ("tsda", *SIMPLE_BASELINES),
}
GROUPED = "grouped"  # the entry of `tables` for the benchmark of many tables, which is averaged table by table


def _list_pairs(methods: Mapping[str, MethodResults]) -> Iterator[tuple[str, str]]:
    """Yield the label of each method with those of its baselines under the same control, and of its own variants."""
    for label, results in methods.items():
        variant_kind = results.config["variant_kind"]
        for other_label, other in methods.items():
            other_kind = other.config["variant_kind"]
            is_baseline = other.name in COMPARISON_BASELINES.get(results.name, ()) and other_kind == variant_kind
            is_variant = other.name == results.name and not variant_kind and other_kind
            if (is_baseline and variant_kind != "ablation") or is_variant:
                yield label, other_label


def _build_difference_cell(values: pd.Series, baseline_values: pd.Series) -> Cell:
    return Cell(str(compute_difference(values, baseline_values) or ""))


def generate_difference_tables(problems: Sequence[Problem]) -> Iterator[Table]:
    """Yield a table of each method minus each of its baselines, if `problems` have such a pair."""
    task_scores = collect_task_scores(problems)
    groups = {}  # (data, metric) -> [pairs, method labels] scores
    if len(task_scores):
        for data, scores in [("all tasks", task_scores), *task_scores.groupby("data")]:
            groups[data, "target"] = scores
    else:
        for problem in problems:
            for metric in ["linked", "class_mean"] if problem.split else [problem.primary_metric]:
                values = {label: results.get_trial_values(metric) for label, results in problem.methods.items()}
                groups[problem.label, metric] = pd.DataFrame(values) * (100 if problem.is_regression else 1)
    methods = merge_methods(problems)
    rows: list[Row] = [
        [data, METRICS[metric].title, f"{label} − {baseline}", Cell(str(difference)), Cell(str(difference.pair_count))]
        for (data, metric), scores in groups.items()
        for label, baseline in _list_pairs({label: methods[label] for label in scores})
        if (difference := compute_difference(scores[label], scores[baseline]))
    ]
    if rows:
        header = ["Data", "Metric", "Methods", "Difference", "Pairs"]
        note = f"Percentage points, paired by {'task' if len(task_scores) else 'seed'}."
        yield Table("differences", "Paired differences", header, rows, [note], ["interval"], 3, is_folded=True)


def find_best_baseline(scores: pd.DataFrame, method_names: Mapping[str, str]) -> str | None:
    """Return the column of `scores` with the best mean among the simple baselines, or None if it has none.

    `method_names` maps each column to the name that `--method` takes.
    """
    means = scores.mean(skipna=False).dropna()
    means = means[[label for label in means.index if method_names[label] in SIMPLE_BASELINES]]
    return means.idxmax() if len(means) else None


def _build_mean_columns(means: pd.DataFrame, metric: str = "target") -> dict[str, list[Cell]]:
    return {title: mark_best([build_mean_cell(mean, metric) for mean in means[title]], metric) for title in means}


def generate_task_tables(problems: Sequence[Problem]) -> Iterator[Table]:
    """Yield each method's mean by data set and by kind of task, if `problems` are series of tasks."""
    scores = collect_task_scores(problems)
    if scores.empty:
        return
    methods = merge_methods(problems)
    scores = scores[[label for label in methods if label in scores]]
    means = pd.concat([scores.groupby(level).mean(skipna=False).T for level in ("data", "target")], axis=1)
    columns = _build_mean_columns(means.assign(All=scores.mean(skipna=False)))
    if baseline := find_best_baseline(scores, {label: results.name for label, results in methods.items()}):
        columns[f"Gain over {baseline}"] = [
            Cell("") if label == baseline else _build_difference_cell(scores[label], scores[baseline])
            for label in scores
        ]
    rows = list(zip(scores, *columns.values(), strict=True))
    notes = [f"Target accuracy in percent on {len(scores)} tasks, by data set and then by kind of task."]
    terms = [*means, "interval", *(results.name for results in methods.values())]
    if any(results.config["variant_kind"].endswith("taxonomy") for results in methods.values()):
        terms.append("taxonomy-control")
    title = "Accuracy by data set and kind of task"
    yield Table("tasks", title, ["Method", *columns], rows, notes + build_notes(problems, rows), terms)


def collect_grouped_scores(records: Sequence[Record], metric: str) -> pd.DataFrame:
    """Return [(table, kind of task), method titles] values of `metric` in `records`, averaged over seeds."""
    values = [
        (config["benchmark"], series[1], config["title"], record["metrics"][metric])
        for record in sorted(records, key=lambda record: get_method_rank(record["config"]["method"]))
        if metric in record.get("metrics", {}) and (series := match_series(config := record["config"]))
    ]
    frame = pd.DataFrame(values, columns=["table", "kind", "method", "value"])
    return frame.pivot_table("value", ["table", "kind"], "method", sort=False)


def generate_grouped_tables(records: Sequence[Record]) -> Iterator[Table]:
    """Yield the tables of the benchmark of many tables, in which each table has the same weight."""
    method_names = {record["config"]["title"]: record["config"]["method"] for record in records}
    seeds = format_count(len({record["config"]["seed"] for record in records}), "draw")
    for task, metrics in [("classification", ["overall", "balanced_accuracy", "brier"]), ("regression", ["r2"])]:
        scores = collect_grouped_scores(records, metrics[0])
        if scores.empty:
            continue
        by_table = scores.groupby("table").mean()
        columns: dict[str, list[Cell]] = {}
        for metric in metrics:
            means = collect_grouped_scores(records, metric).groupby("table").mean().mean(skipna=False)
            # These records have R² in percent, so it is printed like an accuracy.
            columns |= _build_mean_columns(
                means[list(scores)].to_frame(METRICS[metric].title), "target" if metric == "r2" else metric
            )
        notes = [f"In percent; the mean over {len(by_table)} tables, with {seeds} of sources for each kind of task."]
        if baseline := find_best_baseline(by_table, method_names):
            columns[f"Gain over {baseline}"] = [
                Cell("") if title == baseline else _build_difference_cell(by_table[title], by_table[baseline])
                for title in scores
            ]
            reference = by_table[[title for title in scores if method_names[title] in ("linear", "extra-trees")]]
            shortfalls = by_table.sub(reference.max(axis=1), axis=0).min().to_frame("Worst table")
            columns |= _build_mean_columns(shortfalls)
            notes.append(
                "The gain has its 95% interval over tables. Worst table is the largest shortfall against the better "
                "of logistic regression and extra trees."
            )
        rows: list[Row] = list(zip(scores, *columns.values(), strict=True))
        terms = [*metrics, "interval", *(method_names[title] for title in scores)]
        yield Table(task, f"{task.title()} on {len(by_table)} tables", ["Method", *columns], rows, notes, terms)

        for level, noun in [("kind", "kind of task"), ("table", "table")]:
            means = scores.groupby(level).mean()
            rows = [[name, *mark_best([build_mean_cell(mean) for mean in row])] for name, row in means.iterrows()]
            title = f"{METRICS[metrics[0]].title} by {noun}"
            yield Table(f"{task}-by-{level}", title, [noun.capitalize(), *scores], rows, [], list(means.index), 1, True)
