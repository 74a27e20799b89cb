"""What the tables of scores share: their cells, and the notes that say what was run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..common.schema import Record
from .formats import Cell, format_count
from .published import get_published_text
from .results import METRICS, MethodResults, Problem
from .statistics import Score

MAX_ROW_COUNT = 200  # of a table that has a row for each domain or class
NOT_RUN = "–"
UNDEFINED = "n/a"


def build_cell(score: Score | None, metric: str = "target", published: str = "") -> Cell:
    """Return the cell for `score`, a value of `metric`. `published` is the paper's figure."""
    if score is None or math.isnan(score.mean):
        return Cell(UNDEFINED, published=published)
    format_spec = METRICS[metric].format_spec
    standard_error = "" if math.isnan(score.standard_error) else format(score.standard_error, format_spec)
    return Cell(format(score.mean, format_spec), standard_error, published)


def build_mean_cell(mean: float, metric: str = "target", published: str = "") -> Cell:
    """Return the cell for a `mean` of `metric` that has no standard error."""
    return build_cell(Score(mean, math.nan), metric, published)


def build_result_cell(results: MethodResults | None, metric: str, published: str = "") -> Cell:
    """Return the cell for the mean of `metric` in `results`, which says so if there is no complete trial."""
    if results is None:
        return Cell(NOT_RUN, published=published)
    if not results.trial_count:
        return Cell("incomplete", published=published)
    return build_cell(results.compute_score(metric), metric, published)


def build_average_cell(parts: Sequence[MethodResults | None], metric: str, published: str = "") -> Cell:
    """Return the cell for the mean of `metric` over `parts`, one method's results on several problems."""
    if len(parts) == 1:
        return build_result_cell(parts[0], metric, published)
    scores = [score for results in parts if results and (score := results.compute_score(metric))]
    if len(scores) < len(parts):
        return Cell(NOT_RUN, published=published)
    return build_mean_cell(sum(score.mean for score in scores) / len(scores), metric, published)


def mark_best(cells: Sequence[Cell], metric: str = "target") -> list[Cell]:
    """Return `cells` with the best printed values of `metric` marked, unless all values are equal."""
    values = {index: float(cell.value) for index, cell in enumerate(cells) if cell.value[-1:].isdigit()}
    if len(set(values.values())) < 2:
        return list(cells)
    best = max(values.values()) if METRICS[metric].is_higher_better else min(values.values())
    return [replace(cell, is_best=values.get(index) == best) for index, cell in enumerate(cells)]


def find_published_text(problem: Problem, results: MethodResults, domain: str | None = None) -> str:
    """Return the paper's figure for `results` on `problem`, or on its target `domain`, or "" if none compares."""
    if not problem.is_paper_data or results.config["variant"] or results.config["freeze"]:
        return ""
    if not problem.is_adaptation and not problem.split:
        return ""
    return get_published_text(problem.benchmark, problem.split or domain, results.name)


def _format_setting(records: Iterable[Record], setting: str) -> str:
    values = sorted({record["config"]["settings"][setting] for record in records})
    if len(values) > 3:
        return f"{values[0]:,} to {values[-1]:,}"
    return " or ".join(f"{value:,}" for value in values)


def describe_training(records: Sequence[Record]) -> str:
    """Return the network, the step count and the search of `records`, which are finished runs on one data set."""
    config = records[0]["config"]
    trained = [record for record in records if record["history"] and record["history"][-1][0]]  # in steps
    parts = []
    if config["backbone"]:
        parts.append(f"{'frozen ' if config['freeze'] else ''}{config['backbone']} at {config['image_size']} px")
    elif trained:
        parts.append(f"width {_format_setting(trained, 'width')}")
    if trained:
        parts.append(f"{_format_setting(trained, 'steps')} steps")
    draw_count = len({record["config"]["draw"] for record in records})
    parts.append(f"a search over {draw_count} configurations" if draw_count > 1 else "no search")
    return ", ".join(parts)


def format_releases(records: Iterable[Record]) -> str:
    """Return the release of refimpl that made `records`, or the first and the last of several."""
    releases = sorted({record["versions"]["refimpl"] for record in records if "versions" in record})
    return f"refimpl {releases[0]}" if len(releases) == 1 else f"refimpl {releases[0]} to {releases[-1]}"


def build_notes(problems: Sequence[Problem], rows: Iterable[Sequence[str | Cell]]) -> list[str]:
    """Return the legend of a table with `rows`, and a note on how each data set of `problems` was run."""
    cells = [cell for row in rows for cell in row if isinstance(cell, Cell)]
    legend = []
    if any(cell.published for cell in cells):
        legend.append("The paper's figure is in parentheses.")
    if any(cell.is_best for cell in cells):
        legend.append("The best measured value is in bold.")
    if any(cell.value == NOT_RUN for cell in cells):
        legend.append(f"{NOT_RUN}: not run.")
    if any(cell.value == UNDEFINED for cell in cells):
        legend.append(f"{UNDEFINED}: too few labelled target rows belong to that group.")
    notes = [" ".join(legend)] if legend else []
    for title in dict.fromkeys(problem.title for problem in problems):
        records = [record for problem in problems if problem.title == title for record in problem.records]
        trial_counts = [
            results.trial_count
            for problem in problems
            if problem.title == title
            for results in problem.methods.values()
        ]
        seeds = format_count(max(trial_counts), "seed")
        if min(trial_counts) < max(trial_counts):
            seeds = f"{min(trial_counts)} to {seeds}"
        devices = " or ".join(sorted({record["device"] for record in records}))
        notes.append(f"{title}: {describe_training(records)}, {seeds}; {format_releases(records)} on {devices}.")
    if any(record["config"]["settings"].get("toy_sampling") for problem in problems for record in problem.records):
        notes.append("TSDA (released) leaks target labels on the toy sets: its shared shuffle pairs rows of one class.")
    return notes
