"""The scores of each method on any data: by metric, by data set and by target domain."""

__lazy_modules__ = ["pandas"]

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from .cells import (
    MAX_ROW_COUNT,
    build_average_cell,
    build_cell,
    build_mean_cell,
    build_notes,
    build_result_cell,
    find_published_text,
    mark_best,
)
from .formats import Cell, Row, Table, drop_empty_columns
from .results import METRICS, Problem, merge_methods
from .statistics import compute_score


def _list_metrics(problem: Problem) -> list[str]:
    if problem.is_regression:
        return ["r2", "rmse", "mae"]
    if problem.is_adaptation:
        return ["target", "balanced_accuracy", "brier"]
    if problem.split:
        return ["linked", "shared", "overall", "class_mean"]
    return ["class_mean", "overall", "linked", "shared", "brier"]


def build_metric_table(name: str, title: str, problems: Sequence[Problem]) -> Table:
    """Return a table with a row for each problem and method, and a column for each metric.

    `problems` share a family and a task.
    """
    records = [record for problem in problems for record in problem.records]
    candidates = list(dict.fromkeys(metric for problem in problems for metric in _list_metrics(problem)))
    metrics = [metric for metric in candidates if any(run["metrics"].get(metric) is not None for run in records)]
    metrics = metrics or candidates[:1]
    rows: list[Row] = []
    for problem in problems:
        columns = []
        for metric in metrics:
            cells = [
                build_result_cell(results, metric, find_published_text(problem, results))
                if metric == problem.primary_metric
                else build_result_cell(results, metric)
                for results in problem.methods.values()
            ]
            columns.append(mark_best(cells, metric))
        for (label, results), *cells in zip(problem.methods.items(), *columns, strict=True):
            sampling_error = math.nan if problem.split else results.compute_sampling_error()
            oracle = results.compute_oracle_score(problem.primary_metric) if results.is_searched else None
            rows.append(
                [
                    problem.label if len(problems) > 1 else "",
                    label,
                    *cells,
                    "" if math.isnan(sampling_error) else build_mean_cell(sampling_error),
                    build_cell(oracle) if oracle else "",
                    Cell(results.format_trial_count()),
                ]
            )
    rows += _generate_split_average_rows(problems, metrics)
    header = ["Data", "Method", *(METRICS[metric].title for metric in metrics), "Sampling error", "Oracle", "Seeds"]
    table = drop_empty_columns(Table(name, title, header, rows, build_notes(problems, rows), label_column_count=2))
    terms = [*metrics, "standard-error", *(results.name for results in merge_methods(problems).values())]
    if any(problem.split for problem in problems):
        terms.append("split")
    if "Sampling error" in table.header:
        terms.append("sampling-error")
    if "Oracle" in table.header:
        terms.append("oracle")
    return table._replace(terms=terms)


def _generate_split_average_rows(problems: Sequence[Problem], metrics: Sequence[str]) -> Iterator[Row]:
    """Yield the mean of Low and High, for each data set and method that has both."""
    high_by_title = {problem.title: problem for problem in problems if problem.split == "high"}
    for low in problems:
        if low.split != "low" or not (high := high_by_title.get(low.title)):
            continue
        labels = [label for label in low.methods if label in high.methods]
        columns = [
            mark_best([build_average_cell([low.methods[label], high.methods[label]], metric) for label in labels])
            for metric in metrics
        ]
        yield from ([f"{low.title}, both splits", *row, "", "", ""] for row in zip(labels, *columns, strict=True))


def build_overview_table(name: str, title: str, problems: Sequence[Problem]) -> Table:
    """Return the target accuracy of each method (a row) on each of `problems` (a column), which are of adaptation."""
    methods = merge_methods(problems)
    header = ["Method"]
    columns: list[Sequence[str | Cell]] = [["Majority", *methods]]
    for problem in problems:
        cells = [
            build_result_cell(problem.methods.get(label), "target", find_published_text(problem, results))
            for label, results in methods.items()
        ]
        header.append(problem.label)
        columns.append(mark_best([build_mean_cell(compute_majority_accuracy(problem).mean()), *cells]))
    rows = list(zip(*columns, strict=True))
    terms = ["target", "standard-error", "majority", *(results.name for results in methods.values())]
    return Table(name, title, header, rows, build_notes(problems, rows), terms)


def compute_majority_accuracy(problem: Problem) -> pd.Series:
    """Return the accuracy, in each target domain of `problem`, of always predicting the sources' commonest class."""
    return max(problem.methods.values(), key=lambda results: results.trial_count).get_breakdown("majority").mean()


def generate_domain_rows(problem: Problem, labels: Sequence[str]) -> Iterator[tuple[str, list[Cell]]]:
    """Yield each target domain of `problem`, with a cell for each method label in `labels`."""
    breakdowns = {label: results.get_breakdown("per_domain") for label, results in problem.methods.items()}
    domains = list(dict.fromkeys(domain for breakdown in breakdowns.values() for domain in breakdown))
    for domain in domains[:MAX_ROW_COUNT]:
        cells = []
        for label in labels:
            results = problem.methods.get(label)
            if results is None or domain not in breakdowns[label]:
                cells.append(build_result_cell(None, "target"))
            else:
                score = compute_score(breakdowns[label][domain])
                cells.append(build_cell(score, problem.primary_metric, find_published_text(problem, results, domain)))
        yield domain, cells


def build_domain_table(name: str, problem: Problem) -> Table:
    """Return a folded table of the score of each method (a column) in each target domain (a row) of `problem`."""
    labels = list(problem.methods)
    rows: list[Row] = [[domain, *mark_best(cells)] for domain, cells in generate_domain_rows(problem, labels)]
    metric = "class_mean" if problem.split else problem.primary_metric
    notes = [f"The first {MAX_ROW_COUNT} targets are listed."] if len(rows) == MAX_ROW_COUNT else []
    title = f"{METRICS[metric].title} by target domain: {problem.label}"
    return Table(name, title, ["Target", *labels], rows, notes + build_notes([], rows), [metric], is_folded=True)
